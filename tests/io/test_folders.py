"""Every reader of rows lists a folder, takes its partitions and joins its files in one way."""

import datetime as dt
import json
import re

import fsspec
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import aiodata
from aiodata import Dataset
from support.web_server import web_server

UUID = "0a1b2c3d-0000-4000-8000-0123456789ab"
with_headers = pytest.mark.parametrize("kind", ["csv", "parquet", "arrow"])
of_rows = pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet", "arrow"])


@pytest.fixture(params=["local", "memory"])
def root(request, tmp_path):
    if request.param == "local":
        yield str(tmp_path)
        return
    yield f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").rm(tmp_path.name, recursive=True)


def put(path, content=""):
    """Text as it is, or columns in the format that the extension names."""
    with fsspec.open(path, "wb") as file:
        if isinstance(content, str):
            file.write(content.encode())
            return path
        table = pa.table(content)
        if path.endswith("jsonl"):
            file.write("".join(json.dumps(row) + "\n" for row in table.to_pylist()).encode())
        elif path.endswith("arrow"):
            with pa.ipc.new_file(file, table.schema) as writer:
                writer.write_table(table)
        else:
            (pq.write_table if path.endswith("parquet") else pa.csv.write_csv)(table, file)
    return path


def read(kind, files, **arguments):
    return getattr(aiodata, f"read_{kind}")(files, **arguments)


# A folder's own list.


@pytest.mark.parametrize(
    ("name", "mark", "data"),
    [
        ("Delta", "_delta_log/00000000000000000000.json", "day=1"),
        ("Hudi", ".hoodie/hoodie.properties", "day=1"),
        ("Iceberg", f"metadata/00001-{UUID}.metadata.json", "data/day=1"),
        ("Iceberg", "metadata/v2.metadata.json", "data"),
    ],
)
def test_a_table_that_keeps_deleted_rows_is_refused_however_it_is_named(root, name, mark, data):
    put(f"{root}/t/{mark}", "{}")
    path = put(f"{root}/t/{data}/part-{UUID}.parquet", {"x": [1]})
    for files in (root, f"{root}/t/", f"{root}/t/{data}", f"{root}/t/**/*.parquet"):
        for call in (aiodata.read_parquet, Dataset.list_files):
            with pytest.raises(ValueError, match=f"/t is an? {name} table.*from_generator"):
                call(files)
    with pytest.raises(ValueError, match=name):
        list(aiodata.read_parquet(Dataset.from_sequence([f"{root}/t"])).ignore_errors())
    assert list(aiodata.read_parquet([path])) == [{"x": 1}]


def test_the_log_of_a_table_may_be_read(root):
    put(f"{root}/_delta_log/0.json", '{"add": 1}\n')
    for files in (f"{root}/_delta_log", f"{root}/_delta_log/*.json"):
        assert list(aiodata.read_jsonl(files)) == [{"add": 1}]


def test_only_what_spark_streaming_committed_is_read(root):
    def log(name, *parts):
        entries = [
            json.dumps({"path": f"s3a://moved/p%20{n}.jsonl", "action": "add"}) for n in parts
        ]
        put(f"{root}/_spark_metadata/{name}", "\n".join(["v1", *entries]))

    for part in range(4):
        put(f"{root}/p {part}.jsonl", {"x": [part]})
    log("8", 0)
    log("9.compact", 0, 1)
    log("10", 3)
    assert [row["x"] for row in aiodata.read_jsonl(root)] == [0, 1, 3]


def test_only_what_save_to_disk_lists_is_read(root):
    names = ["data-00000-of-00001.arrow", "data-00001-of-00003.arrow", "indices.arrow"]
    for number, name in enumerate(names):
        put(f"{root}/{name}", {"x": [number]})
    put(f"{root}/state.json", json.dumps({"_data_files": [{"filename": names[0]}]}))
    for files in (root, f"{root}/*.arrow", Dataset.from_sequence([root])):
        assert list(aiodata.read_arrow(files)) == [{"x": 0}]


@of_rows
def test_descriptions_beside_the_data_are_left_out(root, kind):
    put(f"{root}/a.{kind}", {"x": ["a"]})
    for name in ("README.md", "LICENSE", "dataset_info.json", "a.crc"):
        put(f"{root}/{name}", "{}\n{}\n")
    for files in (root, Dataset.from_sequence([root])):
        assert list(read(kind, files)) == list(read(kind, files).block_shuffle(0)) == [{"x": "a"}]


