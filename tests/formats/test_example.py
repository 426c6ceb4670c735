import base64
import json
from pathlib import Path

import numpy as np
import pytest

from aiodata.formats.example.messages import encode_example, message_class, parse_message
from aiodata.formats.example.parsing import (
    FixedLenFeature,
    FixedLenSequenceFeature,
    VarLenFeature,
    parse_example,
    parse_sequence_example,
    parse_single_example,
)

RECORDED = json.loads((Path(__file__).parents[1] / "data/tfrecord/expected.json").read_text())
EXAMPLES = RECORDED["files"]["examples.tfrecord"]
SEQUENCES = RECORDED["files"]["sequence_example.tfrecord"]
DTYPES = {"bytes": bytes, "int64": np.int64, "float": np.float32}


def encode_sequence_example(context, feature_lists):
    def features_of(values):
        return parse_message("Example", encode_example(values)).features

    message = message_class("SequenceExample")(context=features_of(context))
    for name, steps in feature_lists.items():
        features = [features_of({name: step}).feature[name] for step in steps]
        message.feature_lists.feature_list[name].feature.extend(features)
    return message.SerializeToString()


def records_of(entry):
    return [base64.b64decode(record) for record in entry["records"]]


def as_recorded(value):
    if isinstance(value, (np.ndarray, np.generic)):
        assert value.dtype in (np.int64, np.float32)
        value = value.tolist()
    if isinstance(value, list):
        return [as_recorded(item) for item in value]
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value if np.isfinite(value) else str(value)


def test_examples_read_as_tensorflow_read_them():
    for record, expected in zip(records_of(EXAMPLES), EXAMPLES["examples"], strict=True):
        parsed = {name: as_recorded(v) for name, v in parse_single_example(record).items()}
        assert parsed == {name: feature["values"] for name, feature in expected.items()}


@pytest.mark.parametrize("case", EXAMPLES["parse_single_example"], ids=lambda case: case["key"])
def test_features_parse_as_in_tensorflow_alone_and_in_batches(case):
    name, dtype = case["key"], DTYPES[case["dtype"]]
    if case["spec"] == "VarLen":
        features = {name: VarLenFeature(dtype)}
    else:
        features = {name: FixedLenFeature(case["shape"], dtype, case.get("default_value"))}
    for record, expected in zip(records_of(EXAMPLES), case["results"], strict=True):
        for parse in (
            lambda record: parse_single_example(record, features)[name],
            *[lambda record: parse_example([record] * 40, features)[name][-1]] * 2,
        ):
            if isinstance(expected, dict):
                with pytest.raises(ValueError, match=name):
                    parse(record)
            else:
                assert as_recorded(parse(record)) == expected


def test_sequence_examples_read_as_tensorflow_read_them():
    for record, expected in zip(records_of(SEQUENCES), SEQUENCES["sequence_examples"], strict=True):
        context, lists = parse_sequence_example(record)
        assert {k: as_recorded(v) for k, v in context.items()} == {
            k: feature["values"] for k, feature in expected["context"].items()
        }
        assert {k: as_recorded(v) for k, v in lists.items()} == {
            k: [step["values"] for step in steps] for k, steps in expected["feature_lists"].items()
        }
        assert repr(parse_sequence_example(encode_sequence_example(context, lists))) == repr(
            parse_sequence_example(record)
        )


def test_feature_lists_take_the_shapes_asked_for():
    record = encode_sequence_example({"id": "a"}, {"frames": np.eye(2), "words": [["a"], []]})
    frames = FixedLenFeature([2], np.float32)
    context, lists = parse_sequence_example(
        record, {"id": FixedLenFeature([], str)}, {"frames": frames, "words": VarLenFeature(str)}
    )
    assert context == {"id": "a"}
    assert lists["frames"].tolist() == [[1, 0], [0, 1]]
    assert lists["words"] == [["a"], []]
    with pytest.raises(ValueError, match="no feature list 'absent'"):
        parse_sequence_example(record, None, {"absent": frames})


@pytest.mark.parametrize("copies", [0, 1, 20])
def test_defaults_fill_in_for_missing_features(copies):
    records = [encode_example({"x": [[1, 2]], "s": ["é", b"\0"]}), encode_example({})] * copies
    features = {"x": FixedLenFeature([1, 2], np.int64, -1), "s": FixedLenFeature(2, str, "?")}
    batch = parse_example(records, features)
    assert batch["x"].shape == (2 * copies, 1, 2)
    assert batch["x"].tolist() == [[[1, 2]], [[-1, -1]]] * copies
    assert batch["s"] == [["é", "\0"], ["?", "?"]] * copies


