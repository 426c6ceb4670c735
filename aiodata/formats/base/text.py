"""Cuts text, or a range of its bytes, into runs of whole lines.

The encoding is that of the byte-order mark, else the user's, else UTF-8. No other is ever tried.
"""

import codecs
import re
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple, Self

from aiodata.errors import DataLossError
from aiodata.formats.base.format import (
    Block,
    Content,
    Derived,
    Fetching,
    Format,
    Prefix,
    RecordError,
    Span,
    Stream,
    all_blocks,
    too_large,
)

_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",  # Before UTF-16, whose mark it starts with.
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
# Valid as UTF-8, so no decoder would object, but no text starts so.
_BINARY = re.compile(rb"PK\x03\x04|[^\0]\0[^\0]\0|\0[^\0]\0[^\0]")
LINE_END = re.compile(rb"\r\n?|\n")
LF_OR_CRLF = re.compile(rb"\r?\n")
LONE_CR = re.compile(rb"\r(?!\n)")
_ASCII = bytes(range(128))
# Splitting holds the GIL, for a time that grows with the number of lines.
RUN_BYTES = 256 << 10
_HEAD_BYTES = 8  # more than a byte-order mark
_SCAN_BYTES = 8 << 10  # read at once, in search of a line end
_MARGIN_BYTES = 64 << 10  # fetched past a range, for its last line

# A lone surrogate becomes invalid UTF-8, so that the fault is reported with its line.
codecs.register_error("aiodata.mark", lambda error: ("\udcff", error.end))


def check_encoding(encoding: str | None) -> None:
    if encoding is None:
        return
    if not isinstance(encoding, str):
        raise TypeError(f"encoding must be a string or None, got {encoding!r}")
    try:
        "a".encode(encoding)
    except (LookupError, ValueError):
        raise ValueError(f"encoding must name a text encoding, got {encoding!r}") from None


def unmistakable(start: bytes) -> bytes:
    """Put a byte-order mark before UTF-8 whose start would pass for a mark or another format."""
    if start.startswith((codecs.BOM_UTF8, b"PK\x03")) or b"\0" in start[:4]:
        return codecs.BOM_UTF8 + start
    return start


class Overflow(NamedTuple):
    """Part of a line that is too long to keep."""

    size: int
    ends_line: bool


class Text:
    """The lines of a file, and the position of whoever parses them.

    `runs` reads ahead; the parser calls `advance` for what it has dealt with.
    """

    def __init__(
        self,
        content: Content,
        encoding: str | None,
        max_record_bytes: int,
        start: Any,
        find_line_end: Callable[[Content], re.Pattern[bytes]] | None = None,
    ) -> None:
        self.path = content.path
        self.limit = max_record_bytes
        #: About how long the next run will be.
        self.run_bytes = RUN_BYTES
        #: The file's encoding, and that of the bytes in `runs`, where ASCII stands for itself.
        self.file_encoding, mark_bytes = _find_encoding(content, encoding)
        self.encoding = self.file_encoding
        content.skip_to(mark_bytes)
        if self.encoding != "utf-8" and not _extends_ascii(self.encoding):
            recoded = Derived(_as_utf8(content, self.encoding))
            content = Content(
                recoded, self.path, live=content.live, block_bytes=content.block_bytes
            )
            self.encoding = "utf-8"
        self.content = content
        self.line_end = find_line_end(content) if find_line_end else LINE_END
        self.first_byte = content.peek(1)
        self.offset: int = content.offset
        self.line: int = 1
        self._skipping: bool = False
        if start is not None:
            self.offset, self.line, self._skipping = start
            content.resume_at(self.offset)

    def position(self) -> list[Any]:
        return [self.offset, self.line, self._skipping]

    def advance(self, size: int, lines: int) -> None:
        self.offset += size
        self.line += lines

    def error(self, problem: str | ValueError) -> RecordError:
        """An error about the line at the current position."""
        problem = self.undecodable(problem) if isinstance(problem, UnicodeError) else problem
        return RecordError(f"{self.path}, line {self.line}: {problem}", self.path, self.offset)

    def undecodable(self, error: UnicodeError) -> str:
        found = ""
        if isinstance(error, UnicodeDecodeError) and self.encoding == self.file_encoding:
            found = f" (byte 0x{error.object[error.start]:02x})"
        return (
            f"the text is not valid {self.file_encoding}{found}; "
            "pass the file's encoding, such as encoding='cp1252'"
        )

    def runs(self) -> Iterator[bytes | Overflow]:
        """Yield whole lines with their ends, many at a time, and gaps for lines that are too long.

        Damaged content loses its last, unfinished line.
        """
        skipping = self._skipping
        partial: list[bytes] = []
        partial_bytes = 0
        for piece in self._pieces():
            while piece:
                if skipping:
                    may_end = b"\n" in piece or b"\r" in piece  # Far faster than the search.
                    match = self.line_end.search(piece) if may_end else None
                    size, skipping = match.end() if match else len(piece), not match
                    yield Overflow(size, ends_line=not skipping)
                    piece = piece[size:]
                elif cut := self._whole_lines(piece, partial_bytes):
                    yield b"".join([*partial, memoryview(piece)[:cut]])
                    partial, partial_bytes, piece = [], 0, piece[cut:]
                elif partial_bytes + len(piece) > self.limit:
                    partial.clear()
                    yield Overflow(partial_bytes, ends_line=False)
                    partial_bytes, skipping = 0, True
                else:
                    partial.append(piece)
                    partial_bytes += len(piece)
                    break
        if partial and not self.content.damage:
            yield b"".join(partial)

    def step_over(self, gap: Overflow) -> Iterator[Block]:
        """Advance past a gap, reporting its line if this is its first part."""
        error = None if self._skipping else self.error(too_large(self.limit))
        self.advance(gap.size, gap.ends_line)
        self._skipping = not gap.ends_line
        if error:
            yield Block([], self.position(), error, lost_one=True)

    def one_by_one(self, run: bytes, parse: Callable[[bytes, list[Any]], None]) -> Iterator[Block]:
        """Parse a run that has faults. `parse` appends a line's record or raises `ValueError`."""
        records: list[Any] = []
        ends = [match.end() for match in self.line_end.finditer(run)]
        for start, end in pairwise(dict.fromkeys([0, *ends, len(run)])):
            line, error = run[start:end], None
            try:
                parse(line, records)
            except ValueError as fault:
                error = self.error(fault)
            self.advance(len(line), 1)
            if error:
                yield Block(records, self.position(), error, lost_one=True)
                records = []
        if records:
            yield Block(records, self.position())

    def _pieces(self) -> Iterator[bytes]:
        """Yield the content in pieces that never part a CR from its LF."""
        held, pairs = b"", self.line_end.fullmatch(b"\r\n")
        while block := self.content.read():
            end = 0
            while (start := end) < len(block):
                end = start + self.run_bytes
                piece = held + block[start:end]
                held = b"\r" if pairs and piece.endswith(b"\r") else b""
                yield piece[:-1] if held else piece
        yield held

    def _whole_lines(self, piece: bytes, before: int) -> int:
        """The length of the lines that end in `piece`, as far as they are surely short enough."""
        room = self.limit - before + 1
        if self.line_end is LF_OR_CRLF:
            return piece.rfind(b"\n", 0, room + piece.startswith(b"\r", room - 1)) + 1
        if self.line_end is not LINE_END:
            only = self.line_end.pattern
            last = piece.rfind(only, 0, room + len(only) - 1)
            return last + len(only) if last >= 0 else 0
        last = max(piece.rfind(b"\n", 0, room), 0)
        match = LINE_END.match(piece, max(last, piece.rfind(b"\r", last, room)))
        return match.end() if match else 0


