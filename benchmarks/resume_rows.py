"""The time to resume, against the position, and the size of a state."""

import statistics
import time

import aiodata
from benchmarks import files
from benchmarks.row import Row

resume = Row(
    "resume",
    "from `open(resume=)` to the first batch, in a JSONL file of 200 MB, shuffled and batched",
    size=1_000_000,
    expected=lambda size: True,
    prepare=files.json_lines,
    metric="ms",
)
# Nine times the position. What the buffers happen to hold moves the time a little.
resume.target("at 90%", "at 10%", at_most=1.5)


@resume.entrant("at 90%", percent=90)
@resume.entrant("at 10%", percent=10)
async def time_to_resume(trial, percent):
    ids = aiodata.read_jsonl(files.json_lines(trial.size)).map(lambda row: row["id"])
    ds = ids.shuffle(1000, seed=0).batch(100).prefetch(2)
    async with ds.open() as batches:
        for _ in range(trial.size * percent // 100 // 100):
            await anext(batches)
        state = await batches.checkpoint()
        uninterrupted = (await anext(batches)).tolist()

    times, resumed = [], []
    for _ in range(15):
        start = time.perf_counter()
        async with ds.open(resume=state) as batches:
            resumed.append((await anext(batches)).tolist())
            times.append(time.perf_counter() - start)
    trial.record(ms=statistics.median(times) * 1000)
    return all(batch == uninterrupted for batch in resumed)


shuffle_state = Row(
    "global_shuffle-state",
    "the state of `range(1e9).global_shuffle()` after 10,000 elements, with no prefetch",
    size=10_000,
    expected=lambda size: True,
    metric="bytes",
)
shuffle_state.target("checkpoint", at_most=1000)


@shuffle_state.entrant("checkpoint")
async def size_of_state(trial):
    options = aiodata.Options(optimization=aiodata.OptimizationOptions(inject_prefetch=False))
    ds = aiodata.Dataset.range(10**9).global_shuffle(seed=0).with_options(options)
    async with ds.open() as positions:
        for _ in range(trial.size):
            await anext(positions)
        state = await positions.checkpoint()
        uninterrupted = [await anext(positions) for _ in range(100)]
    trial.record(bytes=len(state))
    async with ds.open(resume=state) as positions:
        return [await anext(positions) for _ in range(100)] == uninterrupted
