"""Workloads whose rows are columns: Parquet files, arrays in memory, and large batches."""

import os

import numpy as np

import aiodata
from benchmarks import files
from benchmarks.row import Row

BATCH = 4096
LARGE_BATCH = 65_536
GROUP_ROWS = 2**17


def write_numbers(path, size, columns):
    """`id` counts the rows. Half of the other columns are random integers, and half floats."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng = np.random.default_rng(0)

    def group(first):
        count = min(GROUP_ROWS, size - first)
        others = {
            f"c{i}": rng.random(count) if i % 2 else rng.integers(0, 1000, count)
            for i in range(1, columns)
        }
        return pa.table({"id": np.arange(first, first + count), **others})

    with pq.ParquetWriter(path, group(0).schema) as writer:
        for first in range(0, size, GROUP_ROWS):
            writer.write_table(group(first))


@files.cached
def twenty_columns(folder, size):
    write_numbers(folder / "rows.parquet", size, 20)


@files.cached
def forty_columns(folder, size):
    write_numbers(folder / "rows.parquet", size, 40)


class Tally:
    def __init__(self, columns):
        self.columns = columns
        self.count = self.ids = 0

    def add(self, batch):
        assert len(batch) == self.columns and len(batch["id"]) <= BATCH
        self.count += len(batch["id"])
        self.ids += int(batch["id"].sum())

    def answer(self):
        return self.count, self.ids


def count_and_sum(size):
    return size, sum(range(size))


def as_numpy(batch):
    return {
        name: column.to_numpy()
        for name, column in zip(batch.schema.names, batch.columns, strict=True)
    }


def hugging_face():
    os.environ["HF_HUB_OFFLINE"] = os.environ["HF_DATASETS_OFFLINE"] = "1"
    os.environ["HF_HOME"] = str(files.CACHE / "huggingface")
    import datasets

    return datasets


parquet = Row(
    "parquet",
    "a million rows of 20 number columns, `read_parquet().batch(4096)`",
    size=1_000_000,
    expected=count_and_sum,
    prepare=twenty_columns,
    noisy=True,
)
parquet.target("aiodata", "pyarrow", "pyarrow, one thread", at_least=0.85)
parquet.target("aiodata", "datasets", at_least=1)


@parquet.entrant("aiodata")
async def parquet_aiodata(trial):
    import pyarrow.parquet  # noqa: F401  As for the peers, the import is not timed.

    ds, tally = aiodata.read_parquet(twenty_columns(trial.size)).batch(BATCH), Tally(20)
    with trial.timed():
        async for batch in ds:
            tally.add(batch)
    return tally.answer()


@parquet.entrant("pyarrow, one thread", "baseline", threads=False)
@parquet.entrant("pyarrow", "baseline", threads=True)
def parquet_pyarrow(trial, threads):
    import pyarrow as pa
    import pyarrow.parquet as pq

    pa.array([1]).to_numpy()  # The first conversion imports pandas.
    (path,), tally = twenty_columns(trial.size), Tally(20)
    with trial.timed():
        for batch in pq.ParquetFile(path).iter_batches(BATCH, use_threads=threads):
            tally.add(as_numpy(batch))
    return tally.answer()


@parquet.entrant("datasets", "peer", needs="datasets")
def parquet_datasets(trial):
    ds = hugging_face().IterableDataset.from_parquet(twenty_columns(trial.size))
    tally = Tally(20)
    with trial.timed():
        for table in ds.with_format("arrow").iter(BATCH):
            tally.add(as_numpy(table))
    return tally.answer()


def labelled_vectors(size):
    vectors = np.random.default_rng(0).random((size, 64), np.float32)
    vectors[:, 0] = np.arange(size) % 1000
    return {"x": vectors, "y": np.arange(size)}


def checked_sum(batch):
    """The labels' sum, with a look at whether the first vector is its label's."""
    assert batch["x"][0, 0] == batch["y"][0] % 1000
    return int(batch["y"].sum())


arrays = Row(
    "arrays",
    "`from_tensor_slices` of 200,000 rows (64 floats, a label), `global_shuffle`, `batch(256)`",
    size=200_000,
    expected=lambda size: sum(range(size)),
    noisy=True,
)
arrays.target("aiodata", "NumPy", at_least=0.5)


@arrays.entrant("aiodata")
async def arrays_aiodata(trial):
    ds = aiodata.Dataset.from_tensor_slices(labelled_vectors(trial.size))
    ds = ds.global_shuffle(seed=0).batch(256)
    with trial.timed():
        return sum([checked_sum(batch) async for batch in ds])


@arrays.entrant("NumPy", "baseline")
def arrays_numpy(trial):
    data, total = labelled_vectors(trial.size), 0
    with trial.timed():
        order = np.random.default_rng(0).permutation(trial.size)
        for first in range(0, trial.size, 256):
            chosen = order[first : first + 256]
            total += checked_sum({name: column[chosen] for name, column in data.items()})
    return total


@arrays.entrant("datasets", "peer", needs="datasets", size=20_000)
def arrays_datasets(trial):
    ds = hugging_face().Dataset.from_dict(labelled_vectors(trial.size)).with_format("numpy")
    with trial.timed():
        return sum(map(checked_sum, ds.shuffle(seed=0, keep_in_memory=True).iter(256)))


def large_batches(size):
    """Dicts of arrays, as pyarrow reads them. The first conversion, which imports, is not timed."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    pa.array([1]).to_numpy()
    (path,) = forty_columns(size)
    return lambda: map(as_numpy, pq.ParquetFile(path).iter_batches(LARGE_BATCH))


rebatch = Row(
    "rebatch",
    "batches of 65,536 rows and 40 columns, as pyarrow reads them from Parquet, cut to 4,096",
    size=8 * LARGE_BATCH,
    expected=count_and_sum,
    prepare=forty_columns,
    noisy=True,
)
rebatch.target("aiodata", "slicing", at_least=0.7)


@rebatch.entrant("aiodata")
async def rebatch_aiodata(trial):
    ds, tally = aiodata.Dataset.from_generator(large_batches(trial.size)).rebatch(BATCH), Tally(40)
    with trial.timed():
        async for batch in ds:
            tally.add(batch)
    return tally.answer()


@rebatch.entrant("slicing", "baseline")
def rebatch_slicing(trial):
    batches, tally = large_batches(trial.size), Tally(40)
    with trial.timed():
        for batch in batches():
            for first in range(0, len(batch["id"]), BATCH):
                tally.add({name: column[first : first + BATCH] for name, column in batch.items()})
    return tally.answer()
