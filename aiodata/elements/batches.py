"""The rows of a batch of lists, arrays and tensors, as a block of columns."""

import sys
from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial, reduce
from operator import attrgetter, countOf, iadd
from typing import Any, Self

import numpy as np

from aiodata.elements.columns import Columns, Positions, as_array, as_index, joined
from aiodata.elements.stacking import gather, leading_length, stack, unstack
from aiodata.elements.structure import (
    fields_of,
    is_arrow_batch,
    is_tensor_type,
    map_leaves,
    nbytes,
    transpose,
)

_LARGE_BYTES = 16 << 10  # such an array crosses without a copy by itself


def can_be_columns(data: Any, *, with_pandas: bool = False) -> bool:
    """Whether a row can be taken from every leaf at any time, without code of the user's."""
    return all(
        type(leaf) in (list, np.ndarray, np.memmap)
        or _is_dense_tensor(leaf)
        or (with_pandas and type(leaf).__module__.partition(".")[0] == "pandas")
        for _, leaf in fields_of(data)
    )


def _is_dense_tensor(leaf: Any) -> bool:
    if not is_tensor_type(type(leaf)):
        return False
    torch = sys.modules["torch"]
    return type(leaf) is torch.Tensor and leaf.layout == torch.strided and not leaf.is_nested


class ArrayColumns(Columns[Any]):
    """Rows of data that outlives the pipeline, so that only positions are ever moved.

    >>> block = ArrayColumns({"x": np.arange(10) * 2}, np.array([4, 1]))
    >>> block.stacked()
    {'x': array([8, 2])}
    """

    __slots__ = ()

    def rows(self) -> list[Any]:
        return gather(self.source, _listed(self.positions))

    def stacked(self) -> Any:
        try:
            return map_leaves(self._stacked_leaf, self.source)
        except ValueError:
            pass
        return stack(self.rows())  # This error names the field.

    def _stacked_leaf(self, leaf: Any) -> Any:
        if _holds_numbers(leaf, "biufcmM") or _is_dense_tensor(leaf):
            return _copied(self.positions, leaf)
        return stack(gather(leaf, _listed(self.positions)))

    def holds_dicts(self) -> bool:
        return type(self.source) is dict

    def named_columns(self) -> dict[str, Any]:
        return {
            name: _copied(self.positions, leaf)
            if _holds_numbers(leaf, "biuf") and np.size(leaf)
            else gather(leaf, _listed(self.positions))
            for name, leaf in self.source.items()
        }


class CopiedColumns(ArrayColumns):
    """Rows in arrays that were made for them, so that blocks of several sources can be merged."""

    __slots__ = ()

    @classmethod
    def merge(cls, blocks: Sequence[Self]) -> Self | None:
        parts = [map_leaves(partial(_part, block.positions), block.source) for block in blocks]
        if len({tuple(map(_layout, fields_of(part))) for part in parts}) == 1:
            with suppress(ValueError):  # Their structures are of different classes.
                return cls(transpose(parts, _concatenated), range(sum(map(len, blocks))))
        return None


class BatchColumns(CopiedColumns):
    """Rows copied out of a batch, since its maker may fill the same arrays again."""

    __slots__ = ()

    @classmethod
    def copied(cls, batch: Any, positions: Positions) -> Self:
        return cls(map_leaves(partial(_copied, positions), batch), range(len(positions)))

    def _stacked_leaf(self, leaf: Any) -> Any:
        is_whole = isinstance(self.positions, range) and self.positions == range(len(leaf))
        if is_whole and _holds_numbers(leaf, "biufcmM"):
            return leaf  # Nothing else has rows of this copy.
        return super()._stacked_leaf(leaf)

    def compact(self) -> Self:
        return self.copied(self.source, self.positions)

    def row_bytes(self) -> float:
        return nbytes(self[0])


def _listed(positions: Positions) -> Sequence[int]:
    return positions if isinstance(positions, range) else positions.tolist()


def _holds_numbers(leaf: Any, kinds: str) -> bool:
    """Whether stacking its rows gives its own dtype, which is of one of these kinds."""
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind in kinds and leaf.dtype.isnative
    return type(leaf) is array


def _copied(positions: Positions, leaf: Any) -> Any:
    if type(leaf) is np.ndarray:
        pass  # first, since this runs for each column of each batch
    elif type(leaf) is list:
        return gather(leaf, _listed(positions))
    elif type(leaf) is array:
        leaf = np.frombuffer(leaf, np.int64 if leaf.typecode == "q" else float)
    elif isinstance(leaf, np.ndarray):
        leaf = np.asarray(leaf)
    else:
        indices = sys.modules["torch"].from_numpy(as_array(positions).copy())
        return leaf[indices.to(leaf.device)].contiguous()
    if isinstance(positions, range):
        return leaf[positions.start : positions.stop : positions.step].copy()
    if leaf.flags.c_contiguous and leaf.flags.aligned:  # or `take` would first copy all of it
        return leaf.take(positions, 0)
    return np.ascontiguousarray(leaf[positions])


