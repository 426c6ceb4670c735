"""Python values as an Arrow array, with none changed.

`pyarrow.array` takes its type from the first values and forces the others into it: a datetime after
a date loses its time. So values are converted by class, and only then brought to one type.
"""

import datetime
import decimal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from aiodata.elements.arrow.types import (
    common_type,
    is_list,
    is_text,
    number_dtype,
    plain_type,
    time_dtype,
)
from aiodata.elements.arrow.values import flat_view, list_parts, validity, values_of
from aiodata.elements.structure import is_tensor_type

Vector = NDArray[Any]

_SEQUENCES = (list, tuple, set, np.ndarray)
_PLAIN = frozenset({int, float, bool, str, bytes})
MISFITS = (ValueError, pa.ArrowException, OverflowError, TypeError)


def built(values: Sequence[Any], kind: pa.DataType | None) -> pa.Array:
    """The values in the type `kind`, or in the narrowest that holds all. Else one of `MISFITS`."""
    classes = set(map(type, values)) - {type(None)}
    if not classes:
        return pa.nulls(len(values), pa.null() if kind is None else kind)
    if isinstance(kind, pa.BaseExtensionType):
        stored = [_stored(value, kind) for value in values]
        return pa.ExtensionArray.from_storage(kind, built(stored, kind.storage_type))
    if isinstance(kind, pa.DictionaryType):
        return built(values, kind.value_type).dictionary_encode().cast(kind)
    if not classes <= _PLAIN:
        if any(issubclass(cls, np.ndarray) or is_tensor_type(cls) for cls in classes):
            values = list(map(_without_tensors, values))
            classes = set(map(type, values)) - {type(None)}
        if isinstance(kind, pa.MapType):
            return _maps(values, kind)
        if all(issubclass(cls, Mapping) for cls in classes):
            return _structs(values, kind)
        if isinstance(kind, pa.StructType):
            return pa.array(values, kind)  # Tuples, by position.
        if all(issubclass(cls, _SEQUENCES) and cls is not pa.MonthDayNano for cls in classes):
            return _lists(values, kind)
    return _leaves(values, classes, kind)


def _stored(value: Any, kind: pa.DataType) -> Any:
    """What an extension type stores of a value that it gave."""
    if isinstance(value, np.ndarray | list) and isinstance(kind, pa.FixedShapeTensorType):
        array = value if isinstance(value, np.ndarray) else np.array(value, object)
        if kind.permutation and array.ndim > 1:
            array = array.transpose(np.argsort(kind.permutation))
        return array.reshape(-1)
    return value.bytes if kind.extension_name == "arrow.uuid" and hasattr(value, "bytes") else value


def _without_tensors(value: Any) -> Any:
    if is_tensor_type(type(value)):
        value = value.detach().cpu().numpy()
    return value[()] if isinstance(value, np.ndarray) and not value.ndim else value


def _present(values: Sequence[Any]) -> NDArray[np.bool_]:
    return np.array([value is not None for value in values], np.bool_)


def _structs(values: Sequence[Any], kind: pa.DataType | None) -> pa.Array:
    names = list(dict.fromkeys(chain.from_iterable(filter(None, values))))
    if odd := [name for name in names if not isinstance(name, str)]:
        raise ValueError(f"the keys of a struct must be text, got {odd[0]!r}; a map takes others")
    if kind is not None and not isinstance(kind, pa.StructType):
        raise ValueError(f"{kind} cannot hold a dict")
    known = dict.fromkeys(names) if kind is None else {field.name: field.type for field in kind}
    if lost := [name for name in names if name not in known]:
        raise ValueError(f"its type lacks the keys {lost}")
    if not known:
        return pa.array([None if value is None else {} for value in values], pa.struct([]))
    arrays = [
        built([None if value is None else value.get(name) for value in values], inner)
        for name, inner in known.items()
    ]
    present = _present(values)
    mask = pa.array(~present)
    if kind is None:
        return pa.StructArray.from_arrays(arrays, names, mask=mask)
    for at, field in enumerate(kind):
        if not field.nullable and arrays[at].null_count:
            if (present & ~(valid := validity(arrays[at]))).any():
                raise ValueError(f"its field {field.name!r} may not be null")
            # It needs some value also where its struct is null.
            arrays[at] = arrays[at].take(np.where(valid, np.arange(len(valid)), valid.argmax()))
    return pa.StructArray.from_arrays(arrays, fields=list(kind), mask=mask)


