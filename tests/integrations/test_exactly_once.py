"""A stateful service is killed and drained at random moments, and must equal a plain model.

AIODATA_KILLS=30 runs it at full size: 50,000 events, 30 kills and 10 drains.
"""

import asyncio
import contextlib
import json
import os
import random
import signal
import sys
from collections import Counter
from functools import reduce

import pytest

import aiodata
from aiodata import Dataset
from aiodata.integrations.sql import read_table
from support import killable_service as service
from support.brokers import NatsServer, kafka_cluster
from support.event_time import model
from support.postgres import postgres_server
from support.redis_server import RedisServer

pytestmark = pytest.mark.heavy

KILLS = int(os.environ.get("AIODATA_KILLS", "3"))
EVENTS = 50_000 * KILLS // 30
END = 10**9  # the time of the last events, which close every window


def expected_rows(events):
    totals, rows = Counter(), {"totals": []}
    for event in events:
        totals[event["key"]] += event["n"]
        rows["totals"].append((event["key"], event["n"], totals[event["key"]]))
    plain = [(None, e["key"], e["time"], e) for e in events if e["time"] < END]
    for name, shape in {
        "windows": {"size": service.SIZE},
        "sessions": {"gap": service.GAP},
    }.items():
        windows, _ = model(plain, lateness=float("inf"), **shape)
        rows[name] = [(*window[:3], reduce(service.digest, window[3], 0)) for window in windows]
    return {name: sorted(own) for name, own in rows.items()}


async def stored_rows(output, name):
    with contextlib.suppress(FileNotFoundError, ValueError):  # there is none yet
        if "://" in output:
            rows = read_table(output, name, cursor="key")
        else:
            rows = aiodata.read_jsonl(f"{output}/{name}")
        return sorted([tuple(row.values()) async for row in rows])
    return []


@contextlib.asynccontextmanager
async def source_of(kind, folder):
    """Its address, and a function that sends events."""

    def texts(events):
        return Dataset.from_sequence(events).map(json.dumps)

    async def append(events):
        with open(folder / "events.log", "a") as file:
            file.writelines(json.dumps(event) + "\n" for event in events)
        if events and events[0]["n"] % 3 == 0:
            (folder / "events.log").rename(folder / f"events.log-{events[0]['n']}")

    if kind == "log":
        (folder / "events.log").touch()
        yield str(folder / "events.log*"), append
    elif kind == "kafka":
        from aiodata.integrations.kafka import write_topic

        by_key = {"key": lambda text: str(json.loads(text)["key"])}
        by_key["partitioner"] = lambda key, *_: int(key) % 4
        with kafka_cluster() as address:
            yield address, lambda events: write_topic(texts(events), address, "events", **by_key)
    elif kind == "nats":
        import nats

        from aiodata.integrations.nats import write_stream

        (server := NatsServer(folder)).start()
        try:
            async with await nats.connect(server.url) as client:
                await (js := client.jetstream()).add_stream(name="events", subjects=["events"])
                yield server.url, lambda events: write_stream(texts(events), js, "events")
        finally:
            server.stop()
    else:
        import redis.asyncio

        from aiodata.integrations.redis import write_stream

        (server := RedisServer(folder)).start()
        try:
            async with redis.asyncio.from_url(server.url) as client:

                def send(events):
                    return write_stream(texts(events).map(lambda t: {"event": t}), client, "events")

                yield server.url, send
        finally:
            server.kill()


@contextlib.contextmanager
def output_of(kind, folder):
    if kind == "postgres":
        with postgres_server() as server:
            yield server.url
    else:
        yield f"sqlite:///{folder}/out.db" if kind == "sqlite" else str(folder / "out")


@contextlib.asynccontextmanager
async def running(*arguments):
    process = await asyncio.create_subprocess_exec(
        sys.executable, service.__file__, *arguments, stdout=asyncio.subprocess.PIPE
    )
    try:
        assert await process.stdout.readline() == b"ready\n"
        yield process
    finally:
        if process.returncode is None:
            process.kill()
        await process.communicate()


@pytest.mark.parametrize(
    ("source", "sink"),
    [
        *((each, "postgres") for each in ("kafka", "nats", "redis")),
        ("log", "sqlite"),
        ("log", "files"),
    ],
)
async def test_totals_windows_and_sessions_are_stored_once(source, sink, tmp_path):
    draw = random.Random(f"{source} {sink}")
    events = [
        {"n": n, "key": draw.randrange(40), "time": n - draw.randrange(service.LATENESS)}
        for n in range(EVENTS)
    ]
    events += [{"n": EVENTS + key, "key": key, "time": END} for key in range(4)]
    expected = expected_rows(events)
    stops = [signal.SIGKILL] * KILLS + [signal.SIGTERM] * (KILLS // 3)
    draw.shuffle(stops)
    share, progress = len(events) // (len(stops) + 1), []
    async with source_of(source, tmp_path) as (address, send):
        with output_of(sink, tmp_path) as output:
            for turn, stop in enumerate(stops):
                await send(events[turn * share :][: share // 2])
                async with running(source, address, output) as process:
                    await asyncio.sleep(draw.uniform(0, 0.6))
                    await send(events[turn * share :][share // 2 : share])
                    await asyncio.sleep(draw.uniform(0, 0.5))
                    process.send_signal(stop)
                    assert await process.wait() == (-stop if stop == signal.SIGKILL else 0)
                progress.append(len(await stored_rows(output, "totals")))
            await send(events[len(stops) * share :])
            async with running(source, address, output) as process, asyncio.timeout(120):
                for name, rows in expected.items():
                    while len(await stored_rows(output, name)) < len(rows):
                        assert process.returncode is None
                        await asyncio.sleep(0.2)
                process.terminate()
                assert await process.wait() == 0
            assert {name: await stored_rows(output, name) for name in expected} == expected
    counts = {name: len(rows) for name, rows in expected.items()}
    print(
        f"\n{source} to {sink}: {counts}; {len(set(progress))} of {len(stops)} stops made progress"
    )
