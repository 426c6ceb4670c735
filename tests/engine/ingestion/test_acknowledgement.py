from dataclasses import dataclass

import anyio
import pytest

import aiodata
from aiodata import AiodataError, CheckpointError, Dataset, ShardingError
from support.ingestion import Broker, rest, virtual_clock  # noqa: F401

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("no_leaks")]


async def settle():
    await anyio.sleep(1)


async def test_a_failure_holds_back_later_successes():
    done = []

    async def enrich(n):
        if n == 3:
            await anyio.sleep(5)
            raise KeyError(n)
        done.append(n)
        return n

    broker = Broker(10)
    with pytest.raises(KeyError):
        await rest(broker.dataset().map(enrich, num_parallel_calls=4))
    assert {4, 5} <= set(done)
    assert broker.acked == [0, 1, 2]


async def test_asking_for_the_next_element_acknowledges_while_the_source_is_quiet():
    broker = Broker(2, quiet=True)
    async with broker.dataset().prefetch(4).open() as it:
        await anext(it)
        await settle()
        assert broker.acked == []
        await anext(it)
        await settle()
        assert broker.acked == [0]
        with anyio.move_on_after(1):
            await anext(it)
        assert broker.acked == [0, 1]


async def test_the_element_in_hand_at_a_break_is_not_acknowledged():
    broker = Broker(10)
    async for n in broker.dataset():
        if n == 3:
            break
    await settle()
    assert broker.acked == [0, 1, 2]


async def test_an_expanded_element_waits_for_its_last_part():
    broker = Broker(2)
    async with broker.dataset().flat_map(lambda n: [n] * 3).open() as it:
        for expected in [[], [], [], [0], [0], [0]]:
            await anext(it)
            await settle()
            assert broker.acked == expected
        assert await rest(it) == []
    assert broker.acked == [0, 1]


async def test_unordered_results_are_acknowledged_in_source_order():
    async def first_is_slow(n):
        await anyio.sleep(0 if n else 100)
        return n

    broker = Broker(5)
    async for _ in broker.dataset().map(first_is_slow, 4, deterministic=False):
        await settle()
        assert broker.acked == []
    assert broker.acked == [0, 1, 2, 3, 4]


async def test_filtered_elements_are_acknowledged_without_any_output():
    broker = Broker(50, quiet=True)
    with anyio.move_on_after(1):
        await rest(broker.dataset().filter(lambda n: False))
    assert broker.acked == list(range(50))


async def test_a_dead_letter_is_acknowledged_only_after_on_error_returns():
    broker, acked_meanwhile = Broker(3), []

    async def bury(failure):
        await settle()
        acked_meanwhile.extend(broker.acked)

    await rest(broker.dataset().map(lambda n: 1 / n).ignore_errors(on_error=bury))
    assert (acked_meanwhile, broker.acked) == ([], [0, 1, 2])


@pytest.mark.parametrize(
    ("build", "acked"),
    [
        (lambda ds: ds.prefetch(8).take(3), [0, 1, 2]),
        (lambda ds: ds.take_while(lambda n: n < 2), [0, 1]),
        (lambda ds: Dataset.zip(ds, Dataset.range(4)), [0, 1, 2, 3]),
        (lambda ds: ds.batch(4, drop_remainder=True), list(range(8))),
    ],
)
async def test_leftovers_are_not_acknowledged(build, acked):
    broker = Broker(10)
    await rest(build(broker.dataset()))
    assert broker.acked == acked


@pytest.mark.filterwarnings("ignore::aiodata.AiodataWarning")  # a shard of a live source
@pytest.mark.parametrize(
    "build",
    [
        lambda ds: ds.skip(7),
        lambda ds: ds.map(lambda n: n % 3).unique(),
        lambda ds: ds.split([0.5, 0.5], key=str)[0],
        lambda ds: ds.rejection_resample(lambda n: n % 2, [0.9, 0.1], seed=0),
        lambda ds: Dataset.choose_from_datasets([ds], Dataset.from_tensors(0).repeat()).skip(1),
        lambda ds: ds.map(lambda n: 1 / (n % 4)).enumerate().ignore_errors(),
        lambda ds: ds.batch(2, collate=lambda pair: 1 / pair[0]).ignore_errors(),
    ],
)
async def test_what_a_stage_drops_on_purpose_is_acknowledged(build):
    broker = Broker(20)
    with anyio.fail_after(1000):
        assert 0 < len(await rest(build(broker.dataset(max_unacked=2)))) < 20
    assert broker.acked == list(range(20))