def _part(positions: Positions, leaf: Any) -> Any:
    """These rows of the leaf, in its own class, and without a copy where that is possible."""
    if isinstance(positions, range):
        return leaf[as_index(positions)]
    part = _copied(positions, leaf)
    return array(leaf.typecode, part.tobytes()) if type(leaf) is array else part


def _layout(field: tuple[Any, Any]) -> tuple[Any, ...]:
    path, leaf = field
    if isinstance(leaf, list | array):
        return path, getattr(leaf, "typecode", None)
    return path, type(leaf), leaf.dtype, leaf.shape[1:], leaf.device


def _concatenated(leaves: list[Any]) -> Any:
    if isinstance(first := leaves[0], np.ndarray):
        return np.concatenate(leaves, dtype=first.dtype)
    if isinstance(first, list | array):
        return reduce(iadd, leaves, first[:0])
    return sys.modules["torch"].cat(leaves)


_form = attrgetter("shape", "dtype")


class PackedRows(CopiedColumns):
    """
    >>> block = PackedRows.of([{"id": 1, "name": "a"}, {"id": 2, "name": "b"}])
    >>> block[1], block.stacked()
    ({'id': 2, 'name': 'b'}, {'id': array([1, 2]), 'name': ['a', 'b']})
    """

    __slots__ = ()

    @classmethod
    def of(cls, rows: list[Any]) -> Self | None:
        """None if no field of these rows fits in an array."""
        kind = type(first := rows[0])
        if countOf(map(type, rows), kind) < len(rows):
            return None
        source: Any
        if kind is dict and set(map(type, first)) == {str} and len(set(map(tuple, rows))) == 1:
            columns = [_column([row[key] for row in rows]) for key in first]
            source = dict(zip(first, columns, strict=True))
        elif kind is tuple and len(set(map(len, rows))) == 1:
            columns = [_column(list(values)) for values in zip(*rows, strict=True)]
            source = tuple(columns)
        else:
            columns = [source := _column(rows)]
        return None if all(type(c) is list for c in columns) else cls(source, range(len(rows)))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.source, self.positions)


def _column(values: list[Any]) -> Any:
    """An array that gives the same values back, or else the list."""
    kind = type(first := values[0])
    if countOf(map(type, values), kind) < len(values):
        return values
    if kind is int or kind is float:
        with suppress(OverflowError):
            return array("q" if kind is int else "d", values)  # Its items are Python's numbers.
    elif issubclass(kind, np.generic) and first.dtype.kind in "biufc":
        return np.fromiter(values, kind, len(values))
    elif kind is np.ndarray and first.dtype.kind in "biufc" and first.dtype.isnative:
        is_small = first.ndim and first.nbytes < _LARGE_BYTES
        if is_small and countOf(map(_form, values), _form(first)) == len(values):
            return np.array(values)
    return values


def rows_of(batch: Any, *, keep_arrow: bool) -> Sequence[Any]:
    """The rows of a batch: dicts, for Arrow, or with `keep_arrow` record batches of one row."""
    if not is_arrow_batch(type(batch)):
        return unstack(batch)
    from aiodata.elements.arrow.values import ArrowColumns, ArrowSlices, blocks_of_table

    return joined(blocks_of_table(batch, ArrowSlices if keep_arrow else ArrowColumns) or [[]])


def slicer(batch: Any, *, keep_arrow: bool) -> tuple[int, Callable[[int, int], Sequence[Any]]]:
    """How many rows `rows_of` would give, and a function for a slice of them, in columns."""
    if is_arrow_batch(type(batch)) or not can_be_columns(batch):
        rows = rows_of(batch, keep_arrow=keep_arrow)
        return len(rows), lambda start, stop: rows[start:stop]
    return leading_length(batch), lambda start, stop: BatchColumns.copied(batch, range(start, stop))


def restack(rows: list[Any]) -> Any:
    """Like `stack`, for rows that were cut with `keep_arrow`."""
    if not all(map(is_arrow_batch, set(map(type, rows)))):
        return stack(rows)
    from aiodata.elements.arrow.tables import TableBuilder

    (batch,) = TableBuilder().table(rows, None).combine_chunks().to_batches()
    return batch
