"""Blocks of columns, which are rows that have not been made yet, and the buffers that keep them."""

from abc import abstractmethod
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from functools import reduce
from itertools import chain
from operator import iadd
from typing import Any, Generic, Self, TypeGuard, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

_MOST_PIECE_BYTES = 8 << 20  # Copying one holds up the loop.
COLUMN_BYTES = 40 << 10  # Wide rows are moved this much to a column, which repays its fixed cost.

Positions = range | NDArray[np.intp]
_Source = TypeVar("_Source")


class Columns(Sequence[Any], Generic[_Source]):
    """The rows at `positions` of `source`. Slicing it copies nothing, and iterating makes rows.

    It stands for exactly the list `rows()`, so code that treats it as that list is slow but right.
    """

    __slots__ = ("positions", "source")

    def __init__(self, source: _Source, positions: Positions) -> None:
        self.source = source
        self.positions = positions

    @abstractmethod
    def rows(self) -> list[Any]:
        """Makes the rows. This never fails: a source refuses beforehand what it cannot give."""

    def into_rows(self) -> list[Any]:
        """`rows`, for whoever is the last to use these rows of the source. It may spare a copy."""
        return self.rows()

    @abstractmethod
    def stacked(self) -> Any:
        """What `stack(self.rows())` returns or raises."""

    def holds_dicts(self) -> bool:
        return True

    @abstractmethod
    def named_columns(self) -> dict[str, Any]:
        """If it `holds_dicts`, each key's values: a list, or an array of NumPy or Arrow."""

    def compact(self) -> Self:
        """The same rows, without keeping the source's other rows alive."""
        return self

    def row_bytes(self) -> float:
        """The memory that `compact` copies for each row."""
        return 0.0

    def width(self) -> int:
        """The number of columns. Any work on the block has a fixed cost for each."""
        return len(self.source) if isinstance(self.source, dict) else 1

    def without_numbers(self, keep: Collection[str]) -> Self:
        """The same rows, perhaps without columns of single numbers, unless `keep` names them."""
        return self

    @classmethod
    def merge(cls, blocks: Sequence[Self]) -> Self | None:
        """Blocks of several sources end to end, or None if their columns differ."""
        return None

    def at(self, positions: Positions) -> Self:
        """Other rows of the same source."""
        block = object.__new__(type(self))
        block.source, block.positions = self.source, positions
        return block

    def __len__(self) -> int:
        return len(self.positions)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.rows())

    @overload
    def __getitem__(self, index: int) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return self.at(self.positions[index])
        position = int(self.positions[index])
        return self.at(range(position, position + 1)).rows()[0]


def is_run(positions: Positions) -> TypeGuard[range]:
    return isinstance(positions, range) and positions.step == 1


def as_index(positions: Positions) -> slice | NDArray[np.intp]:
    """The positions as NumPy takes them."""
    if not isinstance(positions, range):
        return positions
    return slice(positions.start, positions.stop, positions.step)


def as_array(positions: Positions) -> NDArray[np.intp]:
    if isinstance(positions, range):
        return np.arange(positions.start, positions.stop, positions.step)
    return positions


def as_positions(numbers: Sequence[int]) -> Positions:
    return numbers if isinstance(numbers, range) else np.asarray(numbers, np.intp)


def as_rows(chunk: Sequence[Any]) -> list[Any]:
    """A chunk as a list, whether it is one or a block of columns."""
    return chunk if isinstance(chunk, list) else list(chunk)


def joined(parts: Sequence[Sequence[Any]]) -> Sequence[Any]:
    """The parts end to end: one block if they are blocks of the same columns, else a list."""
    first = parts[0]
    if len(parts) == 1:
        return first
    blocks: list[Columns[Any]] = [
        part for part in parts if isinstance(part, Columns) and type(part) is type(first)
    ]
    if len(blocks) == len(parts):
        if all(block.source is blocks[0].source for block in blocks):
            return blocks[0].at(np.concatenate([as_array(block.positions) for block in blocks]))
        if (merged := blocks[0].merge(blocks)) is not None:
            return merged
    return reduce(iadd, parts, [])


def taken(rows: Sequence[Any], places: NDArray[np.intp]) -> Sequence[Any]:
    if not isinstance(rows, Columns):
        return [rows[place] for place in places.tolist()]
    if isinstance(run := rows.positions, range):
        return rows.at(run.start + run.step * places)
    return rows.at(run[places])