async def test_nothing_is_acknowledged_past_a_leftover():
    broker = Broker(20)
    taken = await rest(broker.dataset().shuffle(20, seed=1, reshuffle_each_iteration=False).take(5))
    assert broker.acked == list(range(min(set(range(20)) - set(taken))))
    assert len(broker.acked) < len(taken)


async def test_merged_sources_each_get_their_own_elements():
    first, second = Broker(5), Broker("abc")
    ds = Dataset.merge(first.dataset(), Dataset.range(100, 103), second.dataset())
    assert sum(map(len, await rest(ds.batch(4, collate=list)))) == 11
    assert (first.acked, second.acked) == ([0, 1, 2, 3, 4], ["a", "b", "c"])


async def test_ack_gets_the_source_elements_and_is_never_called_twice_at_once():
    calls = []

    async def ack(elements):
        calls.append("start")
        await anyio.sleep(3)
        calls.append(elements)

    async for _ in Dataset.from_generator(Broker(10).generate, ack=ack).map(str):
        await settle()
    assert set(calls[::2]) == {"start"}
    assert [n for elements in calls[1::2] for n in elements] == list(range(10))


@dataclass(frozen=True)
class FrozenError(Exception):
    code: int


@pytest.mark.parametrize("count", [1, 1000])
@pytest.mark.parametrize("error", [OSError("no broker"), FrozenError(3)])
async def test_a_failing_ack_is_an_error_even_under_ignore_errors(count, error):
    def ack(elements):
        raise error

    it = Dataset.from_generator(Broker(count).generate, ack=ack).ignore_errors().open()
    with pytest.raises(type(error)):
        async for _ in it:
            await settle()
    assert "ack function" in " ".join(error.__notes__)


async def test_an_ack_that_never_returns_is_an_error_at_the_end():
    ds = Dataset.from_generator(Broker(1).generate, ack=lambda _: anyio.sleep_forever())
    with pytest.raises(AiodataError, match="did not return within 10 s"):
        await rest(ds)


async def test_manual_mode_acknowledges_only_on_request():
    broker = Broker(6)
    async with broker.dataset().prefetch(6).open(ack="manual") as it:
        assert [await anext(it) for _ in range(3)] == [0, 1, 2]
        await settle()
        assert broker.acked == []
        it.ack()
        await anext(it)
        await anext(it)
    assert broker.acked == [0, 1, 2]


async def test_manual_ack_works_after_the_end():
    broker = Broker(4)
    async with broker.dataset().open(ack="manual") as it:
        await rest(it)
        await settle()
        assert broker.acked == []
        it.ack()
    assert broker.acked == [0, 1, 2, 3]


async def test_manual_ack_works_after_a_stage_has_failed():
    broker = Broker(4)
    async with broker.dataset().map(lambda n: 1 / (2 - n)).open(ack="manual") as it:
        with pytest.raises(ZeroDivisionError):
            await rest(it)
        it.ack()
    assert broker.acked == [0, 1]


async def test_manual_ack_after_closing_is_an_error():
    broker = Broker(4)
    async with broker.dataset().open(ack="manual") as it:
        await anext(it)
    with pytest.raises(AiodataError, match="not acknowledged"):
        it.ack()
    assert broker.acked == []


async def passing(elements):
    async for element in elements:
        yield element


@pytest.mark.parametrize(
    "build",
    [lambda ds: ds.cache(), lambda ds: ds.transform(passing)],
)
async def test_a_stage_that_cannot_be_tracked_is_refused_at_open(build):
    broker = Broker(4)
    with pytest.raises(AiodataError, match=r"cannot tell which elements.*from_generator"):
        build(broker.dataset()).open()
    assert broker.read == []


