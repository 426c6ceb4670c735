"""route: backpressure, errors, cancellation, draining and acknowledgement through all branches."""

import logging
from functools import partial

import anyio
import pytest

import aiodata
from aiodata import AiodataError, CheckpointError, Dataset, Inbox, Options, route
from support.ingestion import Broker, rest, virtual_clock  # noqa: F401
from support.loops import assert_nothing_left, on_every_loop, running

pytestmark = pytest.mark.anyio


def by_parity(number):
    return "odd" if number % 2 else "even"


async def by_parity_later(number):
    await anyio.sleep(0.1)
    return by_parity(number)


def taking(seconds):
    async def consume(ds):
        received = []
        async for element in ds:
            await anyio.sleep(seconds)
            received.append(element)
        return received

    return consume


async def test_without_a_key_every_branch_gets_everything_from_one_read():
    broker = Broker(600)
    branches = {"all": rest, "sum": lambda ds: rest(ds.batch(600).map(sum))}
    assert await route(broker.dataset(), branches) == {"all": list(range(600)), "sum": [179_700]}
    assert broker.read == broker.acked == list(range(600))


@pytest.mark.parametrize("key", [by_parity, by_parity_later])
async def test_the_key_names_a_branch(key):
    branches = dict.fromkeys(["even", "odd"], Dataset.to_list)
    assert await route(Dataset.range(5), branches, key=key) == {"even": [0, 2, 4], "odd": [1, 3]}


async def test_the_key_may_name_several_branches_or_none():
    broker = Broker(["ab", "", "b", "aa"])
    results = await route(broker.dataset(), {"a": rest, "b": rest}, key=list)
    assert results == {"a": ["ab", "aa"], "b": ["ab", "b"]}
    assert broker.acked == broker.read


@pytest.mark.parametrize("name", ["third", None, ["even", "third"], {}])
async def test_an_unknown_name_is_an_error_after_the_earlier_elements(name):
    broker = Broker(5)
    with pytest.raises(ValueError, match=r"but the branches are \['even'\]"):
        await route(broker.dataset(), {"even": taking(1)}, key=lambda n: name if n == 2 else "even")
    assert broker.acked == [0, 1]


async def test_an_element_is_acknowledged_when_its_last_branch_has_finished_it():
    times = []
    ds = Dataset.from_generator(
        Broker(3).generate, ack=lambda _: times.append(anyio.current_time())
    )
    await route(ds, {"quick": taking(1), "slow": taking(10)})
    assert times == [10, 20, 30]


async def test_the_slowest_branch_holds_the_source_back():
    broker = Broker(10**6)
    with anyio.move_on_after(10.5):
        await route(broker.dataset(), {"quick": rest, "slow": taking(1)})
    assert broker.acked == list(range(10))
    assert len(broker.read) < 1000


@on_every_loop
@pytest.mark.parametrize("how", ["error", "cancel"])
async def test_an_early_end_leaves_nothing_running_and_acknowledges_nothing_unfinished(how):
    async def fail_at_three(ds):
        async for number in ds:
            if number == 3 and how == "error":
                raise KeyError(number)
            if number == 3:
                scope.cancel()
                await anyio.sleep_forever()

    before, broker = running(), Broker(9, quiet=True)
    with anyio.CancelScope() as scope:
        with pytest.raises(KeyError) as caught:
            await route(broker.dataset(), {"good": rest, "bad": fail_at_three})
        assert caught.value.__notes__ == ["aiodata: raised in branch 'bad' of route"]
    assert scope.cancelled_caught == (how == "cancel")
    assert broker.acked == [0, 1, 2][: len(broker.acked)]
    assert broker.closed
    await assert_nothing_left(before)


async def test_nothing_is_acknowledged_past_the_element_of_a_failed_branch():
    async def fail(ds):
        async for _ in ds:
            await anyio.sleep(1)  # the source has ended by now
            raise KeyError

    broker = Broker(4)
    with pytest.raises(KeyError):
        await route(broker.dataset(), {"even": rest, "odd": fail}, key=by_parity)
    assert broker.acked == [0]


async def test_an_error_of_the_source_reaches_each_branch_after_its_elements():
    async def swallow(ds):
        with pytest.raises(ZeroDivisionError):
            await taking(1)(ds.ignore_errors())

    broker = Broker(5)
    with pytest.raises(ZeroDivisionError):
        await route(broker.dataset().map(lambda n: 1 / (3 - n)), {"quick": rest, "slow": swallow})
    assert broker.acked == [0, 1, 2]


