"""head, count and verify."""

import gzip
import json
import re
import shutil
from pathlib import Path

import pytest

RECORDS = Path(__file__).parents[1] / "data" / "tfrecord"


def write(name, content):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def values(result):
    return [json.loads(line) for line in result.lines]


@pytest.mark.parametrize(
    ("options", "count"), [([], 10), (["-n", 0], 0), (["-n3"], 3), (["--all"], 25)]
)
def test_head_prints_as_many_as_asked(cli, options, count):
    write("a.txt", "".join(f"line {i}\n" for i in range(25)))
    result = cli("head", "a.txt", *options)
    assert (result.lines, result.err) == ([f"line {i}" for i in range(count)], "")


def test_head_does_not_reach_damage_after_its_records(cli):
    assert values(cli("head", "-n1", write("a.jsonl", "1\noops\n"))) == [1]
    result = cli("head", "a.jsonl", status=1)
    assert result.lines == ["1"]
    assert result.err.startswith("aiodata: a.jsonl, line 2: not valid JSON")


@pytest.mark.parametrize("name", ["A.CSV", "a.csv.gz", "a.csv-00000-of-00001", "a [1].tsv"])
def test_the_name_gives_the_format(cli, name):
    content = b"x;y\n1;2\n" if "tsv" not in name else b"x\ty\n1\t2\n"
    write(name, gzip.compress(content) if name.endswith("gz") else content)
    assert values(cli("head", name)) == [{"x": "1", "y": "2"}]


@pytest.mark.parametrize("kind", ["tfrecord", "parquet", "webdataset"])
def test_the_content_gives_a_binary_format(cli, kind):
    cli("convert", write("a.txt", "a\nb\n"), "data", "--to", kind, "--output-compression", "gzip")
    assert cli("count", "data").lines == ["2"]


def test_examples_are_shown_parsed_and_other_records_as_they_are(cli):
    first = values(cli("head", "-n1", RECORDS / "examples.tfrecord"))[0]
    assert (first["id"], first["ints"], first["name"]) == ([1], [1, 2, 3], ["one"])
    first = values(cli("head", "-n1", "--squeeze", RECORDS / "examples.tfrecord"))[0]
    assert (first["id"], first["ints"]) == (1, [1, 2, 3])
    sequence = values(cli("head", RECORDS / "sequence_example.tfrecord"))[1]
    assert sequence == {"context": {}, "feature_lists": {"tokens": [[5]]}}
    assert values(cli("head", "-n2", RECORDS / "plain.tfrecord")) == ["hello", "<3 bytes>"]
    assert values(cli("head", "-n1", "--base64", RECORDS / "plain.tfrecord")) == ["aGVsbG8="]


def test_bytes_that_merely_parse_as_protobuf_are_not_an_empty_example(cli):
    cli("convert", write("a.bin", "hi"), "a.tfrecord", "--record-bytes", 2)
    assert values(cli("head", "a.tfrecord")) == ["hi"]


@pytest.mark.parametrize(
    ("name", "content", "first", "options", "expected"),
    [
        ("a.csv", b"x\n\xe9\n", [], ["--encoding", "cp1252"], {"x": "é"}),
        ("a.csv", "x,x\n1,2\n", [], ["--column-names", 'a,"b,c"'], {"a": "1", "b,c": "2"}),
        ("a.csv", "x,y\n1,2\n3\n", [], ["--allow-ragged"], {"x": "3", "y": None}),
        ("a.csv", 'x,y\n1,"2"3\n', [], ["--no-quoting"], {"x": "1", "y": '"2"3'}),
        ("a.csv", "x,y\tz\n1,2\t3\n", [], ["--delimiter", "\\t"], {"x,y": "1,2", "z": "3"}),
        (
            "a.csv",
            "x;y\n1,234;\n",
            ["--types", "x:float"],
            ["--decimal", ","],
            {"x": 1.234, "y": ""},
        ),
        ("a.csv", "x\nNA\n", ["--types", "x:float"], ["--null-values", "NA"], {"x": None}),
        ("a.json", '[{"x": 1},\n{"x": 2}]', [], ["--json-array"], {"x": 2}),
        ("a.json", '[{"x": 1}]', [], ["--no-json-array"], [{"x": 1}]),
        ("a.jsonl.gz", "1\n", [], ["--compression", "none"], 1),
        ("a.jsonl", "123456\n", ["--max-record-bytes", 3], ["--max-record-bytes", 9], 123456),
        ("a.bin", "#ab", ["--record-bytes", 2], ["--header-bytes", 1], "ab"),
        ("a", "1\n", [], ["--format", "jsonl"], 1),
    ],
)
def test_the_option_that_an_error_names_settles_it(cli, name, content, first, options, expected):
    error = cli("head", write(name, content), *first, status=2 if name == "a" else 1).err
    assert options[0] in error and error.count("\n") == 1
    assert not re.search(r"\w=", error)
    assert values(cli("head", name, *first, *options))[-1] == expected


