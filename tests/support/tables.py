"""Random Arrow data of every type, and a comparison that also looks at types."""

import decimal
import math
import struct

import numpy as np
import pyarrow as pa

from aiodata import OptimizationOptions, Options

ROWS_ONLY = Options(optimization=OptimizationOptions(columnar_batching=False))
ON_AND_OFF = [Options(), ROWS_ONLY]

UNITS = ("s", "ms", "us", "ns")
NUMBERS = [pa.from_numpy_dtype(np.dtype(code)) for code in "?bBhHiIlLefd"]
TIMES = [
    *(pa.date32(), pa.date64(), pa.time32("s"), pa.time32("ms"), pa.time64("us"), pa.time64("ns")),
    *(pa.timestamp(unit, zone) for unit in UNITS for zone in (None, "UTC", "America/New_York")),
    *map(pa.duration, UNITS),
]
LEAVES = [
    *NUMBERS,
    *TIMES,
    *(pa.null(), pa.string(), pa.large_string(), pa.string_view()),
    *(pa.binary(), pa.large_binary(), pa.binary_view(), pa.binary(3)),
    *(pa.decimal32(9, 2), pa.decimal64(18, 0), pa.decimal128(38, 10), pa.decimal256(76, 38)),
    *(pa.dictionary(pa.int8(), pa.string(), ordered) for ordered in (False, True)),
    *(pa.uuid(), pa.json_(), pa.bool8(), pa.fixed_shape_tensor(pa.float32(), [2, 2])),
]
NESTINGS = [
    pa.list_,
    pa.large_list,
    pa.list_view,
    pa.large_list_view,
    lambda kind: pa.list_(kind, 2),
    lambda kind: pa.struct({"a": kind, "b": pa.int8()}),
    lambda kind: pa.map_(pa.string(), kind),
]
# Arrow files hold these, and Parquet files do not.
NOT_IN_PARQUET = [
    pa.month_day_nano_interval(),
    pa.struct([]),
    pa.dictionary(pa.int16(), pa.int32()),
    pa.run_end_encoded(pa.int32(), pa.string()),
    pa.dense_union([pa.field("n", pa.int8()), pa.field("t", pa.string())]),
    pa.sparse_union([pa.field("n", pa.int8()), pa.field("t", pa.string())]),
]
TEXTS = ["", "a", "a text of more than twelve bytes", "\0", "é😀", "1", "None"]


def random_type(rng, depth=2):
    if depth and rng.random() < 0.6:
        return rng.choice(NESTINGS)(random_type(rng, depth - 1))
    return rng.choice(LEAVES)


def random_array(rng, kind, count, nulls=0.25):
    """Built from buffers and integers, so that no value has been through a Python object."""
    array = _without_nulls(rng, kind, count, nulls)
    if not nulls or pa.types.is_null(kind) or pa.types.is_union(kind) or not count:
        return array
    if pa.types.is_run_end_encoded(kind):
        return array
    valid = [rng.random() >= nulls for _ in range(count)]
    if pa.types.is_list_view(kind) or pa.types.is_large_list_view(kind):
        return type(array).from_arrays(
            array.offsets, array.sizes, array.values, mask=pa.array([not v for v in valid])
        )
    if pa.types.is_dictionary(kind):
        indices = array.indices.take(
            pa.array([i if v else None for i, v in enumerate(valid)], pa.int64())
        )
        return pa.DictionaryArray.from_arrays(indices, array.dictionary, ordered=kind.ordered)
    rows = [array.slice(i, 1) if v else pa.nulls(1, kind) for i, v in enumerate(valid)]
    return pa.concat_arrays(rows)


def _without_nulls(rng, kind, count, nulls):
    def each(make):
        return [make() for _ in range(count)]

    def inner(field_type, length):
        return random_array(rng, field_type, length, nulls)

    if isinstance(kind, pa.BaseExtensionType):
        stored = kind.storage_type
        if kind == pa.bool8():
            return pa.ExtensionArray.from_storage(
                kind, pa.array(each(lambda: rng.randrange(2)), stored)
            )
        return pa.ExtensionArray.from_storage(kind, random_array(rng, stored, count, 0))
    if pa.types.is_fixed_size_list(kind):
        items = inner(kind.value_type, count * kind.list_size)
        return pa.Array.from_buffers(kind, count, [None], children=[items])
    if pa.types.is_struct(kind):
        children = [inner(field.type, count) for field in kind]
        return pa.Array.from_buffers(kind, count, [None], children=children)
    if pa.types.is_union(kind):
        codes = pa.array(each(lambda: rng.randrange(2)), pa.int8())
        children = [inner(field.type, count) for field in kind]
        if kind.mode == "sparse":
            return pa.UnionArray.from_sparse(codes, children, ["n", "t"])
        return pa.UnionArray.from_dense(
            codes, pa.array(range(count), pa.int32()), children, ["n", "t"]
        )
    if pa.types.is_run_end_encoded(kind):
        ends = pa.array(range(1, count + 1), pa.int32())
        return pa.RunEndEncodedArray.from_arrays(ends, inner(kind.value_type, count))
    if kind.num_fields:
        return _lists(rng, kind, count, inner)
    if pa.types.is_dictionary(kind):
        entries = TEXTS[::-1] if pa.types.is_string(kind.value_type) else list(range(7))
        indices = pa.array(each(lambda: rng.randrange(5)), kind.index_type)
        entries = pa.array(entries, kind.value_type)
        return pa.DictionaryArray.from_arrays(indices, entries, ordered=kind.ordered)
    if kind in TIMES:
        ticks = pa.array(each(lambda: _ticks(rng, kind)), f"int{kind.bit_width}")
        return ticks.view(kind)
    if pa.types.is_floating(kind):
        limits = np.finfo(f"f{kind.byte_width}")
        edges = [0.0, -0.0, 0.1, math.nan, math.inf, limits.max, limits.smallest_subnormal]
        return pa.array(np.array(each(lambda: rng.choice(edges)), limits.dtype))
    return pa.array(each(lambda: _plain_value(rng, kind)), kind)


