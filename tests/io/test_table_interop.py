"""What pandas, polars, DuckDB and Hugging Face datasets write reads as it does in those tools."""

import datetime as dt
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


def test_a_folder_of_several_splits_is_not_mixed_without_a_word(tmp_path, datasets):
    split = datasets.Dataset.from_dict({"x": [1]})
    datasets.DatasetDict(train=split, test=split).save_to_disk(tmp_path / "saved")
    assert list(aiodata.read_arrow(tmp_path / "saved/train")) == [{"x": 1}]
    with pytest.warns(aiodata.AiodataWarning, match="several splits"):
        aiodata.read_arrow(tmp_path / "saved")
