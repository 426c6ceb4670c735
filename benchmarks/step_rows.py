"""One sequential step with no work in it, read element by element: the engine's bare overhead."""

import aiodata
from benchmarks.row import BEST_PEER, Row
from benchmarks.workloads import async_fold, fold


async def echo(x):
    return x


def thrice(x):
    return [x, x, x]


def three_times(x):
    yield x
    yield x
    yield x


async def numbers(size):
    for number in range(size):
        yield number


def step(name, description, size, expected, peer=BEST_PEER, at_least=1, **pipelines):
    row = Row(name, description, size, expected)
    row.target("aiodata", peer, at_least=at_least)

    @row.entrant("aiodata")
    async def with_aiodata(trial):
        ds = pipelines["aiodata"](trial.size)
        with trial.timed():
            return await async_fold(ds)

    @row.entrant("streamable", "peer", needs="streamable")
    async def with_streamable(trial):
        from streamable import stream

        elements = pipelines["streamable"](stream, trial.size)
        with trial.timed():
            return await async_fold(elements)

    @row.entrant("aiostream", "peer", needs="aiostream", size=min(size, 20_000))
    async def with_aiostream(trial):
        from aiostream import stream

        elements = pipelines["aiostream"](stream, trial.size)
        with trial.timed():
            async with elements.stream() as streamer:
                return await async_fold(streamer)

    return row


flat_map = step(
    "flat_map",
    "a list of three for each input",
    200_000,
    lambda size: fold(y for x in range(size) for y in thrice(x)),
    aiodata=lambda size: aiodata.Dataset.range(size).flat_map(thrice),
    streamable=lambda stream, size: stream(range(size)).map(thrice).flatten(),
    aiostream=lambda stream, size: stream.concatmap(
        stream.range(size), lambda x: stream.iterate(thrice(x)), task_limit=1
    ),
)
stream_row = step(
    "stream",
    "`from_iterable` of an async generator, then a sequential async `map`",
    100_000,
    lambda size: fold(range(size)),
    peer="aiostream",
    aiodata=lambda size: aiodata.Dataset.from_iterable(numbers(size)).map(echo),
    streamable=lambda stream, size: stream(numbers(size)).map(echo),
    aiostream=lambda stream, size: stream.map(stream.iterate(numbers(size)), echo, task_limit=1),
)
expand = step(
    "expand",
    "`flat_map` of a generator of three",
    100_000,
    lambda size: fold(y for x in range(size) for y in three_times(x)),
    peer="streamable",
    at_least=0.5,
    aiodata=lambda size: aiodata.Dataset.range(size).flat_map(three_times),
    streamable=lambda stream, size: stream(range(size)).map(three_times).flatten(),
    aiostream=lambda stream, size: stream.concatmap(
        stream.range(size), lambda x: stream.iterate(three_times(x)), task_limit=1
    ),
)
