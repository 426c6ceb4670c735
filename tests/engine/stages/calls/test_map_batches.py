import asyncio
import os
import random
from contextlib import nullcontext

import anyio
import numpy as np
import pytest

from aiodata import AUTOTUNE, Dataset, Inbox, RateLimit, Retry
from support.event_time import log, whole
from support.ingestion import Broker, at_times, rest, timeline
from support.virtual_time import run_in_virtual_time


class Service:
    """Doubles numbers in a second, and fails a whole call for one bad number."""

    def __init__(self, bad=(), down=(0, 0)):
        self.bad, self.down, self.calls = set(bad), down, []

    async def __call__(self, numbers):
        self.calls.append(list(numbers))
        await asyncio.sleep(1)
        if self.down[0] <= anyio.current_time() < self.down[1] or self.bad.intersection(numbers):
            raise RuntimeError("500")
        return [2 * number for number in numbers]


def sizes(batch):
    return [len(batch)] * len(batch)


def test_one_poisonous_element_in_a_thousand_fails_alone_with_its_own_source():
    bad = random.Random(0).sample(range(10_000), 10)
    service, broker, failures = Service(bad), Broker(10_000), []
    ds = broker.dataset().map(abs).map_batches(service, 64, 8, retries=1)

    async def main():
        return await rest(ds.ignore_errors(on_error=failures.append)), anyio.current_time()

    found, seconds = run_in_virtual_time(main())
    assert found == [2 * n for n in range(10_000) if n not in bad]
    assert [(f.element, f.source) for f in failures] == [(n, n) for n in sorted(bad)]
    assert broker.acked == list(range(10_000))
    assert len(service.calls) < 157 + 10 * 22
    assert seconds < len(service.calls) / 4  # the other calls go on beside the halving


@pytest.mark.parametrize("seed", range(20))
def test_many_bad_elements_also_in_a_row_cost_only_themselves(seed):
    draw = random.Random(seed)
    start = draw.randrange(200)
    bad = {*draw.sample(range(200), 8), *range(start, start + 5)}
    ds = Dataset.range(200).map_batches(Service(bad), draw.choice([16, 50]), draw.choice([1, 4]))
    found = run_in_virtual_time(rest(ds.ignore_errors()))
    assert found == [2 * n for n in range(200) if n not in bad]


@pytest.mark.parametrize(("retries", "calls"), [(0, None), (0, 8), (2, 8)])
def test_an_outage_does_not_multiply_the_calls(retries, calls):
    service, failures = Service(down=(0, 1e9)), []
    ds = Dataset.range(6400).map_batches(service, 64, calls, retries=retries)
    assert run_in_virtual_time(rest(ds.ignore_errors(on_error=failures.append))) == []
    assert [failure.element for failure in failures] == list(range(6400))
    assert len(service.calls) <= 1.2 * 100 * (retries + 1)


def test_after_an_outage_batches_are_halved_again():
    ds = Dataset.range(320).map_batches(Service([300], down=(0, 8)), 16).ignore_errors()
    found = run_in_virtual_time(rest(ds))
    assert found[-100:] == [2 * n for n in range(219, 320) if n != 300]


def test_without_ignore_errors_the_culprit_fails_in_its_place():
    async def main():
        async with Dataset.range(20).map_batches(Service([5]), 8, 2).open() as it:
            assert [await anext(it) for _ in range(5)] == [0, 2, 4, 6, 8]
            with pytest.raises(RuntimeError, match=r"(?s)500.*map_batches\(Service\)"):
                await anext(it)

    run_in_virtual_time(main())


@pytest.mark.parametrize(("result", "error"), [([], ValueError), ("ab", TypeError), (3, TypeError)])
def test_fn_must_give_a_result_for_each_element(result, error):
    with pytest.raises(error, match="fn must return"):
        list(Dataset.range(2).map_batches(lambda _: result, 2))