def _maps(values: Sequence[Any], kind: pa.MapType) -> pa.Array:
    pairs = [list(value.items()) if isinstance(value, Mapping) else value for value in values]
    entries = list(chain.from_iterable(each for each in pairs if each is not None))
    entries = [(e["key"], e["value"]) if isinstance(e, Mapping) else e for e in entries]
    keys = built([key for key, _ in entries], kind.key_type)
    if keys.null_count:
        raise ValueError("the key of a map may not be null")
    items = built([item for _, item in entries], kind.item_type)
    fields = [kind.key_field, kind.item_field]
    return _of_lengths(kind, pa.StructArray.from_arrays([keys, items], fields=fields), pairs)


def _lists(values: Sequence[Any], kind: pa.DataType | None) -> pa.Array:
    if kind is not None and not is_list(kind):
        raise ValueError(f"{kind} cannot hold a list")
    inner = None if kind is None else kind.value_type
    present = [value for value in values if value is not None]
    if isinstance(kind, pa.FixedSizeListType):  # A null has items too.
        if odd := set(map(len, present)) - {kind.list_size}:
            raise ValueError(f"{kind} cannot hold a list of {odd.pop()}")
        present = [present[0] if value is None else value for value in values]
    if all(type(value) is np.ndarray and value.ndim == 1 for value in present) and (
        len(dtypes := {value.dtype for value in present}) == 1 and dtypes.pop().kind in "biufmM"
    ):
        items = converted(from_numpy(np.concatenate(present), inner), inner)
    else:
        items = built(list(chain.from_iterable(present)), inner)
    return _of_lengths(pa.list_(items.type) if kind is None else kind, items, values)


def _of_lengths(kind: pa.DataType, items: pa.Array, lists: Sequence[Any]) -> pa.Array:
    lengths = np.array([0 if each is None else len(each) for each in lists], np.int64)
    stops = lengths.cumsum()
    return rebuilt_lists(kind, items, stops - lengths, stops, _present(lists))


def rebuilt_lists(
    kind: pa.DataType, items: pa.Array, starts: Vector, stops: Vector, valid: Vector
) -> pa.Array:
    """The reverse of `list_parts`."""
    large = isinstance(kind, pa.LargeListType | pa.LargeListViewType)
    if len(items) >= 2**31 and not large:
        raise ValueError(f"{len(items):,} items are too many for {kind}")
    if isinstance(kind, pa.FixedSizeListType):
        numbers = []
    elif isinstance(kind, pa.ListViewType | pa.LargeListViewType):
        numbers = [starts, stops - starts]
    else:
        numbers = [np.concatenate([[0], stops])]
    buffers = [pa.py_buffer(each.astype(np.int64 if large else np.int32)) for each in numbers]
    bitmap = None if valid.all() else pa.py_buffer(np.packbits(valid, bitorder="little"))
    return pa.Array.from_buffers(kind, len(valid), [bitmap, *buffers], children=[items])


def _leaves(values: Sequence[Any], classes: set[type], kind: pa.DataType | None) -> pa.Array:
    if len(classes) == 1 and classes <= _PLAIN:
        return converted(_alike(values, classes.pop(), kind), kind)
    groups: dict[object, list[int]] = {}
    for position, value in enumerate(values):
        if value is not None:
            groups.setdefault(_group(value), []).append(position)
    arrays = [
        _alike([values[at] for at in group], type(values[group[0]]), kind)
        for group in groups.values()
    ]
    if kind is None:
        kind = reduce(common_type, (array.type for array in arrays))
    whole = pa.concat_arrays([*(converted(array, kind) for array in arrays), pa.nulls(1, kind)])
    places = np.full(len(values), len(whole) - 1)
    places[list(chain.from_iterable(groups.values()))] = np.arange(len(whole) - 1)
    return whole.take(places)


