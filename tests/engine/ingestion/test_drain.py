import anyio
import pytest

from aiodata import AUTOTUNE, CheckpointError, Dataset
from support.ingestion import Broker, rest, virtual_clock  # noqa: F401

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("no_leaks")]


async def drained(ds, *, at=1, timeout=None):
    """All elements of a pipeline that is drained at that time."""

    async def drain_later():
        await anyio.sleep(at)
        it.drain(timeout)

    with anyio.fail_after(1000):
        async with ds.open() as it, anyio.create_task_group() as tasks:
            tasks.start_soon(drain_later)
            return await rest(it)


def hanging_on(stuck):
    async def call(n):
        await anyio.sleep(10_000 if n == stuck else 0)
        return n

    return call


async def test_drain_flushes_a_partial_batch_at_once():
    broker = Broker(7, quiet=True)
    batches = await drained(broker.dataset().batch(5, timeout=60, collate=list))
    assert batches == [[0, 1, 2, 3, 4], [5, 6]]
    assert anyio.current_time() == 1
    assert broker.acked == list(range(7))
    assert broker.closed


@pytest.mark.parametrize("calls", [None, 4])
async def test_a_call_that_outlasts_the_timeout_stays_unacknowledged(calls):
    broker = Broker(7, quiet=True)
    ds = broker.dataset().map(hanging_on(6), calls).batch(5, timeout=60, collate=list)
    assert await drained(ds, timeout=10) == [[0, 1, 2, 3, 4], [5]]
    assert 11 <= anyio.current_time() < 12
    assert broker.acked == list(range(6))


async def test_after_a_timeout_nothing_is_acknowledged_past_the_call_that_hung():
    broker = Broker(5, quiet=True)
    ds = broker.dataset().map(hanging_on(2), 4, deterministic=False)
    assert sorted(await drained(ds, timeout=1)) == [0, 1, 3, 4]
    assert broker.acked == [0, 1]


@pytest.mark.parametrize("calls", [None, 1])
async def test_an_inner_dataset_that_a_timeout_cuts_is_not_finished(calls):
    def parts(n):
        return Dataset.range(10 * n, 10 * n + 3).map(hanging_on(11), 2)

    async def async_parts(n):
        return parts(n)

    broker = Broker(2, quiet=True)
    ds = broker.dataset().interleave(async_parts, 1, num_parallel_calls=calls)
    assert await drained(ds, timeout=1) == [0, 1, 2, 10]
    assert broker.acked == [0]


async def test_a_timeout_that_is_not_needed_costs_no_time():
    assert await drained(Broker(3, quiet=True).dataset(), timeout=60) == [0, 1, 2]
    assert anyio.current_time() == 1


async def test_a_second_drain_may_set_a_timeout():
    async with Broker(2).dataset().map(hanging_on(1), 2).open() as it:
        assert await anext(it) == 0
        it.drain()
        it.drain(timeout=0)
        assert await rest(it) == []
    assert anyio.current_time() < 1


async def test_drain_before_the_first_read_reads_nothing():
    broker = Broker(5)
    it = broker.dataset().batch(2).open()
    it.drain()
    assert await rest(it) == []
    assert broker.read == []


async def test_drain_after_the_end_or_after_closing_does_nothing():
    async with Broker(2).dataset().open() as it:
        assert await rest(it) == [0, 1]
        it.drain(1)
        assert await rest(it) == []
    it.drain()


BUSY = {
    "plain": lambda ds: ds,
    "prefetch": lambda ds: ds.prefetch(16),
    "parallel map": lambda ds: ds.map(hanging_on(None), AUTOTUNE),
    "shuffle": lambda ds: ds.shuffle(30, seed=0),
    "repeat": lambda ds: ds.repeat(),
    "shuffle and repeat": lambda ds: ds.shuffle(30, seed=0).repeat(),
    "groups": lambda ds: ds.group_by_window(lambda n: n % 3, lambda _, window: window, 4),
    "zip": lambda ds: Dataset.zip(ds.prefetch(8), Dataset.counter()).map(lambda n, _: n),
    "zip, second": lambda ds: Dataset.zip(Dataset.range(2).repeat(), ds).map(lambda _, n: n),
    "concatenate": lambda ds: ds.concatenate(Dataset.counter()),
    "rate_limit": lambda ds: ds.prefetch(8).rate_limit(2),
}