def test_json_and_markdown_are_data_for_their_own_readers(root):
    put(f"{root}/a.json", "1\n")
    put(f"{root}/b.md", "text\n")
    assert (list(aiodata.read_jsonl(root)), list(aiodata.read_lines(root))) == ([1], ["1", "text"])


# Splits.


@pytest.mark.parametrize(
    "names",
    [
        ["data/train-00000-of-00001.txt", "data/test-00000-of-00001.txt"],
        ["wiki.train.txt", "wiki.valid.txt", "notes.txt"],
        ["Train2017/a.txt", "Val2017/a.txt"],
    ],
)
def test_splits_are_refused_with_the_names_to_write(root, names):
    for name in names:
        put(f"{root}/{name}", name)
    with pytest.raises(ValueError, match="holds the splits") as caught:
        aiodata.read_lines(root)
    one, every = re.search("as in '(.*)', or all with '(.*)'", str(caught.value)).groups()
    assert list(aiodata.read_lines(one)) == names[:1]
    assert list(aiodata.read_lines(every)) == sorted(names)
    assert len(list(Dataset.list_files(root))) == len(names)


@pytest.mark.parametrize(
    "names",
    [
        ["train/test_1", "train/test_2"],
        ["split=train/a", "split=test/a"],
        ["dev/log", "test/log"],
        ["trains", "contest", "value"],
        ["train_times", "blood_test", "c", "d", "e"],
    ],
)
def test_names_that_only_resemble_splits_are_read(root, names):
    for name in names:
        put(f"{root}/{name}", name)
    assert list(aiodata.read_lines(root)) == sorted(names)


# Partitions.


@of_rows
@pytest.mark.parametrize("count", [1, 2000], ids=["few rows", "enough for columns"])
def test_partitions_become_typed_columns(root, kind, count):
    put(f"{root}/_day=7/spam=false/on=2024-01-31/zip=1/a.{kind}", {"x": ["a"] * count})
    put(f"{root}/_day=NULL/spam=True/on=2024-02-01/zip=2/a.{kind}", {"x": ["b"] * count})
    first = {"x": "a", "_day": 7, "spam": False, "on": dt.date(2024, 1, 31), "zip": 1}
    last = {"x": "b", "_day": None, "spam": True, "on": dt.date(2024, 2, 1), "zip": 2}
    assert list(read(kind, root)) == [first] * count + [last] * count
    assert next(iter(read(kind, root).batch(2 * count)))["spam"].sum() == count
    assert next(iter(read(kind, root, partitioning=None))) == {"x": "a"}
    assert next(iter(read(kind, root, partitioning={"zip": str}))) == first | {"zip": "1"}
    assert next(iter(read(kind, f"{root}/**/*.{kind}", partitioning="hive"))) == first


@of_rows
def test_a_files_own_column_outranks_its_folder(root, kind):
    put(f"{root}/x=1/a.{kind}", {"x": ["own"]})
    assert list(read(kind, root)) == [{"x": "own"}]


def test_types_of_csv_reach_its_partitions(root):
    put(f"{root}/n=007/a.csv", {"x": ["a"]})
    assert list(aiodata.read_csv(root, types={"n": int})) == [{"x": "a", "n": 7}]


@of_rows
def test_a_folder_that_is_found_late_does_not_lose_its_partitions(root, kind):
    put(f"{root}/n=1/spam=false/a.{kind}", {"x": ["a"]})
    names = Dataset.from_sequence([root]).map(str)
    with pytest.raises(ValueError, match="partitioning="):
        list(read(kind, names))
    typed = read(kind, names, partitioning={"n": int, "spam": bool})
    assert list(typed) == [{"x": "a", "n": 1, "spam": False}]
    assert list(read(kind, names, partitioning="hive")) == [{"x": "a", "n": "1", "spam": False}]


def test_names_in_bytes_have_their_partitions(tmp_path):
    put(path := f"{tmp_path}/n=1/a.jsonl", {"x": ["a"]})
    names = Dataset.from_sequence([path.encode()])
    assert list(aiodata.read_jsonl(names, partitioning="hive")) == [{"x": "a", "n": 1}]


@pytest.mark.parametrize("follow", [False, True])
def test_an_unknown_partitioning_is_refused(tmp_path, follow):
    with pytest.raises(ValueError, match="partitioning must be"):
        aiodata.read_jsonl(tmp_path, partitioning="none", follow=follow)