@pytest.mark.parametrize(
    ("last", "error", "cause"),
    [
        (encode_example({}), ValueError, "record 40 has no feature 'x'"),
        (encode_example({"x": ["a", "b"]}), ValueError, "'x' of record 40 has 2 values"),
        (encode_example({"x": 1}), ValueError, "'x' of record 40 holds int64, not bytes"),
        (encode_example({"x": b"\xff"}), ValueError, "'x' is not UTF-8"),
        (b"\x0a\x05", ValueError, "record 40 is not a valid Example"),
        ("text", TypeError, "record 40 is a str"),
    ],
)
def test_an_error_names_the_record_and_the_feature(last, error, cause):
    with pytest.raises(error, match=cause):
        parse_example([encode_example({"x": "a"})] * 40 + [last], {"x": FixedLenFeature([], str)})


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: FixedLenFeature([None], bytes), "shape must"),
        (lambda: FixedLenFeature([], np.float64), "dtype must"),
        (lambda: VarLenFeature("nonsense"), "dtype must"),
        (lambda: FixedLenFeature([], np.int64, 0.5), "default_value must"),
        (lambda: FixedLenFeature([3], np.int64, [1, 2]), "default_value must"),
        (lambda: parse_example(b"record", {}), "parse_single_example"),
        (lambda: parse_example([], {"x": np.int64}), "'x' must be"),
        (lambda: encode_example({1: 1}), "name must be text"),
    ],
)
def test_bad_arguments_are_named(call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call()


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (True, np.array([1])),
        (np.uint8(200), np.array([200])),
        ([np.array([1, 2]), (3, 2**63 - 1)], np.array([1, 2, 3, 2**63 - 1])),
        ([1, 0.5], np.array([1, 0.5], "f4")),
        (float("inf"), np.array([np.inf], "f4")),
        (np.empty(0, "f8"), np.empty(0, "f4")),
        ([b"a\0", "é"], [b"a\0", "é".encode()]),
        ([bytearray(b"ab"), bytearray(b"cd")], [b"ab", b"cd"]),
        (np.array(["a", "bc"]), [b"a", b"bc"]),
        ([], []),
    ],
)
def test_python_and_numpy_values_are_written(value, expected):
    assert repr(parse_single_example(encode_example({"x": value}))["x"]) == repr(expected)


@pytest.mark.parametrize(
    "value",
    [
        None,
        {"a": 1},
        2**63,
        np.uint64(2**63),
        1e39,
        1j,
        [2**24 + 1, 0.5],
        [1, "a"],
        [[1], [1, 2]],
        [np.ones((2, 2)), np.ones((2, 3))],
        [np.array([1], "M8[ns]")],
        "\ud800",
        np.datetime64(1, "s"),
        np.ma.array([1], mask=True),
    ],
)
def test_a_value_that_would_change_is_refused(value):
    with pytest.raises((TypeError, ValueError), match="feature 'x'"):
        encode_example({"x": value})


@pytest.mark.heavy
def test_tensorflow_parses_what_is_written_here_and_the_reverse():
    import tensorflow as tf

    rows = [{"id": -(3**i), "x": [i, 0.5], "name": f"n{i}"} for i in range(39)] * 2
    theirs = tf.io.parse_example(
        list(map(encode_example, rows)),
        {
            "id": tf.io.FixedLenFeature([], tf.int64),
            "x": tf.io.FixedLenFeature([2], tf.float32),
            "name": tf.io.FixedLenFeature([], tf.string),
        },
    )
    rewritten = [tf.train.Example.FromString(encode_example(r)).SerializeToString() for r in rows]
    ours = parse_example(
        rewritten,
        {
            "id": FixedLenFeature([], np.int64),
            "x": FixedLenFeature([2], np.float32),
            "name": FixedLenFeature([], bytes),
        },
    )
    assert ours["id"].tolist() == [row["id"] for row in rows]
    for name, column in ours.items():
        assert np.array_equal(theirs[name].numpy(), np.array(column, object))


@pytest.mark.parametrize("copies", [1, 20])
def test_steps_are_padded_to_the_longest_record(copies):
    rows = [{"x": [1.0, 2, 3, 4], "t": ["é"]}, {"x": [5.0, 6], "t": ["a", "b"]}, {}]
    features = {
        "x": FixedLenSequenceFeature([2], np.float32, True, -1),
        "t": FixedLenSequenceFeature([], str, True),
    }
    records = list(map(encode_example, rows))
    batch = parse_example(records * copies, features)
    assert batch["x"].dtype == np.float32
    assert batch["x"].tolist() == [[[1, 2], [3, 4]], [[5, 6], [-1, -1]], [[-1, -1]] * 2] * copies
    assert batch["t"] == [["é", ""], ["a", "b"], ["", ""]] * copies
    assert parse_single_example(records[1], features)["x"].tolist() == [[5, 6]]
    assert parse_single_example(records[2], features)["x"].shape == (0, 2)


@pytest.mark.parametrize(("row", "cause"), [({}, "allow_missing=True"), ({"x": 1}, "whole steps")])
def test_a_record_that_is_not_whole_steps_is_refused(row, cause):
    with pytest.raises(ValueError, match=cause):
        parse_example([encode_example(row)], {"x": FixedLenSequenceFeature([2], np.int64)})


def test_a_feature_list_gives_its_steps():
    record = encode_sequence_example({}, {"x": [[1, 2], [3, 4]]})
    optional = FixedLenSequenceFeature([2], np.int64, allow_missing=True)
    _, lists = parse_sequence_example(record, None, {"x": optional, "y": optional})
    assert (lists["x"].tolist(), lists["y"].shape) == ([[1, 2], [3, 4]], (0, 2))
    with pytest.raises(ValueError, match="no feature list 'y'"):
        parse_sequence_example(record, None, {"y": FixedLenSequenceFeature([2], np.int64)})


@pytest.mark.heavy
def test_steps_are_padded_as_tensorflow_pads_them():
    import tensorflow as tf

    records = [encode_example(row) for row in [{"x": [1, 2, 3, 4], "t": "a"}, {"x": [5, 6]}, {}]]
    ours = {
        "x": FixedLenSequenceFeature([2], np.int64, True, -1),
        "t": FixedLenSequenceFeature([], bytes, True),
    }
    theirs = {
        "x": tf.io.FixedLenSequenceFeature([2], tf.int64, True, -1),
        "t": tf.io.FixedLenSequenceFeature([], tf.string, True),
    }
    found, expected = parse_example(records, ours), tf.io.parse_example(records, theirs)
    assert found["x"].tolist() == expected["x"].numpy().tolist()
    assert found["t"] == expected["t"].numpy().tolist()
