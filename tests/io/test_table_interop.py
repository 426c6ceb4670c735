"""What pandas, polars, DuckDB and Hugging Face datasets write reads as it does in those tools."""

import datetime as dt
import re
from decimal import Decimal

import numpy as np
import pytest

import aiodata

pytestmark = pytest.mark.heavy

LABELS = ["a", "New York", "x/y=z%", "é"]
COLUMNS = {
    "id": list(range(12)),
    "label": LABELS * 3,
    "year": [2023, 2024, 2024] * 4,
    "score": [0.5, None, -1.25] * 4,
    "at": [dt.datetime(2024, 2, 29, 1, 2, 3, 4), None] * 6,
    "day": [dt.date(1969, 12, 31), dt.date(2024, 1, 1)] * 6,
    "price": [Decimal("1.10"), Decimal("-0.01")] * 6,
    "tokens": [[1, 2], [], None] * 4,
    "meta": [{"k": "v", "n": 1}, {"k": None, "n": 2}] * 6,
    "blob": [b"\xff\0", b""] * 6,
}


def by_id(rows):
    return sorted(rows, key=lambda row: row["id"])


@pytest.fixture
def datasets(monkeypatch, tmp_path):
    for name in ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    import datasets

    datasets.disable_progress_bars()
    return datasets


def records(frame):
    def plain(value):
        return value.tolist() if isinstance(value, np.ndarray) else value

    frame = frame.astype(object).where(frame.notna(), None)
    return [{k: plain(v) for k, v in row.items()} for row in frame.to_dict("records")]


async def test_pandas_files_and_partitioned_folders(tmp_path):
    import pandas as pd

    frame = pd.DataFrame(COLUMNS)
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_parquet(tmp_path / "folder", partition_cols=["label", "year"])
    frame.to_feather(tmp_path / "a.feather")
    for name, ours, theirs in [
        ("a.parquet", aiodata.read_parquet, pd.read_parquet),
        ("folder", aiodata.read_parquet, pd.read_parquet),
        ("a.feather", aiodata.read_arrow, pd.read_feather),
    ]:
        found, expected = await ours(tmp_path / name).to_list(), records(theirs(tmp_path / name))
        assert found == expected and list(found[0]) == list(expected[0])


async def test_pandas_gets_its_dtypes_and_index_back_after_a_filter(tmp_path):
    import pandas as pd

    frame = pd.DataFrame(
        {
            "small": np.arange(4, dtype="f4"),
            "nullable": pd.array([1, None, 3, 4], "Int8"),
            "size": pd.Categorical(["L", "S", "L", "S"], ["S", "M", "L"], ordered=True),
            "at": pd.date_range("2024-03-10", periods=4, freq="1ns", tz="Europe/Paris"),
            "wait": pd.to_timedelta([1, None, 3, 2**62], "ns"),
            "month": pd.period_range("2024-01", periods=4, freq="M"),
            "span": pd.interval_range(0, 4),
        },
        index=pd.Index(list("wxyz"), name="key"),
    )
    frame.to_parquet(tmp_path / "a")
    rows = aiodata.read_parquet(tmp_path / "a")
    for name, ds in {
        "columns": rows.skip(1),
        "rows": rows.filter(lambda row: row["small"]),
    }.items():
        (path,) = await aiodata.write_parquet(ds, tmp_path / name, None)
        pd.testing.assert_frame_equal(pd.read_parquet(path), frame[1:])