def _find_encoding(content: Content, encoding: str | None) -> tuple[str, int]:
    """Return the encoding and the length of its byte-order mark, which outranks the argument."""
    head = content.peek(4, tuple(_MARKS))
    for mark, name in _MARKS.items():
        if head.startswith(mark):
            return name, len(mark)
    if encoding is None and _BINARY.match(head):
        raise ValueError(
            f"{content.path} starts with {head!r}, which is not UTF-8 text; pass its encoding=, "
            "or unpack it first if it is a zip archive or an Excel workbook"
        )
    name = codecs.lookup(encoding or "utf-8").name.removesuffix("-sig")
    if name in ("utf-16", "utf-32"):  # Python's decoders for these names insist on a mark.
        name += "-be" if head.startswith(b"\0") else "-le"
    return name, 0


def _extends_ascii(encoding: str) -> bool:
    """Whether lines can be cut before they are decoded, so that a resume can seek."""
    if encoding.startswith(("iso2022", "utf", "hz")):  # A byte's meaning depends on earlier ones.
        return False
    return _ASCII.decode(encoding, "replace") == _ASCII.decode()


def _as_utf8(content: Content, encoding: str) -> Iterator[bytes]:
    def pieces() -> Iterator[bytes]:
        yield from iter(content.read, b"")
        if content.damage:
            raise content.damage

    for text in codecs.iterdecode(pieces(), encoding, "aiodata.mark"):
        yield text.encode("utf-8", "surrogatepass")


class LineFormat(Format):
    """A format whose positions are those of `Text`."""

    encoding: str | None
    #: What ends a line, if that is known without seeing the start of the file.
    known_line_end: re.Pattern[bytes] | None = None

    def has_lines(self) -> bool:
        return True

    def line_end(self, content: Content) -> re.Pattern[bytes]:
        return LINE_END

    def for_ranges(self, content: Content) -> Self | None:
        """The format for this file's ranges, if it has any. Raises a fault in its start."""
        is_recoded = (
            Text(content, self.encoding, self.max_record_bytes, None).content is not content
        )
        if is_recoded or not self.has_lines():  # Offsets in the file then say nothing.
            return None
        ranged = self.knowing(known_line_end=self.line_end(content))
        content.stream.seek(0)
        again = Content(content.stream, content.path, block_bytes=content.block_bytes)
        next(all_blocks(self.decode(again, None)), None)
        return ranged


def read_range(
    file_format: LineFormat, stream: Stream, path: str, span: Span, start: Any
) -> Iterator[Block]:
    """The lines that start in `span`, after `start`: None, or the `end` of one of their blocks."""
    (first, last), line_end = span, file_format.known_line_end
    assert line_end is not None
    if isinstance(stream, Fetching):
        begin = start[0] if start else first
        stream.expect([(0, _HEAD_BYTES), (max(begin - 1, 0), last + _MARGIN_BYTES)])
    if first and start is None:
        if (offset := _next_line(stream, line_end, first, last)) is None:
            return
        start = [offset, 1, False]
    content = Content(_Excerpt(stream, _next_line(stream, line_end, last)), path)
    for block in all_blocks(file_format.decode(content, start)):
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


class _Excerpt(Prefix):
    def read(self, size: int = -1, /) -> bytes:
        """The first read is short, since a jump usually follows."""
        return super().read(size if self.offset else min(size, _HEAD_BYTES))
