import gzip

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import aiodata
from aiodata import INFINITE, UNKNOWN, Dataset
from aiodata.formats.tables.readers import Arrow, Parquet


@pytest.fixture(params=["parquet", "file", "stream", "gzip"])
def rows(request, tmp_path):
    for number, count in enumerate((10, 0, 25, 5)):
        table, path = (
            pa.table({"n": pa.array(map(str, range(count)), pa.string()).dictionary_encode()}),
            tmp_path / str(number),
        )
        if request.param == "parquet":
            pq.write_table(table, path, row_group_size=4)
            continue
        new = pa.ipc.new_file if request.param == "file" else pa.ipc.new_stream
        with new(path, table.schema) as writer:
            writer.write_table(table, max_chunksize=4)
        if request.param == "gzip":
            path.write_bytes(gzip.compress(path.read_bytes()))
    return (aiodata.read_parquet if request.param == "parquet" else aiodata.read_arrow)(tmp_path)


async def test_tables_are_counted_without_decoding_a_row(rows, monkeypatch):
    datasets = [
        rows,
        rows.skip(3).repeat(2).batch(8),
        rows.auto_shard(2, 0),
        rows.map(str).shard(3, 1),
    ]
    lengths = [len(await ds.to_list()) for ds in datasets]
    for table in (Parquet, Arrow):
        monkeypatch.setattr(table, "decode", None)
    assert [await ds.count() for ds in datasets] == lengths == [40, 10, 35, 13]
    assert rows.cardinality() == UNKNOWN


async def test_what_footers_cannot_tell_is_counted_by_reading(rows):
    assert await rows.filter(lambda row: row["n"] == "9").count() == 2
    assert await rows.ignore_errors().count() == 40


async def test_a_cut_file_is_an_error_and_not_a_smaller_count(rows, tmp_path):
    (tmp_path / "2").write_bytes((tmp_path / "2").read_bytes()[:-30])
    with pytest.raises(aiodata.DataLossError, match="2, offset"):
        await rows.count()


async def test_counting_uses_up_no_epoch_and_refuses_an_endless_dataset():
    ds = Dataset.range(9).shuffle(9, 0).filter(bool)
    assert await ds.count() == 8
    async with ds.open() as it:
        assert it.epoch == 0
    with pytest.raises(ValueError, match="infinite"):
        await Dataset.range(3).repeat().count()


@pytest.mark.parametrize(
    ("declared", "problem"),
    [
        (3, "3 elements, but has more"),
        (9, "9 elements, but has 4"),
        (INFINITE, "no end, but has 4"),
    ],
)
async def test_a_wrong_declared_length_fails_after_the_elements_that_fit(declared, problem):
    ds, seen = Dataset.range(1, 5).filter(bool).assert_cardinality(declared), []
    assert ds.cardinality() == declared
    with pytest.raises(ValueError, match=problem):
        async for element in ds:
            seen.append(element)
    assert seen == [1, 2, 3, 4][: declared if declared > 0 else None]
    with pytest.raises(ValueError, match=problem):
        await ds.count()


async def test_a_declared_length_is_of_the_whole_dataset_under_any_policy(rows):
    shard = rows.assert_cardinality(40).auto_shard(2, 0)
    assert shard.batch(8).cardinality() == 3
    assert len(await shard.to_list()) == 20
    options = aiodata.Options(distribute=aiodata.DistributeOptions(auto_shard_policy="file"))
    with pytest.warns(aiodata.AiodataWarning, match="assert_cardinality"):
        assert len(await shard.with_options(options).to_list()) == 35


async def test_a_drain_may_end_a_declared_length_early():
    async with Dataset.range(10**6).assert_cardinality(10**6).open() as it:
        await anext(it)
        it.drain()
        assert len([element async for element in it]) < 10**6 - 1


@pytest.mark.parametrize(("workers", "expected"), [(1, 40), (2, 35)])
async def test_each_virtual_shard_counts_its_own_files(rows, workers, expected):
    assert await rows.auto_shard(workers, 0, virtual_shards=4).count() == expected
