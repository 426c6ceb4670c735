"""map(resource=): entered once where the calls run, and left at the end."""

import asyncio
import os
import sqlite3
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import asynccontextmanager, closing, contextmanager, nullcontext
from multiprocessing import get_context

import anyio
import pytest

import aiodata
from aiodata import AUTOTUNE, Dataset
from support.loops import on_every_loop, until
from support.resources import Journal
from support.streams import until_error


@pytest.fixture(scope="module")
def pools():
    with ThreadPoolExecutor(2) as threads, ProcessPoolExecutor(2, get_context("spawn")) as others:
        yield {"thread pool": threads, "process pool": others}


WAYS = {
    "inline": {},
    "parallel": {"num_parallel_calls": 2},
    "tuned": {"num_parallel_calls": AUTOTUNE},
    "retried": {"num_parallel_calls": 2, "retries": 1, "timeout": 60},
    "process": {"num_parallel_calls": 2, "executor": "process"},
    "thread pool": {"num_parallel_calls": 2},
    "process pool": {"num_parallel_calls": 2},
}


@pytest.fixture(params=WAYS)
def way(request, pools):
    return {"executor": pools.get(request.param), **WAYS[request.param]}


@pytest.fixture
def journal(tmp_path):
    return Journal(tmp_path / "journal")


@pytest.mark.parametrize("make", ["plain", "asynchronous"])
@pytest.mark.parametrize("fn", ["use", "use_later"])
async def test_each_process_enters_the_resource_once_and_leaves_it(way, make, fn, journal):
    ds = Dataset.range(40).map(getattr(Journal, fn), resource=getattr(journal, make), **way)
    found = await ds.to_list()
    assert [x for x, _ in found] == list(range(40))
    assert {pid for _, pid in found} <= set(journal.assert_all_left())


async def test_the_resource_is_left_after_a_break_and_after_an_error(way, journal):
    async with Dataset.counter().map(Journal.use, resource=journal.plain, **way).open() as it:
        await anext(it)
    journal.assert_all_left()
    journal.path.unlink()
    ds = Dataset.range(9).map(lambda x, _: 1 / x, resource=journal.plain, **way)
    await until_error(ds, ZeroDivisionError)
    journal.assert_all_left()


async def test_a_resource_that_cannot_be_entered_is_never_ignored(way):
    ds = Dataset.range(3).map(lambda x, _: x, resource=lambda: open("/no/such"), **way)  # noqa: SIM115
    _, error = await until_error(ds.ignore_errors(), FileNotFoundError)
    assert "raised in stage 'map'" in "".join(error.__notes__)


async def test_an_error_while_leaving_is_raised(way):
    @contextmanager
    def make():
        yield
        raise OSError("flush")

    with pytest.raises(OSError, match="flush"):
        await Dataset.range(3).map(lambda x, _: x, resource=make, **way).to_list()


@pytest.mark.parametrize("executor", [None, "process"])
async def test_an_async_function_runs_on_its_resources_loop(executor):
    @asynccontextmanager
    async def make():
        yield asyncio.get_running_loop()

    async def call(_, loop):
        return loop is asyncio.get_running_loop()

    assert (
        await Dataset.range(3).map(call, resource=make, executor=executor).to_list() == [True] * 3
    )


@pytest.mark.parametrize("executor", [None, "process"])
async def test_a_plain_function_runs_on_its_resources_thread(executor):
    ds = Dataset.range(2).enumerate(5)
    ds = ds.map(
        lambda a, b, db: db.execute("select ? + ?", (a, b)).fetchone()[0],
        resource=lambda: closing(sqlite3.connect(":memory:")),
        executor=executor,
    )
    assert await ds.to_list() == [5, 7]


@on_every_loop
async def test_a_task_group_is_a_resource_and_all_passes_share_it(no_leaks):
    async def call(_, group):
        group.start_soon(anyio.sleep, 0)
        return id(group)

    ds = Dataset.range(2).map(call, 2, resource=anyio.create_task_group).repeat(3)
    assert len(set(await ds.to_list())) == 1


@on_every_loop
async def test_the_resource_of_an_inner_dataset_ends_with_it(journal):
    inner = Dataset.range(2).map(Journal.use, resource=journal.plain)
    await Dataset.range(3).flat_map(lambda _: inner).to_list()
    assert [event for event, _ in journal.events()] == ["enter", "leave"] * 3


@on_every_loop
async def test_closing_interrupts_an_entry_and_waits_for_the_calls_clean_up(no_leaks):
    events = []

    @asynccontextmanager
    async def make(seconds):
        try:
            events.append("enter")
            await anyio.sleep(seconds)
            yield
        finally:
            events.append("leave")

    async def call(x, _):
        try:
            events.append("call")
            await anyio.sleep_forever()
        finally:
            events.append("cancelled")

    for seconds, expected in [(1e6, ["enter"]), (0, ["enter", "call", "cancelled"])]:
        events.clear()
        async with Dataset.range(1).map(call, 2, resource=lambda: make(seconds)).open():
            await until(lambda: len(events) == 1 + (not seconds))
        assert events == [*expected, "leave"]


async def test_a_replaced_worker_enters_anew_outside_the_timeout(journal, tmp_path):
    def make():
        time.sleep(0.6)
        return journal.plain()

    def call(x, _):
        if x == 1 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        return x

    ds = Dataset.range(3).map(call, executor="process", resource=make, timeout=0.5, retries=0)
    assert await ds.to_list() == [0, 1, 2]
    assert [event for event, _ in journal.events()] == ["enter", "enter", "leave"]


async def test_what_is_no_context_manager_is_refused_with_the_way_out():
    with pytest.raises(TypeError, match="nullcontext"):
        await Dataset.range(1).map(lambda x, _: x, resource=dict).to_list()
    with pytest.raises(TypeError, match="resource must be a function"):
        Dataset.range(1).map(lambda x, _: x, resource=nullcontext())


async def test_another_resource_fills_a_disk_cache_again(tmp_path):
    def cached(scale):
        ds = Dataset.range(3).map(lambda x, by: x * by, resource=lambda: nullcontext(scale))
        return ds.snapshot(tmp_path)

    assert [await cached(scale).to_list() for scale in (1, 2)] == [[0, 1, 2], [0, 2, 4]]


async def test_the_optimizer_keeps_a_resource_to_its_own_function():
    from support.optimizing import OPTION_SETS

    times = aiodata.stateless(lambda x, by: x * by)
    ds = Dataset.range(3).map(lambda x: x + 1).map(times, resource=lambda: nullcontext(2)).map(str)
    assert await ds.with_options(OPTION_SETS["on"]).to_list() == ["2", "4", "6"]


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_resource_that_is_entered_while_the_pipeline_closes_is_left(backend):
    events = []

    async def main():
        loading, loaded = anyio.Event(), anyio.Event()

        @asynccontextmanager
        async def model():
            loading.set()
            with anyio.CancelScope(shield=True):
                await loaded.wait()
            yield
            await anyio.sleep(0.001)
            events.append("left")

        async def finish_loading():
            await anyio.wait_all_tasks_blocked()
            loaded.set()

        async with anyio.create_task_group() as tasks:
            async with Dataset.range(5).map(lambda x, _: x, resource=model).open():
                await loading.wait()
                tasks.start_soon(finish_loading)

    anyio.run(main, backend=backend)
    assert events == ["left"]
