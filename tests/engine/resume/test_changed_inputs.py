"""A function that changes its input is called again on a resume, and nothing is lost."""

from collections import deque
from dataclasses import dataclass

import numpy as np
import pytest

from aiodata import AiodataWarning, Dataset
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


async def test_a_change_to_an_input_too_large_to_copy_is_warned_of():
    large = Dataset.range(1).map(lambda _: list(range(300_000)))
    await saved_after(large.flat_map(iter), 5)
    with pytest.warns(AiodataWarning, match="may have changed an input"):
        await saved_after(large.flat_map(popped), 5)


async def test_a_function_that_turns_lazy_after_many_lists_is_warned_of_only_for_that_input():
    ds = Dataset.range(22).map(lambda n: [n] * 9).flat_map(lambda x: popped(x) if x[0] > 19 else [])
    async with ds.prefetch(0).open() as it:
        await anext(it)
        with pytest.warns(AiodataWarning, match="may have changed an input"):
            await it.checkpoint()
        await head(it, 10)
        assert await rest(ds, await it.checkpoint()) == [21] * 7


async def test_an_input_that_contains_itself_is_still_read():
    loop = [1, 2]
    loop.append(loop)
    assert await Dataset.from_sequence([loop]).flat_map(lambda x: iter(x[:2])).to_list() == [1, 2]
