"""Checkpoints beside calls that are running, cancelled or never end."""

import asyncio
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from aiodata import AUTOTUNE, CheckpointError, Dataset, OptimizationOptions, Options, read_lines
from support.loops import on_a_virtual_clock, on_every_loop, until

FUSED = Options(optimization=OptimizationOptions(map_fusion=True, map_and_filter_fusion=True))


class Gate:
    """Calls on the elements in `slow` wait until it opens. It works across processes."""

    def __init__(self, folder, slow):
        self.folder, self.slow = folder, slow

    def open(self):
        (self.folder / "open").touch()

    def reached(self):
        return any(self.folder.glob("reached-*"))

    def _is_shut_for(self, x):
        if x not in self.slow or (self.folder / "open").exists():
            return False
        (self.folder / f"reached-{x}").touch()
        return True

    def blocking(self, x):
        while self._is_shut_for(x):
            time.sleep(0.005)
        return x

    async def waiting(self, x):
        while self._is_shut_for(x):
            await anyio.sleep(0.005)
        return x

    async def keeping(self, x):
        return await self.waiting(x) is not None

    async def listing(self, x):
        return [await self.waiting(x)]


@pytest.fixture
def gate(tmp_path):
    yield (gate := Gate(tmp_path, {3}))
    gate.open()


POOL = ThreadPoolExecutor(4)
PARALLEL = {
    "tasks": lambda ds, g: ds.map(g.waiting, 8),
    "unordered": lambda ds, g: ds.map(g.waiting, 8, deterministic=False),
    "threads": lambda ds, g: ds.map(g.blocking, 8),
    "unordered threads": lambda ds, g: ds.map(g.blocking, 8, deterministic=False),
    "coroutines from threads": lambda ds, g: ds.map(lambda x: g.waiting(x + 0), 8),
    "tuned": lambda ds, g: ds.map(g.blocking, AUTOTUNE),
    "retried": lambda ds, g: ds.map(g.blocking, 8, retries=1),
    # With a timeout each element travels alone, so the slow one holds no other back.
    "process": lambda ds, g: ds.map(g.blocking, 1, executor="process", timeout=100),
    "user's executor": lambda ds, g: ds.map(g.blocking, 4, executor=POOL, timeout=100),
    "fused": lambda ds, g: (
        ds.map(lambda x: x - 100, 8).map(lambda x: g.blocking(x + 100), 8).with_options(FUSED)
    ),
    "inner dataset": lambda ds, g: Dataset.range(1).flat_map(lambda _: ds.map(g.waiting, 8)),
    "interleave": lambda ds, g: ds.interleave(g.listing, 4, 1, 4),
    "interleave on threads": lambda ds, g: ds.interleave(lambda x: [g.blocking(x)], 4, 1, 4),
}
SEQUENTIAL = {
    "map": lambda ds, g: ds.map(g.waiting),
    "map with a timeout": lambda ds, g: ds.map(g.blocking, timeout=100),
    "filter": lambda ds, g: ds.filter(g.keeping),
    "fused inline": lambda ds, g: (
        ds.map(lambda x: x - 100).map(lambda x: g.waiting(x + 100)).with_options(FUSED)
    ),
    "flat_map": lambda ds, g: ds.flat_map(g.listing),
}
WAYS = PARALLEL | SEQUENTIAL
WAYS["chunks"] = lambda ds, g: ds.map(g.blocking, 1, executor=POOL)


@pytest.fixture(scope="module", autouse=True)
def _pool():
    with POOL:
        yield


