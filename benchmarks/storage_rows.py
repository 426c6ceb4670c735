"""Workloads that read from a slow store: 30 ms a request, and 40 MB/s a connection."""

import asyncio
import os
import tempfile
from contextlib import contextmanager

import numpy as np

import aiodata
from benchmarks import files
from benchmarks.row import Row
from benchmarks.slow_store import serving

LINES = 20
RECORD_BYTES = 64 << 10
COLUMNS = ["c00", "c01", "c10"]


@contextmanager
def store(paths):
    """Imports are left out of every timing, so the HTTP client is imported here."""
    import aiohttp  # noqa: F401
    import fsspec.implementations.http  # noqa: F401

    with serving(paths) as urls:
        yield urls


@files.cached
def small_files(folder, size):
    for number in range(size):
        lines = (f"{number * LINES + line:<99}\n" for line in range(LINES))
        (folder / f"{number:05}.txt").write_text("".join(lines))


many = Row(
    "many",
    "1,000 files of 20 lines over HTTP, 30 ms a request",
    size=1000,
    expected=lambda size: sum(range(size * LINES)),
    prepare=small_files,
    noisy=True,
)
many.target("aiodata, 64 reads", "aiohttp, 64 at once", at_least=0.8)
many.target("aiodata", "aiohttp, 64 at once", at_least=0.5)


@many.entrant("aiodata, 64 reads", needs="aiohttp", reads=64)
@many.entrant("aiodata", needs="aiohttp", reads=None)
async def many_aiodata(trial, reads):
    with store(small_files(trial.size)) as urls:
        ds = aiodata.read_lines(urls, num_parallel_reads=reads)
        with trial.timed():
            return sum([int(line) async for line in ds])


@many.entrant("aiohttp, 64 at once", "baseline", needs="aiohttp")
async def many_by_hand(trial):
    import aiohttp

    permits = asyncio.Semaphore(64)

    async def total_of(url):
        async with permits, session.get(url) as reply:
            return sum(map(int, (await reply.read()).decode().splitlines()))

    with store(small_files(trial.size)) as urls, trial.timed():
        async with aiohttp.ClientSession() as session:
            return sum(await asyncio.gather(*map(total_of, urls)))


@files.cached
def large_file(folder, size):
    with open(folder / "records.bin", "wb") as file:
        file.writelines(
            number.to_bytes(8, "little") * (RECORD_BYTES // 8)
            for number in range(size * 2**20 // RECORD_BYTES)
        )


def last_number(record):
    return int.from_bytes(record[-8:], "little")


large = Row(
    "large",
    "one file of 128 MiB over HTTP, 30 ms a request and 40 MB/s a connection, in MiB",
    size=128,
    expected=lambda size: sum(range(size * 2**20 // RECORD_BYTES)),
    prepare=large_file,
)
large.target("aiodata", "aiohttp, 8 ranges at once", at_least=0.8)


@large.entrant("aiodata", needs="aiohttp")
async def large_aiodata(trial):
    with store(large_file(trial.size)) as urls:
        ds = aiodata.read_fixed_length(urls, RECORD_BYTES)
        with trial.timed():
            return sum([last_number(record) async for record in ds])


@large.entrant("aiohttp, 8 ranges at once", "baseline", needs="aiohttp")
async def large_by_hand(trial):
    import aiohttp

    step = trial.size * 2**20 // 8

    async def total_of(start):
        asked = {"Range": f"bytes={start}-{start + step - 1}"}
        async with session.get(urls[0], headers=asked) as reply:
            data = memoryview(await reply.read())
        return sum(last_number(data[:end]) for end in range(RECORD_BYTES, step + 1, RECORD_BYTES))

    with store(large_file(trial.size)) as urls, trial.timed():
        async with aiohttp.ClientSession() as session:
            return sum(await asyncio.gather(*map(total_of, range(0, 8 * step, step))))


@files.cached
def wide_tables(folder, size):
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng = np.random.default_rng(0)
    for shard, ids in enumerate(np.array_split(np.arange(size), files.SHARDS)):
        columns = {"c00": ids, **{f"c{i:02}": rng.random(len(ids)) for i in range(1, 20)}}
        pq.write_table(pa.table(columns), folder / f"{shard}.parquet", row_group_size=25_000)


remote_parquet = Row(
    "remote-parquet",
    "3 of 20 columns of 800,000 rows in 8 Parquet files on the slow store, `batch(4096)`",
    size=800_000,
    expected=lambda size: size * (size - 1) // 2,
    prepare=wide_tables,
)
remote_parquet.target("aiodata", "datasets, streaming", at_least=1)


@remote_parquet.entrant("aiodata", needs="pyarrow")
async def remote_parquet_aiodata(trial):
    import pyarrow.parquet  # noqa: F401

    with store(wide_tables(trial.size)) as urls, trial.timed():
        ds = aiodata.read_parquet(urls, COLUMNS).batch(4096)
        return sum([int(batch["c00"].sum()) async for batch in ds])


@remote_parquet.entrant("datasets, streaming", "peer", needs="datasets")
def remote_parquet_datasets(trial):
    with tempfile.TemporaryDirectory() as home, store(wide_tables(trial.size)) as urls:
        # It would otherwise report each load to its makers.
        os.environ.update(HF_HOME=home, HF_HUB_OFFLINE="1", HF_UPDATE_DOWNLOAD_COUNTS="0")
        import datasets

        ds = datasets.load_dataset(
            "parquet", data_files=urls, columns=COLUMNS, split="train", streaming=True
        )
        with trial.timed():
            batches = ds.with_format("arrow").iter(4096)
            return sum(int(batch["c00"].to_numpy().sum()) for batch in batches)
