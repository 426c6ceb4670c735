"""A function that changes its input is called again on a resume, and nothing is lost."""

import asyncio
import threading
from collections import deque
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

from aiodata import CheckpointError, Dataset, OptimizationOptions, Options, Retry
from support.loops import until
from support.streams import head, rest, saved_after


def popped(rows):
    while rows:
        yield rows.pop()


async def popped_async(rows):
    while rows:
        yield rows.pop()


async def taken_out(document):
    return iter(document.pop("rows"))


def shifted(array):
    array += 1
    return map(int, array)


@dataclass
class Document:
    rows: deque


class Page:
    def __init__(self, rows):
        self.rows = rows


CHANGING = {
    "generator": (list, popped),
    "async generator": (list, popped_async),
    "wrapped generator": (lambda rows: {"rows": list(rows)}, lambda d: popped(d.pop("rows"))),
    "async function": (lambda rows: {"rows": list(rows)}, taken_out),
    "dataset": (lambda rows: {"rows": list(rows)}, lambda d: Dataset.from_sequence(d.pop("rows"))),
    "array": (np.array, shifted),
    "dataclass": (lambda rows: Document(deque(rows)), lambda d: popped(d.rows)),
    "object": (lambda rows: Page(list(rows)), lambda page: popped(page.rows)),
    "iterator": (iter, lambda rows: rows),
}
NESTING = {
    "flat_map": lambda ds, fn: ds.flat_map(fn),
    "interleave": lambda ds, fn: ds.interleave(fn, 2, 3),
    "parallel": lambda ds, fn: ds.interleave(fn, 2, 3, 2),
}


@pytest.mark.parametrize("nest", NESTING)
@pytest.mark.parametrize("kind", CHANGING)
async def test_an_open_inner_dataset_resumes_although_its_input_was_changed(kind, nest):
    make, fn = CHANGING[kind]
    inputs = Dataset.range(3).map(lambda n: make(range(600 * n, 600 * n + 600)))
    ds = NESTING[nest](inputs, fn).prefetch(4)
    first, state = await saved_after(ds, 50, allow_pickle=True)
    second, state = await saved_after(ds, 700, resume=state, allow_pickle=True)
    assert first + second + await rest(ds, state, allow_pickle=True) == await ds.to_list()


async def test_a_key_function_that_takes_its_key_out_is_not_called_again():
    rows = Dataset.range(30).map(lambda n: {"key": n % 4, "n": n})
    ds = rows.group_by_window(lambda row: row.pop("key"), lambda _, group: group, 3).prefetch(1)
    first, state = await saved_after(ds, 4)
    assert first + await rest(ds, state) == await ds.to_list()


async def test_a_reduce_function_may_change_its_group():
    async def drained(_, group):
        return (x for rows in await group.to_list() for x in popped(rows))

    ds = Dataset.range(12).map(lambda n: [n] * 9).group_by_window(len, drained, 4).prefetch(1)
    first, state = await saved_after(ds, 11)
    assert first + await rest(ds, state) == await ds.to_list()


async def test_a_long_list_that_the_function_uses_up_resumes_exactly():
    ds = Dataset.range(1).map(lambda _: list(range(300_000))).flat_map(popped).take(9)
    first, state = await saved_after(ds.prefetch(0), 5)
    assert first + await rest(ds, state) == await ds.to_list()


async def test_a_change_to_an_input_too_large_to_copy_is_refused():
    def scaled(array):
        array += 1
        yield from array

    large = Dataset.range(1).map(lambda _: np.zeros(1 << 20))
    await saved_after(large.flat_map(iter), 5)
    with pytest.raises(CheckpointError, match="may have changed an input"):
        await saved_after(large.flat_map(scaled), 5)


async def test_a_function_that_turns_lazy_after_many_lists_is_refused_only_for_that_input():
    ds = Dataset.range(22).map(lambda n: [n] * 9).flat_map(lambda x: popped(x) if x[0] > 19 else [])
    async with ds.prefetch(0).open() as it:
        await anext(it)
        with pytest.raises(CheckpointError, match="may have changed an input"):
            await it.checkpoint()
        await head(it, 10)
        state = await it.checkpoint()
    assert await rest(ds, state) == [21] * 7


def prompts():
    return Dataset.range(40).map(lambda n: {"n": n, "prompt": "hi"})


