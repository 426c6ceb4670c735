"""Consumers of one broker that join, leave and are killed. Run as a script, this is one of them."""

import asyncio
import contextlib
import os
import random
import re
import signal
import subprocess
import sys
import types
from collections import Counter, defaultdict
from pathlib import Path

import uvloop

MESSAGES, KEYS = 20_000, 200
LINE_BYTES = len("A 00000\n")
TESTS = Path(__file__).parents[1]


def key_of(number):
    return number % KEYS


def rabbitmq_guide():
    """The source that the manual shows, as a module."""
    text = (TESTS.parent / "docs/brokers.md").read_text()
    (code,) = [b for b in re.findall(r"(?ms)^```python\n(.*?)^```", text) if "aio_pika" in b]
    exec(code, vars(module := types.ModuleType("guide")))
    return module


class Group:
    """The consumers write a line for each message that they process, all to one file."""

    def __init__(self, folder, *arguments):
        self.log = folder / "processed"
        self.log.touch()
        self.arguments = arguments
        self.members = {}

    def lines(self):
        return [(line[0], int(line[2:])) for line in self.log.read_text().splitlines()]

    async def until(self, condition):
        async with asyncio.timeout(300):
            while not condition():
                assert all(member.poll() is None for member in self.members.values())
                await asyncio.sleep(0.1)

    async def join(self, name):
        command = [sys.executable, __file__, name, str(self.log), *self.arguments]
        path = os.pathsep.join([str(TESTS), str(TESTS.parent)])
        self.members[name] = subprocess.Popen(command, env={**os.environ, "PYTHONPATH": path})
        await self.until(lambda: self.log.read_text().count(name) >= 300)

    async def end(self, name, how):
        member = self.members.pop(name)
        member.send_signal(how)
        return await asyncio.to_thread(member.wait)

    async def churn(self):
        """A joins, then B. A is killed, C joins, B leaves, and C does the rest."""
        try:
            await self.join("A")
            await self.join("B")
            await self.end("A", signal.SIGKILL)
            await self.join("C")
            assert await self.end("B", signal.SIGTERM) == 0
            self.log.with_name("hurry").touch()
            await self.until(lambda: self.log.stat().st_size >= MESSAGES * LINE_BYTES)
            await self.until(lambda: len({number for _, number in self.lines()}) == MESSAGES)
        except BaseException:
            for name in list(self.members):
                await self.end(name, signal.SIGKILL)
            raise

    async def finish(self, is_settled):
        """Waits for the broker to have every acknowledgement, and stops the last consumer."""
        try:
            async with asyncio.timeout(60):
                while not await is_settled():
                    await asyncio.sleep(0.1)
        finally:
            assert await self.end("C", signal.SIGTERM) == 0
        lines = self.lines()
        assert {number for _, number in lines} == set(range(MESSAGES))
        print(f"{len(lines) - MESSAGES} repeats", Counter(name for name, _ in lines))

    def assert_keys_in_order(self):
        """A consumer never goes back in a key, and nobody skips a message that is not yet done."""
        own_last, furthest = defaultdict(lambda: -1), {key: key - KEYS for key in range(KEYS)}
        for name, number in self.lines():
            key = key_of(number)
            assert own_last[name, key] < number <= furthest[key] + KEYS
            own_last[name, key], furthest[key] = number, max(furthest[key], number)


@contextlib.asynccontextmanager
async def numbers_from(broker, address, place):
    if broker == "kafka":
        from aiodata.integrations.kafka import read_topic
        from support.brokers import quick_rebalances

        records = read_topic(address, place, place, **quick_rebalances())
        yield records.map(lambda record: int(record.value))
    elif broker == "nats":
        import nats
        from nats.js.api import ConsumerConfig

        from aiodata.integrations.nats import read_stream

        async with await nats.connect(address) as client:
            config = ConsumerConfig(ack_wait=2)
            messages = read_stream(client.jetstream(), place, "workers", config=config)
            yield messages.map(lambda message: int(message.data))
    else:
        messages = rabbitmq_guide().read_queue(address, place)
        yield messages.map(lambda message: int(message.body))


async def consume(name, log, *source):
    file, hurry = os.open(log, os.O_WRONLY | os.O_APPEND), Path(log).with_name("hurry")

    async def process(number):
        # However slowly the others start, some messages are left for them.
        seconds = 0.02 if os.fstat(file).st_size < 0.7 * MESSAGES * LINE_BYTES else 0.5
        await asyncio.sleep(random.random() * (0.002 if hurry.exists() else seconds))
        os.write(file, f"{name} {number:05}\n".encode())

    async with numbers_from(*source) as numbers:
        async with numbers.map(process, 16, deterministic=False, key=key_of).open() as it:
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, it.drain)
            async for _ in it:
                pass


if __name__ == "__main__":
    uvloop.run(consume(*sys.argv[1:]))
