"""Reads a range of a text file's bytes. A range owns the lines that start in it."""

import os
import re
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, Self

from aiodata.errors import DataLossError
from aiodata.formats.base.format import Block, Content, Fetching, Format, Span, Stream, all_blocks
from aiodata.formats.base.text import Text

_HEAD_BYTES = 8  # more than a byte-order mark
_SCAN_BYTES = 8 << 10
_MARGIN_BYTES = 64 << 10


class LineFormat(Format):
    """A format whose positions are those of `Text`."""

    encoding: str | None

    @abstractmethod
    def line_end(self, content: Content) -> re.Pattern[bytes] | None:
        """What ends this file's records; None if these settings read something other than lines."""

    def ending_lines_at(self, line_end: re.Pattern[bytes]) -> Self:
        """The format for a range, which cannot see the start of its file."""
        return self

    def range_line_end(self, content: Content) -> re.Pattern[bytes] | None:
        """None if the file has no ranges. Raises what its start shows to be wrong with it."""
        if Text(content, self.encoding, self.max_record_bytes, None).content is not content:
            return None  # It is recoded, so offsets in the file say nothing.
        if (line_end := self.line_end(content)) is not None:
            content.stream.seek(0)
            again = Content(content.stream, content.path, block_bytes=content.block_bytes)
            next(all_blocks(self.decode(again, None)), None)
        return line_end


def read_range(
    file_format: LineFormat,
    line_end: re.Pattern[bytes],
    stream: Stream,
    path: str,
    span: Span,
    start: Any,
) -> Iterator[Block]:
    """`start` is None, or the `end` of an earlier block of this range."""
    first, last = span
    if isinstance(stream, Fetching):
        begin = start[0] if start else first
        stream.expect([(0, _HEAD_BYTES), (max(begin - 1, 0), last + _MARGIN_BYTES)])
    if first and start is None:
        if (offset := _next_line(stream, line_end, first, last)) is None:
            return
        start = [offset, 1, False]
    content = Content(_Excerpt(stream, _next_line(stream, line_end, last)), path)
    for block in all_blocks(file_format.ending_lines_at(line_end).decode(content, start)):
        if first and isinstance(damage := block.damage, DataLossError):
            # The lines before the range were not counted.
            line = re.escape(path) + r", line \d+"
            problem = re.sub(f"^{line}", "", str(damage))
            message = f"{path}, the line at offset {damage.offset}{problem}"
            block.damage = type(damage)(message, path, damage.offset)
        yield block


def _next_line(
    stream: Stream, line_end: re.Pattern[bytes], offset: int, before: int | None = None
) -> int | None:
    """The end of the first line end that starts at `offset - 1` or later, but not `before - 1`."""
    at, data = stream.seek(offset - 1), b""
    while before is None or at < before - 1:
        piece = stream.read(_SCAN_BYTES)
        data += piece
        found = line_end.search(data)
        if found and (found.end() < len(data) or not piece):  # Else an LF may follow a CR.
            return at + found.end() if before is None or at + found.start() < before - 1 else None
        if not piece:
            break
        at, data = at + len(data[:-2]), data[-2:]
    return None


class _Excerpt:
    """A stream up to `end`. Its first read is short, since a jump usually follows."""

    def __init__(self, stream: Stream, end: int | None) -> None:
        self._stream = stream
        self._end = stream.seek(0, os.SEEK_END) if end is None else end
        self._offset = stream.seek(0)

    def read(self, size: int, /) -> bytes:
        size = min(size if self._offset else _HEAD_BYTES, size, self._end - self._offset)
        piece = self._stream.read(size) if size > 0 else b""
        self._offset += len(piece)
        return piece

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._offset = self._stream.seek(offset, whence)
        return self._offset
