import asyncio
import os
import random
import tracemalloc
from datetime import UTC, datetime, timedelta, timezone
from operator import itemgetter

import anyio
import pytest

from aiodata import AiodataError, CheckpointError, Dataset, Window
from support.event_time import log, model, whole
from support.ingestion import Broker, rest
from support.virtual_time import run_in_virtual_time

CASES = int(os.environ.get("AIODATA_CASES", "150"))


def collect(values, event):
    values.append(event[3])
    return values


async def collect_later(values, event):
    await asyncio.sleep(event[3] % 3 / 100)
    return [*values, event[3]]


def windows(events, fn=collect, **settings):
    return events.reduce_by_time([], fn, time=itemgetter(2), key=itemgetter(1), **settings)


def counts(times, **settings):
    ds = times if isinstance(times, Dataset) else Dataset.from_sequence(times)
    return ds.reduce_by_time(0, lambda count, _: count + 1, time=lambda t: t, **settings)


async def slow(event):
    await asyncio.sleep(event[3] * 7 % 5 / 50)
    return event


async def slow_batch(events):
    return await asyncio.gather(*map(slow, events))


def check_against_the_model(seed):
    draw = random.Random(seed)
    partitions = range(draw.randint(1, 3))
    shape = draw.choice([{"size": 5}, {"size": 6, "step": 2}, {"size": 5, "step": 3}, {"gap": 4}])
    shape["lateness"] = draw.choice([0, 2, 10])
    # A last partition without events holds every window back, until it counts as idle.
    empty = draw.choice([[], [], ["empty"]])
    idle = 10 if empty and draw.random() < 0.7 else None
    pace, burst = draw.choice([1, 1, 4]), draw.choice([1, 7])  # events a tick of time, and at once
    events = [
        (draw.choice(partitions), draw.choice("abc"), n // pace - draw.choice([0, 0, 1, 3, 9]), n)
        for n in range(draw.randint(0, 60))
    ]
    awaited = [*partitions, *empty]
    if idle:  # those before it are on time by their own watermarks, which a resume may delay
        shape["lateness"] = 15
    found, late = [], []
    ds = log(events, [n // burst / 10 for n in range(len(events))], awaited)
    ds = draw.choice([ds, ds.map(slow, 4), ds.map_batches(slow_batch, 3, 2)])
    fn = draw.choice([collect, collect_later])
    ds = windows(ds, fn, on_late=late.append, idle=idle and 1.5, **shape)

    async def main():
        state = None
        for _ in range(draw.randint(0, 4)):
            async with ds.open(resume=state) as it:
                with anyio.move_on_after(2 * draw.random()):
                    async for window in it:
                        found.append(window)
                if draw.random() < 0.5:
                    it.drain(draw.choice([None, 0.01]))
                    found.extend(await rest(it))
                state = await it.checkpoint(wait=draw.random() < 0.5)
        found.extend(await whole(ds, state))

    run_in_virtual_time(main())
    expected, expected_late = model(events, partitions=awaited, **shape)
    assert sorted(found) == expected, seed
    assert list(dict.fromkeys(late)) == expected_late, seed  # a kill may tell of one twice
    assert [window.end for window in found] == sorted(window.end for window in found), seed


@pytest.mark.parametrize("first", range(0, CASES, 50))
def test_windows_equal_a_plain_model_through_resumes_and_drains(first):
    for seed in range(first, first + 50):
        check_against_the_model(seed)


@pytest.mark.parametrize("seed", [4348, 5898])
def test_a_resume_after_the_source_has_ended_knows_its_partitions(seed):
    check_against_the_model(seed)


async def moments_of(ds, count):
    async with ds.open() as it:
        return [((await anext(it)).start, round(anyio.current_time(), 3)) for _ in range(count)]


def test_a_quiet_partition_holds_windows_back_for_idle_seconds_and_then_all_close():
    events = [(0, "a", time, 0) for time in (1, 11, 21)]
    ds = log(events, [0, 2, 4], [0, 1], ends=False)
    closed = run_in_virtual_time(moments_of(windows(ds, size=10, idle=5), 3))
    assert closed == [(0, 5), (10, 5), (20, 9)]


@pytest.mark.parametrize("has_position", [True, False])
@pytest.mark.parametrize("held_up", ["before", "after"])
def test_a_pipeline_that_is_held_up_does_not_take_its_source_for_quiet(held_up, has_position):
    events = [(None, "a", time, time) for time in range(0, 40, 2)]

    async def hold(element):
        await asyncio.sleep(60 if element[2] in (10, 14) else 0)
        return element

    ds = log(events, page=1) if has_position else Dataset.from_sequence(events)
    ds = windows(ds.map(hold) if held_up == "before" else ds, size=10, idle=5)
    found = run_in_virtual_time(whole(ds.map(hold).prefetch(0) if held_up == "after" else ds))
    assert found == model(events, size=10)[0]


def test_merged_sources_are_partitions_of_their_own():
    early, behind = ([(None, key, time, 0) for time in range(30)] for key in "ab")
    ds = Dataset.merge(log(early), log(behind, [5] * 30))
    found = run_in_virtual_time(whole(windows(ds, size=10)))
    assert [len(window.value) for window in found] == [10] * 6


def test_windows_of_windows_close_while_the_source_goes_on():
    events = [(time % 2, "a", time, 0) for time in range(90)]
    inner = windows(log(events, partitions=[0, 1], ends=False), size=10)
    outer = inner.reduce_by_time(0, lambda n, w: n + len(w.value), time=itemgetter(1), size=30)
    assert [window.value for window in run_in_virtual_time(whole(outer.take(2)))] == [30, 30]


async def test_a_late_element_fails_after_the_windows_that_closed_before_it():
    async with counts([1, 61, 2, 62], size=60).open() as it:
        assert await anext(it) == Window(None, 0, 60, 1)
        with pytest.raises(ValueError, match=r"time 2.0 is late.*lateness.*on_late="):
            await anext(it)
    failures = []
    ignoring = counts([1, 61, 2, 62], size=60).ignore_errors(on_error=failures.append)
    assert [window.value for window in await ignoring.to_list()] == [1, 2]
    assert [failure.element for failure in failures] == [2]


@pytest.mark.parametrize("shape", [{"size": 10}, {"gap": 5}])
async def test_an_element_that_fn_fails_on_costs_only_itself(shape):
    def total(value, time):
        return value + time + 0 // (time not in (2, 21))

    failures = []
    ds = Dataset.from_sequence([1, 2, 3, 20, 21, 22]).reduce_by_time(0, total, time=int, **shape)
    found = await ds.ignore_errors(on_error=failures.append).to_list()
    assert [window.value for window in found] == [4, 42]
    assert [failure.element for failure in failures] == [2, 21]


@pytest.mark.parametrize("zone", [None, UTC, timezone(timedelta(hours=2))])
def test_datetimes_give_datetimes(zone):
    noon, minute = datetime(2025, 1, 1, 12, tzinfo=zone), timedelta(minutes=1)
    times = [noon + minute * share for share in (0, 0.5, 1.5)]
    assert [window[1:] for window in counts(times, size=minute)] == [
        (noon, noon + minute, 2),
        (noon + minute, noon + 2 * minute, 1),
    ]
    assert next(iter(counts(times, gap=45)))[1:] == (noon, noon + 1.25 * minute, 2)


def test_a_time_on_an_edge_that_floats_cannot_hold_starts_its_window():
    assert [window.start for window in counts([0.3, 0.7], size=0.1)] == [0.3, 0.7]


@pytest.mark.parametrize("times", [["12:00"], [float("nan")], [None], [1, datetime(2025, 1, 1)]])
def test_what_is_no_time_is_refused(times):
    with pytest.raises(TypeError, match=r"^time (must give|gave)"):
        list(counts(times, size=1))


@pytest.mark.parametrize(
    "shape",
    [{}, {"size": 1, "gap": 1}, {"gap": 2, "step": 1}, {"size": 1, "step": 2}, {"size": 0}],
)
def test_a_shape_that_makes_no_sense_is_refused(shape):
    with pytest.raises(ValueError, match="size"):
        counts([], **shape)


def test_a_source_that_keeps_its_own_position_is_refused():
    with pytest.raises(AiodataError, match=r'reduce_by_time.*position="checkpoint"'):
        counts(Broker(3).dataset(), size=1)


def test_a_checkpoint_takes_another_lateness_but_no_other_size():
    with counts(range(9), size=2).open_sync() as it:
        state = it.checkpoint()
    assert len(list(counts(range(9), size=2, lateness=5).open_sync(resume=state))) == 5
    with pytest.raises(CheckpointError, match="size=2"):
        counts(range(9), size=3).open_sync(resume=state)


async def test_many_windows_that_close_at_once_are_given_in_parts_that_resume():
    ds = Dataset.range(1500).reduce_by_time(0, max, time=lambda _: 0, key=int, size=1).prefetch(0)
    async with ds.open() as it:
        first = [await anext(it) for _ in range(600)]
        state = await it.checkpoint()
    assert [w.value for w in first + await rest(ds.open(resume=state))] == list(range(1500))


@pytest.mark.parametrize("shape", [{"size": 10}, {"gap": 10}])
async def test_memory_and_checkpoints_are_flat_over_ten_times_as_many_closed_windows(shape):
    sizes = {}
    async with counts(Dataset.counter(), key=int, **shape).prefetch(0).open() as it:
        await it.checkpoint()
        tracemalloc.start()
        try:
            for count in range(1, 5001):
                await anext(it)
                if count % 500 == 0:
                    sizes[count] = len(await it.checkpoint()), tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
    assert sizes[5000][0] < sizes[500][0] + 25_000
    assert sizes[5000][1] < sizes[500][1] + 200_000
