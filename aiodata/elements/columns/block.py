"""A block of columns: a sequence of rows that have not been made yet."""

from abc import abstractmethod
from collections.abc import Collection, Iterator, Sequence
from functools import reduce
from operator import iadd
from typing import Any, Generic, Self, TypeGuard, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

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
