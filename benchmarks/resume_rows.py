"""The time to resume, against the position, and the size of a state."""

import itertools
import pickle
import statistics
import time
from pathlib import Path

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


many_states = Row(
    "many-states",
    "one of 768 workers resumes from 1,024 states over 10,000 files, up to its first line",
    size=10_000,
    expected=lambda size: True,
    metric="seconds",
)
many_states.target("aiodata", at_most=1)
many_states.target("aiodata", at_most=200, metric="peak_mib")
many_states.target("one worker", at_most=100_000, metric="bytes")


@files.cached
def short_texts(folder, size):
    for number in range(size):
        (folder / f"part-{number:05}.txt").write_text(f"{number}\n" * 5)


def listed_lines(size):
    folder = Path(short_texts(size)[0]).parent
    names = aiodata.Dataset.list_files(folder, shuffle=True, seed=0)
    return aiodata.read_lines(names).auto_shard


def old_states(size):
    """Made once. Each worker has read one to nine lines."""
    workers, path = size * 1024 // 10_000, files.CACHE / f"short_texts-{size}.states"
    if not path.exists():
        states, lines_of = [], listed_lines(size)
        for index in range(workers):
            with lines_of(workers, index).open_sync() as lines:
                list(itertools.islice(lines, 1 + index % 9))
                states.append(lines.checkpoint())
        path.write_bytes(pickle.dumps(states))
    return pickle.loads(path.read_bytes())


many_states.prepare = old_states


@many_states.entrant("aiodata")
async def resume_on_fewer_workers(trial):
    states = old_states(trial.size)
    ds = listed_lines(trial.size)(len(states) * 3 // 4, 5)
    with trial.timed():
        async with ds.open(resume=states) as lines:
            return (await anext(lines)).isdigit()


@many_states.entrant("one worker")
async def state_of_all_files(trial):
    with trial.timed():
        async with listed_lines(trial.size)(1, 0).open() as lines:
            first = await anext(lines)
            trial.record(bytes=len(await lines.checkpoint()))
    return first.isdigit()