class RowBuffer:
    """Does what stages do with a list of held elements: add at the end, slice and cut the start.

    >>> held = RowBuffer()
    >>> held += [1, 2]
    >>> held += [3]
    >>> del held[:1]
    >>> held[:5]
    [2, 3]
    """

    def __init__(self) -> None:
        self._parts: deque[Sequence[Any]] = deque()
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(self._parts)

    def __iadd__(self, chunk: Sequence[Any]) -> Self:
        if not (count := len(chunk)):
            return self
        self._length += count
        last = self._parts[-1] if self._parts else None
        if not isinstance(chunk, Columns):
            if isinstance(last, list):
                last += chunk
            else:
                self._parts.append(list(chunk))
            return self
        if isinstance(last, Columns) and last.source is chunk.source:
            earlier, later = last.positions, chunk.positions
            if is_run(earlier) and is_run(later) and earlier.stop == later.start:
                chunk = chunk.at(range(earlier.start, later.stop))
                self._parts.pop()
        self._parts.append(chunk)
        return self

    def __getitem__(self, first: slice) -> Sequence[Any]:
        """`[:n]`: one block if these rows are in blocks of the same columns, else a list."""
        wanted, parts = first.stop, []
        for part in self._parts:
            parts.append(part[:wanted])
            if (wanted := wanted - len(part)) <= 0:
                break
        return joined(parts) if parts else []

    def __delitem__(self, first: slice) -> None:
        parts, count = self._parts, min(first.stop, self._length)
        self._length -= count
        while count and len(parts[0]) <= count:
            count -= len(parts.popleft())
        if count and isinstance(parts[0], list):
            del parts[0][:count]
        elif count:
            parts[0] = parts[0][count:]

    def first_part(self) -> Sequence[Any]:
        """The first rows, as far as they need no joining."""
        return self._parts[0] if self._parts else []


class RowPool:
    """Rows by number. They arrive in order, and leave in any order.

    Rows that have left must not keep memory, and taking rows costs a call for each piece that they
    are in. So a piece is copied without its holes once it is half empty, and small neighbours are
    merged, as in a log-structured store.
    """

    def __init__(self) -> None:
        self._pieces: list[_Piece] = []
        self._next = 0
        self.width = 1  # of the latest rows

    def add(self, chunk: Sequence[Any]) -> range:
        """Returns the numbers of the rows."""
        numbers = range(self._next, self._next + len(chunk))
        self._next = numbers.stop
        if numbers:
            rows = chunk.compact() if isinstance(chunk, Columns) else list(chunk)
            self._pieces.append(_Piece(rows, np.arange(numbers.start, numbers.stop)))
            self.width = self._pieces[-1].width
            self._tidy()
        return numbers

    def get(self, numbers: Sequence[int], *, remove: bool) -> Sequence[Any]:
        if not numbers:
            return []
        wanted = np.array(numbers, np.intp)
        order = wanted.argsort()
        wanted = wanted[order]
        cuts = wanted.searchsorted([piece.numbers[0] for piece in self._pieces]).tolist()
        parts = [
            piece.get(wanted[start:stop], remove)
            for piece, start, stop in zip(self._pieces, cuts, [*cuts[1:], len(wanted)], strict=True)
            if start < stop
        ]
        if remove:
            self._tidy()
        places = np.empty_like(order)
        places[order] = np.arange(len(order))
        return taken(joined(parts), places)

    def _tidy(self) -> None:
        pieces: list[_Piece] = []
        for piece in self._pieces:
            if not piece.count:
                continue
            if 2 * piece.count < len(piece.numbers):
                piece = piece.compacted()
            while pieces and (merged := pieces[-1].merged(piece)) is not None:
                piece = merged
                pieces.pop()
            pieces.append(piece)
        self._pieces = pieces


class _Piece:
    def __init__(self, rows: Sequence[Any], numbers: NDArray[np.intp]) -> None:
        self.rows, self.numbers = rows, numbers
        self.present = np.ones(len(numbers), np.bool_)
        self.count = len(numbers)
        self._row_bytes = rows.row_bytes() if isinstance(rows, Columns) else 0.0
        self.width = rows.width() if isinstance(rows, Columns) else 1
        self._unlike: NDArray[np.intp] | None = None  # The next piece, if its columns differ.

    def get(self, numbers: NDArray[np.intp], remove: bool) -> Sequence[Any]:
        places = self.numbers.searchsorted(numbers)
        if remove:
            self.present[places] = False
            self.count -= len(places)
        return taken(self.rows, places)

    def _left(self) -> tuple[Sequence[Any], NDArray[np.intp]]:
        if self.count == len(self.numbers):
            return self.rows, self.numbers
        places = np.flatnonzero(self.present)
        return taken(self.rows, places), self.numbers[places]

    def compacted(self) -> Self:
        rows, numbers = self._left()
        return type(self)(rows.compact() if isinstance(rows, Columns) else rows, numbers)

    def merged(self, later: Self) -> Self | None:
        """None if the copy would not pay, or would turn columns into rows."""
        size = self.count * self._row_bytes + later.count * later._row_bytes
        if self.count > 2 * later.count or size > max(_MOST_PIECE_BYTES, self.width * COLUMN_BYTES):
            return None
        if type(self.rows) is not type(later.rows) or self._unlike is later.numbers:
            return None
        (first, numbers), (second, later_numbers) = self._left(), later._left()
        if type(rows := joined([first, second])) is not type(first):
            self._unlike = later.numbers
            return None
        return type(self)(rows, np.concatenate([numbers, later_numbers]))
