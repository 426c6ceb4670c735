"""Parses TensorFlow's Example and SequenceExample records, without TensorFlow."""

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from aiodata import arguments
from aiodata.formats.example.messages import (
    BYTES,
    FLOAT,
    INT64,
    MISSING,
    NO_KIND,
    Column,
    as_feature_values,
    column_of,
    columns_by_protobuf,
    named_items,
    parse_message,
    values_of,
)
from aiodata.formats.example.walk import PADDING, Irregular, Layout, Walk

# There are three parsers. Protobuf reads any record. The walk makes reading and parsing short
# ones three times as fast, and a layout twice as fast again where only their values differ.
_FEWEST_TO_WALK = 32  # Below this, NumPy's cost per call outweighs protobuf's per record.
_MAX_LAYOUTS = 32


def _check(feature: "Feature") -> None:
    """Puts its `dtype` and `shape` in their usual forms, and sets its kind."""
    dtype, kind = _checked_dtype(feature.dtype)
    vars(feature).update(dtype=dtype, _kind=kind)
    if not isinstance(feature, VarLenFeature):
        vars(feature).update(shape=_checked_shape(feature.shape))


def _checked_dtype(dtype: Any) -> tuple[Any, int]:
    if dtype is bytes or dtype is str:
        return dtype, BYTES
    try:
        if dtype is not None and np.dtype(dtype) in (np.int64, np.float32):
            return np.dtype(dtype).type, INT64 if np.dtype(dtype) == np.int64 else FLOAT
    except TypeError:
        pass
    raise TypeError(
        "dtype must be bytes, str, np.int64 or np.float32, the only types that an Example "
        f"holds, got {dtype!r}"
    )


def _checked_shape(shape: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape if hasattr(shape, "__iter__") else [shape]))
    except TypeError:
        sizes = (-1,)
    if min(sizes, default=0) < 0:
        raise ValueError(
            f"shape must list sizes of 0 or more, got {shape!r}; use VarLenFeature or "
            "FixedLenSequenceFeature where the length varies"
        )
    return sizes


@dataclass(frozen=True)
class FixedLenFeature:
    """A feature with the same number of values in every record.

    `dtype` is `bytes`, `str` (UTF-8), `np.int64` or `np.float32`. A record without the feature
    gets `default_value`, or is an error if there is none. One value fills the whole shape.

    >>> FixedLenFeature([2, 3], np.float32, default_value=0).shape
    (2, 3)
    """

    shape: Sequence[int]
    dtype: Any
    default_value: Any = None
    _kind: int = field(init=False, repr=False, compare=False)
    _default: Any = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        _check(self)
        object.__setattr__(self, "_default", self._flat_default())

    def _flat_default(self) -> Any:
        if self.default_value is None:
            return None
        size = math.prod(self.shape)
        kind, values = as_feature_values(self.default_value, "default_value")
        if kind == INT64 and self._kind == FLOAT:
            kind, values = FLOAT, values.astype(np.float32)
        single = np.ndim(self.default_value) == 0
        if kind not in (self._kind, NO_KIND) or not (single or len(values) == size):
            raise ValueError(
                f"default_value must be one {self.dtype.__name__} value or {size} of them, got "
                f"{self.default_value!r}"
            )
        if self._kind == BYTES:
            return list(values) * (size if single else 1)
        return np.broadcast_to(np.asarray(values, self.dtype), size)


@dataclass(frozen=True)
class VarLenFeature:
    """A feature with any number of values. A record without it has none.

    >>> VarLenFeature(str).dtype
    <class 'str'>
    """

    dtype: Any
    _kind: int = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        _check(self)


@dataclass(frozen=True)
class FixedLenSequenceFeature:
    """Any number of steps, each of one shape.

    In an Example, the feature's values are cut into steps, and a batch is padded to its longest
    record with `default_value` (0 or empty text if None). In a SequenceExample, they are the steps
    of a feature list. A record without the feature has no steps with `allow_missing`, and is an
    error without.

    >>> import aiodata, asyncio, tempfile
    >>> rows = aiodata.Dataset.from_sequence([{"ids": [1, 2, 3]}, {"ids": [4]}])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     paths = asyncio.run(aiodata.write_tfrecord(rows, f"{folder}/data"))
    ...     records = list(aiodata.read_tfrecord(paths))
    >>> aiodata.parse_example(records, {"ids": FixedLenSequenceFeature([], np.int64)})["ids"]
    array([[1, 2, 3],
           [4, 0, 0]])
    """

    shape: Sequence[int]
    dtype: Any
    allow_missing: bool = False
    default_value: Any = None
    _kind: int = field(init=False, repr=False, compare=False)
    _padding: Any = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        _check(self)
        arguments.flag("allow_missing", self.allow_missing)
        padding = self.default_value
        if padding is None:
            padding = b"" if self._kind == BYTES else 0
        object.__setattr__(self, "_padding", FixedLenFeature((), self.dtype, padding)._default[0])


