"""Rows as Arrow record batches, with the types that they had in their file."""

from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from aiodata.elements.arrow.building import MISFITS, built, converted, from_numpy, rebuilt_lists
from aiodata.elements.arrow.types import (
    common_fields,
    common_type,
    empty_batch,
    is_list,
    is_text,
    nested_types,
    plain_type,
    without_columns,
    without_range_index,
)
from aiodata.elements.arrow.values import ArrowColumns, list_parts, values_of
from aiodata.elements.columns import Columns

_MOST_CATEGORIES = 1 << 15
_NO_FIELDS = pa.schema([])


def common_template(templates: Sequence[pa.RecordBatch]) -> pa.RecordBatch | None:
    """A template for the rows of all these files, or None if no schema holds them."""
    first = templates[0]
    if all(template.schema == first.schema for template in templates):
        return first
    try:
        return empty_batch(pa.schema(reduce(common_fields, (list(t.schema) for t in templates))))
    except ValueError:
        return None


class TableBuilder:
    """Types come from the user's `schema`, else from the `template` of the rows' files, else
    from the values. Rows must fit the schema, whereas a column outgrows its template."""

    def __init__(self, schema: pa.Schema | None = None, advice: str = "") -> None:
        self._schema = schema
        self._advice = advice
        self.template: pa.RecordBatch | None = None

    def adopt(self, table: pa.Table | pa.RecordBatch) -> None:
        """Takes the template from the first Arrow data that is met, if there is none yet."""
        if self.template is None:
            batches = table.to_batches() if isinstance(table, pa.Table) else [table]
            first = batches[0].slice(0, 0) if batches else empty_batch(table.schema)
            metadata = without_range_index(first.schema).metadata
            self.template = first.replace_schema_metadata(metadata)

    def _known(self) -> pa.Schema:
        if self._schema is not None:
            return self._schema
        return _NO_FIELDS if self.template is None else self.template.schema

    def batch(self, rows: Sequence[Any]) -> pa.RecordBatch:
        """From mappings, or from a block that `holds_dicts`."""
        if isinstance(rows, ArrowColumns) and rows.source.typed:
            batch = rows.record_batch()
            self.adopt(batch)
            if batch.schema == (known := self._known()):
                return batch.replace_schema_metadata(known.metadata)
        columns = rows.named_columns() if isinstance(rows, Columns) else _transposed(rows)
        known = self._known()
        names = dict.fromkeys(known.names)
        for name in columns:
            if not isinstance(name, str):
                raise ValueError(f"a row's keys must be column names, got {name!r}")
            if name not in names and self._schema is not None:
                raise ValueError(f"a row has the key {name!r}, which schema= lacks")
        if not (names := names | columns):
            return without_columns(len(rows))
        nulls = pa.nulls(len(rows))
        made = [self.column(name, columns.get(name, nulls)) for name in names]
        fields, arrays = zip(*made, strict=True)
        return pa.RecordBatch.from_arrays(list(arrays), schema=pa.schema(fields, known.metadata))

    def column(self, name: str, values: Any) -> tuple[pa.Field, pa.Array]:
        known = self._known()
        field = known.field(at) if (at := known.get_field_index(name)) >= 0 else None
        try:
            if field is not None and self._schema is not None:
                array = _array(values, field.type)
                if array.null_count and not field.nullable:
                    raise ValueError("it may not be null")
            elif field is None or (array := self._as_stored(values, field)) is None:
                array = _array(values, None)
        except ValueError as error:
            raise ValueError(f"column {name!r}: {error}{self._advice}") from None
        if field is None:
            return pa.field(name, array.type), array
        is_nullable = field.nullable or array.null_count > 0
        return field.with_type(array.type).with_nullable(is_nullable), array

    def _as_stored(self, values: Any, field: pa.Field) -> pa.Array | None:
        """The values in the template's type. None if one of them is not of that type."""
        assert self.template is not None
        if isinstance(values, pa.Array) and values.type == field.type:
            return values
        if _is_text(values) not in (None, is_text(_decoded(field.type))):
            return None  # A cast would parse or print them.
        try:
            if isinstance(values, pa.Array):  # A cast would also take a naive time for UTC.
                common_type(_decoded(values.type), _decoded(field.type))
            if isinstance(field.type, pa.DictionaryType):
                plain = _array(values, field.type.value_type)
                return _in_categories(plain, self.template.column(field.name))
            array = _array(values, field.type)
        except (ValueError, pa.ArrowException):
            return None
        return None if _was_rounded(values, array) else array

    def table(self, batches: Sequence[pa.RecordBatch], fixed: pa.Schema | None) -> pa.Table:
        """The batches in one schema, which must be `fixed` if that is given."""
        schemas = [batch.schema for batch in batches]
        if not schemas:
            return pa.Table.from_batches([], self._known() if fixed is None else fixed)
        schema = schemas[0] if fixed is None else fixed
        try:
            for other in schemas:
                if other != schema:
                    schema = pa.schema(common_fields(list(schema), list(other)), schema.metadata)
            if fixed is not None and schema != fixed:
                changed = [f"{f.name}: {f.type}" for f in schema if f not in list(fixed)]
                raise ValueError(f"later rows need {changed}, unlike the first ones")
            convert = TableBuilder(schema).batch
            alike = [
                b if b.schema == schema else convert(ArrowColumns(b, typed=True)) for b in batches
            ]
            return pa.Table.from_batches(alike, schema)
        except (ValueError, pa.ArrowException) as error:
            raise ValueError(f"the rows do not share their types ({error}){self._advice}") from None


