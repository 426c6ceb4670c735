"""flat_map joins the lists of many calls. Nothing but the speed may show that."""

import inspect
import random

import anyio
import numpy as np
import pytest

import aiodata
from aiodata import Dataset
from support.loops import on_every_loop, until
from support.streams import head, pooled, rest, saved_after


async def later(values):
    return values


KINDS = [tuple, iter, later, Dataset.from_iterable]


def ragged(x):
    return [(x, i) for i in range(x * 7 % 5)]


@on_every_loop
@pytest.mark.parametrize("seed", range(4))
async def test_lists_and_other_results_resume_in_order_from_anywhere(seed):
    draw = random.Random(seed)
    odd_one, kind = draw.randrange(100, 400), KINDS[seed]
    ds = Dataset.range(400).flat_map(lambda x: kind(ragged(x)) if x == odd_one else ragged(x))
    expected = [pair for x in range(400) for pair in ragged(x)]
    found, states = [], []
    async with ds.open() as it:
        while part := await head(it, draw.randint(1, 90)):
            found += part
            states.append((len(found), await it.checkpoint()))
    assert found == expected
    for position, state in states:
        assert await rest(ds, state) == expected[position:]


async def test_inputs_that_were_read_early_are_dealt_to_other_workers():
    def share(workers, index):
        return Dataset.range(900).auto_shard(workers, index).flat_map(ragged).prefetch(64)

    before, states = zip(*[await saved_after(share(2, i), 150 + i) for i in range(2)], strict=True)
    after = [await rest(share(3, i), list(states)) for i in range(3)]
    assert pooled([*before, *after]) == [pair for x in range(900) for pair in ragged(x)]


async def test_a_failure_comes_after_the_lists_before_it_and_each_input_is_called_once():
    calls = []

    def fails_on_300(x):
        calls.append(x)
        if x == 300:
            raise KeyError(x)
        return [x, x]

    found, ds = [], Dataset.range(400).flat_map(fails_on_300)
    with pytest.raises(KeyError):
        async for x in ds:
            found.append(x)
    assert (found, calls) == (sorted([*range(300)] * 2), list(range(301)))
    calls.clear()
    assert await ds.ignore_errors().to_list() == sorted([*range(300), *range(301, 400)] * 2)
    assert calls == list(range(400))


async def test_a_function_before_it_is_called_no_more_than_needed():
    read = []
    ds = Dataset.counter().map(lambda x: read.append(x) or x)
    assert (
        len(await ds.flat_map(lambda x: [x] * (1 if x < 300 else 999)).take(999).to_list()) == 999
    )
    assert len(read) == 301


async def test_a_function_that_refills_one_buffer_can_be_copied_after():
    buffer = np.zeros((2, 1), int)

    def refill(x):
        buffer[:] = x
        return list(buffer)

    assert await Dataset.range(300).flat_map(refill).map(sum).to_list() == sorted([*range(300)] * 2)


async def test_an_input_that_its_call_used_up_is_not_called_again_on_resume(tmp_path):
    (path := tmp_path / "rows.jsonl").write_text("".join(f'{{"x": {x}}}\n' for x in range(99)))
    ds = aiodata.read_jsonl(path).flat_map(lambda row: {x} if (x := row.pop("x")) == 70 else [x])
    for count in range(40, 75):
        first, state = await saved_after(ds.batch(1, collate=sum).prefetch(16), count)
        assert first + await rest(ds.batch(1, collate=sum), state) == list(range(99))


async def test_an_endless_run_of_empty_lists_leaves_the_loop_its_turns():
    calls = []
    async with Dataset.counter().flat_map(lambda x: calls.append(x) or []).open() as it:
        await until(lambda: len(calls) > 5_000)
        with anyio.move_on_after(0.01) as scope:
            await anext(it)
    assert scope.cancelled_caught


async def test_a_coroutine_that_was_never_reached_is_closed():
    made = []

    def turns_async(x):
        if x < 100:
            return [x]
        made.append(later([x]))
        return made[-1]

    ds = Dataset.range(999).flat_map(turns_async).map(lambda x: 1 // (x - 99))
    with pytest.raises(ZeroDivisionError):
        await ds.to_list()
    assert all(inspect.getcoroutinestate(each) == inspect.CORO_CLOSED for each in made)


@pytest.mark.parametrize("drop_remainder", [False, True])
@pytest.mark.parametrize("spread", [Dataset.flat_map, Dataset.interleave])
async def test_short_and_long_datasets_give_the_same_as_their_stages(spread, drop_remainder):
    rows = [[{"n": [str(n)]} for n in range(count)] for count in (0, 3, 4, 500, 7)]

    def batches(number):
        return Dataset.from_sequence(rows[number]).batch(2, drop_remainder)

    def change(batch):
        return [each.pop() for each in batch["n"]]

    ds = spread(Dataset.range(5), batches).map(change)
    expected = await spread(Dataset.range(5), lambda n: batches(n).skip(0)).map(change).to_list()
    for count in (0, 2, 5, 9):
        first, state = await saved_after(ds, count)
        assert first + await rest(ds, state) == expected


async def test_a_short_dataset_that_cannot_be_batched_fails_in_its_own_stage():
    failures = []
    ds = Dataset.range(2).flat_map(
        lambda _: Dataset.from_sequence([{"a": 1}, {"a": 2}, {"a": 3}, {"b": 4}]).batch(2)
    )
    assert len(await ds.ignore_errors(on_error=failures.append).to_list()) == 2
    assert [failure.stage for failure in failures] == ["batch"] * 2


async def test_short_passes_of_a_repeat_are_copies_and_resume_anywhere():
    ds = Dataset.from_sequence([[1], [2], [3]]).repeat(200).map(list.pop)
    for count in (1, 100, 599):
        first, state = await saved_after(ds, count)
        assert first + await rest(ds, state) == [1, 2, 3] * 200
