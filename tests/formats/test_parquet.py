import gzip
import importlib.util
import itertools
import os
import subprocess
import sys
import threading

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import aiodata
from aiodata.errors import DataLossError
from aiodata.formats.tables import format as table_format
from aiodata.formats.tables import parquet as parquet_file
from aiodata.formats.tables import parquet_writer as writer
from aiodata.formats.tables.parquet_writer import ParquetEncoder
from aiodata.formats.tables.readers import Parquet
from support.files import flatten, outline, read, read_blocks, read_every_way, write
from support.web_server import web_server

ROWS = [{"n": i, "text": f"row {i}", "pair": {"a": [i, None]}} for i in range(30)]


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.Table.from_pylist(ROWS), path, row_group_size=10, write_page_checksum=True)
    return path


def test_we_read_what_pyarrow_writes_and_resume_inside_a_row_group(path, monkeypatch):
    monkeypatch.setattr(table_format, "_BLOCK_BYTES", 400)
    assert read_every_way(path, Parquet(), [64]) == ROWS
    chosen = read(path, Parquet(("text", "n")))
    assert [list(row.items()) for row in chosen] == [
        [("text", r["text"]), ("n", r["n"])] for r in ROWS
    ]


def test_a_codec_in_the_name_may_be_inside_or_around_the_file(path):
    inside, around = path.with_suffix(".gzip"), path.with_suffix(".gz")
    inside.write_bytes(path.read_bytes())
    around.write_bytes(gzip.compress(path.read_bytes()))
    assert read(inside, Parquet()) == read(around, Parquet()) == ROWS


def test_a_missing_column_raises(path):
    with pytest.raises(ValueError, match=r"columns names \['nope'\]"):
        read(path, Parquet(("n", "nope")))


def test_a_damaged_row_group_costs_only_itself(path):
    chunk = pq.read_metadata(path).row_group(1).column(0)
    data = bytearray(path.read_bytes())
    data[chunk.data_page_offset - 3] ^= 1
    path.write_bytes(data)
    items = read_every_way(path, Parquet(), [64])
    assert "row group 1" in str(items.pop(10))
    assert items == ROWS[:10] + ROWS[20:]


NUMBERS = np.arange(150_000)


@pytest.fixture
def large(tmp_path):
    """Three row groups of many pages, in a file that is large enough for pyarrow to read itself."""
    path = tmp_path / "large.parquet"
    plain = {"compression": "none", "use_dictionary": False, "data_page_size": 8192}
    table = pa.table({"n": NUMBERS})
    pq.write_table(table, path, row_group_size=50_000, write_page_checksum=True, **plain)
    return path


@pytest.fixture
def direct_files(monkeypatch):
    """The files that pyarrow has opened itself."""
    opened = []
    monkeypatch.setattr(
        pa, "OSFile", lambda name, make=pa.OSFile: (opened.append(make(name)), opened[-1])[1]
    )
    return opened


def numbers_in(blocks):
    return np.concatenate([block.records.stacked()["n"] for block in blocks if block.records])


def break_reads(file):
    folder = os.open(".", os.O_RDONLY)
    os.dup2(folder, file.fileno())
    os.close(folder)


def test_damage_late_in_a_row_group_is_the_same_whoever_reads_the_file(
    large, direct_files, monkeypatch
):
    data = bytearray(large.read_bytes())
    data[data.index(NUMBERS[90_000:90_002].tobytes())] ^= 1
    large.write_bytes(data)
    blocks = list(read_blocks(str(large), Parquet()))
    assert [file.closed for file in direct_files] == [True]
    kept = np.concatenate([NUMBERS[: 50_000 + 2 * 16_384], NUMBERS[100_000:]])
    assert np.array_equal(numbers_in(blocks), kept)
    (damage,) = [block.damage for block in blocks if block.damage]
    assert damage.offset == pq.read_metadata(large).row_group(1).column(0).data_page_offset
    monkeypatch.setattr(parquet_file, "_LEAST_DIRECT_BYTES", 1 << 30)
    assert outline(flatten(blocks)) == outline(read(large, Parquet()))


@pytest.mark.parametrize("start", [0, 20_000])
def test_a_read_that_fails_once_loses_and_repeats_nothing(large, direct_files, start):
    blocks = read_blocks(str(large), Parquet(), start=[0, start])
    first = next(blocks)
    break_reads(direct_files[0])
    rest = list(blocks)
    assert not any(block.damage for block in rest)
    assert np.array_equal(numbers_in([first, *rest]), NUMBERS[start:])


def test_a_failing_disk_is_not_damage(large, direct_files):
    with open(large, "rb", buffering=0) as stream:
        blocks = read_blocks(str(large), Parquet(), stream=stream)
        next(blocks)
        break_reads(direct_files[0])
        break_reads(stream)
        with pytest.raises(IsADirectoryError):
            list(blocks)


@pytest.mark.parametrize("is_replaced", [False, True])
def test_an_open_file_is_read_whatever_happens_to_its_name(large, is_replaced):
    with open(large, "rb", buffering=0) as stream:
        other = large.read_bytes().replace(NUMBERS[5:7].tobytes(), bytes(16))
        large.unlink()
        if is_replaced:
            large.write_bytes(other)
        blocks = read_blocks(str(large), Parquet(), stream=stream)
        assert np.array_equal(numbers_in(blocks), NUMBERS)


