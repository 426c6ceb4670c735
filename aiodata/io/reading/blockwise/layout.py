"""All blocks end to end on a line, in the order of one pass. A share is some spans of the line.

Spans are in units of `LINE`, so they can be cut and handed on without knowing any file. A block
that a span covers only in part gives that part of its rows.
"""

import threading
import zlib
from bisect import bisect_right
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from aiodata.elements.columns import Columns, taken
from aiodata.formats.base.format import END, Block
from aiodata.io.reading.blockwise.splitting import FileBlocks
from aiodata.plan.node import State
from aiodata.plan.seeds import raw_numbers
from aiodata.storage.files import File
from aiodata.urls import is_url

LINE = 1 << 62
ALL_ROWS = 1 << 32
# These and `_weigh` decide the order for a seed, so they must never change.
PIECE_BYTES = 2 << 20

Spans = tuple[tuple[int, int], ...]

_MOST_JOINED = 32


class Lane(NamedTuple):
    """Consecutive blocks of one file that are being read, and how far."""

    place: int  # of the first block, on the line
    blocks: int
    low: int  # It keeps the rows whose scattered numbers are in range(low, high), of `ALL_ROWS`.
    high: int
    row: int = 0  # the number of the next one
    start: Any = None  # the decoder's position, `skip` items before that row
    skip: int = 0


def share(spans: Iterable[tuple[int, int]], count: int, index: int) -> Spans:
    """One of `count` equal parts of the spans."""
    spans = list(spans)
    total = sum(high - low for low, high in spans)
    first, last = total * index // count, total * (index + 1) // count
    own = []
    for low, high in spans:
        if max(first, 0) < min(last, high - low):
            own.append((low + max(first, 0), low + min(last, high - low)))
        first, last = first - (high - low), last - (high - low)
    return tuple(own)