# Files that differ.


@with_headers
async def test_a_column_that_a_file_lacks_is_null_for_every_worker_and_resume(root, kind):
    put(f"{root}/1.{kind}", {"x": ["a", "b"], "old": ["o", "o"]})
    put(f"{root}/2.{kind}", {"new": ["n"], "x": ["c"]})
    expected = [{"x": x, "old": "o", "new": None} for x in "ab"]
    expected.append({"x": "c", "old": None, "new": "n"})
    rows = read(kind, root)
    assert await rows.to_list() == expected
    assert (await rows.batch(3).get_single_element())["new"] == [None, None, "n"]
    assert sorted(await rows.block_shuffle(0).to_list(), key=lambda row: row["x"]) == expected
    assert await read(kind, root).auto_shard(2, 0).to_list() == expected[:2]
    async with rows.open() as it:
        await anext(it)
        state = await it.checkpoint()
    async with read(kind, root).open(resume=state) as it:
        assert [row async for row in it] == expected[1:]


@pytest.mark.parametrize("first", [{"id": [1]}, {"id": [1], "score": [None]}])
async def test_fill_null_fills_a_column_that_a_file_lacks_or_has_no_type_for(root, first):
    put(f"{root}/1.parquet", first)
    put(f"{root}/2.parquet", {"id": [2], "score": [0.5]})
    for columns in (None, ["score"]):
        rows = aiodata.read_parquet(root, columns, values="numpy", fill_null=-1)
        assert (await rows.batch(2).get_single_element())["score"].tolist() == [-1, 0.5]
        assert await rows.count() == 2


@with_headers
def test_a_named_column_is_looked_for_in_every_file(root, kind):
    for number in range(70):
        put(f"{root}/{number:02}.{kind}", {"x": ["a"], **({"rare": ["r"]} if number == 1 else {})})

    def naming(name):
        return read(kind, root, **{"types": {name: str}} if kind == "csv" else {"columns": [name]})

    assert [row["rare"] for row in naming("rare")] == [None, "r"] + [None] * 68
    with pytest.raises(ValueError, match=r"names \['typo'\]"):
        list(naming("typo"))


@with_headers
def test_unrelated_tables_are_refused_unless_a_filter_parts_them(root, kind):
    put(f"{root}/orders.{kind}", {"item": ["a"]})
    put(f"{root}/users.{kind}", {"name": ["b"]})
    with pytest.raises(ValueError, match=r"users.* has the columns \['name'\].*concatenate"):
        list(read(kind, root))
    users = Dataset.list_files(root).filter(lambda path: "users." in path)
    assert list(read(kind, users)) == [{"name": "b"}]


@pytest.mark.parametrize("count", [2, 70])
def test_naive_and_zoned_times_are_not_read_as_one_column(root, count):
    noon = dt.datetime(2025, 6, 1, 12)
    for number in range(count):
        time = noon.replace(tzinfo=dt.UTC) if number == 1 else noon
        put(f"{root}/{number:02}.parquet", {"id": [number], "t": [[time]]})
    with pytest.raises(ValueError, match=r"01\.parquet: column 't'.*naive"):
        list(aiodata.read_parquet(root, values="numpy").ignore_errors())
    assert len(list(aiodata.read_parquet(root, ["id"]))) == count


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_null_columns_do_not_change_the_order_of_a_block_shuffle(tmp_path, kind):
    def order(**more):
        put(f"{tmp_path}/1.{kind}", {"x": [f"{n:0100}" for n in range(15_000)]})
        put(f"{tmp_path}/2.{kind}", {"x": ["last"], **more})
        return [row["x"] for row in read(kind, tmp_path).block_shuffle(0, blocks=1)]

    assert order(y=["y"]) == order()


# Servers.


@pytest.mark.parametrize(
    ("pattern", "names"),
    [("part-{0..1}", ["part-0", "part-1"]), ("p@2", ["p-00000-of-00002", "p-00001-of-00002"])],
)
def test_a_range_is_read_from_a_server_that_forbids_missing_names(pattern, names):
    with web_server() as server:
        server.files = {f"/{name}": name.encode() for name in names}
        server.on_request = lambda asked: asked.path in server.files or server.statuses.append(403)
        assert list(aiodata.read_lines(f"{server.url}/{pattern}")) == names
        with pytest.raises(Exception, match="403"):
            list(aiodata.read_lines(f"{server.url}/gone-{{0..1}}"))