async def test_polars_files_streams_and_partitioned_folders(tmp_path):
    import polars as pl

    frame = pl.DataFrame(COLUMNS).with_columns(
        kind=pl.col("label").cast(pl.Categorical),
        level=pl.col("label").cast(pl.Enum(LABELS)),
        vector=pl.concat_list("id", "year").cast(pl.Array(pl.Int16, 2)),
    )
    frame.write_parquet(tmp_path / "a.parquet")
    frame.write_parquet(tmp_path / "folder", partition_by=["label", "day"])
    frame.write_ipc(tmp_path / "a.arrow", compression="zstd")
    frame.write_ipc_stream(tmp_path / "a.arrows")
    for name, ours, theirs in [
        ("a.parquet", aiodata.read_parquet, pl.read_parquet),
        ("folder", aiodata.read_parquet, pl.read_parquet),
        ("a.arrow", aiodata.read_arrow, pl.read_ipc),
        ("a.arrows", aiodata.read_arrow, pl.read_ipc_stream),
    ]:
        rows, expected = ours(tmp_path / name), theirs(tmp_path / name).sort("id")
        assert by_id(await rows.to_list()) == expected.to_dicts()
        assert await rows.count() == 12
        (path,) = await aiodata.write_parquet(
            rows.shuffle(5).filter(bool), tmp_path / f"{name}2", None
        )
        copy = pl.read_parquet(path).sort("id")
        assert copy.schema == expected.schema and copy.equals(expected)


async def test_duckdb_files_and_partitioned_folders(tmp_path):
    import duckdb
    import pyarrow as pa

    def query(sql):
        result = database.sql(sql)
        return [dict(zip(result.columns, row, strict=True)) for row in result.fetchall()]

    with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
        database.register("source", pa.table(COLUMNS))
        extra = "nullif(year, 2023) AS late, uuid() AS u, id::UTINYINT AS tiny"
        for name, settings in [("a", ""), ("folder", ", PARTITION_BY (label, day, late)")]:
            path = tmp_path / name
            database.sql(
                f"COPY (SELECT *, {extra} FROM source) TO '{path}' (FORMAT parquet{settings})"
            )
            files = f"{path}/**/*.parquet" if settings else path
            expected = query(f"SELECT * FROM read_parquet('{files}') ORDER BY id")
            assert by_id(await aiodata.read_parquet(path).to_list()) == expected

        edges = """'infinity'::DATE AS d, '-infinity'::TIMESTAMP AS t, '24:00:00'::TIME AS midnight,
            '2262-04-11 01:02:03.123456789'::TIMESTAMP_NS AS fine, MAP {'k': 1.5::FLOAT} AS m"""
        database.sql(f"COPY (SELECT {edges}) TO '{tmp_path}/edges' (FORMAT parquet)")
        rows = aiodata.read_parquet(tmp_path / "edges").ignore_errors()
        assert (await rows.get_single_element())["d"] == np.datetime64(2**31 - 1, "D")
        (path,) = await aiodata.write_parquet(rows.filter(bool), tmp_path / "copy", None)
        as_text = "SELECT COLUMNS(*)::VARCHAR FROM read_parquet('{}')".format
        assert query(as_text(path)) == query(as_text(tmp_path / "edges"))


async def test_hugging_face_saved_datasets_and_parquet(tmp_path, datasets):
    source = datasets.Dataset.from_dict({**COLUMNS, "image": np.ones((12, 2, 2), "u1").tolist()})
    source = source.class_encode_column("label").cast_column(
        "image", datasets.Array2D((2, 2), "uint8")
    )
    source.save_to_disk(tmp_path / "saved", num_shards=3)
    loaded = datasets.load_from_disk(tmp_path / "saved")
    loaded.map(lambda row: {"id": -1})  # This leaves a cache file among the data.
    assert list((tmp_path / "saved").glob("cache-*"))
    source.to_parquet(tmp_path / "a.parquet")
    for rows in (
        aiodata.read_arrow(tmp_path / "saved"),
        aiodata.read_parquet(tmp_path / "a.parquet"),
    ):
        assert await rows.to_list() == list(loaded)
        assert await rows.count() == 12
        (path,) = await aiodata.write_parquet(
            rows.filter(bool), tmp_path / "copy", None, overwrite=True
        )
        copy = datasets.Dataset.from_parquet(path, cache_dir=tmp_path / "cache")
        assert copy.features == loaded.features and list(copy) == list(loaded)
    batch = (
        await aiodata.read_arrow(tmp_path / "saved", ["image"], values="numpy")
        .batch(12)
        .get_single_element()
    )
    assert (batch["image"].shape, batch["image"].dtype) == ((12, 2, 2), np.uint8)


