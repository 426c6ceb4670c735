import datetime
import json
import math
import random

import numpy as np
import pytest

from aiodata.formats.jsonl import MAX_DEPTH, Jsonl, JsonlEncoder
from support.files import read, read_every_way, write


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.jsonl"


@pytest.mark.parametrize(
    "data",
    [
        b'{"a": "\xc3\xa9"}\n[2]\n',
        b'\xef\xbb\xbf{"a": "\xc3\xa9"}\r\n\xef\xbb\xbf[2]',
        b'\n\n  {"a": "\\u00e9"} \r \t\r[2]\r\r',
        '{"a": "é"}\n[2]\n'.encode("utf-16"),
    ],
)
def test_files_as_people_save_them_give_the_same_values(path, data):
    path.write_bytes(data)
    assert read_every_way(path, Jsonl()) == [{"a": "é"}, [2]]


def test_what_pythons_json_writes_is_read_exactly(path):
    values = [math.nan, {"a": [math.inf, -math.inf]}, 2**200, -(2**63) - 1, 0.1, "\ud800", None]
    path.write_text("".join(json.dumps(value) + "\n" for value in values))
    assert repr(read_every_way(path, Jsonl())) == repr(values)


@pytest.mark.parametrize("line", [b"{}{}", b"1 2", b'{"a":', b"{'a': 1}", b'"\xe9"', b"9" * 5000])
def test_a_bad_line_is_named_and_costs_only_itself(path, line):
    path.write_bytes(b"1\n\n" + line + b"\n3\n")
    one, damage, three = read_every_way(path, Jsonl(), sizes=[64])
    assert (one, three, damage.offset) == (1, 3, 3)
    assert str(damage).startswith(f"{path}, line 3: ")


def test_nesting_is_refused_past_the_stated_depth_and_no_sooner(path):
    def nested(depth):
        return "[" * depth + "]" * depth

    wide = json.dumps([{"text": '["' * 300}] * 300)
    lines = [nested(MAX_DEPTH), wide, nested(MAX_DEPTH + 1), '{"a":' * 100_000, "1"]
    path.write_text("\n".join(lines))
    deep, broad, *refused, one = read(path, Jsonl())
    assert (deep, broad, one) == (json.loads(lines[0]), json.loads(wide), 1)
    assert [f"more than {MAX_DEPTH} deep" in str(error) for error in refused] == [True, True]


ITEMS = [{"a": 'x",]\\', "b": [1, {"c": []}]}, {"a": "é"}]


@pytest.mark.parametrize(
    "text", [json.dumps(ITEMS), json.dumps(ITEMS) + "\n\n", "\n" + json.dumps(ITEMS, indent=2)]
)
def test_a_json_array_is_refused_until_the_user_says_what_it_is(path, text):
    path.write_text(text)
    for size in (1, 1000):
        with pytest.raises(ValueError, match=r"line \d: .* json_array=True"):
            read(path, Jsonl(), block_bytes=size)
    assert read_every_way(path, Jsonl(json_array=True)) == ITEMS


def test_lines_that_hold_arrays_are_records(path):
    path.write_text(json.dumps(ITEMS) + "\n")
    assert read(path, Jsonl(json_array=False)) == [ITEMS]
    path.write_text(f"{json.dumps(ITEMS)}\n\n{json.dumps(ITEMS)}")
    assert read_every_way(path, Jsonl()) == [ITEMS, ITEMS]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" [ ] ", []),
        ("[1,,2]", [1, "not valid JSON", 2]),
        ("[1,]", [1, "a comma too many"]),
        ("[1, 22", [1, "ends inside the array"]),
        ("[1] [2]", [1, "more text"]),
        ('[1, "%s", 3]' % ("x" * 30), [1, "max_record_bytes"]),
    ],
)
def test_faults_in_an_array_are_reported_in_place(path, text, expected):
    path.write_text(text)
    items = read_every_way(path, Jsonl(json_array=True, max_record_bytes=20))
    for item, wanted in zip(items, expected, strict=True):
        assert wanted in str(item) if isinstance(wanted, str) else item == wanted


