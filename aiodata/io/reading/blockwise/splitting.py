"""Finds the blocks of one file, and decodes some of them. Everything here blocks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from os import SEEK_END
from typing import Any, NamedTuple

from aiodata.errors import DataLossError
from aiodata.formats.base.compression import is_uncompressed
from aiodata.formats.base.format import Block, Content, Fetching, Format, all_blocks
from aiodata.formats.base.text import LineFormat, read_range
from aiodata.formats.tables.format import Part, TableFormat
from aiodata.io.reading.open_file import read_steps
from aiodata.storage.files import File
from aiodata.urls import redacted

# These decide the order for a seed, so they must never change.
_RANGE_BYTES = 1 << 20
_MOST_RANGES = 4096
_LEAST_TABLE_BLOCK_BYTES = 256 << 10
_MOST_TABLE_BLOCKS = 256  # Each parses the footer again.

_HEAD_BYTES = 16 << 10


class FileBlocks(NamedTuple):
    path: str
    sizes: Sequence[int]  # of each block, in bytes
    #: The records of some blocks, after a start that is None or where a decoder had got.
    decode: Callable[[File, range, Any], Iterator[Block]]
    rows: Sequence[int] | None = None  # of each block, if the file tells
    is_whole: bool = False  # It cannot be entered in the middle.


def split(path: str, stream: File, file_format: Format, compression: str | None) -> FileBlocks:
    size = stream.seek(0, SEEK_END)
    stream.seek(0)
    raw = Content(stream, redacted(path), block_bytes=_HEAD_BYTES)
    if isinstance(file_format, TableFormat) and is_uncompressed(raw, compression, file_format):
        with suppress(DataLossError):  # Reading it whole reports that, and keeps the sound rows.
            if parts := file_format.parts(raw):
                return _table_parts(path, file_format, size, parts)
    elif isinstance(file_format, LineFormat) and size > _RANGE_BYTES:
        if isinstance(stream, Fetching):
            stream.expect([(0, _HEAD_BYTES)])
        is_plain = is_uncompressed(raw, compression, file_format)
        if is_plain and (ranged := file_format.for_ranges(raw)):
            return _ranges_of_lines(path, ranged, size)

    def decode(file: File, blocks: range, start: Any) -> Iterator[Block]:
        steps = read_steps(path, file_format, compression=compression, start=start, stream=file)
        return all_blocks(steps)

    return FileBlocks(path, [size], decode, is_whole=True)


def _ranges_of_lines(path: str, file_format: LineFormat, size: int) -> FileBlocks:
    count = min(-(-size // _RANGE_BYTES), _MOST_RANGES)

    def offset(block: int) -> int:
        return size * block // count

    def decode(file: File, blocks: range, start: Any) -> Iterator[Block]:
        span = offset(blocks.start), offset(blocks.stop)
        return read_range(file_format, file, redacted(path), span, start)

    return FileBlocks(path, [offset(block + 1) - offset(block) for block in range(count)], decode)


def _table_parts(path: str, table: TableFormat, size: int, parts: list[Part]) -> FileBlocks:
    """Small row groups are joined with their neighbours."""
    total = sum(part.rows for part in parts)
    least = max(total * _LEAST_TABLE_BLOCK_BYTES // size, total // _MOST_TABLE_BLOCKS, 1)
    starts: list[list[int]] = []
    rows: list[int] = []
    for part in parts:
        if not rows or rows[-1] >= least:
            starts.append(part.start)
            rows.append(0)
        rows[-1] += part.rows

    def decode(file: File, blocks: range, start: Any) -> Iterator[Block]:
        stop = starts[blocks.stop][0] if blocks.stop < len(starts) else None
        start = start or starts[blocks.start]
        if stop is None or start[0] < stop:
            yield from table.decode(Content(file, redacted(path)), start, stop)

    return FileBlocks(path, [size * each // max(total, 1) for each in rows], decode, rows)