@pytest.mark.parametrize(("columns", "rows"), [(2, 16_384), (20, 16_384), (200, 4096)])
def test_a_wide_table_gets_larger_blocks_within_a_limit(tmp_path, columns, rows):
    table = pa.table({f"c{i}": np.zeros(20_000) for i in range(columns)})
    pq.write_table(table, tmp_path / "a")
    assert len(next(read_blocks(str(tmp_path / "a"), Parquet())).records) == rows


def test_nanoseconds_are_kept_with_or_without_pandas(path):
    pq.write_table(pa.table({"u": pa.array([1], pa.timestamp("ns"))}), path)
    if importlib.util.find_spec("pandas"):
        assert read(path, Parquet(("u",)))[0]["u"].nanosecond == 1
    else:
        assert read(path, Parquet(("u",))) == [{"u": np.datetime64(1, "ns")}]


def test_a_cut_file_is_damage(path):
    path.write_bytes(path.read_bytes()[:-9])
    (damage,) = read(path, Parquet())
    assert isinstance(damage, DataLossError) and damage.path == str(path)


def test_rows_above_the_limit_are_refused_unread(path):
    assert ["max_record_bytes" in str(item) for item in read(path, Parquet(None, 4))] == [True] * 3


def test_arrows_pool_stays_small_over_64_row_groups_of_4_mib(tmp_path):
    table = pa.table({"blob": [np.random.default_rng(i).bytes(1 << 14) for i in range(256)]})
    options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    with pq.ParquetWriter(tmp_path / "a", table.schema, **options) as file:
        for _ in range(64):
            file.write_table(table)
    script = """
import sys, pyarrow
from aiodata.formats.tables.readers import Parquet
from aiodata.io.reading.open_file import read_steps
rows = sum(len(block.records) for block in read_steps(sys.argv[1], Parquet()))
print(rows, pyarrow.default_memory_pool().max_memory())
"""
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path / "a"])
    (tmp_path / "a").unlink()
    rows, peak = map(int, output.split())
    assert rows == 64 * 256
    assert 0 < peak < 32 << 20


def test_pyarrow_reads_what_we_write_with_numpy_types_kept(tmp_path):
    rows = [{"x": np.float32(i), "m": np.eye(2, dtype=np.int8), "z": np.array(1)} for i in range(2)]
    paths = write(tmp_path / "b", ParquetEncoder(None, "zstd"), rows, num_shards=3)
    tables = [pq.read_table(path) for path in paths]
    assert [table.num_rows for table in tables] == [1, 1, 0]
    assert tables[1].to_pylist() == [{"x": 1.0, "m": [[1, 0], [0, 1]], "z": 1}]
    assert tables[2].schema.types == [pa.float32(), pa.list_(pa.list_(pa.int8())), pa.int64()]


def test_early_rows_may_lack_keys_and_types(tmp_path):
    rows = [{"a": None, "b": 1}] * 7 + [{"a": "x", "b": 1.5, "c": True}]
    write(tmp_path / "b", ParquetEncoder(None, None), rows)
    assert read(tmp_path / "b", Parquet()) == [{"c": None, **row} for row in rows]


@pytest.mark.parametrize("late", [{"a": 1.5}, {"a": "x"}, {"a": 1, "b": 2}, {"s": {"y": 1}}])
@pytest.mark.parametrize("given", [True, False])
def test_a_late_row_that_does_not_fit_is_refused_not_changed(tmp_path, monkeypatch, late, given):
    monkeypatch.setattr(writer, "_ROW_GROUPS_BYTES", 1)
    schema = pa.schema({"a": pa.int64(), "s": pa.struct({"x": pa.int64()})}) if given else None
    with pytest.raises(ValueError, match="schema="):
        write(tmp_path / "b", ParquetEncoder(schema, None), [{"a": 1, "s": {"x": 1}}] * 7 + [late])


def test_a_schema_sets_the_types(tmp_path):
    schema = pa.schema({"a": pa.uint64(), "m": pa.map_(pa.string(), pa.int8())})
    write(tmp_path / "b", ParquetEncoder(schema, None), [{"a": 2**63, "m": {"k": 1}}, {"a": 1}])
    assert read(tmp_path / "b", Parquet()) == [{"a": 2**63, "m": [("k", 1)]}, {"a": 1, "m": None}]


def test_a_filter_with_coalesce_prunes_nothing_and_lets_an_earlier_filter_prune(path):
    data = bytearray(path.read_bytes())
    data[pq.read_metadata(path).row_group(0).column(0).data_page_offset - 1] ^= 1
    path.write_bytes(data)
    n, ds = pc.field("n"), aiodata.read_parquet(path)
    late = pc.coalesce(n, 0) >= 25
    assert list(ds.filter(n >= 10).filter(late)) == ROWS[25:]
    with pytest.raises(DataLossError, match="row group 0"):
        list(ds.filter(late & (n >= 10)))


def test_the_first_remote_file_is_fetched_while_the_footers_are_compared(path):
    together = threading.Barrier(3, timeout=20)  # Each file's footer, and the first file's rows.
    with web_server() as server:
        server.files.update({"/a": path.read_bytes(), "/b": path.read_bytes()})
        arrivals = itertools.count()
        server.on_request = lambda _: next(arrivals) < 3 and together.wait()
        assert list(aiodata.read_parquet([f"{server.url}/a", f"{server.url}/b"])) == ROWS * 2
    assert not together.broken
