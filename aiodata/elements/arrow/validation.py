"""Checks Arrow data that was read, since pyarrow trusts its offsets afterwards."""

import pyarrow as pa

from aiodata.elements.arrow.types import is_list, nested_types, time_dtype

_LISTS = {
    pa.ListType: pa.list_,
    pa.LargeListType: pa.large_list,
    pa.ListViewType: pa.list_view,
    pa.LargeListViewType: pa.large_list_view,
}


def validated(batch: pa.RecordBatch) -> pa.RecordBatch:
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
    return _LISTS[type(kind)](inner(kind.value_field)) if type(kind) in _LISTS else kind
