"""Finds the blocks of one file, and decodes some of them. Everything here blocks."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import pairwise
from os import SEEK_END
from typing import Any

from aiodata.errors import DataLossError
from aiodata.formats.base.compression import is_uncompressed
from aiodata.formats.base.format import Block, Content, Fetching, Format, all_blocks
from aiodata.formats.base.line_ranges import LineFormat, read_range
from aiodata.formats.tables.format import Part, TableFormat
from aiodata.io.reading.blocks import read_steps
from aiodata.storage.files import File
from aiodata.urls import redacted

# These decide the order for a seed, so they must never change.
_RANGE_BYTES = 1 << 20
_MOST_RANGES = 4096
_LEAST_TABLE_BLOCK_BYTES = 256 << 10
_MOST_TABLE_BLOCKS = 256  # Each parses the footer again.

_HEAD_BYTES = 16 << 10


class FileBlocks(ABC):
    sizes: Sequence[int]  # of each block, in bytes
    rows: Sequence[int] | None = None  # of each block, if the file tells

    def __init__(self, path: str, file_format: Format) -> None:
        self.path, self.file_format = path, file_format

    @abstractmethod
    def decode(self, stream: File, blocks: range, start: Any) -> Iterator[Block]:
        """The records of these blocks after `start`, which is None or where a decoder had got."""


class WholeFile(FileBlocks):
    """One that cannot be entered in the middle."""

    def __init__(self, path: str, file_format: Format, compression: str | None, size: int) -> None:
        super().__init__(path, file_format)
        self._compression = compression
        self.sizes = [size]

    def decode(self, stream: File, blocks: range, start: Any) -> Iterator[Block]:
        steps = read_steps(
            self.path, self.file_format, compression=self._compression, start=start, stream=stream
        )
        return all_blocks(steps)


class _LineRanges(FileBlocks):
    file_format: LineFormat

    def __init__(
        self, path: str, file_format: LineFormat, size: int, line_end: re.Pattern[bytes]
    ) -> None:
        super().__init__(path, file_format)
        self._line_end = line_end
        self._size, self._count = size, min(-(-size // _RANGE_BYTES), _MOST_RANGES)
        self.sizes = [b - a for a, b in pairwise(map(self._offset, range(self._count + 1)))]

    def _offset(self, block: int) -> int:
        return self._size * block // self._count

    def decode(self, stream: File, blocks: range, start: Any) -> Iterator[Block]:
        span = self._offset(blocks.start), self._offset(blocks.stop)
        return read_range(
            self.file_format, self._line_end, stream, redacted(self.path), span, start
        )


class _TableParts(FileBlocks):
    """Small row groups are joined with their neighbours."""

    file_format: TableFormat

    def __init__(self, path: str, file_format: TableFormat, size: int, parts: list[Part]) -> None:
        super().__init__(path, file_format)
        total = sum(part.rows for part in parts)
        least = max(total * _LEAST_TABLE_BLOCK_BYTES // size, total // _MOST_TABLE_BLOCKS, 1)
        self._starts: list[list[int]] = []
        rows: list[int] = []
        for part in parts:
            if not rows or rows[-1] >= least:
                self._starts.append(part.start)
                rows.append(0)
            rows[-1] += part.rows
        self.rows, self.sizes = rows, [size * each // max(total, 1) for each in rows]

    def decode(self, stream: File, blocks: range, start: Any) -> Iterator[Block]:
        stop = self._starts[blocks.stop][0] if blocks.stop < len(self._starts) else None
        start = start or self._starts[blocks.start]
        if stop is None or start[0] < stop:
            yield from self.file_format.decode(Content(stream, redacted(self.path)), start, stop)


def split(path: str, stream: File, file_format: Format, compression: str | None) -> FileBlocks:
    size = stream.seek(0, SEEK_END)
    stream.seek(0)
    raw = Content(stream, redacted(path), block_bytes=_HEAD_BYTES)
    if isinstance(file_format, TableFormat) and is_uncompressed(raw, compression, file_format):
        try:
            if parts := file_format.parts(raw):
                return _TableParts(path, file_format, size, parts)
        except DataLossError:
            pass  # Reading it as a whole reports the damage, and keeps the sound rows.
    elif isinstance(file_format, LineFormat) and size > _RANGE_BYTES:
        if isinstance(stream, Fetching):
            stream.expect([(0, _HEAD_BYTES)])
        is_plain = is_uncompressed(raw, compression, file_format)
        if is_plain and (line_end := file_format.range_line_end(raw)):
            return _LineRanges(path, file_format, size, line_end)
    return WholeFile(path, file_format, compression, size)
