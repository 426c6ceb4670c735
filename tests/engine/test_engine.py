"""Opening, reading and closing, as other loaders have got them wrong."""

import asyncio
import contextlib
import contextvars
import functools
import gc
import os
import pickle
import subprocess
import sys
import textwrap
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import anyio
import anyio.lowlevel
import pytest

import aiodata
from aiodata import Dataset, OptimizationOptions, Options
from support.loops import assert_nothing_left, on_a_virtual_clock, on_every_loop, running, until

NO_RULES = Options(optimization=OptimizationOptions(apply_default_optimizations=False))


async def same(x):
    await anyio.lowlevel.checkpoint()
    return x


def run_script(source, *args):
    command = [sys.executable, "-W", "error", "-c", textwrap.dedent(source), *args]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)


@on_every_loop
async def test_closing_twice_leaves_no_task():
    before = running()
    it = Dataset.counter().map(same, 4).prefetch(8).open()
    assert await anext(it) == 0
    await it.aclose()
    await it.aclose()
    assert [x async for x in it] == []
    await assert_nothing_left(before)


@on_every_loop
async def test_open_read_and_close_may_be_in_three_tasks():
    found = []

    async def in_a_task(step):
        async with anyio.create_task_group() as group:
            group.start_soon(step)

    async def read_three():
        found.extend([await anext(it) for _ in range(3)])

    it = Dataset.counter().map(same, 4).prefetch(2).open()
    for step in (it.__aenter__, read_three, it.aclose):
        await in_a_task(step)
    assert found == [0, 1, 2]


@pytest.fixture
async def opened():
    async with Dataset.counter().map(same, 4).prefetch(2).open() as it:
        yield it


async def test_an_iterator_works_as_a_pytest_asyncio_fixture(opened):
    assert [await anext(opened) for _ in range(3)] == [0, 1, 2]


def with_finally(kind, ran):
    def plain():
        try:
            yield from range(10**9)
        finally:
            ran.append(kind)

    async def asynchronous():
        try:
            for x in range(10**9):
                yield x
        finally:
            ran.append(kind)

    source = Dataset.from_generator(plain if kind == "plain" else asynchronous)
    return source.map(same, 2).filter(lambda x: x >= 0).prefetch(2)


@on_every_loop
@pytest.mark.parametrize("kind", ["plain", "async"])
async def test_a_sources_finally_has_run_when_async_with_exits(kind):
    ran = []
    async with with_finally(kind, ran).open() as it:
        async for x in it:
            if x == 10:
                break
    assert ran == [kind]


@on_every_loop
async def test_a_sources_finally_runs_within_a_few_turns_of_a_bare_break():
    ran = []
    async for x in with_finally("async", ran):
        if x == 10:
            break
    for _ in range(10):
        await anyio.lowlevel.checkpoint()
    assert ran == ["async"]


def test_a_sources_finally_has_run_after_a_break_from_a_plain_for():
    ran = []
    for x in with_finally("async", ran):
        if x == 10:
            break
    assert ran == ["async"]


async def test_a_finally_that_awaits_runs_to_its_end_though_the_timeout_is_kept():
    steps = []

    async def source():
        try:
            yield 1
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.01)
            await asyncio.sleep(0.01)
            steps.append("closed")

    before = running()
    with pytest.raises(TimeoutError) as kept:
        async with asyncio.timeout(None) as timeout:
            async for _ in Dataset.from_generator(source).map(same):
                timeout.reschedule(0)
    await assert_nothing_left(before)
    assert steps == ["closed"]
    assert kept.value.__traceback__ is not None


async def test_a_finally_that_hangs_is_cancelled_after_the_grace_period(monkeypatch):
    monkeypatch.setattr("aiodata.engine.tasks.backend.GRACE_SECONDS", 0.01)
    started = asyncio.Event()

    async def stubborn(_):
        try:
            started.set()
            await asyncio.Event().wait()
        finally:
            await asyncio.Event().wait()

    before = running()
    async with Dataset.range(1).map(stubborn).open():
        await started.wait()
    await assert_nothing_left(before)


