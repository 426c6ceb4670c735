"""read_table and write_table, on SQLite and on a real PostgreSQL."""

import asyncio
import contextlib
import dataclasses
import json
import random
import shutil
import sqlite3
import uuid
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from aiodata import AiodataError, CheckpointError, Dataset, Roll
from aiodata.integrations.sql import read_table, reading, write_table, writing
from support.event_time import log
from support.ingestion import Broker
from support.loops import until
from support.postgres import PASSWORD, postgres_server

pytestmark = pytest.mark.usefixtures("no_leaks")


@pytest.fixture(scope="module")
def server():
    with postgres_server() as server:
        yield server


@pytest.fixture(autouse=True)
def small_and_quick(monkeypatch):
    monkeypatch.setattr(reading, "_PAGE_ROWS", 7)
    monkeypatch.setattr(reading, "_POLL_SECONDS", 0.005)
    monkeypatch.setattr(reading, "_REST_PER_POLL", 0)
    monkeypatch.setattr(writing, "_BATCH_BYTES", 15_000)


class Sqlite:
    serial = "INTEGER PRIMARY KEY"

    def __init__(self, path):
        self.path, self.url = path, f"sqlite:///{path}"

    async def run(self, sql):
        with contextlib.closing(sqlite3.connect(self.path)) as connection, connection:
            return connection.execute(sql).fetchall()


class Postgres:
    serial = "serial PRIMARY KEY"

    def __init__(self, server):
        self.schema = f"s{uuid.uuid4().hex}"
        self.server, self.url = server, f"{server.url}?search_path={self.schema}"

    @contextlib.asynccontextmanager
    async def connected(self):
        import asyncpg

        connection = await asyncpg.connect(self.url)
        try:
            yield connection
        finally:
            await connection.close()

    async def run(self, sql):
        async with self.connected() as connection:
            return [tuple(row) for row in await connection.fetch(sql)]


@pytest.fixture
async def postgres(server):
    await (db := Postgres(server)).run(f"CREATE SCHEMA {db.schema}")
    return db


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.heavy)])
def db(request, tmp_path):
    is_sqlite = request.param == "sqlite"
    return Sqlite(tmp_path / "a.db") if is_sqlite else request.getfixturevalue("postgres")


def numbers(count):
    return Dataset.range(count).map(lambda n: {"n": n, "square": n * n})


async def stored(db, column="n", table="t"):
    return [value for (value,) in await db.run(f"SELECT {column} FROM {table} ORDER BY 1")]


async def take(it, count):
    async with asyncio.timeout(20):
        return [await anext(it) for _ in range(count)]


@dataclasses.dataclass
class Record:
    n: int
    text: str


class Pair(NamedTuple):
    n: int
    text: str


async def test_dicts_dataclasses_and_named_tuples_become_rows_of_a_new_table(db):
    rows = [{"text": "a", "n": np.int64(0)}, Record(1, "b"), Pair(2, "c"), {"n": 3}]
    assert await write_table(Dataset.from_sequence(rows), db.url, "t") == 4
    assert await read_table(db.url, "t", cursor="n", columns=["text"]).to_list() == [
        {"text": text} for text in ("a", "b", "c", None)
    ]
    with pytest.raises(TypeError, match="dicts, dataclasses or named tuples, got a int"):
        await write_table(Dataset.range(1), db.url, "t")


async def test_rows_with_as_many_but_other_fields_keep_their_columns(db):
    rows = [{"n": 0, "a": "x"}, {"n": 1, "b": "y"}]
    await write_table(Dataset.from_sequence(rows), db.url, "t", roll=Roll(rows=9))
    assert await db.run("SELECT * FROM t ORDER BY n") == [(0, "x", None), (1, None, "y")]