@pytest.mark.parametrize("max_unacked", [5, 1000])
@pytest.mark.parametrize("name", BUSY)
async def test_all_that_a_busy_source_gave_is_delivered_and_acknowledged(name, max_unacked):
    broker = Broker(10**9)
    async with BUSY[name](broker.dataset(max_unacked)).open() as it:
        received = [await anext(it) for _ in range(3)]
        await anyio.sleep(1)
        read = list(broker.read)
        it.drain()
        received += await rest(it)
    assert sorted(received) == broker.acked == broker.read == read


async def test_drain_lets_an_open_inner_dataset_finish():
    async def slowly(n):
        for part in range(3):
            await anyio.sleep(10)
            yield n, part

    broker = Broker(1, quiet=True)
    assert await drained(broker.dataset().flat_map(slowly), at=15) == [(0, 0), (0, 1), (0, 2)]
    assert broker.acked == [0]


async def test_drain_stops_a_quiet_stream_inside_flat_map():
    ds = Dataset.range(3).flat_map(lambda _: Broker(2, quiet=True).generate())
    assert await drained(ds) == [0, 1]


async def test_drain_stops_every_merged_source():
    first, second = Broker(3, quiet=True), Broker("ab", quiet=True)
    [batch] = await drained(Dataset.merge(first.dataset(), second.dataset()).batch(9, collate=set))
    assert batch == {0, 1, 2, "a", "b"}
    assert (first.acked, second.acked) == ([0, 1, 2], ["a", "b"])


async def test_zip_of_two_live_sources_leaves_the_unpaired_unacknowledged():
    first, second = Broker(3, quiet=True), Broker("ab", quiet=True)
    assert await drained(Dataset.zip(first.dataset(), second.dataset())) == [(0, "a"), (1, "b")]
    assert (first.acked, second.acked) == ([0, 1], ["a", "b"])


@pytest.mark.parametrize("ds", [Dataset.counter(), Dataset.range(3).repeat(), Dataset.random(1)])
async def test_drain_ends_an_endless_dataset(ds):
    async with ds.open() as it:
        await anext(it)
        it.drain()
        assert len(await rest(it)) < 100_000
        with pytest.raises(CheckpointError, match="drained"):
            await it.checkpoint()


async def test_a_drained_pass_is_not_cached():
    broker = Broker(3, quiet=True)
    ds = Dataset.from_generator(broker.generate).cache()
    await drained(ds)
    broker.messages, broker.quiet = range(5), False
    assert await rest(ds) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("calls", [2, AUTOTUNE])
async def test_a_pass_that_the_timeout_has_cut_off_is_not_cached(calls):
    stuck = {3}

    def look_up(n):
        return anyio.sleep(10_000) if n in stuck else n

    table = Dataset.range(8).map(look_up, calls).cache()
    stream = Dataset.from_generator(Broker(8, quiet=True).generate)
    async with Dataset.zip(table, stream).open() as it:
        await anext(it)
        with anyio.move_on_after(1):
            await rest(it)
        it.drain(1)
        await rest(it)
    stuck.clear()
    assert await rest(table) == list(range(8))


async def test_calls_of_map_batches_that_outlast_the_timeout_are_counted():
    broker = Broker(4, quiet=True)
    async with broker.dataset().map_batches(hanging_on([2, 3]), 2).open() as it:
        with anyio.move_on_after(1):
            await rest(it)
        it.drain(1)
        await rest(it)
        assert sum(stage.counts.get("cut_off", 0) for stage in it.stats().stages) == 2
    assert broker.acked == [0, 1]


async def test_a_failure_during_a_drain_is_still_raised():
    broker = Broker(4, quiet=True)
    async with broker.dataset().prefetch(4).map(lambda n: 1 / (2 - n)).open() as it:
        await anext(it)
        await anyio.sleep(1)  # until the message that fails has been read
        it.drain()
        with pytest.raises(ZeroDivisionError):
            await rest(it)
    assert broker.acked == [0, 1]


async def test_drain_refuses_a_bad_timeout():
    async with Dataset.range(2).open() as it:
        with pytest.raises(ValueError, match="timeout must be"):
            it.drain(-1)
        assert await rest(it) == [0, 1]
