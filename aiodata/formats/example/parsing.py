"""Parses TensorFlow's Example and SequenceExample records, without TensorFlow."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from aiodata.formats.example.features import (
    Feature,
    FixedLenFeature,
    FixedLenSequenceFeature,
    shape_column,
)
from aiodata.formats.example.messages import (
    Column,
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