def test_a_function_that_edits_its_rows_gets_them_unedited_in_the_halves():
    def mark(rows):
        for row in rows:
            row["marks"] += 1
        return [row["marks"] // row["n"] * 0 + row["marks"] for row in rows]

    rows = Dataset.range(8).map(lambda n: {"n": n, "marks": 0})
    assert list(rows.map_batches(mark, 8).ignore_errors()) == [1] * 7


def test_max_wait_sends_a_short_batch():
    async def send(batch):
        return sizes(batch)

    ds = at_times(0, 1, 5, 5, 5, end=20).map_batches(send, 3, max_wait=2)
    assert run_in_virtual_time(timeline(ds)) == [(2, 2), (2, 2), (5, 3), (5, 3), (5, 3)]


def test_a_live_source_never_waits_for_a_full_batch():
    async def main():
        (inbox := Inbox(9)).put_nowait("lone")
        async with inbox.dataset().map_batches(sizes, 100).open() as it:
            return await anext(it), anyio.current_time()

    assert run_in_virtual_time(main()) == (1, 0.1)


def test_cost_bounds_a_call_and_a_dear_element_goes_alone():
    words = Dataset.from_sequence(["a", "bb", "c", "ddddddd", "e", None, "ff"])
    assert list(words.map_batches(sizes, 4, cost=len).ignore_errors()) == [3, 3, 3, 1, 1, 1]


def test_limits_count_calls_or_the_costs_of_all_elements():
    async def send(batch):
        return batch

    def moments(limit):
        ds = Dataset.range(6).map_batches(send, 2, 4, limits=[limit])
        return [moment for moment, _ in run_in_virtual_time(timeline(ds))][::2]

    assert moments(RateLimit(2, per=10)) == [0, 0, 10]
    assert moments(RateLimit(6, per=10, cost=lambda _: 3)) == [0, 10, 20]


def test_batches_that_share_a_key_run_one_after_another():
    ds = Dataset.from_sequence([0, 1, 2, 3, 4, 0]).map_batches(Service(), 2, 4, key=int)
    assert [moment for moment, _ in run_in_virtual_time(timeline(ds))] == [1, 1, 1, 1, 2, 2]


def test_a_window_bounds_the_elements_in_work():
    async def main():
        service = Service()
        async with Dataset.counter().map_batches(service, 4, 8, window=10).open() as it:
            await anext(it)
            await asyncio.sleep(60)
        return service.calls

    assert run_in_virtual_time(main()) == [[0, 1, 2, 3], [4, 5, 6, 7]]


def invert(numbers, scale=1):
    return np.array([scale // number * 0 + os.getpid() for number in numbers])


@pytest.mark.parametrize(
    "settings",
    [
        {"executor": "process", "num_parallel_calls": 1},
        {"executor": "thread", "retries": Retry(1, backoff=0), "timeout": 30},
        {"num_parallel_calls": AUTOTUNE, "resource": lambda: nullcontext(2)},
    ],
)
def test_halves_run_where_the_batch_did(settings):
    found = list(Dataset.range(-5, 5).map_batches(invert, 8, **settings).ignore_errors())
    assert len(found) == 9
    assert (os.getpid() in found) == (settings.get("executor") != "process")


def test_a_checkpoint_waits_for_no_call_and_a_failure_after_the_resume_has_its_source():
    events = [(0, "a", 0, n) for n in range(8)]

    async def main():
        resumed, failures = asyncio.Event(), []

        async def call(numbers):
            if numbers[0]:
                await resumed.wait()
            return await Service([6])(numbers)

        ds = log(events, partitions=[0]).map(lambda event: event[3]).map_batches(call, 4, 2)
        ds = ds.ignore_errors(on_error=failures.append)
        async with ds.open() as it:
            found = [await anext(it)]
            state = await it.checkpoint(wait=False)
        resumed.set()
        assert found + await whole(ds, state) == [0, 2, 4, 6, 8, 10, 14]
        assert [failure.source for failure in failures] == [events[6]]

    run_in_virtual_time(main())


def test_ignored_failures_before_it_and_in_it_shift_no_pair_of_a_zip():
    checked = Dataset.range(9).map(lambda n: n + 0 // (n - 2))
    checked = checked.map_batches(lambda ns: [n + 0 // (n - 5) for n in ns], 4)
    pairs = Dataset.zip(checked, Dataset.range(9)).ignore_errors()
    assert list(pairs) == [(n, n) for n in range(9) if n not in (2, 5)]
