"""Random pretraining pipelines, stopped anywhere and resumed on other numbers of workers."""

import gzip
import json
import os
import random
from collections import Counter

import anyio.lowlevel
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import aiodata
from aiodata import AUTOTUNE, Dataset
from aiodata.io.reading.blockwise import layout, splitting

SHARDS, STEP = 6, 12
CASES = range(int(os.environ.get("AIODATA_PRETRAINING_CASES", "5")))


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    """So that a few kilobytes have many ranges, pieces and windows."""
    monkeypatch.setattr(splitting, "_RANGE_BYTES", 400)
    monkeypatch.setattr(splitting, "_LEAST_TABLE_BLOCK_BYTES", 1)
    monkeypatch.setattr(layout, "PIECE_BYTES", 900)


def write_parquet(path, rows, rng):
    schema = pa.schema({"ids": pa.list_(pa.int32())})
    pq.write_table(pa.Table.from_pylist(rows, schema), path, row_group_size=rng.randint(1, 30))


def write_jsonl(path, rows, rng):
    data = "".join(json.dumps(row) + "\n" for row in rows).encode()
    path.write_bytes(gzip.compress(data) if rng.random() < 0.5 else data)


async def later(document):
    for _ in range(len(document["ids"]) % 3):
        await anyio.lowlevel.checkpoint()
    return document


def is_kept(document):
    return len(document["ids"]) % 5 != 2


def random_source(rng, folder, numbers):
    """A dataset, and the tokens that it gives. No two tokens of a corpus are equal."""
    folder.mkdir()
    is_parquet, documents = rng.random() < 0.5, []
    for file in range(rng.randint(1, 7)):
        lengths = [int(rng.lognormvariate(1.8, 0.9)) for _ in range(rng.choice([0, 9, 25, 40]))]
        rows = [{"ids": [next(numbers) for _ in range(length)]} for length in lengths]
        (write_parquet if is_parquet else write_jsonl)(folder / str(file), rows, rng)
        documents += rows
    if is_parquet:
        ds = aiodata.read_parquet(folder, values=rng.choice(["numpy", "python"]))
    else:
        ds = aiodata.read_jsonl(folder)
    ds = ds.block_shuffle(rng.randrange(9), blocks=rng.choice([1, 2, 5, 16]))
    for stage in rng.sample(
        ["filter", "tasks", "threads", "prefetch", "repeat"], rng.randint(0, 3)
    ):
        if stage == "filter":
            ds, documents = ds.filter(is_kept), list(filter(is_kept, documents))
        elif stage == "repeat":
            ds, documents = ds.repeat(2), documents * 2
        elif stage == "prefetch":
            ds = ds.prefetch(3)
        else:
            ds = ds.map(later, 3) if stage == "tasks" else ds.map(dict, AUTOTUNE)
    return ds, [token for document in documents for token in document["ids"]]


def random_rows(rng, folder):
    numbers = iter(range(1, 10**9))
    made = {name: random_source(rng, folder / name, numbers) for name in "abc"[: rng.randint(1, 3)]}
    ds = made["a"][0]
    if len(made) > 1:
        weights = {name: rng.randint(1, 5) for name in made}
        sources = {name: source for name, (source, _) in made.items()}
        ds = Dataset.mix(sources, weights, cost=lambda document: len(document["ids"]), seed=1)
    method = rng.choice(["concat", "best_fit"])
    ds = ds.pack(rng.choice([4, 16, 33]), method, bins=rng.randint(1, 5), overlong="split")
    return ds, Counter(token for _, tokens in made.values() for token in tokens)


async def run(ds, states, count):
    """Up to `count` batches, each as a list of rows, and the state after them."""
    batches = []
    async with ds.open(resume=states, epoch=None if states else 0) as it:
        while len(batches) != count and (batch := await anext(it, None)):
            rows = np.concatenate([batch["ids"], batch["segment_ids"], batch["positions"]], axis=1)
            batches.append(list(map(tuple, rows.tolist())))
        return batches, await it.checkpoint()


def tokens_in(rows):
    return Counter(token for row in rows for token in row[: len(row) // 3] if token)


@pytest.mark.parametrize("seed", CASES)
async def test_with_virtual_shards_every_step_holds_the_same_rows(seed, tmp_path):
    rng = random.Random(seed)
    ds, tokens = random_rows(rng, tmp_path)
    shards = []
    for index in range(SHARDS):
        batches, _ = await run(ds.auto_shard(SHARDS, index).batch(1), None, None)
        shards.append([row for (row,) in batches])
    turns = STEP // SHARDS
    whole = min(map(len, shards)) // turns

    steps, states = [], None
    for count in (*(rng.randint(0, 1 + whole // 3) for _ in range(3)), None):
        workers = rng.choice([1, 2, 3, 6])
        shares = (ds.auto_shard(workers, n, virtual_shards=SHARDS) for n in range(workers))
        results = [await run(share.batch(STEP // workers), states, count) for share in shares]
        states = [state for _, state in results]
        for step in range(max(len(batches) for batches, _ in results)):
            steps.append([row for own, _ in results for rows in own[step:][:1] for row in rows])
    for number, step in enumerate(steps[:whole]):
        assert sorted(step) == sorted(
            row for own in shards for row in own[turns * number :][:turns]
        )
    assert tokens_in(row for step in steps for row in step) == tokens


@pytest.mark.parametrize("seed", CASES)
async def test_without_them_a_change_of_workers_gives_each_token_once(seed, tmp_path):
    rng = random.Random(-1 - seed)
    ds, tokens = random_rows(rng, tmp_path)
    assert "AUTO chose BLOCK" in ds.auto_shard(2, 0).explain()
    rows, states = [], None
    for is_last in (False, False, False, True):
        workers = rng.randint(1, 5)
        results = [
            await run(
                ds.auto_shard(workers, index).batch(3),
                states,
                None if is_last else rng.choice([0, 1, 3, 10]),
            )
            for index in range(workers)
        ]
        states = [state for _, state in results]
        rows += [row for batches, _ in results for batch in batches for row in batch]
    assert tokens_in(rows) == tokens