@pytest.mark.parametrize(
    "consume",
    [lambda ds: ds.to_list(), lambda ds: ds.reduce(0, max), lambda ds: ds.get_single_element()],
)
async def test_a_consumer_that_cannot_know_refuses(consume):
    broker = Broker(1)
    with pytest.raises(AiodataError, match="cannot know when you have finished"):
        await consume(broker.dataset())
    assert broker.read == []


async def test_an_acknowledging_source_inside_flat_map_is_fatal():
    ds = Dataset.range(1).flat_map(lambda _: Broker(2).dataset()).ignore_errors()
    with pytest.raises(AiodataError, match=r"Dataset\.merge"):
        await rest(ds)


async def test_live_sources_refuse_shards_and_checkpoints():
    for ds in (Broker(4).dataset(), aiodata.Inbox(1).dataset()):
        with pytest.raises(ShardingError, match="live source"):
            ds.auto_shard(2, 0).open()
        async with ds.open() as it:
            with pytest.raises(CheckpointError):
                await it.checkpoint()


def windows(key, **settings):
    return lambda ds: ds.group_by_window(key, lambda _, window: window, 50, **settings)


def buckets(**settings):
    return lambda ds: (
        ds.map(lambda n: [n] * (1 + n % 2))
        .bucket_by_sequence_length(len, [2], [25, 25], **settings)
        .unbatch()
        .map(lambda row: row[0])
    )


async def alone(n):
    """A plain function would run on a thread, which the virtual clock does not wait for."""
    return Dataset.from_tensors(n)


FLUSHING = {
    "batch": lambda ds: ds.batch(50).unbatch(),
    "timed batch": lambda ds: ds.batch(50, timeout=1e6).unbatch(),
    "padded_batch": lambda ds: ds.padded_batch(50).unbatch(),
    "padded_batch by cost": lambda ds: ds.padded_batch(50, cost=lambda _: 1).unbatch(),
    "sorted": lambda ds: ds.padded_batch(4, cost=lambda _: 1, sort_window=50).unbatch(),
    "rebatch": lambda ds: ds.batch(2).rebatch(50).unbatch(),
    "two batches": lambda ds: ds.batch(3).unbatch().batch(50).unbatch(),
    "shuffle": lambda ds: ds.shuffle(50, seed=0),
    "group_by_window": windows(lambda n: n % 3),
    "a rare key": windows(lambda n: n == 0),
    "buckets": buckets(),
    "prefetch": lambda ds: ds.prefetch(50),
    "merge": lambda ds: Dataset.merge(ds, Dataset.range(0)).batch(50).unbatch(),
}
FILLING = {
    "full batches": (lambda ds: ds.batch(20, drop_remainder=True).unbatch(), 20),
    "full buckets": (buckets(drop_remainder=True), 50),
    "full after short": (lambda ds: ds.batch(12).rebatch(20, True).unbatch(), 20 + 2 * 12),
    "short after full": (lambda ds: ds.batch(20, True).rebatch(50).unbatch(), 20),
    "interleave": (lambda ds: ds.interleave(lambda n: [n], cycle_length=20), 20),
    "parallel interleave": (lambda ds: ds.interleave(alone, 20, 1, -1), 20),
}


@pytest.mark.parametrize("name", [*FLUSHING, *FILLING])
async def test_max_unacked_bounds_the_source_and_never_deadlocks(name):
    build, bound = FILLING.get(name) or (FLUSHING[name], 8)
    broker = Broker(100)
    with anyio.fail_after(1000):
        assert sorted(await rest(build(broker.dataset(max_unacked=8)))) == list(range(100))
    assert broker.acked == list(range(100))
    assert 8 <= broker.most_unacked <= bound


async def test_a_batch_stays_whole_while_the_source_only_waits_for_a_slow_consumer():
    broker, sizes = Broker(100), []
    async for batch in broker.dataset(max_unacked=12).batch(5).prefetch(8):
        sizes.append(len(batch))
        await settle()
    assert sizes == [5] * 20


async def test_at_max_unacked_the_source_waits_for_a_manual_ack():
    broker = Broker(100)
    async with broker.dataset(max_unacked=3).open(ack="manual") as it:
        with anyio.move_on_after(10):
            await rest(it)
        assert broker.read == [0, 1, 2]
        it.ack()
        assert await anext(it) == 3
