import asyncio
import json
import os
import warnings
from pathlib import Path

import pytest

import aiodata

RECORDS = Path(__file__).parents[1] / "data" / "tfrecord"
ROWS = [{"id": i, "name": f"Zoë, {i}", "score": i + 0.5} for i in range(5)]
NAMES = ["b.txt", "b.jsonl", "b.csv", "b.parquet", "b.tfrecord", "b.tar"]


@pytest.fixture
def rows(cli):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    return "rows.jsonl"


def values(cli, *arguments):
    return [json.loads(line) for line in cli("head", "--all", *arguments).lines]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.jsonl.gz", []),
        ("a.tsv", ["--types", "id:int,score:float"]),
        ("a.parquet", []),
        ("a.tfrecord.xz", ["--squeeze"]),
    ],
)
def test_rows_survive_the_way_there_and_back(cli, rows, name, options):
    assert cli("convert", rows, name).lines == [name]
    cli("convert", name, "back.jsonl", *options)
    assert list(aiodata.read_jsonl("back.jsonl")) == ROWS


@pytest.mark.parametrize("source", NAMES)
def test_every_format_converts_to_every_other(cli, source):
    Path("text.txt").write_text("first\nsecond\n")
    cli("convert", "text.txt", source)
    for target in NAMES:
        cli("convert", source, f"out/{target}")
        first, second = cli("head", f"out/{target}").lines
        assert "first" in first and "second" in second


@pytest.mark.parametrize("output", [["out/t.jsonl.gz", "--shards", 2], ["out/t@2.jsonl.gz"]])
def test_shards_are_named_before_the_extensions(cli, rows, output):
    paths = ["out/t-00000-of-00002.jsonl.gz", "out/t-00001-of-00002.jsonl.gz"]
    assert cli("convert", rows, *output).lines == paths
    assert Path(paths[0]).read_bytes()[:2] == b"\x1f\x8b"
    assert values(cli, "out/t@2") == ROWS[::2] + ROWS[1::2]


def test_resharding_tfrecord_keeps_every_byte(cli):
    cli("convert", RECORDS / "plain.tfrecord", "copy.tfrecord")
    assert Path("copy.tfrecord").read_bytes() == (RECORDS / "plain.tfrecord").read_bytes()


def test_samples_keep_their_keys_and_bytes_through_tfrecord_and_parquet(cli):
    samples = [{"__key__": "cat", "jpg": b"\xff\xd8", "json": b'{"a": 1}'}]
    asyncio.run(aiodata.write_webdataset(aiodata.Dataset.from_sequence(samples), "a.tar", None))
    for middle in ("b.tfrecord", "b.parquet"):
        cli("convert", "a.tar", middle)
        cli("convert", middle, "c.tar", "--overwrite")
        assert list(aiodata.read_webdataset("c.tar")) == samples


def test_a_finished_file_is_replaced_only_when_asked(cli, rows):
    Path("a.csv").write_text("mine")
    assert "pass --overwrite" in cli("convert", rows, "a.csv", status=1).err
    assert Path("a.csv").read_text() == "mine"
    cli("convert", rows, "a.csv", "--overwrite")
    assert cli("count", "a.csv").lines == ["5"]


def test_damage_leaves_no_output_unless_it_is_skipped(cli):
    Path("a.jsonl").write_text("1\noops\n3\n")
    cli("convert", "a.jsonl", "b.jsonl", "--shards", 2, status=1)
    assert os.listdir() == ["a.jsonl"]
    assert "line 2" in cli("convert", "a.jsonl", "b.jsonl", "--skip-damaged").err
    assert values(cli, "b.jsonl") == [1, 3]


def test_bytes_are_never_changed_without_a_word(cli):
    plain = RECORDS / "plain.tfrecord"
    assert "pass --raw" in cli("convert", plain, "a.jsonl", "--skip-damaged", status=1).err
    assert "pass --base64" in cli("convert", plain, "a.jsonl", "--raw", status=1).err
    cli("convert", plain, "a.jsonl", "--raw", "--base64")
    assert values(cli, "a.jsonl")[0] == "aGVsbG8="


