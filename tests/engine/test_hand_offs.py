"""The short ways between a stage and its reader keep the promises of the long one."""

import json
import threading
import time
from itertools import pairwise

import anyio
import anyio.lowlevel
import numpy as np
import pytest

import aiodata
from aiodata import Dataset
from support.loops import on_every_loop, until
from support.streams import head, rest

ROWS = 3_000


@pytest.fixture
def rows(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps({"id": i, "pad": "x" * 80}) + "\n" for i in range(ROWS)))
    return path


@pytest.fixture
def unhurried(monkeypatch):
    """However slow the machine, the iterator is never due to give the loop a turn."""
    monkeypatch.setattr("aiodata.engine.running.iterator.TURN_SECONDS", 60)


def ids(records):
    return [record["id"] for record in records]


@on_every_loop
@pytest.mark.usefixtures("unhurried")
@pytest.mark.parametrize("ahead", [0, 7, aiodata.AUTOTUNE])
async def test_records_taken_from_the_reader_are_counted_and_resume(rows, ahead):
    ds = aiodata.read_jsonl(rows).prefetch(ahead)
    async with ds.open() as it:
        first = await head(it, 1_234)
        state = await it.checkpoint()
        others = [record async for record in it]
    assert ids(first + others) == list(range(ROWS))
    assert await rest(ds, state) == others
    assert it.stats().stages[0].elements == ROWS


@on_every_loop
async def test_a_consumer_that_never_awaits_gives_the_loop_its_turns(rows, monkeypatch):
    clock = iter(range(10**9))
    monkeypatch.setattr("aiodata.engine.running.iterator.perf_counter", lambda: next(clock) * 1e-4)
    count, seen_at = 0, []

    async def heartbeat():
        while True:
            seen_at.append(count)
            await anyio.lowlevel.checkpoint()

    async with anyio.create_task_group() as group:
        group.start_soon(heartbeat)
        async for _ in aiodata.read_jsonl(rows):
            count += 1
        group.cancel_scope.cancel()
    # A turn is due every 40 elements, and trio may run the consumer twice in a row.
    assert max(b - a for a, b in pairwise([*seen_at, count])) <= 100


class Gate:
    """A function of either kind whose calls from `shut_from` on wait until the test ends."""

    def __init__(self, shut_from, fails_on=None):
        self.shut_from, self.fails_on = shut_from, fails_on
        self.opened = threading.Event()
        self.ended = []

    def result(self, x):
        self.ended.append(x)
        if x == self.fails_on:
            raise KeyError(x)
        return x

    def is_waiting(self, x):
        # The failure overtakes the call before it.
        early = x + 1 == self.fails_on and self.fails_on not in self.ended
        return (early or x >= self.shut_from) and not self.opened.is_set()

    def on_thread(self, x):
        while self.is_waiting(x):
            self.opened.wait(0.005)
        return self.result(x)

    async def on_loop(self, x):
        while self.is_waiting(x):
            await anyio.sleep(0.005)
        return self.result(x)


@pytest.fixture
def gate():
    gate = Gate(shut_from=0)
    yield gate
    gate.opened.set()


WAYS = [("on_thread", 2), ("on_loop", 2), ("on_loop", None)]


@on_every_loop
@pytest.mark.parametrize(("kind", "calls"), WAYS)
async def test_a_full_batch_does_not_wait_for_later_calls(gate, kind, calls):
    gate.shut_from = 48
    async with Dataset.range(999).map(getattr(gate, kind), calls).batch(16).open() as it:
        with anyio.fail_after(20):
            batches = await head(it, 3)
        gate.opened.set()
    assert [int(x) for batch in batches for x in batch] == list(range(48))


@on_every_loop
@pytest.mark.parametrize("kind", ["on_thread", "on_loop"])
async def test_an_error_inside_a_batch_does_not_wait_for_later_calls(gate, kind):
    gate.shut_from, gate.fails_on = 38, 37
    async with Dataset.range(999).map(getattr(gate, kind), 2).batch(16).open() as it:
        with anyio.fail_after(20):
            assert len(await head(it, 2)) == 2
            with pytest.raises(KeyError):
                await anext(it)
        gate.opened.set()


@on_every_loop
@pytest.mark.parametrize(("kind", "calls"), WAYS[:2])
async def test_a_drain_that_runs_out_of_time_delivers_the_finished_calls(gate, kind, calls):
    gate.shut_from = 21
    async with Dataset.range(999).map(getattr(gate, kind), calls).batch(16).open() as it:
        first = await anext(it)
        await until(lambda: len(gate.ended) == 21)
        it.drain(timeout=0.05)
        others = [batch async for batch in it]
        gate.opened.set()
    assert [int(x) for batch in (first, *others) for x in batch] == list(range(21))


