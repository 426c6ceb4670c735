"""batch(timeout=), merge and rate_limit, on a virtual clock."""

import anyio
import pytest

from aiodata import Dataset
from support.ingestion import at_times, timeline, virtual_clock  # noqa: F401

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("no_leaks")]


async def test_batch_flushes_when_full_on_time_and_at_the_end():
    ds = at_times(0, 0.2, 5.0, 5.1, 5.2, 5.3, end=5.4).batch(3, timeout=1, collate=list)
    assert await timeline(ds) == [(1.0, [0, 0.2]), (5.2, [5.0, 5.1, 5.2]), (5.4, [5.3])]


async def test_later_elements_do_not_extend_a_batch_timeout():
    ds = at_times(1, 1.6, 2.2, 2.8, end=10).batch(100, timeout=1, collate=list)
    assert await timeline(ds) == [(2.0, [1, 1.6]), (3.2, [2.2, 2.8])]


async def test_a_batch_timeout_does_not_cancel_the_call_above_it():
    async def slow(n):
        await anyio.sleep(3)
        return n

    ds = Dataset.range(3).map(slow).batch(2, timeout=1, collate=list)
    assert await timeline(ds) == [(4, [0]), (7, [1]), (9, [2])]


async def test_a_quiet_source_gives_no_empty_batch():
    assert await timeline(at_times(end=100).batch(3, timeout=1)) == []


def test_a_batch_timeout_refuses_drop_remainder():
    with pytest.raises(ValueError, match="drop_remainder"):
        Dataset.range(3).batch(2, True, timeout=1)


async def test_merge_gives_whichever_is_ready_first():
    ds = Dataset.merge(at_times(1, 5), at_times(2, 3, 9), at_times(end=20))
    assert await timeline(ds) == [(time, time) for time in (1, 2, 3, 5, 9)]
    assert anyio.current_time() == 20


async def test_merge_is_fair_between_inputs_that_are_always_ready():
    ds = Dataset.merge(*(Dataset.from_tensors(name).repeat() for name in "abc"))
    names = await ds.take(300).to_list()
    assert min(map(names.count, "abc")) >= 90


@pytest.mark.parametrize(("inputs", "size"), [(2, 3), (3, 2), (3, 7), (4, 5), (5, 7), (6, 32)])
async def test_merge_is_fair_where_a_batch_does_not_divide_among_the_inputs(inputs, size):
    ds = Dataset.merge(*(Dataset.from_tensors(n).repeat() for n in range(inputs)))
    numbers = await ds.batch(size, collate=list).take(60).unbatch().to_list()
    counts = [numbers.count(n) for n in range(inputs)]
    assert max(counts) - min(counts) <= size


async def test_merge_fails_when_one_input_does_while_another_is_quiet():
    failing = at_times(1, 2).map(lambda time: 1 / (2 - time))
    async with Dataset.merge(at_times(end=1000), failing).open() as it:
        assert await anext(it) == 1
        with pytest.raises(ZeroDivisionError):
            await anext(it)
    assert anyio.current_time() == 2


async def test_rate_limit_allows_count_elements_in_each_span():
    times = [time for time, _ in await timeline(Dataset.range(7).rate_limit(3, per=2))]
    assert times == [0, 0, 0, 2, 2, 2, 4]


async def test_rate_limit_saves_up_nothing_while_quiet():
    times = [time for time, _ in await timeline(at_times(0, 50, 50, 50, 50).rate_limit(2))]
    assert times == [0, 50, 50, 51, 51]


async def test_rate_limit_holds_across_passes():
    times = [time for time, _ in await timeline(Dataset.range(1).rate_limit(2).repeat(5))]
    assert times == [0, 0, 1, 1, 2]
