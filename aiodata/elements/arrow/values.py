"""The values of an Arrow array as Python objects or NumPy values, with none changed."""

from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from aiodata.elements.arrow.types import has_dtype, is_list, nested_types, number_dtype, time_dtype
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
