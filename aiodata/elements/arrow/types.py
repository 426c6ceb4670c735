"""Questions about Arrow types."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

_NUMBERS: dict[int, np.dtype[Any]] = {
    pa.from_numpy_dtype(dtype).id: dtype for dtype in map(np.dtype, "?bBhHiIlLefd")
}
_LISTS = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)


def number_dtype(kind: pa.DataType) -> np.dtype[Any] | None:
    """The dtype of a boolean, an integer or a float."""
    return _NUMBERS.get(kind.id)


def time_dtype(kind: pa.DataType) -> np.dtype[Any] | None:
    """The dtype of a date, a timestamp, a duration, or a time of day as the time since midnight."""
    if pa.types.is_date(kind):
        return np.dtype("M8[D]" if kind.bit_width == 32 else "M8[ms]")
    if pa.types.is_timestamp(kind):
        return np.dtype(f"M8[{kind.unit}]")
    if pa.types.is_time(kind) or pa.types.is_duration(kind):
        return np.dtype(f"m8[{kind.unit}]")
    return None


def is_list(kind: pa.DataType) -> bool:
    """Whether it is any kind of list other than a map."""
    return isinstance(kind, _LISTS) and not isinstance(kind, pa.MapType)


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def nested_types(kind: pa.DataType) -> Iterator[pa.DataType]:
    """The type, and every type inside it."""
    yield kind
    if isinstance(kind, pa.BaseExtensionType):
        yield from nested_types(kind.storage_type)
    elif isinstance(kind, pa.DictionaryType):
        yield from nested_types(kind.value_type)
    else:
        for index in range(kind.num_fields):
            yield from nested_types(kind.field(index).type)


def repeated_names(kind: pa.DataType) -> list[str]:
    """The names that several fields of one struct have, so that no dict can hold them."""
    structs = ([f.name for f in each] for each in nested_types(kind) if pa.types.is_struct(each))
    return sorted({name for names in structs for name in names if names.count(name) > 1})


def has_dtype(kind: pa.DataType) -> bool:
    """Whether it is a number or a time, and so of a fixed width."""
    return number_dtype(kind) is not None or time_dtype(kind) is not None