async def test_a_failed_ack_is_raised():
    with pytest.raises(ZeroDivisionError):
        await route(Dataset.from_generator(Broker(3).generate, ack=lambda _: 1 / 0), {"a": rest})


@pytest.mark.parametrize("by", ["source", "branch"])
async def test_a_drain_flushes_and_acknowledges_through_all_branches(by):
    async def draining(ds):
        async with ds.open() as own:
            async for number in own:
                if number == 6:
                    (it if by == "source" else own).drain()

    broker = Broker(7, quiet=True)
    it = broker.dataset().open()
    results = await route(it, {"a": draining, "b": lambda ds: rest(ds.batch(5, collate=list))})
    assert results["b"] == [[0, 1, 2, 3, 4], [5, 6]]
    assert broker.acked == list(range(7))


async def test_the_timeout_of_a_drain_cuts_off_the_calls_of_branches():
    async def hang_at_two(number):
        await anyio.sleep(1000 if number == 2 else 0)
        return number

    async def drain_at_four(ds):
        async for number in ds:
            if number == 4:
                it.drain(timeout=3)

    broker = Broker(5, quiet=True)
    it = broker.dataset().open()
    branches = {"a": drain_at_four, "b": lambda ds: rest(ds.map(hang_at_two, 2).batch(9).unbatch())}
    assert (await route(it, branches))["b"] == [0, 1]
    assert 3 < anyio.current_time() < 4
    assert broker.acked == [0, 1]


async def test_an_open_iterator_is_routed_from_where_it_stands():
    broker = Broker(4)
    async with broker.dataset().open() as it:
        assert await anext(it) == 0
        assert await route(it, {"rest": rest}) == {"rest": [1, 2, 3]}
    assert broker.acked == [0, 1, 2, 3]


async def test_closing_the_iterator_does_not_pass_for_its_end():
    async def close(ds):
        async for _ in ds:
            await it.aclose()

    it = Broker(1, quiet=True).dataset().open()
    with pytest.raises(AiodataError, match="closed while route was reading"):
        await route(it, {"a": close})


@pytest.mark.parametrize("drop_remainder", [False, True])
async def test_a_batch_in_a_branch_does_not_deadlock_at_max_unacked(drop_remainder):
    broker = Broker(24)
    inner = {"deep": lambda ds: rest(ds.batch(6, drop_remainder).unbatch())}
    branches = {"even": rest, "odd": partial(route, branches=inner)}
    results = await route(broker.dataset(max_unacked=3), branches, key=by_parity)
    assert results["odd"] == {"deep": list(range(1, 24, 2))}
    assert broker.acked == list(range(24))


@on_every_loop
async def test_a_writer_acknowledges_only_after_it_has_committed(tmp_path):
    seen_at_ack = []

    def ack(_):
        seen_at_ack.append([path.name for path in tmp_path.glob("rows*")])

    ds = Dataset.from_generator(Broker(5).generate, ack=ack)
    write = partial(aiodata.write_jsonl, basename=tmp_path / "rows")
    results = await route(ds, {"file": write, "other": rest})
    assert await aiodata.read_jsonl(results["file"]).to_list() == [0, 1, 2, 3, 4]
    assert seen_at_ack and all(seen_at_ack)


@on_every_loop
async def test_a_writer_that_can_never_commit_fails_at_max_unacked(tmp_path):
    broker = Broker(9)
    write = partial(aiodata.write_jsonl, basename=tmp_path / "rows")
    with pytest.raises(AiodataError, match="max_unacked"):
        await route(broker.dataset(max_unacked=4), {"file": write, "other": rest})
    assert broker.acked == list(tmp_path.iterdir()) == []


async def test_the_others_go_on_after_a_branch_has_returned():
    branches = {"head": lambda ds: ds.take(2).to_list(), "all": Dataset.to_list}
    assert await route(Dataset.range(999), branches) == {"head": [0, 1], "all": list(range(999))}


async def test_it_ends_once_every_branch_has_returned():
    broker = Broker(10**6)
    branches = {"a": lambda ds: rest(ds.take(2)), "b": lambda ds: rest(ds.take(3))}
    assert await route(broker.dataset(), branches) == {"a": [0, 1], "b": [0, 1, 2]}
    assert broker.acked == [0, 1]


