"""Sources that record what was read and acknowledged, and a virtual clock."""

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


async def rest(it):
    return [element async for element in it]


@pytest.fixture(name="anyio_backend")
def virtual_clock():
    """trio, with a clock that starts at 0 and jumps whenever every task waits."""
    return "trio", {"clock": trio.testing.MockClock(autojump_threshold=0)}


@pytest.fixture(name="anyio_backend", params=["asyncio", "trio"])
def both_backends(request):
    return request.param