@pytest.mark.parametrize("way", [way for way in PARALLEL if "unordered" not in way])
@pytest.mark.parametrize("end", ["take", "take_while", "zip"])
async def test_a_checkpoint_does_not_wait_for_calls_that_an_early_end_cancelled(way, end, gate):
    ds = PARALLEL[way](Dataset.range(10), gate)
    ds = {
        "take": lambda: ds.take(3),
        "take_while": lambda: ds.take_while(lambda x: x < 2),
        "zip": lambda: Dataset.zip(Dataset.range(3), ds).map(lambda _, x: x),
    }[end]().concatenate(Dataset.range(20, 1020))
    async with ds.open() as it:
        while await anext(it) != 20:
            pass
        state = await asyncio.wait_for(it.checkpoint(), 10)
    async with ds.open(resume=state) as it:
        assert [x async for x in it] == list(range(21, 1020))


@on_a_virtual_clock
async def test_a_waiting_checkpoint_returns_when_the_calls_are_cancelled():
    async def call(x):
        await anyio.sleep([0, 0, 5][x] if x < 3 else 1e6)
        return x

    async with Dataset.range(10).map(call, 8).take(3).open() as it:
        assert [await anext(it), await anext(it)] == [0, 1]
        await it.checkpoint()
        assert anyio.current_time() < 1e6


@on_every_loop
@pytest.mark.parametrize("way", ["unordered", "unordered threads"])
async def test_the_stream_goes_on_after_a_checkpoint_timed_out(way, gate):
    async with PARALLEL[way](Dataset.range(500), gate).open() as it:
        await until(gate.reached)
        with anyio.move_on_after(0.05) as scope:
            await it.checkpoint()
        assert scope.cancelled_caught
        with anyio.fail_after(10):
            assert {await anext(it) for _ in range(499)} == set(range(500)) - {3}


def test_the_stream_goes_on_after_a_blocking_checkpoint_was_interrupted(gate):
    def interrupt(*_):
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGUSR1, interrupt)
    with PARALLEL["unordered"](Dataset.range(500), gate).open_sync() as it:
        while not gate.reached():
            time.sleep(0.005)
        main = threading.get_ident()
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.2, signal.pthread_kill, (main, signal.SIGUSR1)).start()
            it.checkpoint()
        signal.signal(signal.SIGUSR1, before)
        assert {next(it) for _ in range(499)} == set(range(500)) - {3}


@pytest.mark.parametrize("way", ["tasks", "threads", "process", "map"])
async def test_a_drain_refuses_a_checkpoint_that_is_still_waiting(way, gate):
    async with WAYS[way](Dataset.range(500), gate).prefetch(8).open() as it:
        await until(gate.reached)
        checkpoint = asyncio.ensure_future(it.checkpoint())
        await asyncio.sleep(0.02)
        it.drain(timeout=0)
        with pytest.raises(CheckpointError, match="drained"):
            await asyncio.wait_for(checkpoint, 10)
        assert [x async for x in it][:3] in ([], [0], [0, 1], [0, 1, 2])


@on_every_loop
@pytest.mark.parametrize("way", WAYS)
async def test_without_waiting_a_running_call_is_saved_and_made_again(way, gate):
    ds = WAYS[way](Dataset.range(40), gate).prefetch(50)
    async with ds.open() as it:
        await until(gate.reached)
        first = await anext(it)
        with anyio.fail_after(10):
            state = await it.checkpoint(wait=False)
        gate.open()
        went_on = [x async for x in it]
    async with ds.open(resume=state) as it:
        resumed = [x async for x in it]
    in_order = sorted if "unordered" in way else list
    assert in_order([first, *went_on]) == in_order([first, *resumed]) == list(range(40))


@pytest.mark.parametrize("calls", [None, 3])
async def test_a_fused_call_that_changes_what_the_one_before_made_is_made_again_whole(calls):
    began, may_end = asyncio.Event(), asyncio.Event()

    async def increment(row):
        row["x"] += 1
        began.set()
        await may_end.wait()
        return row["x"]

    rows = Dataset.range(5).map(lambda x: {"x": x}, calls)
    ds = rows.map(increment, calls).prefetch(1).with_options(FUSED)
    async with ds.open() as it:
        await began.wait()
        state = await it.checkpoint(wait=False)
    may_end.set()
    assert [x async for x in ds.open(resume=state)] == [1, 2, 3, 4, 5]