async def test_a_returned_branch_is_named_when_the_source_waits_for_it(caplog):
    broker = Broker(99)
    branches = {"head": lambda ds: rest(ds.take(2)), "all": taking(1)}
    with pytest.raises(AiodataError, match="branch 'head' has returned"):
        await route(broker.dataset(max_unacked=9), branches)
    assert broker.acked == [0, 1]


async def test_elements_for_a_returned_branch_are_logged_once(caplog):
    async def leave(ds):
        await ds.open().aclose()

    with caplog.at_level(logging.WARNING, "aiodata"):
        await route((broker := Broker(5)).dataset(), {"gone": leave, "all": rest})
    assert sum("stay unacknowledged" in message for message in caplog.messages) == 1
    assert broker.acked == []


async def test_a_branch_that_was_written_for_one_element_is_refused():
    async def store(element):
        pass

    with pytest.raises(AiodataError, match=r"'store' .*test_routing.py:\d+ .* without reading"):
        await route(Dataset.range(3), {"store": store})


async def test_a_failure_in_a_branch_names_the_source_element():
    broker, failures = Broker(["1", "0"]), []

    def invert(ds):
        return rest(ds.map(lambda n: 1 / n).ignore_errors(on_error=failures.append))

    await route(broker.dataset().map(int), {"a": invert})
    assert [(failure.element, failure.source) for failure in failures] == [(0, "0")]
    assert broker.acked == ["1", "0"]


async def test_an_inbox_counts_routed_elements_as_delivered():
    inbox = Inbox(9)
    for number in range(5):
        inbox.put_nowait(number)
    inbox.close()
    results = await route(inbox.dataset(), {"a": taking(1), "b": Dataset.to_list})
    assert results == {name: list(range(5)) for name in "ab"}


@on_every_loop
async def test_the_source_and_a_branch_may_have_threads_of_their_own():
    broker = Broker(2000)
    it = broker.dataset().with_options(Options(max_unacked=50)).open(background=True)
    branches = {"thread": lambda ds: anyio.to_thread.run_sync(list, ds), "loop": rest}
    assert await route(it, branches) == {name: list(range(2000)) for name in branches}
    assert broker.acked == list(range(2000))


async def test_a_branch_shows_in_explain_and_stats_and_has_no_checkpoint():
    async def look(ds):
        async with ds.open() as it:
            with pytest.raises(CheckpointError, match="route"):
                await it.checkpoint()
            await rest(it)
            first = it.stats().stages[0]
        return ds.explain().splitlines()[0], first.elements

    assert await route(Dataset.range(3), {"a": look}) == {"a": ("route(branch='a')", 3)}


@pytest.mark.parametrize(
    ("branches", "error", "message"),
    [
        ([rest], TypeError, "branches must be a dict"),
        ({}, ValueError, "at least one"),
        ({"a": Dataset.range(2)}, TypeError, "branch 'a' must be callable"),
        ({"a": lambda ds: ds.batch(2)}, TypeError, "an async function that reads its dataset"),
        ({"a": lambda ds: rest(ds.repeat(2))}, AiodataError, "can be read only once"),
    ],
)
async def test_mistakes_are_named(branches, error, message):
    with pytest.raises(error, match=message):
        await route(Dataset.range(3), branches)


async def test_a_branch_cannot_change_what_another_gets():
    rows = Dataset.range(2).map(lambda n: {"id": n, "tags": ["private"]})
    branches = {
        "a": lambda ds: ds.map(lambda row: row["tags"].pop()).to_list(),
        "b": Dataset.to_list,
    }
    assert (await route(rows, branches))["b"] == await rows.to_list()


async def test_a_branch_that_a_drain_has_cut_short_is_not_cached(tmp_path):
    drained = anyio.Event()

    async def held_up(number):
        if number > 1:
            await drained.wait()
        return number

    inbox, source = Inbox(50), Dataset.range(1000).map(held_up).open()
    for number in range(50):
        await inbox.put(number)

    async def paired(ds):
        count = 0
        async for _ in Dataset.zip(inbox.dataset(), ds.cache(tmp_path / "cache", version=1)):
            if (count := count + 1) == 2:
                source.drain()
                drained.set()
        return count

    assert 2 <= (await route(source, {"pairs": paired}))["pairs"] < 50
    assert not list(tmp_path.glob("cache*"))
