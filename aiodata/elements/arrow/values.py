"""Arrow data as Python objects, NumPy values or a block of columns, with no value changed."""

from collections.abc import Collection, Iterable, Sequence
from itertools import repeat
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from aiodata.elements.arrow.types import (
    has_dtype,
    is_list,
    nested_types,
    number_dtype,
    repeated_names,
    time_dtype,
)
from aiodata.elements.columns import Columns, Positions, as_array, as_index, is_run
from aiodata.elements.stacking import stack
from aiodata.elements.structure import FieldPath

_NOT_A_TIME = -(2**63)
_TICKS_A_DAY = {"s": 86_400, "ms": 86_400 * 10**3, "us": 86_400 * 10**6, "ns": 86_400 * 10**9}


def values_of(array: pa.Array, numpy: bool, *, take_over: bool = False) -> list[Any]:
    """One value for each row. With `numpy`, a list of numbers is a view of one new array.

    With `take_over` it may be a view of `array`'s own memory, which nothing else must use.
    """
    kind = array.type
    if (flat := flat_view(array, numpy)) is not None:
        return list(flat) if numpy else flat.tolist()
    if is_list(kind):
        items, starts, stops = list_parts(array)
        flat = flat_view(items, numpy) if numpy else None
        if flat is not None and not (take_over and flat.flags.writeable):
            flat = flat.copy()
        inner = values_of(items, numpy) if flat is None else flat
        bounds = map(slice, starts.tolist(), stops.tolist())
        return _with_nulls(list(map(inner.__getitem__, bounds)), array)
    if isinstance(kind, pa.StructType):
        fields = [values_of(array.field(index), numpy) for index in range(kind.num_fields)]
        return _with_nulls(dicts([field.name for field in kind], fields, len(array)), array)
    if isinstance(kind, pa.FixedShapeTensorType):
        return [_tensor(row, kind) for row in values_of(array.storage, numpy)]
    if numpy and isinstance(kind, pa.BaseExtensionType) and is_list(kind.storage_type):
        return values_of(array.storage, numpy)  # Such as Hugging Face's Array2D.
    if isinstance(kind, pa.DictionaryType) and numpy and has_dtype(kind.value_type):
        return values_of(array.dictionary_decode(), numpy)
    if any(time_dtype(each) is not None for each in nested_types(kind)):
        return list(map(_value, array))
    return array.to_pylist()  # type: ignore[no-any-return]


def _tensor(flat: Any, kind: pa.FixedShapeTensorType) -> Any:
    """The stored values in their shape, as an array or as lists in lists."""
    if flat is None:
        return None
    is_array = isinstance(flat, np.ndarray)
    stored = (flat if is_array else np.fromiter(flat, object, len(flat))).reshape(kind.shape)
    shaped = stored.transpose(kind.permutation) if kind.permutation else stored
    return shaped if is_array else shaped.tolist()


def dicts(names: Sequence[str], columns: Sequence[Sequence[Any]], count: int) -> list[Any]:
    records: Iterable[Any] = zip(*columns, strict=True) if columns else repeat((), count)
    return list(map(dict, map(zip, repeat(names), records)))


def stacked_values(array: pa.Array, numpy: bool, path: FieldPath) -> Any:
    """What `stack` makes of `values_of(array, numpy)`."""
    if (dense := _dense(array, numpy)) is not None:
        return dense
    if isinstance(array.type, pa.StructType) and not array.null_count:
        return {
            field.name: stacked_values(array.field(index), numpy, (*path, field.name))
            for index, field in enumerate(array.type)
        }
    return stack(values_of(array, numpy), path)


def stacked_numbers(flat: NDArray[Any], numpy: bool, copy: bool = True) -> NDArray[Any] | None:
    """An array of the dtype that stacking gives. None if Python's integers would not fit."""
    kind = flat.dtype.kind
    if numpy or kind == "b":
        return flat.copy() if copy else flat
    if kind == "u" and flat.itemsize == 8 and flat.max() >= 2**63:
        return None
    return flat.astype(np.float64 if kind == "f" else np.int64, copy=copy)


def _dense(array: pa.Array, numpy: bool) -> NDArray[Any] | None:
    """Numbers, or equally long lists of them, as one array."""
    if (flat := flat_view(array, numpy)) is not None:
        return stacked_numbers(flat, numpy)
    if not is_list(array.type) or array.null_count:
        return None
    items, starts, stops = list_parts(array)
    length = int(stops[0] - starts[0])
    if not length or (stops - starts != length).any() or (starts[1:] != stops[:-1]).any():
        return None
    dense = _dense(items, numpy)
    return None if dense is None else dense.reshape((len(array), length, *dense.shape[1:]))