class Layout:
    def __init__(self, files: Sequence[FileBlocks], words: Sequence[int] | None) -> None:
        """Without `words` to draw from, the blocks stay in their order."""
        self._files = files
        self._firsts = np.cumsum([0, *(len(file.sizes) for file in files)])
        weights = _weights(files)
        self.checksum = zlib.crc32(np.append(self._firsts, weights).astype("<i8").tobytes())
        self._order = None if words is None else permutation(words, len(weights))
        self._ends = (weights if self._order is None else weights[self._order]).cumsum()

    def blocks_of(self, lane: Lane) -> tuple[FileBlocks, range]:
        number = lane.place if self._order is None else int(self._order[lane.place])
        file = int(self._firsts.searchsorted(number, "right")) - 1
        first = number - int(self._firsts[file])
        return self._files[file], range(first, first + lane.blocks)

    def take(self, spans: Spans, most: int) -> tuple[list[Lane], Spans]:
        """Up to `most` lanes from the start of the spans, and what is left of those."""
        lanes: list[Lane] = []
        while spans and len(lanes) < most and self._files:
            (low, high), spans = spans[0], spans[1:]
            place = bisect_right(range(len(self._ends)), low, key=self._edge) - 1
            first, last = self._edge(place), self._edge(place + 1)
            part = [(at - first) * ALL_ROWS // (last - first) for at in (low, min(high, last))]
            lane = Lane(place, 1, part[0], part[1])
            if self._order is None and part == [0, ALL_ROWS]:
                lane = self._extended(lane, high)
            if lane.low < lane.high:
                lanes.append(lane)
            if (reached := self._edge(place + lane.blocks)) < high:
                spans = ((reached, high), *spans)
        return lanes, spans if self._files else ()

    def _extended(self, lane: Lane, limit: int) -> Lane:
        """With the blocks that follow, so that one decoder can read ahead through them."""
        file, blocks = self.blocks_of(lane)
        count = min(len(file.sizes) - blocks.start, _MOST_JOINED)
        while self._edge(lane.place + count) > limit:
            count -= 1
        return lane._replace(blocks=count)

    def _edge(self, place: int) -> int:
        return place and int(self._ends[place - 1]) * LINE // int(self._ends[-1])


def permutation(words: Sequence[int], count: int) -> NDArray[np.intp]:
    """Each key ends in its own index, so that the fastest sort gives one result everywhere."""
    mask = np.uint64((1 << count.bit_length()) - 1)
    keys = raw_numbers(words, count) & ~mask | np.arange(count, dtype=np.uint64)
    keys.sort()
    return np.array(keys & mask, dtype=np.intp)


def _weights(files: Sequence[FileBlocks]) -> NDArray[np.int64]:
    """Rows where all files tell them, else bytes."""
    counts_rows = all(file.rows is not None for file in files)
    sizes = [file.rows or () if counts_rows else file.sizes for file in files]
    weights: NDArray[np.int64] = np.maximum(np.concatenate([np.empty(0, np.int64), *sizes]), 1)
    if files and all(file.is_whole for file in files):
        # Files of about one size count as equal, so that shares can end where files do.
        usual = np.sort(weights)[len(weights) // 2]
        weights[abs(weights - usual) <= usual // 8] = usual
    return weights


class Cursor(NamedTuple):
    """A window is the next piece of each lane, permuted. The cursor is at `offset` in it.

    New workers that share one old worker's cursor each take every `step`-th row of its windows.
    """

    lanes: tuple[Lane, ...] = ()
    offset: int = 0
    phase: int = 0  # the offset at which later windows start
    step: int = 1

    def part(self, count: int, index: int) -> Self:
        shift = index * self.step
        return type(self)(self.lanes, self.offset + shift, self.phase + shift, self.step * count)


class Progress(NamedTuple):
    """What is left of a share, in a size that depends on neither the files nor their rows."""

    cursors: tuple[Cursor, ...]  # More than one only after a change of workers.
    spans: Spans  # not yet begun

    @classmethod
    def of(cls, state: State, count: int, index: int) -> Self:
        """That of shard `index` of `count`, whose state is empty if it has not begun."""
        if not state:
            return cls((), share([(0, LINE)], count, index))
        cursors = (
            Cursor(tuple(Lane(*lane) for lane in lanes), *rest) for lanes, *rest in state["cursors"]
        )
        return cls(tuple(cursors), tuple(state["spans"]))

    def state(self) -> State:
        cursors = [(list(map(tuple, lanes)), *rest) for lanes, *rest in self.cursors]
        return {"cursors": cursors, "spans": self.spans}

    def refilled(self, layout: Layout, lanes: int) -> "Progress":
        """With new lanes in place of those that have ended, unless the window is already in use."""
        cursor, *others = self.cursors or [Cursor()]
        if others or cursor.offset or cursor.step > 1:
            return self
        new, spans = layout.take(self.spans, lanes - len(cursor.lanes))
        return Progress((Cursor((*cursor.lanes, *new)),) if cursor.lanes or new else (), spans)

    def at(self, offset: int) -> "Progress":
        first, *others = self.cursors
        return Progress((first._replace(offset=offset), *others), self.spans)

    def after_window(self, lanes: Sequence[Lane]) -> "Progress":
        first, *others = self.cursors
        moved = [first._replace(lanes=tuple(lanes), offset=first.phase)] if lanes else []
        return Progress((*moved, *others), self.spans)


def dealt(old: Sequence[Progress], workers: int, index: int) -> Progress:
    """A new worker's share of what the old ones had left."""
    cursors = [cursor for each in old for cursor in each.cursors]
    if 0 < len(cursors) < workers:
        turn, number = divmod(index, len(cursors))
        own = [cursors[number].part(len(range(number, workers, len(cursors))), turn)]
    else:
        own = cursors[index::workers]
    return Progress(tuple(own), share((s for each in old for s in each.spans), workers, index))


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
    """Reads a lane a piece at a time. `read` blocks, and any thread may call `close` meanwhile.

    Where a piece ends follows from its records alone, and not from how the bytes arrived.
    """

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
