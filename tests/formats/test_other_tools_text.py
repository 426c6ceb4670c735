"""CSV and JSON Lines written by pandas, polars, DuckDB and datasets read as they do there."""

import math

import pytest

import aiodata

pytestmark = pytest.mark.heavy

TYPES = {"id": int, "n": int, "x": float, "flag": bool}
TEXTS = ["plain", "a, b; c|d", 'say "hi"', "two\nlines", "c\r\nd", " é 日本 😀 ", "C:\\dir", None]
FLOATS = [0.5, -1.25, 1e-7, 1234.5, 1e21, None, 3.0]


def make_rows(count):
    return [
        {
            "id": i,
            "text": TEXTS[i % 8],
            "n": None if i % 5 == 1 else -(2**40) + i,
            "x": FLOATS[i % 7],
            "flag": i % 3 == 0,
        }
        for i in range(count)
    ]


def by_pandas(rows, path, kind):
    import pandas as pd

    types = {"n": "Int64"}
    frame = pd.DataFrame(rows).astype(types)
    if kind == "csv":
        frame.to_csv(path, index=False)
        back = pd.read_csv(path, dtype=types)
    else:
        frame.to_json(path, orient="records", lines=True)
        back = pd.read_json(path, lines=True, dtype=types, precise_float=True)
    return back.astype(object).where(back.notna(), None).to_dict("records")


def by_polars(rows, path, kind):
    import polars as pl

    if kind == "csv":
        pl.DataFrame(rows).write_csv(path)
        return pl.read_csv(path).to_dicts()
    pl.DataFrame(rows).write_ndjson(path)
    return pl.read_ndjson(path).to_dicts()


def by_duckdb(rows, path, kind, options=""):
    import duckdb
    import pyarrow as pa

    with duckdb.connect(config={"autoinstall_known_extensions": False}) as db:
        db.register("rows", pa.Table.from_pylist(rows))
        db.execute(f"COPY rows TO '{path}' (FORMAT {'csv' if kind == 'csv' else 'json'}{options})")
        source = f"{path}/**/*.*" if path.is_dir() else path
        function = "read_csv" if kind == "csv" else "read_json"
        result = db.execute(f"FROM {function}('{source}', hive_partitioning=false)")
        names = [column[0] for column in result.description]
        return [dict(zip(names, row, strict=True)) for row in result.fetchall()]


def by_datasets(rows, path, kind):
    import datasets

    ds, cache = datasets.Dataset.from_list(rows), str(path.parent / ".cache")
    if kind == "csv":
        ds.to_csv(path)
        return datasets.Dataset.from_csv(str(path), cache_dir=cache).to_list()
    ds.to_json(path)
    return datasets.Dataset.from_json(str(path), cache_dir=cache).to_list()


def ours(path, kind):
    if kind == "csv":
        return list(aiodata.read_csv(path, types=TYPES, null_values=[""]))
    return list(aiodata.read_jsonl(path))


def assert_same(found, expected):
    assert len(found) == len(expected)
    for row, other in zip(found, expected, strict=True):
        assert list(row) == list(other)
        # pandas' quick float parser, which datasets uses, can be a last digit off.
        if None not in (row["x"], other["x"]) and math.isclose(row["x"], other["x"], rel_tol=1e-15):
            other["x"] = row["x"]
        assert row == other


each_tool = pytest.mark.parametrize("tool", [by_pandas, by_polars, by_duckdb, by_datasets])
each_kind = pytest.mark.parametrize("kind", ["csv", "jsonl"])


@each_tool
@each_kind
@pytest.mark.parametrize("count", [40, 20_000], ids=["small", "large enough for pyarrow"])
def test_a_file_reads_as_its_writer_reads_it(tmp_path, tool, kind, count):
    path = tmp_path / f"a.{kind}"
    expected = tool(make_rows(count), path, kind)
    assert len(expected) == count
    assert_same(ours(path, kind), expected)


@each_tool
@each_kind
def test_a_folder_of_parts_reads_in_order_without_its_markers(tmp_path, tool, kind):
    rows, expected = make_rows(90), []
    (tmp_path / "_SUCCESS").touch()
    for part in range(3):
        (folder := tmp_path / f"day={part}").mkdir()
        found = tool(rows[30 * part : 30 * part + 30], folder / f"part-0.{kind}", kind)
        expected += [{**row, "day": part} for row in found]
    assert_same(ours(tmp_path, kind), expected)


def test_duckdbs_partitioned_folder_reads_as_duckdb_reads_it(tmp_path):
    import duckdb

    by_duckdb(make_rows(60), tmp_path / "out", "csv", ", PARTITION_BY (n)")
    result = duckdb.sql(f"FROM read_csv('{tmp_path}/out/**/*.csv') ORDER BY id")
    expected = [dict(zip(result.columns, row, strict=True)) for row in result.fetchall()]
    assert_same(sorted(ours(tmp_path / "out", "csv"), key=lambda row: row["id"]), expected)


@each_kind
@pytest.mark.parametrize("codec", ["gzip", "zstd"])
def test_duckdbs_own_compressed_folder_is_read(tmp_path, kind, codec):
    options = f", PER_THREAD_OUTPUT, COMPRESSION {codec}"
    expected = by_duckdb(make_rows(500), tmp_path / "out", kind, options)
    assert_same(ours(tmp_path / "out", kind), expected)


@pytest.mark.parametrize("tool", [by_pandas, by_polars, by_duckdb])
@pytest.mark.parametrize("names", [["n"], ["n", "x"]])
def test_rows_of_nulls_are_kept_on_request(tmp_path, tool, names):
    rows = [dict.fromkeys(names, value) for value in (1, None, 2, None)]
    assert tool(rows, tmp_path / "a.csv", "csv") == rows
    types = {name: TYPES[name] for name in names}
    assert list(aiodata.read_csv(tmp_path / "a.csv", types=types, keep_empty_rows=True)) == rows
