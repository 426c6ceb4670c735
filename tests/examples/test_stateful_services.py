"""examples/count_clicks.py and examples/embed_documents.py."""

import asyncio
import contextlib
import json
import runpy
import signal
import sqlite3
from pathlib import Path

import pytest

from aiodata import Inbox
from support.brokers import eventually
from support.loops import until
from support.redis_server import redis_server  # noqa: F401

EXAMPLES = Path(__file__).parents[2] / "examples"
clicks = runpy.run_path(f"{EXAMPLES}/count_clicks.py")
documents = runpy.run_path(f"{EXAMPLES}/embed_documents.py")


def filled(*elements):
    inbox = Inbox(1000)
    for element in elements:
        inbox.put_nowait(element)
    return inbox


def click(user, time):
    return {"user": user, "time": str(time)}


def now():
    return asyncio.get_running_loop().time()


@pytest.mark.looptime
async def test_a_minute_closes_by_a_later_click_or_after_ninety_quiet_seconds():
    inbox = filled(click("ada", 5), click("ada", 65), click("ada", 59), {}, click("bo", 70))
    failures, started = [], now()
    async with clicks["per_minute"](inbox.dataset(), failures.append).open() as rows:
        row = await anext(rows)
        assert (row["user"], row["minute"].minute, row["clicks"], now()) == ("ada", 0, 2, started)
        await inbox.put(click("ada", 30))
        assert [(await anext(rows))["clicks"] for _ in range(2)] == [1, 1]
        assert now() - started == pytest.approx(90)
    assert [type(failure.error) for failure in failures] == [KeyError, ValueError]


@pytest.mark.looptime
async def test_documents_outlast_an_outage_and_a_bad_one_fails_alone():
    given = [{"id": n, "text": "" if n == 7 else "some words"} for n in range(20)]
    failures, started = [], now()

    async def model(texts):
        if now() < started + 60:
            raise ConnectionError
        return await documents["toy_model"](texts)

    async with documents["embedded"](filled(*given).dataset(), model, failures.append).open() as it:
        assert [(await anext(it))["id"] for _ in range(19)] == [*range(7), *range(8, 20)]
    assert [failure.source for failure in failures] == [given[7]]


def query(path, sql):
    with contextlib.suppress(sqlite3.OperationalError):
        with contextlib.closing(sqlite3.connect(f"file:{path}?mode=ro", uri=True)) as db:
            return db.execute(sql).fetchall()
    return []


@contextlib.asynccontextmanager
async def serving(example, *arguments):
    task = asyncio.create_task(example["serve"](*arguments))
    yield task
    if not task.done():
        signal.raise_signal(signal.SIGTERM)
    await task


async def test_a_restart_embeds_only_the_new_documents(tmp_path, caplog):
    (folder := tmp_path / "documents").mkdir()
    database = tmp_path / "vectors.db"
    for first in (0, 64):
        with open(folder / "today.jsonl", "a") as file:
            file.write("{oops\n")
            file.writelines(json.dumps({"id": first + n, "text": "hi"}) + "\n" for n in range(64))
        async with serving(documents, folder, f"sqlite:///{database}") as task:
            await until(
                lambda: task.done() or len(query(database, "SELECT 1 FROM vectors")) == first + 64
            )
    assert query(database, "SELECT id FROM vectors") == [(n,) for n in range(128)]
    assert caplog.text.count("not stored") == 2


@pytest.mark.heavy
async def test_a_deploy_in_the_middle_of_a_minute_does_not_split_it(server, tmp_path):
    import redis.asyncio

    database = tmp_path / "clicks.db"
    async with redis.asyncio.from_url(server.url) as client:

        async def is_committed():
            groups = await client.xinfo_groups("clicks")
            return task.done() or [group["lag"] for group in groups] == [0]

        for times in ([1, 2, 3, 4, 5], [6, 7, 200]):
            for time in times:
                await client.xadd("clicks", click("ada", time))
            async with serving(clicks, server.url, f"sqlite:///{database}") as task:
                await eventually(is_committed)
    assert query(database, "SELECT * FROM clicks_per_minute") == [
        ("ada", "1970-01-01T00:00:00+00:00", 7)
    ]
