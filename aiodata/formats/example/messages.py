"""Examples through protobuf: the reference parser, and the writer."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from aiodata.formats.example.values import (
    BYTES,
    FLOAT,
    INT64,
    KIND_NAMES,
    MISSING,
    NO_KIND,
    Column,
    as_feature_values,
    check_whole_units,
)

_LIST_FIELDS = {BYTES: "bytes_list", FLOAT: "float_list", INT64: "int64_list"}
_KINDS = {_LIST_FIELDS.get(kind): kind for kind in (NO_KIND, BYTES, FLOAT, INT64)}


@functools.cache
def message_class(name: str) -> Any:
    """A message of TensorFlow's example.proto or feature.proto."""
    from google.protobuf import message_factory

    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(f"aiodata.{name}"))


@functools.cache
def _pool() -> Any:
    """A private pool, so that TensorFlow can be imported beside this one."""
    from google.protobuf import descriptor_pb2, descriptor_pool

    file = descriptor_pb2.FileDescriptorProto(name="example", package="aiodata", syntax="proto3")
    types = descriptor_pb2.FieldDescriptorProto

    def add(message: Any, name: str, of: Any, repeated: bool = False, **options: Any) -> None:
        options["label"] = types.LABEL_REPEATED if repeated else types.LABEL_OPTIONAL
        if isinstance(of, str):
            options["type_name"], of = f".aiodata.{of}", types.TYPE_MESSAGE
        message.field.add(name=name, number=len(message.field) + 1, type=of, **options)

    feature = file.message_type.add(name="Feature")
    feature.oneof_decl.add(name="kind")
    for kind, name, scalar in (
        (BYTES, "BytesList", types.TYPE_BYTES),
        (FLOAT, "FloatList", types.TYPE_FLOAT),
        (INT64, "Int64List", types.TYPE_INT64),
    ):
        add(file.message_type.add(name=name), "value", scalar, repeated=True)
        add(feature, _LIST_FIELDS[kind], name, oneof_index=0)
    add(file.message_type.add(name="FeatureList"), "feature", "Feature", repeated=True)
    for value, field in (("Feature", "feature"), ("FeatureList", "feature_list")):
        mapping = file.message_type.add(name=f"{value}s")
        entry = mapping.nested_type.add(name=f"{value}Entry")
        entry.options.map_entry = True
        add(entry, "key", types.TYPE_STRING)
        add(entry, "value", value)
        add(mapping, field, f"{value}s.{value}Entry", repeated=True)
    add(file.message_type.add(name="Example"), "features", "Features")
    sequence = file.message_type.add(name="SequenceExample")
    add(sequence, "context", "Features")
    add(sequence, "feature_lists", "FeatureLists")
    pool: Any = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


def parse_message(name: str, record: Any, position: int = 0) -> Any:
    """The parsed message, or a ValueError."""
    if not isinstance(record, (bytes, bytearray, memoryview)):
        raise TypeError(
            f"a serialized {name} must be bytes, but record {position} is a {type(record).__name__}"
        )
    parse = message_class(name).FromString
    try:
        return parse(bytes(record))
    except Exception as error:  # DecodeError, or UnicodeDecodeError from pure-Python protobuf.
        raise ValueError(f"record {position} is not a valid {name}: {error}") from None


def as_values(kind: int, items: Any) -> Any:
    if kind in (BYTES, NO_KIND):
        return list(items)
    return np.fromiter(items, np.int64 if kind == INT64 else np.float32, len(items))


def values_of(feature: Any) -> Any:
    """A Feature message as an array, or as a list of bytes."""
    field = feature.WhichOneof("kind")
    return as_values(_KINDS[field], getattr(feature, field).value if field else ())


def column_of(name: str, kind: int, features: Sequence[Any]) -> Column:
    """The column of one Feature message, or None, for each record."""
    expected = _LIST_FIELDS[kind]
    values: list[Any] = []
    counts = []
    for position, feature in enumerate(features):
        field = None if feature is None else feature.WhichOneof("kind")
        if field is None:
            counts.append(MISSING)
        elif field == expected:
            items = getattr(feature, field).value[:]
            counts.append(len(items))
            values += items
        else:
            raise ValueError(
                f"feature {name!r} of record {position} holds {KIND_NAMES[_KINDS[field]]}, "
                f"not {KIND_NAMES[kind]}"
            )
    uniform = len(set(counts)) == 1
    return Column(as_values(kind, values), counts[0] if uniform else np.array(counts, np.intp))


def columns_by_protobuf(records: Sequence[Any], kinds: Mapping[str, int]) -> list[Column]:
    """The wanted features of any records, one record at a time."""
    maps = [parse_message("Example", r, i).features.feature for i, r in enumerate(records)]
    return [column_of(name, kind, [m.get(name) for m in maps]) for name, kind in kinds.items()]


def named_items(features: Any) -> Any:
    """The items of a mapping whose keys are feature names."""
    if not isinstance(features, Mapping):
        raise TypeError(f"features must be a dict by name, got {type(features).__name__}")
    for name in features:
        if not isinstance(name, str):
            raise TypeError(f"a feature's name must be text, got {name!r}")
    return features.items()


def encode_example(features: Mapping[str, Any]) -> bytes:
    """Serialize a dict of numbers, text, bytes, and lists or arrays of them as an Example.

    Integers and booleans become int64, and text UTF-8. Floats are rounded to float32, the only
    float that an Example has. Arrays are flattened; `FixedLenFeature` gives their shape back.
    A value that would change in whole units, or in any other way, is refused.
    Equal dicts give equal bytes.

    >>> import aiodata
    >>> aiodata.parse_single_example(encode_example({"x": np.eye(2)}))
    {'x': array([1., 0., 0., 1.], dtype=float32)}
    """
    message = message_class("Example")()
    for name, value in named_items(features):
        target = message.features.feature[name]
        kind, values = as_feature_values(value, f"feature {name!r}")
        if kind == FLOAT:
            check_whole_units(value, values, f"feature {name!r}")
        if kind != NO_KIND:
            holder = getattr(target, _LIST_FIELDS[kind])
            holder.SetInParent()
            holder.value.extend(values if kind == BYTES else values.tolist())
    data: bytes = message.SerializeToString(deterministic=True)
    return data
