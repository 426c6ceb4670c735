"""Workloads of `map`: order by key, checkpoints beside slow calls, threads without the GIL."""

import asyncio
import time
from itertools import pairwise

import numpy as np

import aiodata
from benchmarks import worker_rows
from benchmarks.row import Row
from benchmarks.workloads import async_checksum, async_fold, fold, sentences, tokenize_text

keyed = Row(
    "keyed",
    "10,000 async calls of 0 to 5 ms, 16 at once, one at a time for each of 1,000 keys",
    size=10_000,
    expected=lambda size: fold(range(size)),
)
keyed.target("aiodata", "without keys", at_least=0.9)


@keyed.entrant("without keys", "baseline", by_key=False)
@keyed.entrant("aiodata", by_key=True)
async def keyed_aiodata(trial, by_key):
    chance = np.random.default_rng(0)
    waits = chance.uniform(0, 0.005, trial.size).tolist()
    keys = chance.integers(1000, size=trial.size).tolist()

    async def call(x):
        await asyncio.sleep(waits[x])
        return x

    ds = aiodata.Dataset.range(trial.size).map(call, 16, key=keys.__getitem__ if by_key else None)
    with trial.timed():
        return await async_fold(ds)


rollouts = Row(
    "rollouts",
    "the slowest of 100 `checkpoint(wait=False)`, beside a 60 s call and 63 of 5 to 15 ms",
    size=100,
    expected=lambda size: size,
    metric="checkpoint_ms",
)
rollouts.target("aiodata", at_most=50)
rollouts.target("aiodata", at_most=50, metric="longest_pause_ms")
rollouts.target("aiodata", "no checkpoints", at_least=0.9, metric="calls")


async def read_on(steps):
    async for _ in steps:
        pass


@rollouts.entrant("no checkpoints", "baseline", checkpoints=False)
@rollouts.entrant("aiodata", checkpoints=True)
async def rollouts_aiodata(trial, checkpoints):
    starts, seconds = [], []

    async def roll_out(prompt):
        starts.append(time.perf_counter())
        await asyncio.sleep(0.005 + prompt["id"] % 11 / 1000 if prompt["id"] else 60)
        return {**prompt, "completions": np.zeros((8, 512), np.int32)}

    prompts = aiodata.Dataset.counter().map(lambda n: {"id": n, "tokens": np.arange(256)})
    ds = prompts.map(roll_out, 64, deterministic=False).batch(32)
    async with ds.open() as steps:
        await anext(steps)
        reader = asyncio.create_task(read_on(steps))  # a full window would pause the calls too
        with trial.timed():
            for _ in range(trial.size):
                await asyncio.sleep(0.02)
                started = time.perf_counter()
                if checkpoints:
                    await steps.checkpoint(wait=False)
                seconds.append(time.perf_counter() - started)
        reader.cancel()
    trial.record(
        checkpoint_ms=1000 * max(seconds),
        calls=len(starts) / trial.figures["seconds"],
        longest_pause_ms=1000 * max(b - a for a, b in pairwise(starts)),
    )
    return len(seconds)


no_gil = Row(
    "no-gil",
    "python's function with `AUTOTUNE` and no executor, also on free-threaded Python 3.14",
    size=16_000,
    expected=worker_rows.python_answer,
)
no_gil.target("aiodata, no GIL", "one core, no GIL", at_least=1.25)
no_gil.target("aiodata", "one core", at_least=0.85)
no_gil.entrant("one core, no GIL", "baseline", free_threaded=True)(worker_rows.python_one_core)
no_gil.entrant("one core", "baseline")(worker_rows.python_one_core)


@no_gil.entrant("aiodata")
@no_gil.entrant("aiodata, no GIL", free_threaded=True)
async def no_gil_aiodata(trial):
    texts = aiodata.Dataset.from_sequence(sentences(trial.size))
    batches = texts.map(tokenize_text, aiodata.AUTOTUNE).batch(worker_rows.BATCH)
    with trial.timed():
        return await async_checksum(batches)
