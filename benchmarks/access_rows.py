"""Full shuffles of stored data: a saved dataset, and a folder of small files on the slow store."""

import asyncio
import random
from pathlib import Path

import numpy as np

import aiodata
from benchmarks import files
from benchmarks.row import Row
from benchmarks.storage_rows import store

FILE_BYTES = 20_000


def tokenized(size):
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(5, 0.6, size).astype(int).clip(8, 2048)
    return [rng.integers(50_000, size=length, dtype=np.int32) for length in lengths]


@files.cached
def saved_rows(folder, size):
    import datasets

    tokens = tokenized(size)
    for kind, values in {"arrays": tokens, "lists": map(np.ndarray.tolist, tokens)}.items():
        rows = [{"id": number, "input_ids": each} for number, each in enumerate(values)]
        asyncio.run(aiodata.Dataset.from_sequence(rows).save(folder / kind))
    datasets.disable_progress_bars()
    datasets.Dataset.from_dict({"id": range(size), "input_ids": tokens}).save_to_disk(folder / "hf")


def saved(size, kind):
    return Path(saved_rows(size)[0]).parent / kind


def totals(rows):
    ids = tokens = 0
    for row in rows:
        ids, tokens = ids + int(row["id"]), tokens + len(row["input_ids"])
    return [ids, tokens]


shuffled = Row(
    "shuffled",
    "60,000 tokenized rows on disk, one by one in a full shuffle",
    size=60_000,
    expected=lambda size: [size * (size - 1) // 2, sum(map(len, tokenized(size)))],
    prepare=saved_rows,
)
shuffled.target("aiodata, arrays", "datasets, arrays", at_least=5)
shuffled.target("aiodata, lists", "datasets, lists", at_least=5)


@shuffled.entrant("aiodata, lists", needs="datasets", kind="lists")
@shuffled.entrant("aiodata, arrays", needs="datasets", kind="arrays")
def shuffled_aiodata(trial, kind):
    folder, load = saved(trial.size, kind), aiodata.Dataset.load
    list(load(folder).take(1))  # Imports are left out of the timing.
    with trial.timed():
        return totals(load(folder).global_shuffle(0))


@shuffled.entrant("aiodata, read_arrow", needs="datasets")
def shuffled_arrow(trial):
    folder, read = saved(trial.size, "hf"), aiodata.read_arrow
    list(read(folder, values="numpy").take(1))
    with trial.timed():
        return totals(read(folder, values="numpy").global_shuffle(0))


@shuffled.entrant("datasets, lists", "peer", needs="datasets", style=None)
@shuffled.entrant("datasets, arrays", "peer", needs="datasets", style="numpy")
def shuffled_datasets(trial, style):
    import datasets

    folder = saved(trial.size, "hf")
    with trial.timed():
        rows = datasets.load_from_disk(folder).with_format(style)
        return totals(rows.shuffle(0, keep_in_memory=True))


@files.cached
def numbered_files(folder, size):
    for number in range(size):
        (folder / f"{number:05}.bin").write_bytes(number.to_bytes(4) * (FILE_BYTES // 4))


whole_files = Row(
    "files",
    "3,000 files of 20 KB over HTTP, 30 ms a request, in a full shuffle",
    size=3000,
    expected=lambda size: size * (size - 1) // 2,
    prepare=numbered_files,
    noisy=True,
)
whole_files.target("aiodata", "aiohttp, 128 at once", at_least=0.8)


@whole_files.entrant("aiodata", needs="aiohttp")
async def files_aiodata(trial):
    with store(numbered_files(trial.size)) as urls:
        ds = aiodata.read_files(urls).global_shuffle(0)
        with trial.timed():
            return sum([int.from_bytes(file["data"][-4:]) async for file in ds])


@whole_files.entrant("aiohttp, 128 at once", "baseline", needs="aiohttp")
async def files_by_hand(trial):
    import aiohttp

    permits = asyncio.Semaphore(128)

    async def number_of(url):
        async with permits, session.get(url) as reply:
            return int.from_bytes((await reply.read())[-4:])

    with store(numbered_files(trial.size)) as urls, trial.timed():
        random.Random(0).shuffle(urls)
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            return sum(await asyncio.gather(*map(number_of, urls)))
