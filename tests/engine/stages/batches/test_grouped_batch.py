"""batch(key=, cost=), timeout=0, and padded_batch(timeout=)."""

import random
import weakref

import anyio
import numpy as np
import pytest

from aiodata import AiodataError, Dataset, Inbox
from aiodata.testing import assert_resumable
from support.ingestion import Broker, at_times, timeline, virtual_clock  # noqa: F401

pytestmark = pytest.mark.anyio


def parity(number):
    return number % 2


async def parity_later(number):
    await anyio.sleep(0.01)
    return number % 2


@pytest.mark.parametrize("key", [parity, parity_later, lambda n: np.array([n % 2])])
async def test_each_key_gets_its_own_batches(key):
    ds = Dataset.range(7).batch(3, key=key)
    assert [batch.tolist() async for batch in ds] == [[0, 2, 4], [1, 3, 5], [6]]


async def test_a_rare_key_is_flushed_and_acknowledged_on_its_own_timeout():
    broker = Broker(["rare"] + ["hot"] * 100, quiet=True)
    async with broker.dataset().batch(10, timeout=0.05, key=str).open() as it:
        assert [await anext(it) for _ in range(11)] == [["hot"] * 10] * 10 + [["rare"]]
        assert anyio.current_time() == pytest.approx(0.05)
        with anyio.move_on_after(1):
            await anext(it)
        assert len(broker.acked) == 101


async def test_each_key_counts_its_timeout_from_its_own_first_element():
    ds = at_times(0, 1, 2, 7, end=20).batch(9, timeout=4, key=parity, collate=list)
    assert await timeline(ds) == [(4, [0, 2]), (5, [1]), (11, [7])]


async def test_at_max_unacked_the_batch_that_holds_up_the_source_goes_out():
    broker = Broker(["rare"] + ["hot"] * 20)
    batches = [batch async for batch in broker.dataset(max_unacked=6).batch(4, key=str)]
    assert batches[:2] == [["hot"] * 4, ["rare"]]
    assert broker.most_unacked == 6
    assert len(broker.acked) == 21


async def test_past_max_keys_the_oldest_batch_goes_out_short():
    ds = Dataset.from_iterable("abacbb").batch(3, key=str, max_keys=2, collate="".join)
    async with ds.open() as it:
        assert [batch async for batch in it] == ["aa", "bbb", "c"]
        assert it.stats().stages[1].counts == {"evicted": 1}


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_ever_new_keys_hold_no_more_than_max_keys_elements():
    class Message:
        pass

    alive = weakref.WeakSet()

    def make(_):
        alive.add(message := Message())
        return message

    ds = Dataset.range(5000).map(make).batch(10, key=lambda m: m, max_keys=50, collate=len)
    assert max([len(alive) async for _ in ds]) <= 70


async def test_drop_remainder_drops_short_batches_only_at_the_end():
    ds = Dataset.range(7).batch(3, True, key=parity, collate=list)
    assert await ds.to_list() == [[0, 2, 4], [1, 3, 5]]
    with pytest.raises(AiodataError, match="max_keys=1"):
        await Dataset.range(7).batch(3, True, key=parity, max_keys=1).ignore_errors().to_list()


@pytest.mark.parametrize("seed", range(5))
async def test_batches_by_cost_are_as_full_as_the_bound_allows(seed):
    chance = random.Random(seed)
    rows = [(chance.randrange(3), chance.randint(0, 10), number) for number in range(200)]
    ds = Dataset.from_iterable(rows).batch(
        10, key=lambda row: row[0], cost=lambda key, cost, _: cost, collate=list
    )
    batches = await ds.to_list()
    for key in range(3):
        own = [batch for batch in batches if batch[0][0] == key]
        assert [row for batch in own for row in batch] == [row for row in rows if row[0] == key]
        costs = [sum(row[1] for row in batch) for batch in own]
        assert max(costs) <= 10
        assert all(
            cost == 10 or cost + then[0][1] > 10 for cost, then in zip(costs, own[1:], strict=False)
        )


@pytest.mark.parametrize(
    ("cost", "error", "message"),
    [
        (5, ValueError, "costs 5, which is more than batch_size=4"),
        (-1, ValueError, "cost must be a finite number at least 0"),
        (float("nan"), ValueError, "finite"),
        (None, TypeError, "cost must be a number, got None"),
    ],
)
async def test_a_bad_cost_fails_its_own_element(cost, error, message):
    ds = Dataset.from_iterable([2, 2, 1, cost, 3]).batch(4, cost=lambda x: x, collate=list)
    async with ds.open() as it:
        assert await anext(it) == [2, 2]
        with pytest.raises(error, match=message):
            await anext(it)
    failures = []
    assert await ds.ignore_errors(on_error=failures.append).to_list() == [[2, 2], [1, 3]]
    assert [failure.element for failure in failures] == [cost]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_resume_gives_the_same_batches():
    await assert_resumable(
        lambda: Dataset.range(40).batch(9, key=lambda n: n * n % 7, cost=parity_cost, max_keys=3)
    )


def parity_cost(number):
    return 1 + 3 * (number % 2)


async def test_timeout_zero_gives_whatever_is_ready():
    inbox = Inbox(100)
    async with inbox.dataset().batch(8, timeout=0, collate=list).open() as it:
        for burst, sizes in [(1, [1]), (5, [5]), (19, [8, 8, 3])]:
            for number in range(burst):
                inbox.put_nowait(number)
            assert [len(await anext(it)) for _ in sizes] == sizes
        it.ack()
    assert anyio.current_time() == 0


async def test_timeout_zero_gives_larger_batches_to_a_slower_reader():
    ds = at_times(*range(10)).prefetch(10).batch(10, timeout=0, collate=list)
    batches = []
    async for batch in ds:
        batches.append(batch)
        await anyio.sleep(4.2)
    assert batches == [[0], [1, 2, 3, 4], [5, 6, 7, 8], [9]]


async def test_timeout_zero_does_not_starve_a_rare_key_under_a_backlog():
    ds = Dataset.counter().batch(500, timeout=0, key=bool, collate=list).take(20)
    assert [0] in await ds.to_list()


@pytest.mark.parametrize(("timeout", "times"), [(2, [2, 7]), (0, [0, 5])])
async def test_padded_batch_takes_a_timeout(timeout, times):
    ds = at_times(0, 5, end=9).flat_map(lambda t: [[t], [t, 1]]).padded_batch(4, timeout=timeout)
    found = await timeline(ds.map(np.ndarray.tolist))
    assert found == [(times[0], [[0, 0], [0, 1]]), (times[1], [[5, 0], [5, 1]])]


@pytest.mark.parametrize("settings", [{"timeout": 0}, {"cost": len}])
def test_drop_remainder_is_refused_where_batches_are_short_by_design(settings):
    with pytest.raises(ValueError, match="drop_remainder=True forbids"):
        Dataset.range(4).batch(2, True, **settings)