def test_a_blocking_iterator_takes_a_checkpoint_without_waiting(gate):
    ds = Dataset.range(9).map(gate.blocking, 4)
    with ds.open_sync() as it:
        assert [next(it) for _ in range(3)] == [0, 1, 2]
        while not gate.reached():
            time.sleep(0.005)
        state = it.checkpoint(wait=False)
    gate.open()
    assert list(ds.open_sync(resume=state)) == list(range(3, 9))


@on_a_virtual_clock
@pytest.mark.parametrize("deterministic", [True, False])
async def test_saved_calls_are_made_again_side_by_side_and_finished_ones_are_not(deterministic):
    called = []

    async def call(x):
        called.append(x)
        await anyio.sleep(1 if x % 2 else 1e6)
        return x

    ds = Dataset.range(16).map(call, 16, deterministic)
    async with ds.open() as it:
        await anyio.sleep(2)
        state = await checkpoint_in_no_time(it)
    called.clear()
    started = anyio.current_time()
    async with ds.open(resume=state) as it:
        assert sorted([x async for x in it]) == list(range(16))
    assert sorted(called) == list(range(0, 16, 2))
    assert anyio.current_time() - started == pytest.approx(1e6)


async def checkpoint_in_no_time(it):
    """The virtual clock would jump while a thread encodes the state."""

    async def spin():
        while True:
            await anyio.lowlevel.checkpoint()

    async with anyio.create_task_group() as group:
        group.start_soon(spin)
        state = await it.checkpoint(wait=False)
        group.cancel_scope.cancel()
    return state


async def test_every_checkpoint_waits_for_a_call_that_changes_the_state_of_a_scan(gate):
    async def count(seen, x):
        seen.append(x)
        await gate.waiting(x)
        return seen, len(seen)

    ds = Dataset.range(6).scan([], count).prefetch(8)
    async with ds.open() as it:
        await until(gate.reached)
        asyncio.get_running_loop().call_later(0.05, gate.open)
        state = await it.checkpoint(wait=False)
    async with ds.open(resume=state) as it:
        assert [n async for n in it] == [1, 2, 3, 4, 5, 6]


class Held(str):
    """Encoding one takes until two more calls have started."""

    starts = 0

    def __reduce__(self):
        wanted, deadline = Held.starts + 2, time.monotonic() + 10
        while Held.starts < wanted:
            assert time.monotonic() < deadline
            time.sleep(0.001)
        return str, (str(self),)


async def test_calls_go_on_starting_while_a_copy_of_the_state_is_encoded(tmp_path):
    async def call(row):
        Held.starts += 1
        await anyio.sleep(0.001)
        return row

    def changes_its_input(row):
        return row.pop("id")

    async def read_on(it):
        async for _ in it:
            await anyio.sleep(0)

    (tmp_path / "ids").write_text("".join(f"{n}\n" for n in range(300)))
    rows = read_lines(tmp_path / "ids").repeat().map(lambda n: {"tag": Held(n), "id": int(n)})
    ds = rows.map(call, 2).map(changes_its_input)
    async with ds.open() as it:
        await anext(it)
        reader = asyncio.ensure_future(read_on(it))
        state = await it.checkpoint(wait=False, allow_pickle=True)
        reader.cancel()
    async with ds.open(resume=state, allow_pickle=True) as it:
        first = await anext(it)
        assert [await anext(it) for _ in range(20)] == [(first + n) % 300 for n in range(1, 21)]


async def test_a_state_too_large_to_copy_is_not_changed_while_it_is_encoded():
    rows = Dataset.range(30_000).map(lambda n: {"id": n}).shuffle(20_000, seed=0)
    ds = rows.map(lambda row: row.pop("id")).prefetch(30_000)
    async with ds.open() as it:
        first = await anext(it)
        state = await it.checkpoint(wait=False)
    async with ds.open(resume=state) as it:
        assert sorted([first] + [x async for x in it]) == list(range(30_000))