async def test_values_keep_their_meaning(db):
    row = {"n": 1, "x": 1.5, "ok": True, "raw": b"\0\xff", "none": None, "id": uuid.UUID(int=7)}
    row |= {"at": datetime(2025, 1, 2, 3, tzinfo=UTC), "sum": Decimal("1.10")}
    row |= {"tags": {"a": [1, "\\\t"]}, "vector": np.array([0.5, 2], np.float32)}
    await write_table(Dataset.from_sequence([row]), db.url, "t")
    expected = row | {"vector": [0.5, 2]}
    if isinstance(db, Sqlite):
        expected |= {"id": str(row["id"]), "at": "2025-01-02T03:00:00+00:00", "sum": "1.10"}
        expected |= {"tags": json.dumps(row["tags"]), "vector": "[0.5, 2.0]"}
    assert await read_table(db.url, "t", cursor="n").to_list() == [expected]


@pytest.mark.parametrize("key", [False, True])
async def test_names_and_values_full_of_quotes_stay_text(db, key):
    await db.run("CREATE TABLE kept (n int)")
    table, name = "t\"; DROP TABLE kept; --.'$1", "a'b\"c`{0} %s ? $2 \\"
    texts = sorted(["'); DROP TABLE kept; --", '"', "\\N", "\\.", "a\tb\nc\r", "é😀", ""])
    rows = [{name: text, "select": [text]} for text in texts]
    settings = {"job": table, "key": name if key else None}
    assert await write_table(Dataset.from_sequence(rows), db.url, table, **settings) == 7
    assert [row[name] async for row in read_table(db.url, table, cursor=name)] == texts
    assert await stored(db, table="kept") == []


async def test_key_keeps_the_last_row_and_leaves_the_fields_that_it_lacks(db):
    rows = [{"n": n % 3, "a": n, "b": n} for n in range(120)] + [{"n": 0, "a": -1}]
    await write_table(Dataset.from_sequence(rows), db.url, "t", key="n")
    assert await db.run("SELECT * FROM t ORDER BY n") == [
        (0, -1, 117),
        (1, 118, 118),
        (2, 119, 119),
    ]


async def test_a_job_that_fails_again_and_again_stores_each_row_once(db):
    draw = random.Random(0)
    flaky = numbers(500).map(lambda row: row if draw.random() > 0.02 else 1 / 0)
    for _ in range(200):
        with contextlib.suppress(ZeroDivisionError):
            await write_table(flaky, db.url, "t", job="j", roll=Roll(rows=9, version=1))
            break
    assert await stored(db) == list(range(500))
    await db.run("DROP TABLE t")
    with pytest.raises(CheckpointError, match=r"'t' is gone.*another name"):
        await write_table(flaky, db.url, "t", job="j")


def counts(events, **settings):
    ds = log(events, partitions=[0], ends=False, page=5000)
    return ds.reduce_by_time(0, lambda n, _: n + 1, time=lambda e: e[2], size=10, **settings)


@contextlib.asynccontextmanager
async def serving(ds, db, **settings):
    it = ds.open()
    writer = asyncio.ensure_future(write_table(it, db.url, "t", **{"job": "j"} | settings))
    try:
        yield it, writer
    finally:
        it.drain()
        await writer


async def has_read(it, writer, count):
    await until(lambda: writer.done() or any(s.elements >= count for s in it.stats().stages))


async def test_a_drain_commits_an_open_window_as_state(db):
    events = [(0, "a", time, 0) for time in range(25)]
    for before, count in ((0, 5), (5, 25)):
        async with serving(counts(events[:count]), db) as running:
            await has_read(*running, count - before)
    assert await db.run('SELECT "start", value FROM t ORDER BY 1') == [(0, 10), (10, 10)]


async def test_a_commit_rewrites_little_of_a_large_state(db):
    events = [(0, f"key {n}", 0, 0) for n in range(30_000)] + [(0, "key 7", 1, 0)]
    pieces = []
    for before, count in ((0, 30_000), (30_000, 30_001)):
        async with serving(counts(events[:count], key=lambda e: e[1]), db) as running:
            await has_read(*running, count - before)
        pieces.append(dict(await db.run("SELECT piece, length(data) FROM aiodata_jobs")))
    new = sum(size for piece, size in pieces[1].items() if piece not in pieces[0])
    assert 0 < new < sum(pieces[1].values()) / 3 < sum(pieces[0].values()) / 2