def test_numpy_values_and_nan_are_written_as_themselves(path):
    row = {
        "a": np.arange(4).reshape(2, 2),
        "b": np.float32("nan"),
        "c": np.bool_(True),
        "d": np.datetime64("2024-01-02T03:04:05.000000006"),
        "e": datetime.date(2024, 1, 2),
    }
    write(path, JsonlEncoder(), [row])
    assert path.read_text() == (
        '{"a":[[0,1],[2,3]],"b":NaN,"c":true,"d":"2024-01-02T03:04:05.000000006",'
        '"e":"2024-01-02"}\n'
    )


def test_bytes_are_refused_rather_than_changed(path):
    with pytest.raises(TypeError, match="decode it"):
        write(path, JsonlEncoder(), [{"a": b"\xff"}])


@pytest.mark.parametrize("value", [np.timedelta64(5, "ns"), np.array([5], "m8[s]")])
def test_a_duration_does_not_lose_its_unit(path, value):
    with pytest.raises(TypeError, match="seconds"):
        write(path, JsonlEncoder(), [value])


def test_a_missing_time_is_written_as_null(path):
    write(path, JsonlEncoder(), [(days := np.array(["2024-01-02", "NaT"], "M8[D]")), days[1]])
    assert read(path, Jsonl()) == [["2024-01-02", None], None]


@pytest.mark.parametrize("key", [1, 0.5, True, None])
def test_a_key_that_is_not_text_becomes_text_unless_that_loses_one(path, key):
    with pytest.raises(ValueError, match="would be one key"):
        write(path, JsonlEncoder(), [[{json.dumps(key): "a", key: "b"}]])
    write(path, JsonlEncoder(), [{"a": {key: 1}}])
    assert read(path, Jsonl()) == [{"a": {json.dumps(key): 1}}]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps({"data": ["a", "b"]}, indent=2),
        "\n" + json.dumps({"a": 1}, indent=0).replace("\n", "\r\n"),
        '{"data": [\n  {"a": 1},\n  {"a": 2}\n]}',
        '{"a": 1,\n "b": 2}\n' * 2,
    ],
)
def test_an_indented_object_is_refused_with_the_way_out(path, text):
    path.write_bytes(text.encode())
    for size in (1, 1000):
        with pytest.raises(ValueError, match=r"indented JSON.*jq -c"):
            read(path, Jsonl(), block_bytes=size)


@pytest.mark.parametrize("first", ["{", '{"a": 1,'])
def test_a_cut_first_line_costs_only_itself(path, first):
    path.write_text(first + '\n{"a": 2}\n')
    damage, record = read_every_way(path, Jsonl())
    assert "line 1" in str(damage) and record == {"a": 2}


# Each group looks like a run of objects, and some give as many values as they have lines.
DECEPTIVE = [
    [b'{"a":[{}', b"{}]}"],
    [b'{"a":[{},', b"{}]}", b"{}{}"],
    [b'{"a":"}', b'{"}', b"{} {}"],
    [b'{"a":{}', b'{"b":1}}', b"{}{}"],
    [b"{}{}", b""],
    [b'{"a":\r1}'],
    [b'{"a":NaN}'],
    [b'{"a":"\xe9"}'],
    [b'{"a":' + b"[" * MAX_DEPTH + b"]" * MAX_DEPTH + b"}"],
    [b'{"a":"' + b"x" * 9_000 + b'"}'],
    [],
]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("group", range(len(DECEPTIVE)))
def test_a_large_file_reads_as_its_lines_do_one_by_one(path, group, seed):
    draw = random.Random(seed)
    lines = [json.dumps({"id": i, "text": "é" * draw.randrange(9)}).encode() for i in range(900)]
    at = [0, draw.randrange(900), 900][seed]
    lines[at:at] = DECEPTIVE[group]
    path.write_bytes(b"".join(line + b"\n" for line in lines))
    items = read_every_way(path, Jsonl(), sizes=[100, 17_000])
    assert [x["id"] for x in items if isinstance(x, dict) and "id" in x] == list(range(900))