def test_hugging_face_splits_are_refused_and_stale_shards_left_out(tmp_path, datasets):
    split = datasets.Dataset.from_dict({"x": [1, 2, 3]})
    for shards in (3, 2):
        both = datasets.DatasetDict(a=split, b=split)
        both.save_to_disk(tmp_path / "saved", num_shards={"a": shards, "b": 1})
    assert list(aiodata.read_arrow(tmp_path / "saved/a")) == list(split)
    with pytest.raises(ValueError, match=r"splits \['a', 'b'\].*saved/a'"):
        aiodata.read_arrow(tmp_path / "saved")


@pytest.mark.parametrize("kind", ["parquet", "feather"])
async def test_a_named_range_index_of_pandas_stays_with_its_rows(tmp_path, kind):
    import pandas as pd

    frame = pd.DataFrame({"copy": range(500, 560, 3)}, pd.RangeIndex(500, 560, 3, name="order"))
    if kind == "parquet":
        frame.to_parquet(tmp_path / "a", row_group_size=7)
    else:
        frame.to_feather(tmp_path / "a", chunksize=7)
    rows = (aiodata.read_parquet if kind == "parquet" else aiodata.read_arrow)(tmp_path / "a")
    assert await rows.to_list() == [{"copy": n, "order": n} for n in frame.index]
    (path,) = await aiodata.write_parquet(rows.shuffle(20, seed=0), tmp_path / "b")
    pd.testing.assert_frame_equal(pd.read_parquet(path).sort_index(), frame, check_index_type=False)


async def test_a_range_index_without_a_name_labels_no_other_rows(tmp_path):
    import pandas as pd
    import pyarrow as pa

    frame = pd.DataFrame({"copy": range(30)})[10:]
    frame.to_parquet(tmp_path / "a")
    tables = aiodata.Dataset.from_tensors(pa.Table.from_pandas(frame))
    for name, rows in {"b": aiodata.read_parquet(tmp_path / "a"), "c": tables.unbatch()}.items():
        (path,) = await aiodata.write_parquet(rows.shuffle(20, seed=0), tmp_path / name)
        assert list(pd.read_parquet(path).index) == list(range(20))


def test_partitions_that_pandas_and_duckdb_write_keep_their_types(tmp_path):
    import duckdb
    import pandas as pd

    frame = pd.DataFrame({"id": [1, 2], "_day": [7, 8], "spam": [False, True]})
    frame.to_parquet(tmp_path / "a", partition_cols=["_day", "spam"])
    duckdb.sql(f"COPY frame TO '{tmp_path}/b' (FORMAT parquet, PARTITION_BY (_day, spam))")
    for name in "ab":
        assert list(aiodata.read_parquet(tmp_path / name)) == frame.to_dict("records")


def test_a_delta_table_is_refused_with_a_way_that_works(tmp_path):
    deltalake = pytest.importorskip("deltalake")
    import pyarrow

    path = str(tmp_path)
    table = pyarrow.table({"id": [1, 2, 3], "day": [1, 1, 2]})
    deltalake.write_deltalake(path, table, partition_by=["day"])
    deltalake.DeltaTable(path).delete("id = 2")
    for files in (path, f"{path}/day=1", f"{path}/*/*.parquet"):
        with pytest.raises(ValueError, match="is a Delta table") as caught:
            aiodata.read_parquet(files)
    way = re.search(r"as in (.*), or pass", str(caught.value))[1]
    advised = eval(way, {"Dataset": aiodata.Dataset, **locals()})
    listed = aiodata.read_parquet(deltalake.DeltaTable(path).file_uris(), partitioning="hive")
    assert by_id(advised) == by_id(listed) == [{"id": 1, "day": 1}, {"id": 3, "day": 2}]
