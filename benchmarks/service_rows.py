"""Services with a memory: windows by event time, commits of a large state, and rows into SQL."""

import asyncio
import contextlib
import sqlite3
import tempfile
import time
from datetime import UTC, datetime, timedelta
from functools import partial
from operator import itemgetter

import aiodata
from benchmarks.row import BEST_PEER, Row

PAGE, WINDOWS, SECONDS, LATENESS = 1000, 5, 60, 2


def in_pages(elements):
    return tuple(tuple(elements[at : at + PAGE]) for at in range(0, len(elements), PAGE))


def pages(size, keys):
    """Keys and times. They fill five windows, and are up to a second out of order."""
    names, pace = [f"user-{n}" for n in range(keys)], WINDOWS * SECONDS / size
    events = [(names[n * 7919 % keys], max(n * pace - n % 10 / 10, 0.0)) for n in range(size)]
    return in_pages(events)


class Pages(aiodata.Source):
    def __init__(self, pages):
        self.pages, self.at = pages, 0

    async def read(self):
        self.at += 1
        return self.pages[self.at - 1] if self.at <= len(self.pages) else None

    def get_state(self):
        return self.at

    def set_state(self, state):
        self.at = state


class Acknowledging(Pages):
    async def ack(self, elements):
        pass


class Totals(aiodata.Sink):
    counted = 0

    async def write(self, elements):
        self.counted += sum(window.value for window in elements)

    async def commit(self, state):
        pass


def counts(events, size=SECONDS):
    return aiodata.Dataset.from_source(lambda: Acknowledging(events)).reduce_by_time(
        0, lambda n, _: n + 1, time=itemgetter(1), key=itemgetter(0), size=size, lateness=LATENESS
    )


windows = Row(
    "windows",
    "counts for 2,000 keys by event time; ours also checkpoints, and acknowledges its source",
    size=1_000_000,
    expected=lambda size: size,
)
windows.target("aiodata", BEST_PEER, at_least=2)
windows.target("20,000 keys", "20 keys", at_least=0.7)  # it gives a thousand times as many windows


@windows.entrant("aiodata", keys=2_000)
@windows.entrant("20 keys", keys=20)
@windows.entrant("20,000 keys", keys=20_000)
async def windows_aiodata(trial, keys):
    ds, sink = counts(pages(trial.size, keys)), Totals()
    with trial.timed():
        await aiodata.write(ds, lambda: sink)
    return sink.counted


@windows.entrant("bytewax", "peer", needs="bytewax")
def windows_bytewax(trial):
    import bytewax.operators as op
    from bytewax.dataflow import Dataflow
    from bytewax.operators.windowing import EventClock, TumblingWindower, fold_window
    from bytewax.testing import TestingSink, TestingSource, run_main

    start, found = datetime(2025, 1, 1, tzinfo=UTC), []
    events = [
        (k, start + timedelta(seconds=t)) for page in pages(trial.size, 2000) for k, t in page
    ]
    flow = Dataflow("counts")
    # Its watermark also follows the system's clock, so this one stands still.
    clock = EventClock(lambda at: at, timedelta(seconds=LATENESS), now_getter=lambda: start)
    minutes = TumblingWindower(timedelta(seconds=SECONDS), start)
    keyed = op.input("in", flow, TestingSource(tuple(events), 100 * PAGE))
    folded = fold_window(
        "count", keyed, clock, minutes, int, lambda n, _: n + 1, max, ordered=False
    )
    op.output("out", folded.down, TestingSink(found))
    with trial.timed():
        run_main(flow)
    return sum(count for _, (_, count) in found)


class Pairs(aiodata.Operator):
    """Holds an event until the next of its key, so that it gives as many outputs for any keys."""

    names_inputs = True

    def __init__(self):
        self.waiting = {}

    def process(self, event):
        if (first := self.waiting.pop(event[0], None)) is None:
            self.waiting[event[0]] = event
        else:
            yield self.made_from(2, [first, event])


held = Row(
    "held-keys",
    "an `Operator` that holds an event for each key, behind a source that acknowledges",
    size=400_000,
    expected=lambda size: [size, size],
)
held.target("20,000 keys", "20 keys", at_least=0.9)


@held.entrant("20 keys", keys=20)
@held.entrant("20,000 keys", keys=20_000)
async def held_keys(trial, keys):
    events, acknowledged = pages(trial.size, keys), []

    class Broker(aiodata.Source):
        left = iter(events)

        async def read(self):
            return next(self.left, None)

        async def ack(self, elements):
            acknowledged.append(len(elements))

    with trial.timed():
        paired = sum([n async for n in aiodata.Dataset.from_source(Broker).through(Pairs)])
    return [paired, sum(acknowledged)]


keys = Row(
    "keys",
    "a million open windows, committed to SQLite as they are updated: the loop's longest pause",
    size=1_000_000,
    expected=lambda size: size,
    metric="pause_ms",
    once=True,
)
keys.target("aiodata", at_most=250)


@keys.entrant("aiodata")
async def many_keys(trial):
    from aiodata.integrations.sql import write_table

    ds, longest = counts(pages(2 * trial.size, trial.size), size=3600), 0.0

    async def watch():
        nonlocal longest
        while True:
            started = time.perf_counter()
            await asyncio.sleep(0.001)
            longest = max(longest, time.perf_counter() - started)

    with tempfile.TemporaryDirectory() as folder:
        watching, url = asyncio.create_task(watch()), f"sqlite:///{folder}/a.db"
        with trial.timed():
            await write_table(ds, url, "counts", job="counts")
        watching.cancel()
        trial.record(pause_ms=1000 * longest)
        with contextlib.closing(sqlite3.connect(f"{folder}/a.db")) as db:
            return db.execute("SELECT count(*) FROM counts WHERE value = 2").fetchone()[0]


sql = Row(
    "sql",
    "dicts of four fields into PostgreSQL; ours from an open iterator over pages, with `job=`",
    size=1_000_000,
    expected=lambda size: size * (size - 1) // 2,
    noisy=True,
)
sql.target("write_table", "COPY", at_least=0.8)
sql.target("write_table, primary key", "COPY, primary key", at_least=0.8)


@contextlib.asynccontextmanager
async def payments(size, key):
    import asyncpg

    from tests.support.postgres import postgres_server

    rows = [{"id": n, "payer": f"user-{n % 2000}", "sum": n / 7, "paid": True} for n in range(size)]
    with postgres_server() as server:
        connection = await asyncpg.connect(server.url)
        await connection.execute(
            f"CREATE TABLE t (id bigint {key}, payer text, sum float8, paid bool)"
        )
        yield rows, server.url, connection
        await connection.close()


@sql.entrant("write_table", needs="asyncpg")
@sql.entrant("write_table, primary key", needs="asyncpg", key="PRIMARY KEY")
async def sql_aiodata(trial, key=""):
    from aiodata.integrations.sql import write_table

    async with payments(trial.size, key) as (rows, url, connection):
        ds = aiodata.Dataset.from_source(partial(Pages, in_pages(rows)))
        with trial.timed():
            await write_table(ds.open(), url, "t", job="payments")
        return int(await connection.fetchval("SELECT sum(id) FROM t"))


@sql.entrant("COPY", "baseline", needs="asyncpg")
@sql.entrant("COPY, primary key", "baseline", needs="asyncpg", key="PRIMARY KEY")
async def sql_copy(trial, key=""):
    async with payments(trial.size, key) as (rows, _, connection):
        with trial.timed():
            await connection.copy_records_to_table("t", records=map(itemgetter(*rows[0]), rows))
        return int(await connection.fetchval("SELECT sum(id) FROM t"))
