"""Runs on a release: stores all that it can in the current folder, and says what to expect.

Usage: python -m compat.record RELEASE light|torch
"""

import contextlib
import json
import pickle
import sys
import warnings
from pathlib import Path

import anyio
from compat import pipelines
from compat.pipelines import FIRST, build, plain, rest

import aiodata
from aiodata import Dataset

RELEASE, PART = sys.argv[1:]


async def state_after(ds, count, **settings):
    async with ds.open() as iterator:
        for _ in range(count):
            await anext(iterator, None)
        return await iterator.checkpoint(**settings)


async def checkpoints(name, length):
    cuts = sorted({0, 1, length // 2, length - 1, length + 1})
    states = [await state_after(build(name), cut) for cut in cuts]
    if RELEASE != FIRST:
        states.append(await state_after(build(name), 2, wait=False))
    return [{"state": each.hex(), "rest": await rest(build(name), resume=each)} for each in states]


async def worker_checkpoints(name):
    """Two workers stop at different places, and one, two or three go on from there."""
    found = []
    for cuts in ((1, 2), (4, 3)):
        try:
            states = [await state_after(build(name, 2, i), cut) for i, cut in enumerate(cuts)]
            for workers in (2, 3, 1):
                shares = [
                    await rest(build(name, workers, i), resume=states) for i in range(workers)
                ]
                found.append({"states": [state.hex() for state in states], "shares": shares})
        except (aiodata.CheckpointError, aiodata.ShardingError):
            continue
    return found


async def record(name):
    epochs = [await rest(build(name), epoch=0)]
    if name != "from_iterable iterator":
        epochs.append(await rest(build(name), epoch=3))
    await build(name).save(f"stored/{name}/saved")
    await rest(build(name).cache(f"stored/{name}/cache"))
    await rest(build(name).snapshot(f"stored/{name}/snapshot"))
    await rest(build(name, 2, 1).snapshot(f"stored/{name}/snapshot"))
    resumable = name not in pipelines.CANNOT_RESUME
    cached = build(name).cache(f"stored/{name}/cache")
    return {
        "epochs": epochs,
        "pickle": pickle.dumps(build(name)).hex(),
        "shares": [await rest(build(name, 2, index)) for index in range(2)],
        "checkpoints": await checkpoints(name, len(epochs[0])) if resumable else [],
        "worker checkpoints": await worker_checkpoints(name),
        "in cache": [(await state_after(cached, 2)).hex()] if resumable else [],
    }


async def record_values(values, allow_pickle):
    for name, value in values.items():
        await Dataset.from_iterable([value]).save(f"values/{name}", allow_pickle=allow_pickle)
    return {name: plain(value) for name, value in values.items()}


async def record_rolling_jobs():
    rows = {kind: await pipelines.roll(kind, "finished") for kind in pipelines.ROLLED}
    await pipelines.roll("lines", "live", pipelines.messages(1, 2))
    Path("outage").touch()
    for kind in pipelines.ROLLED:
        with contextlib.suppress(ConnectionError):
            await pipelines.roll(kind, "unfinished")
    Path("outage").unlink()
    return rows


async def record_light():
    await pipelines.write_inputs()
    await rest(pipelines.counting([]).cache("counting/cache"))
    await rest(pipelines.counting([]).snapshot("counting/snapshot"))
    return {
        "pipelines": {name: await record(name) for name in pipelines.NAMES[RELEASE]},
        "values": await record_values(pipelines.own_values(), False),
        "pickled values": await record_values(pipelines.pickled_values(), True),
        "rolled": await record_rolling_jobs() if RELEASE != FIRST else None,
    }


def record_loader(workers):
    loader = pipelines.torch_loader(workers)
    elements = iter(loader)
    for _ in range(5):
        next(elements)
    return {"state": pickle.dumps(loader.state_dict()).hex(), "rest": list(elements)}


def record_adapters():
    import datasets

    from aiodata.integrations.huggingface import from_dataset
    from aiodata.integrations.torch import to_torch

    table = datasets.Dataset.from_dict({"x": [1, 2, 3]})
    sources = table, table.with_transform(dict), table.to_iterable_dataset(2)
    return [pickle.dumps(from_dataset(each).apply(to_torch("cpu"))).hex() for each in sources]


if __name__ == "__main__":
    warnings.simplefilter("ignore", aiodata.AiodataWarning)
    if PART == "torch":
        expected = {"loaders": {workers: record_loader(workers) for workers in (0, 2)}}
    elif PART == "adapters":
        expected = {"pickles": record_adapters()}
    else:
        expected = anyio.run(record_light)
    Path("expected.json").write_text(json.dumps({"package": aiodata.__file__, **expected}))