def flat_view(array: pa.Array, numpy: bool) -> NDArray[Any] | None:
    """The numbers, and with `numpy` the times, of an array that has one for every row.

    With `numpy`, the reader has filled or refused every null number that a row can show.
    """
    kind = array.type
    if (dtype := number_dtype(kind)) is not None:
        if array.null_count and not numpy:
            return None
        return _bits(array, 1) if dtype.kind == "b" else _buffer(array, dtype)
    if not numpy or (dtype := time_dtype(kind)) is None:
        return None
    ticks = _buffer(array, np.dtype(f"i{kind.byte_width}")).astype(np.int64, copy=False)
    if array.null_count:
        ticks = np.where(_bits(array, 0), ticks, _NOT_A_TIME)
    return ticks.view(dtype)


def list_parts(array: pa.Array) -> tuple[pa.Array, NDArray[Any], NDArray[Any]]:
    """The items that the lists use, and where among them each list starts and stops."""
    kind, count = array.type, len(array)
    if isinstance(kind, pa.FixedSizeListType):
        starts = np.arange(array.offset, array.offset + count) * kind.list_size
        stops = starts + kind.list_size
    elif not count:
        starts = stops = np.empty(0, np.int32)
    else:
        offsets = array.offsets
        dtype = np.dtype(f"i{offsets.type.byte_width}")
        starts = _buffer(offsets, dtype)
        if len(starts) == count:  # A list view has sizes instead of a last offset.
            stops = starts + _buffer(array.sizes, dtype)
        else:
            starts, stops = starts[:-1], starts[1:]
    first, last = (int(starts.min()), int(stops.max())) if count else (0, 0)
    return array.values.slice(first, last - first), starts - first, stops - first


def validity(array: pa.Array) -> NDArray[np.bool_]:
    """Which values are not null."""
    if not array.null_count or array.buffers()[0] is None:
        return np.full(len(array), not array.null_count)
    return _bits(array, 0)


def _buffer(array: pa.Array, dtype: np.dtype[Any]) -> NDArray[Any]:
    if not len(array):
        return np.empty(0, dtype)
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def _bits(array: pa.Array, buffer: int) -> NDArray[np.bool_]:
    if not len(array):
        return np.empty(0, np.bool_)
    byte, bit = divmod(array.offset, 8)
    packed = np.frombuffer(array.buffers()[buffer], np.uint8, (bit + len(array) + 7) // 8, byte)
    return np.unpackbits(packed, bitorder="little")[bit : bit + len(array)].view(np.bool_)


def _with_nulls(values: list[Any], array: pa.Array) -> list[Any]:
    if array.null_count:
        for position in np.flatnonzero(~_bits(array, 0)).tolist():
            values[position] = None
    return values


def _value(scalar: pa.Scalar) -> Any:
    """Like `as_py`, which fails on some times and cuts others."""
    kind = scalar.type
    if not scalar.is_valid:
        return None
    if (dtype := time_dtype(kind)) is not None:
        return _time(scalar, dtype)
    if isinstance(kind, pa.MapType):
        keys, items = (values_of(scalar.values.field(index), False) for index in (0, 1))
        return list(zip(keys, items, strict=True))
    if is_list(kind):
        return values_of(scalar.values, False)
    if isinstance(kind, pa.StructType):
        return {field.name: _value(scalar[index]) for index, field in enumerate(kind)}
    if isinstance(kind, pa.DictionaryType | pa.UnionType | pa.RunEndEncodedType):
        return _value(scalar.value)
    return scalar.as_py()


def _time(scalar: pa.Scalar, dtype: np.dtype[Any]) -> Any:
    """An object of `datetime`, or a NumPy value where none can hold the time."""
    kind, ticks = scalar.type, scalar.value
    if ticks == _NOT_A_TIME:  # NumPy and pandas would take it for a null.
        return ticks
    if not pa.types.is_time(kind) or (
        0 <= ticks < _TICKS_A_DAY[kind.unit] and not (kind.unit == "ns" and ticks % 1000)
    ):
        try:
            return scalar.as_py()
        except (OverflowError, ValueError, LookupError):  # Also nanoseconds, without pandas.
            pass
    return np.int64(ticks).view(dtype)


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