def test_csv_output_takes_columns_a_delimiter_and_formula_escaping(cli):
    Path("a.jsonl").write_text('{"x": "=1"}\n{"y": 2}\n')
    assert "pass --columns" in cli("convert", "a.jsonl", "a.csv", status=1).err
    options = "--columns", "x,y", "--output-delimiter", ";"
    with warnings.catch_warnings(action="always"):
        assert "in front: 1; " in (err := cli("convert", "a.jsonl", "a.csv", *options).err)
    assert "--no-escape-formulas" in err
    assert Path("a.csv").read_bytes() == b"x;y\r\n'=1;\r\n;2\r\n"
    cli("convert", "a.jsonl", "b.csv", *options, "--no-escape-formulas", "--bom")
    assert Path("b.csv").read_bytes() == b"\xef\xbb\xbfx;y\r\n=1;\r\n;2\r\n"


def test_a_folder_is_converted_as_its_reader_reads_it(cli):
    for name, text in {
        "README.md": "# Data",
        "day=1/a.csv": "x\na",
        "day=2/a.csv": "x,y\nb,c",
    }.items():
        (path := Path("in", name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert values(cli, "in") == [{"x": "a", "y": None, "day": 1}, {"x": "b", "y": "c", "day": 2}]
    assert "day" not in values(cli, "in", "--partitioning", "none")[0]
    assert cli("count", "in").lines == ["2"]


def test_parquet_takes_a_schema_and_gives_chosen_columns(cli):
    import pyarrow.parquet

    Path("a.jsonl").write_text('{"x": 1, "y": [2]}\n')
    cli("convert", "a.jsonl", "a.parquet", "--schema", "x:int8,y:list<int16>")
    x, y = pyarrow.parquet.read_schema("a.parquet").types
    assert (x, y.value_type) == (pyarrow.int8(), pyarrow.int16())
    assert values(cli, "a.parquet", "--columns", "y") == [{"y": [2]}]


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["out"], 2, "pass --to"),
        (["-"], 2, "head --all"),
        (["a@2.csv", "--shards", 3], 2, "disagree"),
        (["a.csv", "--shards", 0], 2, "at least 1"),
        (["a.csv", "--schema", "x:int8"], 2, "does not apply to csv output"),
        (["a.parquet", "--schema", "x:integer"], 2, "'integer'"),
        (["a.csv.gz", "--output-compression", "none"], 2, "named as compressed"),
        (["a.txt"], 1, "a line is one piece of text"),
    ],
)
def test_a_mistake_gives_one_line_and_no_file(cli, rows, arguments, status, words):
    assert words in cli("convert", rows, *arguments, status=status).err
    assert os.listdir() == [rows]


@pytest.mark.parametrize("name", ["b.jsonl", "b.parquet"])
def test_squeeze_makes_a_feature_without_values_a_null(cli, name):
    rows = aiodata.Dataset.from_sequence([{"x": []}, {"x": [1]}])
    asyncio.run(aiodata.write_tfrecord(rows, "a.tfrecord", None))
    cli("convert", "a.tfrecord", name, "--squeeze")
    assert values(cli, name) == [{"x": None}, {"x": 1}]


def test_the_text_options_are_named_by_the_messages_that_call_for_them(cli):
    Path("a.txt").write_bytes(b"a\rb\n")
    Path("a.csv").write_text('x,y\n,\n"\\"a",2\n')
    assert "--newline '\\n'" in cli("count", "a.txt", status=1).err
    assert "--escapechar '\\'" in cli("count", "a.csv", status=1).err
    assert "--keep-empty-rows" in cli("count", "a.csv", "--escapechar", "\\", status=1).err
    assert cli("count", "a.txt", "--newline", "\\n").lines == ["1"]
    rows = values(cli, "a.csv", "--keep-empty-rows", "--escapechar", "\\")
    assert rows == [{"x": "", "y": ""}, {"x": '"a', "y": "2"}]
