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
resume.target("at 90%", "at 10%", at_most=1.5)


@resume.entrant("at 90%", percent=90)
@resume.entrant("at 10%", percent=10)
async def time_to_resume(trial, percent):
    ids = aiodata.read_jsonl(files.json_lines(trial.size)).map(lambda row: row["id"])
    ds = ids.shuffle(1000, seed=0).batch(100).prefetch(2)
    # What the buffers hold varies from place to place, so take many places near the position.
    first, step = trial.size * percent // 10_000, trial.size // 100_000 + 1
    places, saved = range(first, first + 41 * step, step), []
    async with ds.open() as batches:
        for position in range(places[-1] + 1):
            state = await batches.checkpoint() if position in places else None
            batch = await anext(batches)
            if state:
                saved.append((state, batch.tolist()))

    times, same = [], True
    for state, uninterrupted in saved:
        start = time.perf_counter()
        async with ds.open(resume=state) as batches:
            same &= (await anext(batches)).tolist() == uninterrupted
            times.append(time.perf_counter() - start)
    trial.record(ms=statistics.mean(times) * 1000)
    return same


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
