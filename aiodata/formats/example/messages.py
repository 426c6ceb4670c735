"""The values that an Example holds, and protobuf as its reference parser and its writer."""

import functools
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# The kinds of list that a feature holds, numbered as the fields of the Feature message.
NO_KIND, BYTES, FLOAT, INT64 = range(4)
KIND_NAMES = ("nothing", "bytes", "float32", "int64")
MISSING = -1


class Column(NamedTuple):
    """One feature of a batch: all its values, and how many each record has (or MISSING).

    `counts` is one int where every record has the same number.
    """

    values: Any
    counts: NDArray[np.intp] | int


def as_feature_values(value: Any, what: str) -> tuple[int, Any]:
    """The kind and the flat values that stand for a Python or NumPy value in an Example."""
    if isinstance(value, (bytes, bytearray, memoryview, str)):
        return BYTES, [_as_bytes(value, what)]
    if isinstance(value, (int, float, list, tuple, range)):
        return _from_objects(_flatten(value, what), what)
    if not hasattr(value, "__array__") or isinstance(value, np.ma.MaskedArray):
        raise _unsupported(what, type(value).__name__)
    flat = np.asarray(value).reshape(-1)
    if flat.dtype.kind in "OSUT":
        return _from_objects(flat.tolist(), what)
    if flat.dtype.kind == "f":
        return FLOAT, _as_float32(flat, what)
    if flat.dtype.kind not in "biu":
        raise _unsupported(what, str(flat.dtype))
    if flat.dtype.kind == "u" and flat.size and int(flat.max()) >= 2**63:
        raise ValueError(f"{what} holds {flat.max()}, which does not fit int64")
    return INT64, flat.astype(np.int64, copy=False)


def _flatten(value: Any, what: str) -> list[Any]:
    items = [value]
    while items and all(
        isinstance(item, (list, tuple, range)) or (type(item) is np.ndarray and item.ndim)
        for item in items
    ):
        if len(set(map(len, items))) > 1:
            raise _unsupported(what, "lists of different lengths")
        items = list(chain.from_iterable(items))
    return items


def _from_objects(items: list[Any], what: str) -> tuple[int, Any]:
    if not items:
        return NO_KIND, []
    types = set(map(type, items))
    if all(issubclass(cls, (bytes, bytearray, memoryview, str)) for cls in types):
        return BYTES, [_as_bytes(item, what) for item in items]
    integers = (int, np.integer, np.bool_)
    if np.timedelta64 in types or not all(
        issubclass(cls, (*integers, float, np.floating)) for cls in types
    ):
        raise _unsupported(what, "a list of " + " and ".join(sorted(c.__name__ for c in types)))
    whole = [int(item) for item in items if isinstance(item, integers)]
    if whole and not -(2**63) <= min(whole) <= max(whole) < 2**63:
        raise ValueError(f"{what} holds an integer that does not fit int64")
    if len(whole) == len(items):
        return INT64, np.array(whole, np.int64)
    for number in whole:
        if float(np.float32(number)) != number:
            raise ValueError(f"{what} mixes floats with {number}, which float32 would change")
    return FLOAT, _as_float32(np.array(items, np.float64), what)


def _as_float32(flat: NDArray[Any], what: str) -> NDArray[Any]:
    try:
        with np.errstate(all="ignore", over="raise"):
            return flat.astype(np.float32, copy=False)
    except FloatingPointError:
        raise ValueError(f"{what} holds a number too large for float32") from None


def check_whole_units(value: Any, rounded: NDArray[Any], what: str) -> None:
    """Above 2**24, float32 skips whole numbers: a time in seconds would be off by a minute."""
    if not (large := np.abs(rounded) >= 2**24).any():
        return
    exact = np.asarray(value, np.float64).reshape(-1)[large]
    if len(changed := exact[exact != rounded[large]]):
        raise ValueError(
            f"{what} holds {changed[0]}, which would become {float(np.float32(changed[0]))} as "
            "float32, the only float that an Example has. Store it as an integer, such as "
            "milliseconds for a time, or convert it to np.float32 to accept that"
        )


def _as_bytes(value: Any, what: str) -> bytes:
    try:
        return value.encode() if isinstance(value, str) else bytes(memoryview(value))
    except UnicodeEncodeError as error:
        raise ValueError(f"{what} holds text that has no UTF-8 form: {error}") from None


def _unsupported(what: str, found: str) -> TypeError:
    return TypeError(
        f"{what} must be an integer, a float, text, bytes, or an evenly nested list or array of "
        f"one of those, got {found}"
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
        if type(value) in (int, float) and abs(value) < 2**24:  # NumPy would take most of the time
            (target.int64_list if type(value) is int else target.float_list).value.append(value)
            continue
        kind, values = as_feature_values(value, f"feature {name!r}")
        if kind == FLOAT:
            check_whole_units(value, values, f"feature {name!r}")
        if kind != NO_KIND:
            holder = getattr(target, _LIST_FIELDS[kind])
            holder.SetInParent()
            holder.value.extend(values if kind == BYTES else values.tolist())
    data: bytes = message.SerializeToString(deterministic=True)
    return data