def _lists(rng, kind, count, inner):
    even = rng.random() < 0.4
    sizes = [2 if even else rng.randrange(3) for _ in range(count)]
    offsets = np.cumsum([0, *sizes])
    if pa.types.is_map(kind):
        keys = random_array(rng, kind.key_type, offsets[-1], 0)
        return pa.MapArray.from_arrays(offsets, keys, inner(kind.item_type, offsets[-1]))
    items = inner(kind.value_type, offsets[-1])
    if pa.types.is_list_view(kind):
        return pa.ListViewArray.from_arrays(offsets[:-1], sizes, items)
    if pa.types.is_large_list_view(kind):
        return pa.LargeListViewArray.from_arrays(offsets[:-1], sizes, items)
    return (pa.ListArray if pa.types.is_list(kind) else pa.LargeListArray).from_arrays(
        offsets, items
    )


def _ticks(rng, kind):
    if pa.types.is_date(kind):
        days = rng.choice([0, -1, 19_000, 2_932_896, 2_932_897, -719_163, 2**31 - 1, 1 - 2**31])
        return days if kind.bit_width == 32 else days * 86_400_000
    second = 1000 ** UNITS.index(kind.unit)
    if pa.types.is_time(kind):
        return rng.choice(
            [0, 1, 86_400 * second - 1, 86_400 * second, rng.randrange(86_400 * second)]
        )
    # Parquet stores seconds as milliseconds.
    most = 2**63 // 1000 if kind.unit == "s" and pa.types.is_timestamp(kind) else 2**63
    repeated_hour, year_9999 = 1_699_165_800 * second, 253_402_300_799 * second
    ticks = [0, -1, 1, repeated_hour, repeated_hour - 3600 * second, year_9999, most - 1, -most]
    return min(rng.choice([*ticks, rng.randrange(-most, most)]), most - 1)


def _plain_value(rng, kind):
    if pa.types.is_null(kind):
        return None
    if pa.types.is_boolean(kind):
        return rng.random() < 0.5
    if pa.types.is_integer(kind):
        limits = np.iinfo(str(kind))
        return rng.choice([0, 1, limits.min, limits.max, rng.randint(limits.min, limits.max)])
    if pa.types.is_decimal(kind):
        digits = rng.choice([0, 1, 10**kind.precision - 1, 1 - 10**kind.precision])
        return decimal.Decimal(f"{digits}e-{kind.scale}")
    if pa.types.is_fixed_size_binary(kind):
        return rng.randbytes(kind.byte_width)
    if kind == pa.month_day_nano_interval():
        return pa.MonthDayNano([rng.randrange(-9, 9), 2**31 - 1, -(2**63)])
    text = rng.choice(TEXTS)
    return text if "string" in str(kind) else text.encode() + rng.choice([b"", b"\xff"])


def stored(array):
    """An array's content as builtins, without the conversions that are under test."""
    if isinstance(array, pa.ChunkedArray):
        return [value for chunk in array.chunks for value in stored(chunk)]
    return list(map(_stored, array))


def _stored(scalar):
    kind = scalar.type
    if not scalar.is_valid:
        return None
    if kind in TIMES:
        return scalar.value
    if pa.types.is_floating(kind):
        return struct.pack("d", scalar.as_py())
    if pa.types.is_struct(kind):
        return {field.name: _stored(scalar[field.name]) for field in kind}
    if isinstance(
        scalar, pa.ExtensionScalar | pa.DictionaryScalar | pa.UnionScalar | pa.RunEndEncodedScalar
    ):
        return _stored(scalar.value)
    return stored(scalar.values) if kind.num_fields else scalar.as_py()


def exact(value):
    """A form that is equal only for values of the same types, dtypes, shapes and bits."""
    if isinstance(value, pa.RecordBatch | pa.Table):
        schema = value.schema
        return type(value), schema, schema.metadata, list(map(stored, value.columns))
    if isinstance(value, np.ndarray):
        content = exact(value.tolist()) if value.dtype.hasobject else value.tobytes()
        return value.dtype, value.shape, value.flags.writeable, value.flags.c_contiguous, content
    if isinstance(value, dict):
        return type(value), [(key, exact(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), list(map(exact, value))
    return type(value), repr(value)


async def outcome(dataset, **settings):
    """All that a consumer sees: the elements, and then any error."""
    seen = []
    try:
        async with dataset.open(**settings) as it:
            async for element in it:
                seen.append(exact(element))
    except (ValueError, TypeError) as error:
        seen.append((type(error), str(error)))
    return seen
