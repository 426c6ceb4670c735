"""What the statistics say of a quiet source, and of work that was left undone."""

import anyio
import pytest

from aiodata import Dataset, Inbox
from support.loops import on_every_loop, until


async def quiet_after(count):
    for number in range(count):
        yield number
    await anyio.sleep_forever()


def counts(it):
    return {stage.name: dict(stage.counts) for stage in it.stats().stages if stage.counts}


@pytest.mark.parametrize("closed", [False, True])
@pytest.mark.parametrize(
    "make", [lambda: Inbox(5).dataset(), lambda: Dataset.from_generator(quiet_after, (0,), ack=len)]
)
async def test_a_quiet_source_is_waiting_for_input(make, closed):
    async with make().map(abs).open() as it:
        with anyio.move_on_after(0.3):
            await anext(it)
        stats = it.stats()
    stats = it.stats() if closed else stats
    source = stats.stages[0]
    assert source.working == 0 and source.starved > 0.1 and not source.is_bottleneck
    assert stats.bottleneck == "input" and "waiting for input" in stats.advice


async def test_a_slow_stage_behind_a_full_inbox_is_still_the_bottleneck():
    inbox = Inbox(5)
    for number in range(5):
        inbox.put_nowait(number)
    inbox.close()
    async with inbox.dataset().map(lambda _: anyio.sleep(0.05), name="slow").open() as it:
        assert len([x async for x in it]) == 5
    assert it.stats().bottleneck == "slow"


@on_every_loop
@pytest.mark.parametrize(("calls", "cut_off"), [(None, 1), (8, 3)])
async def test_what_a_drains_timeout_cuts_off_is_counted(calls, cut_off):
    started, acknowledged = [], []

    async def work(x):
        started.append(x)
        return await anyio.sleep_forever() if x == 2 else x

    ds = Dataset.from_generator(quiet_after, (2 + cut_off,), ack=acknowledged.extend, name="queue")
    async with ds.map(work, calls, name="work").open() as it:
        assert [await anext(it), await anext(it)] == [0, 1]
        await until(lambda: len(started) == 2 + cut_off)
        it.drain(0.01)
        assert [x async for x in it] == []
    assert acknowledged == [0, 1]
    assert counts(it) == {"queue": {"unacknowledged": cut_off}, "work": {"cut_off": cut_off}}


async def test_a_full_drain_leaves_nothing_to_count():
    async with Dataset.from_generator(quiet_after, (3,), ack=len).map(abs, 2).open() as it:
        await anext(it)
        it.drain(60)
        async for _ in it:
            pass
    assert counts(it) == {}


async def test_what_an_inbox_did_not_deliver_is_counted():
    inbox = Inbox(5)
    inbox.put_nowait(1)
    async with inbox.dataset().batch(2).open() as it:
        with anyio.move_on_after(1):
            await anext(it)
    assert counts(it) == {"inbox": {"returned": 1}}