async def test_a_second_run_of_a_job_is_refused_and_another_job_is_not(db, monkeypatch):
    monkeypatch.setattr(writing, "_LOCK_TRIES", 2)
    async with serving(counts([(0, "a", 1, 0)]), db) as running:
        await has_read(*running, 1)
        with pytest.raises(AiodataError, match="another run of the job 'j'"):
            await write_table(counts([]), db.url, "t", job="j")
        assert await write_table(numbers(1), db.url, "u", job="j") == 1


async def test_each_worker_has_its_own_checkpoint_and_their_number_stays(db):
    def work(workers, index):
        return write_table(numbers(9).auto_shard(workers, index), db.url, "t", job="j")

    assert await asyncio.gather(work(2, 0), work(2, 1)) == [5, 4]
    for index in range(3):
        with pytest.raises(
            CheckpointError, match=rf"of 2, and cannot go on as worker {index} of 3"
        ):
            await work(3, index)
    assert await stored(db) == list(range(9))


async def test_a_broker_is_acknowledged_after_the_commit_and_needs_a_position_for_a_job(db):
    broker = Broker([{"n": n} for n in range(5)])
    with pytest.raises(CheckpointError, match='position="checkpoint"'):
        await write_table(broker.dataset(), db.url, "t", job="j")
    assert await write_table(broker.dataset(), db.url, "t") == len(broker.acked) == 5


@pytest.mark.parametrize(
    ("bad", "column"),
    [
        ({"id": 500, "name": None}, "name"),
        ({"id": 500, "name": "a", "price": -1}, "price"),
        ({"id": 3, "name": "a"}, "id"),
        ({"id": 1.5, "name": "a"}, "id"),
        ({"id": 2**70, "name": "a"}, "id"),
        ({"id": 500, "name": "\ud800"}, "name"),
        ({"id": 500, "name": object()}, "name"),
        ({"id": 500, "name": "a", "colour": "red"}, "colour"),
    ],
)
async def test_a_rejected_row_names_its_column_and_can_be_set_aside(db, bad, column):
    await db.run(
        f"CREATE TABLE t (id {db.serial}, name text NOT NULL, price int CHECK (price > 0))"
    )
    rows = [{"id": n, "name": "fine"} for n in range(130)]
    ds, roll = Dataset.from_sequence([*rows[:70], bad, *rows[70:]]), Roll(rows=1000)
    with pytest.raises(ValueError, match=rf"(?s)'t' rejects a row.*\b{column}\b.*on_error"):
        await write_table(ds, db.url, "t", roll=roll)
    failures = []
    assert await write_table(ds, db.url, "t", roll=roll, on_error=failures.append) == 130
    assert [failure.element for failure in failures] == [bad]
    assert await stored(db, "id") == list(range(130))