@pytest.mark.parametrize("calls", [None, 4])
async def test_a_running_call_is_saved_with_its_input_as_it_was(calls):
    began, go_on = asyncio.Event(), asyncio.Event()

    async def ask(row):
        row["prompt"] = "Translate: " + row["prompt"]
        if row["n"] == 30:
            began.set()
            await go_on.wait()
        return row["prompt"]

    ds = prompts().map(ask, calls).prefetch(40)
    async with ds.open() as it:
        await began.wait()
        state = await it.checkpoint(wait=False)
    go_on.set()
    assert await rest(ds, state) == ["Translate: hi"] * 40


@pytest.mark.parametrize("calls", [None, 4])
async def test_a_failed_call_is_saved_with_its_input_as_it_was(calls):
    failed = threading.Event()

    def ask(row):
        row["prompt"] = "Translate: " + row["prompt"]
        if row["n"] == 30 and not failed.is_set():
            failed.set()
            raise OSError
        return row["prompt"]

    ds = prompts().map(ask, calls).prefetch(40)
    async with ds.open() as it:
        await asyncio.to_thread(failed.wait)
        state = await it.checkpoint()
    assert await rest(ds, state) == ["Translate: hi"] * 40


@pytest.mark.parametrize("calls", [None, 2])
@pytest.mark.parametrize("make", [lambda: {"seen": []}, lambda: SimpleNamespace(seen=[])])
async def test_each_retry_gets_the_input_as_it_was(make, calls):
    lengths = []

    def attempt(row):
        seen = row["seen"] if isinstance(row, dict) else row.seen
        seen.append(1)
        lengths.append(len(seen))
        return 1 / (len(lengths) == 3)

    await (
        Dataset.range(1)
        .map(lambda _: make())
        .map(attempt, calls, retries=Retry(2, backoff=0))
        .to_list()
    )
    assert lengths == [1, 1, 1]


@pytest.mark.parametrize("source", [Dataset.from_sequence, Dataset.from_tensor_slices])
async def test_each_epoch_gets_the_rows_of_a_list_as_they_were(source):
    rows = [{"prompt": "hi"}]
    assert await source(rows).map(lambda row: row.pop("prompt")).repeat(2).to_list() == ["hi"] * 2


async def test_an_input_that_contains_itself_is_still_read():
    loop = [1, 2]
    loop.append(loop)
    assert await Dataset.from_sequence([loop]).flat_map(lambda x: iter(x[:2])).to_list() == [1, 2]


async def fetched(x):
    await asyncio.sleep(0)
    return x


def cached_or_fetched(row):
    """A plain function that has used its input by the time that it returns a coroutine."""
    x = row.pop("x")
    return fetched(x) if x % 40 == 39 else x


FUSED = Options(optimization=OptimizationOptions(map_fusion=True))
BEGUN = {
    "map": lambda ds: ds.map(cached_or_fetched),
    "threads": lambda ds: ds.map(cached_or_fetched, 4),
    "two maps": lambda ds: ds.map(dict).map(cached_or_fetched).with_options(FUSED),
    "scan": lambda ds: ds.scan(0, lambda _, row: then_paired(cached_or_fetched(row))),
    "group": lambda ds: ds.group_by_window(cached_or_fetched, lambda key, _: [key], 1),
}


def then_paired(result):
    async def paired():
        return 0, await result

    return (0, result) if isinstance(result, int) else paired()


@pytest.mark.parametrize("stage", BEGUN)
async def test_a_call_that_has_returned_a_coroutine_is_not_made_again(stage):
    rows = Dataset.range(60).map(lambda x: {"x": x}).batch(60, collate=list).flat_map(list)
    held_up, go_on = asyncio.Event(), asyncio.Event()

    async def gate(x):
        if x == 38:  # the last output before that call
            held_up.set()
            await go_on.wait()
        return x

    ds = BEGUN[stage](rows).enumerate().map(lambda _, x: gate(x) if x == 38 else x)
    ds = ds.prefetch(64)
    async with ds.open() as it:
        first = [await anext(it)]
        await held_up.wait()
        asyncio.get_running_loop().call_later(0.05, go_on.set)
        state = await it.checkpoint()
        assert first + [x async for x in it] == list(range(60))
    assert first + await rest(ds, state) == list(range(60))


async def test_a_coroutine_that_a_thread_returns_during_a_checkpoint_is_awaited():
    started, go_on = threading.Event(), threading.Event()

    def call(row):
        started.set()
        go_on.wait()
        return fetched(row.pop("x"))

    ds = Dataset.range(9).map(lambda x: {"x": x}).map(call, 3)
    async with ds.open() as it:
        await until(started.is_set)
        asyncio.get_running_loop().call_later(0.1, go_on.set)
        state = await it.checkpoint()
    assert await rest(ds, state) == list(range(9))
