"""Reading a stream up to a point, and on from there."""

import asyncio

import pytest


async def head(it, count):
    found = []
    while len(found) < count and (element := await anext(it, it)) is not it:
        found.append(element)
    return found


async def until_error(ds, kind):
    """The elements before an error of that kind, and the error."""
    found = []
    with pytest.raises(kind) as raised:
        async for element in ds:
            found.append(element)
    return found, raised.value


async def saved_after(ds, count, **settings):
    """The first `count` elements, and the checkpoint after them."""
    async with ds.open(**settings) as it:
        found = await head(it, count)
        return found, await it.checkpoint(allow_pickle=settings.get("allow_pickle", False))


async def rest(ds, state, **settings):
    async with ds.open(resume=state, **settings) as it:
        return [element async for element in it]


async def shares(ds, workers, **settings):
    return [await ds.auto_shard(workers, index, **settings).to_list() for index in range(workers)]


def pooled(parts):
    return sorted(element for part in parts for element in part)


async def stopped(make, counts, states=None):
    """Worker i of `make(workers, i)` reads `counts[i]` elements. All of those, and the states."""
    found, saved = [], []
    for index, count in enumerate(counts):
        async with make(len(counts), index).open(resume=states) as it:
            found += await head(it, count)
            for _ in range(20):  # lets buffers fill and calls start
                await asyncio.sleep(0)
            saved.append(await it.checkpoint())
    return found, saved


async def finished(make, workers, states):
    return [await rest(make(workers, index), states) for index in range(workers)]
