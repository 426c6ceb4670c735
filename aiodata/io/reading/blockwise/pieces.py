"""Reads a lane a piece at a time.

Where a piece ends follows from its records alone, and not from how the bytes happened to arrive.
"""

import threading
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from aiodata.elements.columns.block import Columns, taken
from aiodata.formats.base.format import END, Block
from aiodata.io.reading.blockwise.layout import ALL_ROWS, Lane
from aiodata.io.reading.blockwise.splitting import FileBlocks
from aiodata.storage.files import File
from aiodata.urls import is_url

# These and `_weigh` decide the order for a seed, so they must never change.
PIECE_BYTES = 2 << 20
_SAMPLED_BYTES = PIECE_BYTES // 16  # One record is weighed for about so many bytes of them,
_MOST_UNWEIGHED = 1024  # or for so many records.
_RECORD_BYTES = 64
_DAMAGE_BYTES = 4096
_GOLDEN = 0x9E3779B9  # Its multiples spread evenly, so any part of a block has its share of rows.

_MOST_WEIGHED_NUMBERS = 16


class Damage(NamedTuple):
    path: str
    error: Exception
    lost_one: bool


class Piece(NamedTuple):
    records: list[Sequence[Any]]
    damages: list[Damage]
    lane: Lane | None  # where it goes on; None at its end


class LaneReader:
    """`read` blocks. `close` may be called from any thread meanwhile."""

    def __init__(
        self,
        lane: Lane,
        file: FileBlocks,
        blocks: range,
        opener: Callable[[], File],
        prepare: Callable[[Sequence[Any]], Sequence[Any]],
    ) -> None:
        self.path, self._lane, self._prepare = file.path, lane, prepare
        self._row, self._start, self._skip = lane.row, lane.start, lane.skip
        self._block: Block | None = None
        self._to_weigh: Sequence[Any] = ()
        self._fixed_bytes = 0
        self._stream: File | None = None
        self._blocks = self._decode(file, blocks, opener)
        self._reading = threading.Lock()
        self._closed = False

    def _decode(
        self, file: FileBlocks, blocks: range, opener: Callable[[], File]
    ) -> Generator[Block, None, None]:
        if self._start != END:
            self._stream = opener()
            with closing(self._stream):
                yield from file.decode(self._stream, blocks, self._start)

    def _next_block(self) -> Block | None:
        block = next(self._blocks, None)
        if block is None:
            return None
        if self._lane.high - self._lane.low == ALL_ROWS:
            # All its rows are wanted, and a row that is already made costs less to weigh.
            block = replace(block, records=self._prepare(block.records))
        self._to_weigh, self._fixed_bytes = block.records, _RECORD_BYTES
        # The wider the rows, the more of them are weighed. So their numbers are only counted.
        if isinstance(rows := block.records, Columns) and rows.width() > _MOST_WEIGHED_NUMBERS:
            self._to_weigh = others = rows.without_numbers(block.unweighed)
            self._fixed_bytes += _weigh(0) * (rows.width() - others.width())
        return block

    def read(self, pieces: int) -> Piece:
        """So many pieces as one."""
        try:
            with self._reading:
                return self._read(pieces * PIECE_BYTES)
        finally:
            if self._closed:
                self.close()

    def _read(self, room: int) -> Piece:
        records: list[Sequence[Any]] = []
        damages: list[Damage] = []
        used = weighed = 0  # The last record that was weighed stands for those up to `weighed`.
        while room > 0 or used < weighed:
            if self._closed or (block := self._block or self._next_block()) is None:
                return Piece(records, damages, None)
            self._block, first, size = block, self._skip, len(block.records)
            if first < size:
                while weighed < used + size - first and room > 0:
                    record = self._to_weigh[first + weighed - used]
                    added = [record[key] for key in block.unweighed]
                    weight = self._fixed_bytes + _weigh(record) - sum(map(_weigh, added))
                    count = min(_SAMPLED_BYTES // weight, _MOST_UNWEIGHED, weighed) or 1
                    weighed, room = weighed + count, room - count * weight
                count = min(weighed - used, size - first)
                records.append(self._own(block.records[first : first + count]))
                used += count
            elif first == size and block.damage is not None:
                damages += self._own([Damage(self.path, block.damage, block.lost_one)])
                room -= _DAMAGE_BYTES
            else:
                self._skip -= size + (block.damage is not None)
                self._start, self._block = block.end, None
                if block.end == END:
                    self._blocks.close()
        lane = self._lane._replace(row=self._row, start=self._start, skip=self._skip)
        return Piece(records, damages, lane)

    def _own(self, items: Sequence[Any]) -> Sequence[Any]:
        """Moves past the items, and gives those that belong to this lane's part of the block."""
        first, low, high = self._row, self._lane.low, self._lane.high
        self._row += len(items)
        self._skip += len(items)
        if high - low == ALL_ROWS:
            return items
        scattered = np.arange(first, self._row, dtype=np.uint64) * _GOLDEN % ALL_ROWS
        own = np.flatnonzero((low <= scattered) & (scattered < high))
        return taken(items, own)

    def close(self) -> None:
        self._closed = True
        if self._reading.acquire(blocking=False):
            try:
                self._blocks.close()
            finally:
                self._reading.release()
        elif self._stream is not None and is_url(self.path):
            self._stream.close()  # A read that waits for the server then raises.


def _weigh(value: Any) -> int:
    """Roughly its bytes. Unlike a measure of memory, this is the same on every Python."""
    if isinstance(value, str | bytes):
        return len(value) + 8
    if isinstance(value, dict):
        return sum(map(_weigh, value.values()))
    if isinstance(value, list | tuple | np.ndarray) and len(value):
        is_nested = isinstance(value[0], str | bytes | dict | list | tuple | np.ndarray)
        return sum(map(_weigh, value)) if is_nested else 8 * len(value)
    return 8