def _group(value: Any) -> object:
    """Values of one group share an Arrow type."""
    if isinstance(value, np.generic):
        return value.dtype if value.dtype.kind in "mM" else type(value)
    if isinstance(value, datetime.datetime):
        return type(value), value.tzinfo is None, _has_nanoseconds(value)
    if isinstance(value, datetime.time) and value.tzinfo is not None:
        raise ValueError(f"Arrow has no time of day with a zone, as {value} has")
    return type(value), isinstance(value, datetime.timedelta) and _has_nanoseconds(value)


def _has_nanoseconds(value: Any) -> bool:
    """Only pandas' subclasses can."""
    name = "nanosecond" if isinstance(value, datetime.datetime) else "nanoseconds"
    return getattr(value, name, 0) > 0


def _alike(values: Sequence[Any], cls: type, kind: pa.DataType | None) -> pa.Array:
    """Values of one group, in their own type or already in `kind`."""
    if issubclass(cls, np.generic) and not issubclass(cls, str | bytes):
        return from_numpy(np.array(values), kind)
    if issubclass(cls, datetime.datetime | datetime.timedelta) and _has_nanoseconds(values[0]):
        own = pa.array(values[:1]).type
        fine = pa.timestamp("ns", own.tz) if pa.types.is_timestamp(own) else pa.duration("ns")
        return pa.array(values, fine)
    if issubclass(cls, datetime.timedelta) and kind is not None and pa.types.is_duration(kind):
        step = {"s": 10**6, "ms": 10**3}.get(kind.unit, 1)
        if not any(value.microseconds % step for value in values):
            return pa.array(values, kind)  # Microseconds would overflow on the longest.
    if cls in (decimal.Decimal, int) and kind is not None and pa.types.is_decimal(kind):
        return pa.array(values, kind)
    if issubclass(cls, (*_SEQUENCES, Mapping)) and cls is not pa.MonthDayNano:
        return built(values, kind)
    if cls is not int:
        return pa.array(values)
    try:
        return pa.array(values, pa.int64())
    except OverflowError:
        if kind is None:
            raise ValueError(f"{max(filter(None, values), key=abs)} does not fit int64") from None
        return pa.array(values, kind)


def from_numpy(flat: Vector, kind: pa.DataType | None = None) -> pa.Array:
    """A vector in its own type, or already in `kind` if that is a time of the same unit."""
    if flat.dtype.kind not in "mM":
        return pa.array(flat.astype(flat.dtype.newbyteorder("="), copy=False))
    if kind is None or time_dtype(kind) != flat.dtype:
        if flat.dtype != "M8[D]":
            return pa.array(flat)
        kind = pa.date32()
    ticks = pa.array(flat.view(np.int64), mask=np.isnat(flat))
    return ticks.cast(pa.int32() if kind.bit_width == 32 else pa.int64()).view(kind)


def converted(array: pa.Array, kind: pa.DataType | None) -> pa.Array:
    """The array in another type. It may round a float to a shorter one, and changes no more."""
    own = array.type
    if kind is None or own == kind:
        return array
    if array.null_count == len(array):
        return pa.nulls(len(array), kind)
    if is_list(own) and type(kind) is type(own) and not isinstance(own, pa.FixedSizeListType):
        items, starts, stops = list_parts(array)
        items = converted(items, kind.value_type)
        return rebuilt_lists(kind, items, starts, stops, validity(array))
    if own.num_fields or isinstance(own, pa.DictionaryType):
        return built(values_of(array, False), kind)  # A cast would drop the keys that kind lacks.
    if kind.num_fields:
        raise ValueError(f"{kind} cannot hold {own}")
    if pa.types.is_integer(own) and pa.types.is_floating(kind):
        result = array.cast(pa.float64(), safe=False).cast(kind)
    else:
        try:
            result = array.cast(kind)
        except pa.ArrowNotImplementedError:
            return pa.array(array.to_pylist(), kind)
    _check_unchanged(array, result)
    return result


