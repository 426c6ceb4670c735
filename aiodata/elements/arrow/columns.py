"""The rows of an Arrow record batch, as a block of columns."""

from collections.abc import Collection, Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa

from aiodata.elements.arrow.types import repeated_names
from aiodata.elements.arrow.values import (
    dicts,
    flat_view,
    stacked_numbers,
    stacked_values,
    values_of,
)
from aiodata.elements.columns.block import Columns, Positions, as_array, as_index, is_run

_INFERRED = (pa.int64(), pa.float64(), pa.string(), pa.bool_())
_MOST_ROWS_KEPT = 8  # for each row of a view, which keeps its whole column alive


class _Batch:
    """What all slices of one batch share. Asking pyarrow again for each would cost more than a
    small slice's values."""

    def __init__(self, batch: pa.RecordBatch, numpy: bool, typed: bool) -> None:
        self.batch = batch
        self.typed = typed
        self.numpy = numpy
        self.names: list[str] = batch.schema.names
        self.arrays: list[pa.Array] = batch.columns
        self.flat = [flat_view(array, numpy) for array in self.arrays]


class ArrowColumns(Columns[_Batch]):
    """A dict for each row of `batch`. A format gives one as the `records` of a `Block`.

    With `numpy`, numbers and times keep their dtypes. `typed` says that the Arrow types belong to
    the data, and are not just a way to hold Python's values, so that a writer must keep them.

    >>> block = ArrowColumns(pa.record_batch({"n": [1, 2, 3], "text": ["a", "b", None]}))
    >>> list(block[1:])
    [{'n': 2, 'text': 'b'}, {'n': 3, 'text': None}]
    >>> block[:2].stacked()
    {'n': array([1, 2]), 'text': ['a', 'b']}
    """

    __slots__ = ()

    def __init__(self, batch: pa.RecordBatch, *, numpy: bool = False, typed: bool = False) -> None:
        super().__init__(_Batch(batch, numpy, typed), range(batch.num_rows))

    def into_rows(self) -> list[Any]:
        return self.rows(take_over=True)

    def rows(self, *, take_over: bool = False) -> list[Any]:
        source, index = self.source, as_index(self.positions)
        columns = [
            values_of(_chosen(array, self.positions), source.numpy, take_over=take_over)
            if flat is None
            else (list(flat[index]) if source.numpy else flat[index].tolist())
            for array, flat in zip(source.arrays, source.flat, strict=True)
        ]
        return dicts(source.names, columns, len(self))

    def _may_share_columns(self) -> bool:
        return False

    def stacked(self) -> dict[str, Any]:
        source, index, shares = self.source, as_index(self.positions), self._may_share_columns()
        batch = {}
        for name, array, flat in zip(source.names, source.arrays, source.flat, strict=True):
            column = None
            if flat is not None:
                copy = not (shares and flat.flags.writeable)
                column = stacked_numbers(flat[index], source.numpy, copy)
            if column is None:
                column = stacked_values(_chosen(array, self.positions), source.numpy, (name,))
            batch[name] = column
        return batch

    def named_columns(self) -> dict[str, Any]:
        columns = dict(zip(self.source.names, self.record_batch().columns, strict=True))
        if self.source.typed:
            return columns
        return {  # Each must get the type that its values would.
            name: array
            if array.type in _INFERRED and array.null_count < len(array)
            else values_of(array, False)
            for name, array in columns.items()
        }

    def record_batch(self) -> pa.RecordBatch:
        batch, positions = self.source.batch, self.positions
        if not batch.num_columns:
            return batch.slice(0, len(self))
        if is_run(positions):
            return batch.slice(positions.start, len(self))
        try:
            return batch.take(_indices(positions))
        except pa.ArrowNotImplementedError:
            arrays = [_chosen(array, positions) for array in self.source.arrays]
            return pa.RecordBatch.from_arrays(arrays, schema=batch.schema)

    def compact(self) -> Self:
        if len(self) == self.source.batch.num_rows:
            return self
        batch = self.at(as_array(self.positions)).record_batch()
        return type(self)(batch, numpy=self.source.numpy, typed=self.source.typed)

    def row_bytes(self) -> float:
        batch = self.source.batch
        return float(batch.nbytes / max(batch.num_rows, 1))

    def width(self) -> int:
        return len(self.source.names)

    def without_numbers(self, keep: Collection[str]) -> Self:
        source = self.source
        kept = [n for n, flat in enumerate(source.flat) if flat is None or source.names[n] in keep]
        return type(self)(source.batch.select(kept), numpy=source.numpy).at(self.positions)

    @classmethod
    def merge(cls, blocks: Sequence[Self]) -> Self | None:
        first = blocks[0].source
        for block in blocks:
            if block.source.numpy != first.numpy or block.source.batch.schema != first.batch.schema:
                return None
        try:
            table = pa.Table.from_batches([block.record_batch() for block in blocks])
            batches = table.combine_chunks().to_batches()
        except pa.ArrowException:  # More than 2 GiB in a column, or too many keys for a dictionary.
            return None
        return cls(batches[0], numpy=first.numpy, typed=first.typed) if len(batches) == 1 else None


class DecodedColumns(ArrowColumns):
    """Nothing else has its record batch, and each row goes on once. So a large run of a column
    that already has its final dtype needs no copy."""

    __slots__ = ()

    def _may_share_columns(self) -> bool:
        return is_run(self.positions) and _MOST_ROWS_KEPT * len(self) >= self.source.batch.num_rows


class ArrowSlices(ArrowColumns):
    """Each row is a record batch itself, so that rows can be joined again with their types."""

    __slots__ = ()

    def rows(self, *, take_over: bool = False) -> list[Any]:
        return [self.source.batch.slice(at, 1) for at in as_array(self.positions).tolist()]

    def stacked(self) -> Any:
        return self.record_batch()


def blocks_of_table(
    table: pa.Table | pa.RecordBatch, kind: type[ArrowColumns] = ArrowColumns
) -> list[ArrowColumns]:
    if repeated := repeated_names(pa.struct(table.schema)):
        raise ValueError(f"several of the table's columns or fields are called {repeated}")
    batches = table.to_batches() if isinstance(table, pa.Table) else [table]
    return [kind(batch, typed=True) for batch in batches if batch.num_rows]


def _indices(positions: Positions) -> pa.Array:
    """Not `pa.array`, whose first call imports pandas."""
    numbers = np.ascontiguousarray(as_array(positions), np.int64)
    return pa.Array.from_buffers(pa.int64(), len(numbers), [None, pa.py_buffer(numbers)])


def _chosen(array: pa.Array, positions: Positions) -> pa.Array:
    if is_run(positions) or len(positions) < 2:
        return array.slice(int(positions[0]) if len(positions) else 0, len(positions))
    try:
        return array.take(_indices(positions))
    except pa.ArrowNotImplementedError:  # String views and run-end encoding.
        return pa.concat_arrays([array.slice(at, 1) for at in as_array(positions).tolist()])