async def test_rows_that_tie_are_read_once_from_any_checkpoint(db):
    await write_table(Dataset.range(40).map(lambda n: {"day": 3 - n // 11, "n": n}), db.url, "t")
    ds, found, state = read_table(db.url, "t", cursor="day").prefetch(0), [], None
    for _ in range(8):
        async with ds.open(resume=state) as it:
            found += await take(it, 5)
            state = await it.checkpoint()
    assert await ds.to_list() == found
    assert sorted(row["n"] for row in found) == list(range(40))
    assert [row["day"] for row in found] == sorted(row["day"] for row in found)
    shares = [await ds.auto_shard(2, index).to_list() for index in range(2)]
    assert sorted(row["n"] for share in shares for row in share) == list(range(40))


async def test_workers_share_the_rows_though_these_change_between_their_reads(db):
    await write_table(numbers(100), db.url, "t", key="n")
    ds, shares = read_table(db.url, "t", cursor="n"), []
    for index in range(3):
        shares.append([row["n"] for row in await ds.auto_shard(3, index).to_list()])
        await db.run("UPDATE t SET square = square + 1")
    assert sorted(n for share in shares for n in share) == list(range(100))
    assert min(map(len, shares)) > 20


async def test_following_gives_a_new_row_that_ties_with_the_last(db):
    await db.run("CREATE TABLE t (id int PRIMARY KEY, day int)")
    ds, state = read_table(db.url, "t", cursor="day", follow=True), None
    for rows in ([(9, 1), (8, 1)], [(1, 1)], [(2, 1), (3, 2)]):
        async with ds.open(resume=state) as it:
            reader = asyncio.ensure_future(take(it, len(rows)))
            await db.run(f"INSERT INTO t VALUES {', '.join(map(str, rows))}")
            assert {tuple(row.values()) for row in await reader} == set(rows)
            state = await it.checkpoint()


async def test_what_cannot_be_read_in_order_is_refused_by_name(db):
    await write_table(Dataset.from_sequence([{"n": 1}, {"n": None}]), db.url, "t")
    await db.run("CREATE VIEW v AS SELECT * FROM t")
    cases = {"no table 'u'": "un", "no column 'm'": "tm", "has a NULL": "tn", "a view": "vn"}
    for problem, (table, cursor) in cases.items():
        with pytest.raises(ValueError, match=problem):
            await read_table(db.url, table, cursor=cursor).to_list()


@pytest.mark.parametrize("url", [f"mysql://me:{PASSWORD}@host/db", "sqlite://a.db", "sqlite:///"])
def test_a_url_that_is_not_understood_is_refused_without_showing_it(url):
    with pytest.raises(ValueError, match="url must") as raised:
        read_table(url, "t", cursor="n")
    assert PASSWORD not in str(raised.value)


def sample_job(size):
    events = [(0, "ab"[n % 2], n + n // 4 * 3, n) for n in range(size)]
    totals = log(events, partitions=[0], ends=False).scan(
        0, lambda total, e: (total + e[3], (*e[:3], total + e[3])), key=lambda e: e[1]
    )
    settings = {"time": lambda e: e[2], "key": lambda e: e[1]}
    sessions = totals.reduce_by_time(0, lambda top, e: max(top, e[3]), gap=3, **settings)
    return sessions.reduce_by_time(0, lambda n, w: n + w.value, time=lambda w: w.end, size=20)


async def test_the_stored_sample_of_a_job_goes_on(tmp_path):
    """The sample is what `serving(sample_job(10), db)` left."""
    shutil.copy(Path(__file__).parents[1] / "data/sql-job-v1.db", tmp_path / "old.db")
    found = []
    for name, count in (("old.db", 30), ("new.db", 40)):
        async with serving(sample_job(40), db := Sqlite(tmp_path / name)) as running:
            await has_read(*running, count)
        found.append(await db.run("SELECT * FROM t"))
    assert found[0] == found[1] != []


@pytest.mark.heavy
@pytest.mark.parametrize("cursor", ["id", "at"])
async def test_no_row_is_missed_while_transactions_commit_out_of_order(postgres, cursor):
    await postgres.run("CREATE TABLE t (id serial, at timestamptz DEFAULT now())")
    draw = random.Random(0)

    async def insert():
        async with postgres.connected() as connection:
            for _ in range(25):
                async with connection.transaction():
                    await asyncio.sleep(draw.random() / 50)
                    await connection.execute("INSERT INTO t SELECT FROM generate_series(1, 2)")
                    await asyncio.sleep(draw.random() / 20)

    ds, found, state = read_table(postgres.url, "t", cursor=cursor, follow=True), [], None
    async with asyncio.TaskGroup() as tasks:
        for _ in range(6):
            tasks.create_task(insert())
        for _ in range(10):
            async with ds.open(resume=state) as it:
                found += await take(it, 30)
                state = await it.checkpoint()
    assert sorted(row["id"] for row in found) == list(range(1, 301))
    assert [row[cursor] for row in found] == sorted(row[cursor] for row in found)


@pytest.mark.heavy
async def test_an_existing_table_takes_text_for_its_types_and_gives_its_defaults(postgres):
    await postgres.run(
        "CREATE TABLE t (n int, at timestamptz, xs real[], ts text[], d int DEFAULT 7)"
    )
    row = {"n": "12", "at": "2025-01-02T03:00:00Z", "xs": np.ones(2), "ts": ['"\\', None]}
    rows = [row, {"n": 13.0, "at": datetime(2025, 1, 2, 3)}]
    await write_table(Dataset.from_sequence(rows), postgres.server.url, f"{postgres.schema}.t")
    at = datetime(2025, 1, 2, 3, tzinfo=UTC)
    assert await postgres.run("SELECT * FROM t ORDER BY n") == [
        (12, at, [1, 1], ['"\\', None], 7),
        (13, at, None, None, 7),
    ]


@contextlib.asynccontextmanager
async def cutting(postgres, fates):
    """A proxy that cuts the connection at each COMMIT, as the next of `fates` says."""
    tasks, left_open = set(), []

    async def serve(client_reader, client):
        tasks.add(asyncio.current_task())
        server_reader, server = await asyncio.open_connection("127.0.0.1", postgres.server.port)

        async def answer():
            while data := await server_reader.read(1 << 16):
                client.write(data)

        answering, fate = asyncio.ensure_future(answer()), None
        with contextlib.suppress(ConnectionError):
            while not fate and (data := await client_reader.read(1 << 16)):
                if fate := data.endswith(b"COMMIT\0") and next(fates):
                    answering.cancel()
                if not fate or fate == "after":
                    server.write(data)
        answering.cancel()
        client.close()
        left_open.append(server) if fate else server.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as proxy:
        port = proxy.sockets[0].getsockname()[1]
        yield postgres.url.replace(f":{postgres.server.port}/", f":{port}/")
        await asyncio.gather(*tasks, return_exceptions=True)
    for server in left_open:
        server.close()


@pytest.mark.heavy
@pytest.mark.parametrize("job", [None, "j"])
async def test_a_connection_that_is_lost_in_a_commit_repeats_no_row(postgres, job, caplog):
    draw = random.Random(1)
    fates = iter(lambda: draw.choice([None, "before", "after"]), 0)
    async with cutting(postgres, fates) as url:
        assert await write_table(numbers(2000), url, "t", job=job, roll=Roll(rows=120)) == 2000
    assert await stored(postgres) == list(range(2000))
    assert caplog.text.count("trying again") > 10
    assert PASSWORD not in caplog.text


@pytest.mark.heavy
async def test_a_crash_of_the_server_loses_and_repeats_nothing(postgres):
    def restart():
        postgres.server.crash()
        postgres.server.start()

    async def crash_twice(row):
        if row["n"] in (333, 777):
            await asyncio.to_thread(restart)
        return row

    await write_table(numbers(1000).map(crash_twice), postgres.url, "t", job="j")
    rows = read_table(postgres.url, "t", cursor="n").map(crash_twice)
    assert [row["n"] async for row in rows] == list(range(1000))


@pytest.mark.heavy
@pytest.mark.parametrize("password", [f"wrong-{PASSWORD}", f"{PASSWORD}/x", f"a?{PASSWORD}"])
async def test_a_failure_to_connect_does_not_show_the_password(postgres, password, caplog):
    import traceback

    url = postgres.url.replace(f"tests:{PASSWORD}", f"127.0.0.1:{password}")
    with pytest.raises(Exception, match=r"authentication failed|not valid") as raised:
        await write_table(numbers(1), url, "t")
    assert PASSWORD not in "".join(traceback.format_exception(raised.value)) + caplog.text