Feature = FixedLenFeature | VarLenFeature | FixedLenSequenceFeature


def shape_column(name: str, feature: Feature, column: Column, records: int) -> Any:
    """The batch of one feature, with a row for each record."""
    values, counts = column
    if isinstance(feature, FixedLenSequenceFeature):
        return _padded_steps(name, feature, values, np.broadcast_to(counts, records))
    if isinstance(feature, FixedLenFeature):
        size = math.prod(feature.shape)
        if not (counts == size if isinstance(counts, int) else (counts == size).all()):
            values = _with_defaults(name, feature, values, np.broadcast_to(counts, records))
        if feature._kind != BYTES:
            return values.reshape(records, *feature.shape)
        if feature.dtype is str:
            values = _as_text(name, values)
        if not feature.shape:
            return values
        return np.array(values, object).reshape(records, *feature.shape).tolist()
    if feature.dtype is str:
        values = _as_text(name, values)
    bounds = [0, *np.maximum(np.broadcast_to(counts, records), 0).cumsum().tolist()]
    return [values[start:end] for start, end in pairwise(bounds)]


def _padded_steps(name: str, feature: FixedLenSequenceFeature, values: Any, counts: Any) -> Any:
    size = math.prod(feature.shape)
    if not feature.allow_missing and (missing := counts == MISSING).any():
        raise ValueError(
            f"record {missing.argmax()} has no feature {name!r}; give its FixedLenSequenceFeature "
            "allow_missing=True if it is optional"
        )
    counts = np.maximum(counts, 0)
    if (left_over := counts % size if size else counts).any():
        record = int(left_over.nonzero()[0][0])
        raise ValueError(
            f"feature {name!r} of record {record} has {counts[record]} values, which are not whole "
            f"steps of shape {list(feature.shape)}"
        )
    longest = int(counts.max(initial=0))
    padded = np.empty((len(counts), longest), object if feature._kind == BYTES else feature.dtype)
    padded.fill(feature._padding)
    padded[np.arange(longest) < counts[:, None]] = np.asarray(values, padded.dtype)
    if feature.dtype is str:
        padded = np.array(_as_text(name, padded.reshape(-1).tolist()), object)
    padded = padded.reshape(len(counts), longest // max(size, 1), *feature.shape)
    return padded.tolist() if feature._kind == BYTES else padded


def _with_defaults(name: str, feature: FixedLenFeature, values: Any, counts: Any) -> Any:
    size = math.prod(feature.shape)
    missing = counts == MISSING
    wrong = (counts != size) & (~missing | (feature._default is None))
    if wrong.any():
        record = int(wrong.argmax())
        if missing[record]:
            raise ValueError(
                f"record {record} has no feature {name!r}; give its FixedLenFeature a "
                "default_value if it is optional"
            )
        raise ValueError(
            f"feature {name!r} of record {record} has {counts[record]} values, but shape "
            f"{list(feature.shape)} needs {size}; use VarLenFeature if the number varies"
        )
    dtype = object if feature._kind == BYTES else feature.dtype
    filled = np.empty((len(counts), size), dtype)
    filled[missing] = np.asarray(feature._default, dtype)
    filled[~missing] = np.asarray(values, dtype).reshape(len(counts) - int(missing.sum()), size)
    return filled.reshape(-1).tolist() if feature._kind == BYTES else filled


def _as_text(name: str, values: list[bytes]) -> list[str]:
    try:
        return [value.decode() for value in values]
    except UnicodeDecodeError as error:
        raise ValueError(f"feature {name!r} is not UTF-8 ({error}); read it as bytes") from None


_layouts: dict[int, Layout] = {}  # By the records' length.


class SequenceExample(NamedTuple):
    """A parsed SequenceExample. Each feature list has one item for each step."""

    context: dict[str, Any]
    feature_lists: dict[str, Any]


def parse_example(records: Iterable[bytes], features: Mapping[str, Feature]) -> dict[str, Any]:
    """Parse a batch of Examples. This is much faster than parsing them one by one.

    A numeric `FixedLenFeature` gives an array with a row for each record, and a numeric
    `VarLenFeature` a list with an array for each record. Text and bytes come in lists.
    A broken record, a missing feature, or a wrong type or length raises `ValueError`.

    >>> import aiodata, asyncio, tempfile
    >>> rows = aiodata.Dataset.range(3).map(lambda i: {"id": i, "tags": ["a"] * i})
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     paths = asyncio.run(aiodata.write_tfrecord(rows, f"{folder}/data"))
    ...     records = list(aiodata.read_tfrecord(paths))
    >>> features = {"id": aiodata.FixedLenFeature([], np.int64), "tags": aiodata.VarLenFeature(str)}
    >>> parse_example(records, features)
    {'id': array([0, 1, 2]), 'tags': [[], ['a'], ['a', 'a']]}
    """
    if isinstance(records, (bytes, bytearray, memoryview, str)):
        raise TypeError(
            "records must be a batch of serialized Examples, got a single one; call batch() "
            "first, or use parse_single_example"
        )
    kinds = _kinds(features)
    batch = records if isinstance(records, list) else list(records)
    columns = _columns_by_numpy(batch, kinds) or columns_by_protobuf(batch, kinds)
    return {
        name: shape_column(name, feature, column, len(batch))
        for (name, feature), column in zip(features.items(), columns, strict=True)
    }


def _kinds(features: Mapping[str, Feature]) -> dict[str, int]:
    kinds = {}
    for name, feature in named_items(features):
        if not isinstance(feature, Feature):
            raise TypeError(
                f"feature {name!r} must be an aiodata.FixedLenFeature, VarLenFeature or "
                f"FixedLenSequenceFeature, got {feature!r}"
            )
        kinds[name] = feature._kind
    return kinds


def _columns_by_numpy(records: list[bytes], kinds: dict[str, int]) -> list[Column] | None:
    count = len(records)
    if count < _FEWEST_TO_WALK or set(map(type, records)) != {bytes}:
        return None
    sizes = list(map(len, records))
    size = sizes[0]
    one_size = sizes.count(size) == count
    data = b"".join([*records, PADDING])
    layout = _layouts.get(size) if one_size else None
    if layout is not None and (columns := layout.columns(data, count, kinds)):
        return columns
    try:
        walk = Walk(data, np.fromiter(sizes, np.intp, count))
        columns = walk.columns(kinds)
    except Irregular:
        return None
    if one_size and (layout := Layout.of_first_record(walk, size)):
        if len(_layouts) >= _MAX_LAYOUTS:
            _layouts.clear()
        _layouts[size] = layout
    return columns


def parse_single_example(
    record: bytes, features: Mapping[str, Feature] | None = None
) -> dict[str, Any]:
    """Parse one Example. Without `features`, each feature is a flat array or a list of bytes.

    >>> record = bytes.fromhex("0a1c0a0b0a02696412051a030a01070a0d0a046e616d6512050a030a0178")
    >>> parse_single_example(record)
    {'id': array([7]), 'name': [b'x']}
    """
    return _parse_features(parse_message("Example", record).features.feature, features)


def _parse_features(stored: Any, features: Mapping[str, Feature] | None) -> dict[str, Any]:
    if features is None:
        return {name: values_of(stored[name]) for name in sorted(stored)}
    return {
        name: shape_column(name, features[name], column_of(name, kind, [stored.get(name)]), 1)[0]
        for name, kind in _kinds(features).items()
    }


def parse_sequence_example(
    record: bytes,
    context_features: Mapping[str, Feature] | None = None,
    sequence_features: Mapping[str, Feature] | None = None,
) -> SequenceExample:
    """Parse one SequenceExample into `(context, feature_lists)`.

    The context is read as by `parse_single_example`. The steps of a feature list are read as
    `parse_example` reads a batch; one that is absent is an error for a `FixedLenFeature` without a
    default and a `FixedLenSequenceFeature` without `allow_missing`, and else has no steps. Without
    `sequence_features`, each step is a flat array or a list of bytes.

    >>> record = bytes.fromhex("12180a160a03696473120f0a061a040a0201020a051a030a0103")
    >>> context, lists = parse_sequence_example(record)
    >>> lists
    {'ids': [array([1, 2]), array([3])]}
    """
    message = parse_message("SequenceExample", record)
    context = _parse_features(message.context.feature, context_features)
    stored = message.feature_lists.feature_list
    if sequence_features is None:
        lists = {name: list(map(values_of, stored[name].feature)) for name in sorted(stored)}
        return SequenceExample(context, lists)
    lists = {}
    for name, kind in _kinds(sequence_features).items():
        feature = sequence_features[name]
        required = isinstance(feature, FixedLenFeature) and feature._default is None
        if isinstance(feature, FixedLenSequenceFeature):
            required = not feature.allow_missing
            feature = FixedLenFeature(feature.shape, feature.dtype, feature.default_value)
        if required and name not in stored:
            raise ValueError(f"the record has no feature list {name!r}")
        steps = stored[name].feature
        try:
            lists[name] = shape_column(name, feature, column_of(name, kind, steps), len(steps))
        except ValueError as error:
            raise ValueError(f"in the steps of a feature list, taken as records: {error}") from None
    return SequenceExample(context, lists)
