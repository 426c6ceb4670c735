"""Questions about Arrow types, and whether an array is sound for its type."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

_NUMBERS: dict[int, np.dtype[Any]] = {
    pa.from_numpy_dtype(dtype).id: dtype for dtype in map(np.dtype, "?bBhHiIlLefd")
}
_LIST_MAKERS = {
    pa.ListType: pa.list_,
    pa.LargeListType: pa.large_list,
    pa.ListViewType: pa.list_view,
    pa.LargeListViewType: pa.large_list_view,
}
_LISTS = (*_LIST_MAKERS, pa.FixedSizeListType)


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


def plain_type(kind: pa.DataType) -> pa.DataType:
    return kind.value_type if isinstance(kind, pa.DictionaryType) else kind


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


def common_type(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    """The type for values of both, in which each is still the same kind of thing."""
    if first == second or pa.types.is_null(second):
        return first
    if pa.types.is_null(first):
        return second
    if isinstance(first, pa.DictionaryType) or isinstance(second, pa.DictionaryType):
        return common_type(plain_type(first), plain_type(second))
    if is_list(first) and is_list(second):
        large = isinstance(first, pa.LargeListType) or isinstance(second, pa.LargeListType)
        inner = common_type(first.value_type, second.value_type)
        return pa.large_list(inner) if large else pa.list_(inner)
    if isinstance(first, pa.StructType) and isinstance(second, pa.StructType):
        return pa.struct(common_fields(list(first), list(second)))
    if pa.types.is_timestamp(first) and pa.types.is_timestamp(second) and first.tz and second.tz:
        second = pa.timestamp(second.unit, first.tz)
    decimals = pa.types.is_decimal(first) or pa.types.is_decimal(second)
    if decimals:  # pyarrow leaves an integer one digit too few.
        widest = pa.decimal128(20)
        first, second = (widest if pa.types.is_integer(k) else k for k in (first, second))
    floats = pa.types.is_floating(first) or pa.types.is_floating(second)
    if is_text(first) == is_text(second) and not (decimals and floats):
        with suppress(pa.ArrowException):
            schemas = [pa.schema([("", first)]), pa.schema([("", second)])]
            return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    raise ValueError(f"it mixes {first} and {second}")


def common_fields(first: Sequence[pa.Field], second: Sequence[pa.Field]) -> list[pa.Field]:
    """The fields of both. One that either lacks may be null."""
    others = {field.name: field for field in second}
    fields = []
    for field in first:
        if (other := others.pop(field.name, None)) is None:
            fields.append(field.with_nullable(True))
            continue
        try:
            kind = common_type(field.type, other.type)
        except ValueError as error:
            raise ValueError(f"{field.name!r}: {error}") from None
        fields.append(field.with_type(kind).with_nullable(field.nullable or other.nullable))
    return fields + [field.with_nullable(True) for field in others.values()]


def column_types(schema: pa.Schema, columns: Sequence[str] | None) -> dict[str, pa.DataType]:
    """The types of a file's columns. One that is not among `columns` has none."""
    kinds = dict(zip(schema.names, schema.types, strict=True))
    if index := named_range_index(schema):
        kinds[index[0]] = pa.int64()
    return kinds | dict.fromkeys(kinds.keys() - (columns or kinds), pa.null())


def column_type(name: str, known: pa.DataType, kind: pa.DataType, path: str) -> pa.DataType:
    """That of a column of several files, the last of which is `path`.

    Each file's values keep their own type, so only a mixture that would pass unnoticed is refused.
    """
    zoned = [
        {bool(each.tz) for each in nested_types(whole) if pa.types.is_timestamp(each)}
        for whole in (known, kind)
    ]
    with suppress(ValueError):
        return common_type(known, kind)
    if all(zoned) and zoned[0] != zoned[1]:
        raise ValueError(
            f"{path}: column {name!r} is {kind}, but {known} in other files, and naive times "
            "cannot be compared with those in a zone. Read the two kinds apart and give the naive "
            "times their zone, or leave the column out with columns="
        )
    return known


def _range_indexes(schema: pa.Schema) -> list[dict[str, Any]]:
    """What pandas stores in place of an index of evenly spaced numbers."""
    if b'"range"' not in (schema.metadata or {}).get(b"pandas", b""):
        return []
    return [each for each in schema.pandas_metadata["index_columns"] if isinstance(each, dict)]


def named_range_index(schema: pa.Schema) -> tuple[str, range] | None:
    """One with a name was a column before `set_index`, and is data."""
    for index in _range_indexes(schema):
        if isinstance(index["name"], str) and index["name"] not in schema.names:
            return index["name"], range(index["start"], index["stop"], index["step"])
    return None


def without_range_index(schema: pa.Schema, stored_as: str | None = None) -> pa.Schema:
    """pandas would lay that range over any rows of the same number, also shuffled ones."""
    if not _range_indexes(schema):
        return schema
    frame = schema.pandas_metadata | {"index_columns": [stored_as] if stored_as else []}
    if stored_as:
        kinds = {"pandas_type": "int64", "numpy_type": "int64", "metadata": None}
        frame["columns"].append({"name": stored_as, "field_name": stored_as, **kinds})
    return schema.with_metadata({**schema.metadata, b"pandas": json.dumps(frame)})


def empty_batch(schema: pa.Schema) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays([pa.nulls(0, kind) for kind in schema.types], schema=schema)


def without_columns(rows: int) -> pa.RecordBatch:
    return pa.record_batch({"": pa.nulls(rows)}).select([])


def validated(batch: pa.RecordBatch) -> pa.RecordBatch:
    """For data that was read, since pyarrow trusts its offsets afterwards."""
    batch.validate()
    for array in batch.columns:
        validate(array)
    return batch


def validate(array: pa.Array) -> None:
    """Raises if the array's offsets or text are damaged.

    pyarrow's full check also refuses times that databases allow, such as 24:00:00.
    """
    kind = array.type
    if not any(time_dtype(each) is not None for each in nested_types(kind)):
        array.validate(full=True)
    elif is_list(kind) or isinstance(kind, pa.StructType | pa.MapType):
        array.view(_without_times(kind)).validate(full=True)
    else:
        array.validate(full=time_dtype(kind) is None)


def _without_times(kind: pa.DataType) -> pa.DataType:
    def inner(field: pa.Field) -> pa.Field:
        return field.with_type(_without_times(field.type))

    if time_dtype(kind) is not None:
        return pa.int32() if kind.bit_width == 32 else pa.int64()
    if isinstance(kind, pa.MapType):
        return pa.map_(inner(kind.key_field), inner(kind.item_field))
    if isinstance(kind, pa.StructType):
        return pa.struct(map(inner, kind))
    if isinstance(kind, pa.FixedSizeListType):
        return pa.list_(inner(kind.value_field), kind.list_size)
    make = _LIST_MAKERS.get(type(kind))
    return make(inner(kind.value_field)) if make else kind