def _transposed(rows: Sequence[Mapping[Any, Any]]) -> dict[Any, Any]:
    names = dict.fromkeys(chain.from_iterable(rows))
    return {name: [row.get(name) for row in rows] for name in names}


def _array(values: Any, kind: pa.DataType | None) -> pa.Array:
    """From a list, an Arrow array, or a NumPy array of numbers with a row for each value."""
    try:
        if isinstance(values, list):
            return built(values, kind)
        if isinstance(values, np.ndarray):
            values = _nested(values)
        if isinstance(kind, pa.BaseExtensionType | pa.DictionaryType) and values.type != kind:
            return built(values_of(values, False), kind)
        return converted(values, kind)
    except MISFITS as error:
        raise ValueError(str(error)) from None


def _nested(numbers: Any) -> pa.Array:
    if numbers.ndim == 1:
        return from_numpy(np.ascontiguousarray(numbers))
    count, length, *rest = numbers.shape
    items, starts = _nested(numbers.reshape((count * length, *rest))), np.arange(count) * length
    return rebuilt_lists(pa.list_(items.type), items, starts, starts + length, np.ones(count, bool))


def _decoded(kind: pa.DataType) -> pa.DataType:
    return kind.storage_type if isinstance(kind, pa.BaseExtensionType) else plain_type(kind)


def _is_text(values: Any) -> bool | None:
    """None if there are only nulls."""
    if isinstance(values, pa.Array):
        return None if values.null_count == len(values) else is_text(_decoded(values.type))
    return next((isinstance(value, str) for value in values if value is not None), None)


def _was_rounded(values: Any, array: pa.Array) -> bool:
    """Whether a short float took values that it cannot hold, as from a file with longer ones."""
    kinds = list(nested_types(array.type))
    if not any(kind in (pa.float16(), pa.float32()) for kind in kinds):
        return False
    if any(isinstance(kind, pa.BaseExtensionType) for kind in kinds):
        return False  # pyarrow cannot flatten every list of these.
    try:
        own = _array(values, None)
    except ValueError:  # The pairs of a map have no type of their own.
        return False
    return own.type != array.type and _floats_differ(own, array)


def _floats_differ(own: pa.Array, array: pa.Array) -> bool:
    if is_list(own.type) and is_list(array.type):
        return _floats_differ(own.flatten(), array.flatten())
    if isinstance(own.type, pa.StructType) and isinstance(array.type, pa.StructType):
        fields = dict(zip((field.name for field in array.type), array.flatten(), strict=True))
        pairs = zip(own.type, own.flatten(), strict=True)
        return any(_floats_differ(values, fields[field.name]) for field, values in pairs)
    if not (pa.types.is_floating(own.type) and pa.types.is_floating(array.type)):
        return False
    before, after = (each.to_numpy(zero_copy_only=False) for each in (own, array))
    return not np.array_equal(before, after, equal_nan=True)


def _in_categories(plain: pa.Array, template: pa.Array) -> pa.Array:
    """Encodes with the file's own dictionary first, whose order a categorical depends on."""
    kind, known = template.type, template.dictionary
    if len(known) > _MOST_CATEGORIES and not kind.ordered:
        known = known.slice(0, 0)
    encoded = pa.concat_arrays([known, plain]).dictionary_encode()
    indices = encoded.indices.slice(len(known)).cast(kind.index_type)
    return pa.DictionaryArray.from_arrays(indices, encoded.dictionary, ordered=kind.ordered)


def weight_of(array: pa.Array) -> int:
    """About the bytes of its values, whatever buffers it shares with other arrays."""
    kind = array.type
    if isinstance(kind, pa.DictionaryType):
        entries = array.dictionary
        return len(array) * (4 + weight_of(entries) // max(len(entries), 1))
    if isinstance(kind, pa.BaseExtensionType):
        return weight_of(array.storage)
    if is_list(kind) or isinstance(kind, pa.MapType):
        return 4 * len(array) + weight_of(list_parts(array)[0])
    if isinstance(kind, pa.StructType):
        return sum(weight_of(array.field(index)) for index in range(kind.num_fields))
    if pa.types.is_primitive(kind) and not pa.types.is_null(kind):
        return int(len(array) * kind.bit_width // 8)
    if kind in (pa.string_view(), pa.binary_view()):
        return 16 * len(array) + sum(len(each) for each in array.to_pylist() if each)
    return int(array.nbytes)