async def test_an_error_in_a_sources_clean_up_is_raised_by_closing():
    async def source():
        try:
            while True:
                yield 1
        finally:
            raise OSError("could not close")

    with pytest.raises(OSError, match="could not close"):
        async with Dataset.from_generator(source).open() as it:
            await anext(it)


def test_a_read_that_never_returns_blocks_neither_closing_nor_exit(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    result = run_script(
        """
        import asyncio, contextlib, sys, aiodata

        async def main():
            async with aiodata.read_lines(sys.argv[1]).open() as it:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(anext(it), 0.05)
            print("closed")

        asyncio.run(main())
        """,
        pipe,
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "closed\n", "")


def test_iterators_left_open_at_exit_print_nothing():
    result = run_script(
        """
        import asyncio, trio, uvloop
        from aiodata import Dataset

        async def source():
            while True:
                yield 1

        ds = Dataset.from_generator(source).map(abs, 2).batch(2)
        kept = [iter(ds)]
        next(kept[0])

        async def main():
            kept.append(ds.open())
            await anext(kept[-1])
            async for _ in ds:
                break

        asyncio.run(main())
        uvloop.run(main())
        trio.run(main)
        """
    )
    assert (result.returncode, result.stderr) == (0, "")


@on_a_virtual_clock
async def test_timeouts_around_reads_lose_nothing():
    start = anyio.current_time()

    async def source():
        for at in (0.5, 3.0, 3.2):
            await anyio.sleep_until(start + at)
            yield at

    events = []
    async with Dataset.from_generator(source).open() as it:
        while "end" not in events:
            with anyio.move_on_after(1) as scope:
                events.append(await anext(it, "end"))
            events += ["timeout"] * scope.cancelled_caught
    assert events == [0.5, "timeout", "timeout", 3.0, 3.2, "end"]


async def test_a_cancellation_raised_by_a_function_is_an_error_not_an_end():
    async def cancelled(x):
        if x == 3:
            raise asyncio.CancelledError
        return await same(x)

    for calls in (None, 4):
        async with Dataset.range(9).map(cancelled, calls).open() as it:
            assert [await anext(it) for _ in range(3)] == [0, 1, 2]
            with pytest.raises(aiodata.AiodataError, match="(?s)was cancelled.*map.cancelled"):
                await anext(it)


@on_every_loop
@pytest.mark.parametrize("holder", [lambda: anyio.move_on_after(100), anyio.create_task_group])
async def test_a_generator_that_holds_a_scope_can_be_closed_early(holder):
    async def source():
        async with contextlib.AsyncExitStack() as stack:
            held = holder()
            if isinstance(held, anyio.CancelScope):
                stack.enter_context(held)
            else:
                await stack.enter_async_context(held)
            for x in range(1000):
                yield x

    assert await Dataset.from_generator(source).take(3).to_list() == [0, 1, 2]


def test_a_shuffle_keeps_alive_only_its_buffer():
    class Tracked:
        pass

    alive, most = weakref.WeakSet(), 0

    def make(_):
        alive.add(element := Tracked())
        return element

    async def main():
        nonlocal most
        ds = Dataset.range(1000).map(make).shuffle(100).repeat(3).with_options(NO_RULES)
        async with ds.open() as it:
            async for _ in it:
                most = max(most, len(alive))
        async with ds.open() as it:
            await anext(it)
        return it

    gc.disable()
    try:
        closed = asyncio.run(main())
        assert (most, len(alive)) <= (110, 0)
        assert not alive
    finally:
        gc.enable()
    assert closed.stats().stages


@on_every_loop
async def test_functions_see_the_callers_context_and_loop():
    request = contextvars.ContextVar("request")
    request.set("mine")
    caller = threading.get_ident()

    async def look(_):
        return request.get(), threading.get_ident() == caller

    ds = Dataset.range(1).map(look, 2)
    assert await ds.to_list() == [("mine", True)]
    assert [x async for x in ds.open(background=True)] == [("mine", False)]


@on_every_loop
async def test_the_background_pipeline_goes_on_while_the_consumer_blocks():
    reached = threading.Event()
    ds = Dataset.range(5).map(lambda x: x == 3 and reached.set()).prefetch(4)
    async with ds.open(background=True) as it:
        await anext(it)
        assert reached.wait(20)


@on_every_loop
async def test_an_explicit_prefetch_size_is_a_hard_limit():
    calls = []
    async with Dataset.counter().map(calls.append).prefetch(5).open() as it:
        await anext(it)
        await until(lambda: len(calls) >= 6)
        await anyio.wait_all_tasks_blocked()
    assert len(calls) == 6


@on_every_loop
async def test_only_what_is_asked_for_is_computed():
    calls = []
    ds = Dataset.range(1000).map(lambda x: calls.append(x) or x).filter(lambda x: x % 2)
    assert len(await ds.batch(4).take(3).to_list()) == 3
    assert calls == list(range(24))


async def test_a_break_loses_nothing_of_a_one_shot_iterator():
    numbers = iter(range(5))
    ds = Dataset.from_iterable(numbers).map(aiodata.stateless(str))
    async with ds.open() as it:
        assert await anext(it) == "0"
    assert list(numbers) == [1, 2, 3, 4]
    with pytest.raises(aiodata.AiodataError, match="read before"):
        await ds.to_list()


async def test_a_sync_generator_runs_on_one_thread_of_its_own():
    def source():
        for _ in range(50):
            yield threading.get_ident()

    (thread,) = set(await Dataset.from_generator(source).to_list())
    assert thread != threading.get_ident()


async def test_concurrent_readers_share_the_elements():
    async def read(it):
        return [x async for x in it]

    async with Dataset.range(200).map(same).with_options(NO_RULES).open() as it:
        parts = await asyncio.gather(read(it), read(it))
    assert sorted(parts[0] + parts[1]) == list(range(200))


async def test_reduce_and_get_single_element():
    async def add(total, x):
        return total + x

    assert await Dataset.range(5).reduce(0, add) == 10
    assert await Dataset.range(7, 8).get_single_element() == 7
    for size, problem in ((0, "is empty"), (2, "there are more")):
        with pytest.raises(ValueError, match=problem):
            await Dataset.range(size).get_single_element()


def test_a_dataset_with_lambdas_can_be_pickled():
    ds = Dataset.range(4).map(lambda x: -x).with_options(NO_RULES)
    assert list(pickle.loads(pickle.dumps(ds))) == [0, -1, -2, -3]


async def test_a_refilled_buffer_can_be_copied_by_the_next_map():
    buffer = [0]

    def refill(x):
        buffer[0] = x
        return "label", buffer

    def source():
        return map(refill, range(300))

    ranged = Dataset.range(300)
    for ds in (
        ranged.map(refill),
        Dataset.from_generator(source),
        ranged.take(1).flat_map(lambda _: source()),
    ):
        assert await ds.map(lambda _, filled: filled[0]).to_list() == list(range(300))


async def test_hundreds_of_concatenations_do_not_overflow_the_stack():
    parts = [Dataset.range(n, n + 1) for n in range(500)]
    assert await functools.reduce(Dataset.concatenate, parts).to_list() == list(range(500))


def test_threads_can_share_a_sync_iterator():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with Dataset.range(2000).prefetch(3).open_sync() as it, ThreadPoolExecutor(4) as threads:
            parts = list(threads.map(list, [it] * 4))
    finally:
        sys.setswitchinterval(interval)
    assert sorted(x for part in parts for x in part) == list(range(2000))