def test_rows_above_and_without_a_header(cli):
    options = "--skip-rows", 1, "--no-header", "--column-names", "a,b", "--types", "b:int"
    assert values(cli("head", write("a.csv", "x,y\n1,2\n"), *options)) == [{"a": "1", "b": 2}]


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ([], 2, "required: COMMAND"),
        (["head", "a.txt", "-n", "x"], 2, "must be a whole number"),
        (["head", "missing.txt"], 1, "missing.txt: No such file"),
        (["head", "new\nline.txt"], 1, "line.txt: No such file"),
        (["head", "."], 1, "s-00001-of-00002.txt: A member of a set of 2 shards is missing"),
        (["count", "s@2.txt"], 1, "s-00001-of-00002.txt: A member of a set of 2 shards is missing"),
        (["head", "a.txt", "a.csv"], 2, "a.txt is lines and a.csv is csv"),
        (["head", "a.txt", "--delimiter", ";"], 2, "--delimiter does not apply to lines files"),
        (["head", "a.txt", "--raw"], 2, "--raw does not apply to lines files"),
        (["head", "a.txt", "--encoding", "nope"], 2, "'nope'"),
        (["head", "a.csv", "--types", "x:date"], 2, "str, int, float"),
        (["head", "a.csv", "--no-header"], 2, "needs --column-names"),
        (["head", "a.txt", "-f", "fixed-length"], 2, "need --record-bytes"),
        (["head", "a.txt", "--storage-options", "key=1"], 2, "must be a JSON object"),
    ],
)
def test_a_mistake_gives_one_line(cli, arguments, status, words):
    for name in ("a.txt", "a.csv", "s-00000-of-00002.txt"):
        write(name, "x\n1\n")
    result = cli(*arguments, status=status)
    assert words in result.err and result.err.count("\n") == 1 and not result.lines


def test_traceback_lets_the_error_through(cli):
    with pytest.raises(FileNotFoundError):
        cli("head", "missing.txt", "--traceback")


def test_count_gives_the_total_or_each_files(cli):
    write("a.txt", "1\n2\n3\n")
    write("b.csv", "x\n1\n")
    assert cli("count", "*.txt", "b.csv").lines == ["4"]
    assert cli("count", "--each", "a.txt", "b.csv").lines == ["3\ta.txt", "1\tb.csv"]


def test_count_gives_no_number_for_a_damaged_file_unless_told_to_skip(cli):
    damaged = RECORDS / "bad_data_crc.tfrecord"
    assert cli("count", damaged, status=1).lines == []
    result = cli("count", damaged, "--skip-damaged")
    assert result.lines == ["4"]
    assert result.err == f"aiodata: skipped: {damaged}, offset 21: a record fails its checksum\n"


def test_verify_goes_on_through_all_files(cli):
    shutil.copy(RECORDS / "bad_data_crc.tfrecord", "bad.tfrecord")
    write("twice.csv", "x,x\n1,2\n")
    assert cli("verify", write("good.txt", "a\n")).lines == ["good.txt: ok, 1 record"]
    result = cli("verify", "bad.tfrecord", "twice.csv", "good.txt", status=1)
    assert result.lines[:3] == [
        "bad.tfrecord: DAMAGED, 1 fault, 4 records read",
        "  bad.tfrecord, offset 21: a record fails its checksum",
        "twice.csv: UNREADABLE",
    ]
    assert "duplicate names" in result.lines[3]
    assert result.lines[4:] == ["good.txt: ok, 1 record"]
    assert result.err == "aiodata: 2 of 3 files failed\n"


def test_verify_lists_only_the_first_faults(cli):
    lines = cli("verify", write("a.jsonl", "oops\n" * 50), status=1).lines
    assert lines[0] == "a.jsonl: DAMAGED, 50 faults, 0 records read"
    assert lines[21:] == ["  and 30 more"]