@on_every_loop
async def test_outputs_of_an_async_function_do_not_wait_for_its_next_call(gate):
    gate.shut_from = 700
    async with Dataset.range(999).map(gate.on_loop).open() as it:
        with anyio.fail_after(20):
            assert await head(it, 700) == list(range(700))


async def is_odd(x):
    return x % 2


@on_every_loop
async def test_an_async_filter_fills_a_buffer_and_no_more():
    asked = []
    ds = Dataset.counter().filter(lambda x: asked.append(x) or is_odd(x)).prefetch(50)
    async with ds.open() as it:
        assert await head(it, 500) == list(range(1, 1000, 2))
        await until(lambda: len(asked) >= 1100)
        await anyio.wait_all_tasks_blocked()
    assert len(asked) == 1100


@on_every_loop
async def test_an_async_function_never_runs_beside_the_generator_that_feeds_it():
    in_use = []

    async def use_the_connection(x):
        assert not in_use
        in_use.append(x)
        await anyio.lowlevel.checkpoint()
        return in_use.pop()

    async def cursor(_=None):
        for x in range(300):
            yield await use_the_connection(x)

    for source in (Dataset.from_generator(cursor), Dataset.range(1).flat_map(cursor)):
        assert await source.map(use_the_connection).to_list() == list(range(300))


@on_every_loop
@pytest.mark.parametrize("size", [None, 7])
async def test_a_long_run_of_async_calls_resumes_anywhere(size):
    async def negate(x):
        if x % 97 == 0:
            await anyio.lowlevel.checkpoint()
        return -x

    ds = Dataset.range(1_000).map(negate).filter(is_odd)
    ds = ds.batch(size, collate=list) if size else ds
    found, states = [], []
    async with ds.open() as it:
        while part := await head(it, 23):
            found += part
            states.append((len(found), await it.checkpoint()))
    odd = list(range(-1, -1_000, -2))
    assert found == ([odd[i : i + size] for i in range(0, 500, size)] if size else odd)
    for position, state in states:
        assert await rest(ds, state) == found[position:]


async def test_a_fused_batch_reads_no_further_into_a_one_shot_iterator():
    read = []
    source = Dataset.from_iterable(read.append(x) or x for x in range(999))
    async with source.map(lambda _: anyio.sleep(0.003), 4).batch(64).open() as it:
        await anext(it)
        await anyio.sleep(0.1)
    assert 64 <= len(read) < 128


@on_every_loop
async def test_tuning_does_not_wait_for_a_batch_to_fill():
    active, most = 0, []

    async def waits(x):
        nonlocal active
        active += 1
        most.append(active)
        await anyio.sleep(0.02)
        active -= 1

    await Dataset.range(250).map(waits, aiodata.AUTOTUNE).batch(250).to_list()
    assert max(most) > 8


@on_every_loop
@pytest.mark.parametrize("background", [False, True])
async def test_several_tasks_that_read_on_demand_each_get_an_element(background):
    found = []

    async def read_one():
        found.append(await anext(it))

    async with Dataset.from_iterable(iter(range(9))).open(background=background) as it:
        with anyio.fail_after(20):
            async with anyio.create_task_group() as readers:
                for _ in range(4):
                    readers.start_soon(read_one)
    assert sorted(found) == [0, 1, 2, 3]


@on_every_loop
async def test_closing_starts_no_call_after_a_long_one(gate):
    started = []
    ds = Dataset.range(9).map(lambda x: started.append(x) or gate.on_thread(x))
    async with ds.open(background=True) as it, anyio.create_task_group() as group:
        await until(lambda: started)
        group.start_soon(it.aclose)
        await anyio.sleep(0.1)
        gate.opened.set()
    assert started == [0]


async def echo(x):
    return x


@pytest.mark.parametrize("step", [lambda ds: ds.map(echo), lambda ds: ds.flat_map(lambda x: [x])])
async def test_a_users_function_is_not_called_ahead_of_a_sequential_step(step):
    scratch = np.zeros(2, int)

    def refill(x):
        scratch[0] = x
        return scratch[:1]

    assert await step(Dataset.range(400).map(refill)).map(sum).to_list() == list(range(400))


@on_every_loop
@pytest.mark.parametrize("cancel_at", [3, 4])
async def test_a_cancel_scope_stops_a_reader_that_inline_work_always_wakes_in_time(cancel_at):
    def slow(x):
        time.sleep(0.005)
        return x

    found = []
    async with Dataset.range(60).map(slow).prefetch(8).open() as it:
        with anyio.CancelScope() as scope:
            async for x in it:
                found.append(x)
                if x == cancel_at:
                    scope.deadline = anyio.current_time() + 0.007
        assert scope.cancelled_caught and len(found) < 30
        assert found + [x async for x in it] == list(range(60))