def _check_unchanged(array: pa.Array, result: pa.Array) -> None:
    """A safe cast still turns 2 into True, 1e300 into infinity and noon into a date."""
    own, kind = array.type, result.type
    if number_dtype(own) is not None and number_dtype(kind) is not None:
        if pa.types.is_integer(kind):
            return
        before, after = values_of(array.drop_null(), False), values_of(result.drop_null(), False)
        if pa.types.is_floating(own) and pa.types.is_floating(kind):
            changed = [before[at] for at in np.flatnonzero(np.isinf(before) != np.isinf(after))]
        else:
            changed = [old for old, new in zip(before, after, strict=True) if old != new]
        if changed:
            raise ValueError(f"{changed[0]} would change as {kind}")
    elif pa.types.is_timestamp(own) and (
        pa.types.is_time(kind) or (pa.types.is_date(kind) and not result.cast(own).equals(array))
    ):
        raise ValueError(f"{kind} would keep only a part of {own}")


@dataclass(frozen=True)
class Filler:
    """Fills a column, and the lists and structs in it, with `value` where that is of their kind.

    With `numpy`, other null floats become NaN, and other null numbers are a `ValueError`.
    """

    value: Any
    numpy: bool
    named: bool  # The user chose the value for this very column.

    def filled(self, array: pa.Array, shown: Any = True) -> pa.Array:
        """`shown` masks the slots that no null list or struct hides."""
        kind = array.type
        if not len(array) or (self.value is None and not self.numpy):
            return array
        if isinstance(kind, pa.BaseExtensionType):
            storage = array.storage
            filled = self.filled(storage, shown)
            return array if filled is storage else pa.ExtensionArray.from_storage(kind, filled)
        if is_list(kind):
            return self._lists(array, shown)
        if isinstance(kind, pa.StructType):
            return self._structs(array, shown)
        if self.numpy and time_dtype(kind) is not None:
            times = np.asarray(flat_view(array, True))
            if np.isnat(times).sum() > array.null_count:  # The lowest 64-bit time is NumPy's null.
                array = from_numpy(times, kind)
        if not array.null_count or kind.num_fields or not (shown & ~validity(array)).any():
            return array
        return self._leaves(array)

    def _lists(self, array: pa.Array, shown: Any) -> pa.Array:
        if self.named and isinstance(self.value, list):
            return self._leaves(array) if array.null_count else array
        items, starts, stops = list_parts(array)
        if not items.null_count and number_dtype(items.type) is not None:
            return array
        visible = shown & validity(array)
        edges = np.bincount(starts[visible], minlength=len(items) + 1)
        edges -= np.bincount(stops[visible], minlength=len(items) + 1)
        filled = self.filled(items, edges.cumsum()[:-1] > 0)
        if filled is items:
            return array
        return rebuilt_lists(array.type, filled, starts, stops, validity(array))

    def _structs(self, array: pa.Array, shown: Any) -> pa.Array:
        valid = validity(array)
        fields = [array.field(index) for index in range(array.type.num_fields)]
        filled = [self.filled(field, shown & valid) for field in fields]
        if all(new is old for new, old in zip(filled, fields, strict=True)):
            return array
        return pa.StructArray.from_arrays(filled, fields=list(array.type), mask=pa.array(~valid))

    def _leaves(self, array: pa.Array) -> pa.Array:
        kind, value = array.type, self.value
        dtype = number_dtype(plain := plain_type(kind))
        is_number = isinstance(value, int | float)
        suits = is_number if dtype is not None else isinstance(value, str) and is_text(plain)
        if value is None or pa.types.is_null(kind) or not (suits or self.named):
            if dtype is None or not self.numpy:
                return array
            if dtype.kind != "f":
                raise ValueError(
                    f"holds a null, which {dtype} cannot; pass fill_null=, such as 0 or a dict "
                    'with a value for each column, or use values="python"'
                )
            value = np.nan
        try:
            filling = built([value], plain)
        except MISFITS as error:
            problem = f"holds a null, and cannot take fill_null={value!r}: {error}"
            raise ValueError(problem) from None
        if plain != kind:
            return array.dictionary_decode().fill_null(filling[0]).dictionary_encode().cast(kind)
        if is_list(kind) or dtype is not None:  # Not every pyarrow fills these itself.
            places = np.where(validity(array), np.arange(len(array)), len(array))
            return pa.concat_arrays([array, filling]).take(places)
        return array.fill_null(filling[0])
