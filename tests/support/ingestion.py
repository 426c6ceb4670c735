"""Sources that record what was read and acknowledged, and a virtual clock."""

import asyncio
import selectors

import anyio
import pytest
import trio.testing

from aiodata import Dataset, Options


class Broker:
    """Gives its messages, then ends, or stays quiet for ever."""

    def __init__(self, messages, *, quiet=False):
        self.messages = range(messages) if isinstance(messages, int) else messages
        self.quiet = quiet
        self.read = []
        self.acked = []
        self.most_unacked = 0
        self.closed = False

    async def generate(self):
        try:
            for message in self.messages:
                self.read.append(message)
                self.most_unacked = max(self.most_unacked, len(self.read) - len(self.acked))
                yield message
            if self.quiet:
                await anyio.sleep_forever()
        finally:
            self.closed = True

    def ack(self, messages):
        assert messages
        self.acked += messages

    def dataset(self, max_unacked=None):
        ds = Dataset.from_generator(self.generate, ack=self.ack)
        return ds.with_options(Options(max_unacked=max_unacked)) if max_unacked else ds


def at_times(*times, end=None):
    """A dataset that gives each of `times` at that time."""

    async def generate():
        for time in times:
            await anyio.sleep_until(time)
            yield time
        await anyio.sleep_until(end or 0)

    return Dataset.from_generator(generate)


async def timeline(ds):
    return [(round(anyio.current_time(), 6), element) async for element in ds]


def virtual_options(backend):
    """For a clock that starts at 0, and jumps whenever every task waits."""
    if backend == "trio":
        return {"clock": trio.testing.MockClock(autojump_threshold=0)}
    return {"loop_factory": VirtualLoop}


async def rest(it):
    return [element async for element in it]


class _JumpingSelector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        if not (events := super().select(0 if timeout else timeout)):
            self.now += timeout or 0
        return events


class VirtualLoop(asyncio.SelectorEventLoop):
    """An asyncio loop whose clock starts at 0, and jumps instead of sleeping."""

    def __init__(self):
        super().__init__(_JumpingSelector())

    def time(self):
        return self._selector.now


@pytest.fixture(name="anyio_backend", params=["asyncio", "trio"])
def virtual_clock(request):
    return request.param, virtual_options(request.param)


@pytest.fixture(name="anyio_backend", params=["asyncio", "trio"])
def both_backends(request):
    return request.param
