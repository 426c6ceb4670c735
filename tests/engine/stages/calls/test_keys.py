"""map(key=): calls with equal keys run one at a time, in order."""

import random
import threading
import time
import weakref
from collections import Counter, defaultdict

import anyio
import numpy as np
import pytest

from aiodata import AUTOTUNE, Dataset, Retry
from support.ingestion import Broker, virtual_clock  # noqa: F401
from support.streams import until_error

pytestmark = pytest.mark.anyio


class Ledger:
    """Records the calls of each key, and fails one that overlaps another."""

    def __init__(self, keys, fails=0.0):
        self.keys, self.fails = keys, fails
        self.chance = random.Random(0)
        self.running, self.done = set(), defaultdict(list)
        self.most = 0

    def key(self, x):
        return x * x % self.keys

    async def call(self, x):
        assert self.key(x) not in self.running
        self.running.add(self.key(x))
        self.most = max(self.most, len(self.running))
        try:
            await anyio.sleep(self.chance.random())
        finally:
            self.running.remove(self.key(x))
        if self.chance.random() < self.fails:
            raise OSError
        self.done[self.key(x)].append(x)
        return x

    def assert_in_order(self, size):
        assert all(calls == sorted(calls) for calls in self.done.values())
        assert sorted(x for calls in self.done.values() for x in calls) == list(range(size))


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize("settings", [{}, {"window": 5}, {"retries": Retry(30, on=OSError)}])
async def test_equal_keys_run_one_at_a_time_and_in_order(deterministic, settings):
    ledger = Ledger(23, fails=0.3 * ("retries" in settings))
    ds = Dataset.range(300).map(ledger.call, 4, deterministic, key=ledger.key, **settings)
    found = await ds.to_list()
    ledger.assert_in_order(300)
    assert ledger.most == 4
    assert (found if deterministic else sorted(found)) == list(range(300))
    assert sorted(found, key=ledger.key) == sorted(range(300), key=ledger.key)


@pytest.mark.parametrize(("calls", "executor"), [(4, None), (AUTOTUNE, None), (2, "process")])
def test_keys_hold_on_threads_and_processes(calls, executor):
    def call(x):
        started = time.monotonic_ns()
        time.sleep(0.001 * (x % 2))
        return x, started, time.monotonic_ns()

    ds = Dataset.range(60).map(call, calls, executor=executor, key=lambda x: x // 5 % 3)
    ended = {}
    for x, start, end in ds.batch(7, collate=list).flat_map(lambda rows: rows):
        assert start >= ended.get(x // 5 % 3, 0)
        ended[x // 5 % 3] = end
    assert x == 59


@pytest.mark.parametrize("deterministic", [True, False])
async def test_elements_that_wait_for_their_key_take_no_call_slot(deterministic):
    starts = {}

    async def call(key, x):
        starts[key, x] = anyio.current_time()
        await anyio.sleep(1)

    elements = [("hot", x) for x in range(500)] + [("rare", 0)]
    await Dataset.from_iterable(elements).map(call, 2, deterministic, key=lambda k, _: k).to_list()
    assert starts["rare", 0] == 0
    assert starts["hot", 499] == pytest.approx(499)


@pytest.mark.parametrize(("window", "most"), [(None, 1100), (10, 10)])
async def test_one_endless_key_does_not_read_without_bound(window, most):
    seen = []

    def key(x):
        seen.append(x)
        return "hot"

    ds = Dataset.counter().map(sleep_long, 4, key=key, window=window)
    async with ds.open():
        await anyio.sleep(10)
    assert 10 <= len(seen) <= most


async def sleep_long(x):
    await anyio.sleep(1000)


async def test_keys_that_have_finished_are_forgotten():
    class Key:
        def __init__(self, _):
            alive.add(self)

    async def count_keys(_):
        return len(alive)

    alive = weakref.WeakSet()
    assert max(await Dataset.range(5000).map(count_keys, 16, key=Key).to_list()) < 1000


@pytest.mark.parametrize("deterministic", [True, False])
async def test_a_key_does_not_go_past_its_failed_element(deterministic):
    called = []

    async def call(x):
        called.append(x)
        await anyio.sleep(5 if x == 0 else 1)
        if x == 1:
            raise KeyError(x)

    await until_error(Dataset.range(9).map(call, 4, deterministic, key=bool), KeyError)
    assert called == [0, 1]


async def test_a_dead_letter_is_written_before_the_next_call_of_its_key():
    events = []

    async def call(x):
        events.append(x)
        return 1 / (x - 1)

    async def dead_letter(failure):
        await anyio.sleep(1)
        events.append("letter")

    broker = Broker(4)
    ds = broker.dataset().map(call, 4, key=lambda _: 0).ignore_errors(on_error=dead_letter)
    assert [x async for x in ds] == [-1, 1, 0.5]
    assert events == [0, 1, "letter", 2, 3]
    assert broker.acked == [0, 1, 2, 3]


async def test_a_key_that_fails_is_that_elements_error():
    async def same(x):
        return x

    ds = Dataset.range(5).map(same, 4, key=lambda x: {x} if x == 3 else x)
    assert (await until_error(ds, TypeError))[0] == [0, 1, 2]
    assert await ds.ignore_errors().to_list() == [0, 1, 2, 4]
    with pytest.raises(TypeError, match="key must be a plain function"):
        Dataset.range(5).map(same, 4, key=same)


async def test_arrays_with_equal_contents_are_one_key():
    await Dataset.range(5).map(sleep_long, 5, key=lambda _: np.zeros(2)).to_list()
    assert anyio.current_time() == pytest.approx(5000)


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize("deterministic", [True, False])
async def test_each_key_stays_in_order_across_checkpoints(deterministic, wait):
    ledger, state, found = Ledger(7, fails=0.2), None, []
    ds = Dataset.range(120).map(ledger.call, 4, deterministic, key=ledger.key, retries=50)
    for _ in range(8):
        ledger.done.clear()
        async with ds.open(resume=state) as it:
            found += [await anext(it) for _ in range(15)]
            state = await it.checkpoint(wait=wait)
        assert all(calls == sorted(calls) for calls in ledger.done.values())
    assert Counter(found) == Counter(range(120))
    assert sorted(found, key=ledger.key) == sorted(range(120), key=ledger.key)


def test_a_thread_that_ran_out_of_time_is_not_overtaken_within_its_key():
    stored, timed_out = [], threading.Event()

    def store(number):
        if not stored and not timed_out.is_set():
            timed_out.wait()
        stored.append(number)

    retry = Retry(50, backoff=0, when=lambda _: timed_out.set() or True)
    list(Dataset.range(3).map(store, 4, key=lambda _: 0, timeout=0.05, retries=retry))
    assert stored == sorted(stored) and set(stored) == {0, 1, 2}
