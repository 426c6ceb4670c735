"""assert_contract."""

from collections.abc import Callable
from typing import Any

import anyio

from aiodata import arguments
from aiodata.dataset import Dataset
from aiodata.engine.running.iterator import DatasetIterator
from aiodata.operators.through import Through
from aiodata.plan.tree import walk
from aiodata.testing.comparing import Seen, check_complete, difference, keeps_order, made, read
from aiodata.testing.leaks import Watch
from aiodata.testing.operator_checks import check_operator
from aiodata.testing.optimizer_safety import assert_optimizer_safe
from aiodata.testing.resumability import assert_resumable


async def assert_contract(
    make_dataset: Callable[[], Dataset[Any]], *, resumes: bool = True, limit: int = 200
) -> None:
    """Check that a pipeline with your own `Operator` or `Source` keeps the engine's promises.

    It is run many times, up to `limit` elements: whole, broken off, with cancelled reads, resumed
    and optimized. Each operator also gets failing, acknowledging and drained inputs, and a change
    of workers unless it is `positional`. `resumes=False` leaves out all that needs a checkpoint.

    >>> import asyncio
    >>> asyncio.run(assert_contract(lambda: Dataset.range(10).batch(3)))
    """
    __tracebackhide__ = True
    limit = arguments.integer("limit", limit, 1)
    arguments.flag("resumes", resumes)
    watch = Watch(tasks=True)
    await _check_runs_agree(make_dataset, limit)
    await assert_optimizer_safe(make_dataset, limit=limit)
    if resumes:
        await assert_resumable(make_dataset, limit=limit)
    for node in walk(made(make_dataset)._node):
        if isinstance(node, Through):
            await check_operator(node, resumes=resumes, limit=limit)
    async for _ in made(make_dataset):
        break
    if left := await watch.left_after_turns():
        raise AssertionError(f"the pipeline left behind: {', '.join(left)}")


async def _check_runs_agree(make_dataset: Callable[[], Dataset[Any]], limit: int) -> None:
    __tracebackhide__ = True
    ordered = keeps_order(made(make_dataset))
    entropy: dict[Any, int] = {}  # so that unseeded stages draw the same in every run

    async def run(*, cancels: bool = False) -> list[Seen]:
        dataset = made(make_dataset)
        dataset._opener.entropy = entropy
        found: list[Seen] = []
        async with dataset.open() as elements:
            await (_read_cancelling if cancels else read)(elements, found, limit)
        return found

    expected = await run()
    if not expected:
        raise ValueError("the dataset is empty, so there is nothing to check")
    check_complete(expected, limit, ordered=ordered)
    if fault := difference(expected, await run(), ordered=ordered):
        raise AssertionError(
            f"a second run gives another stream: {fault}. Is a state shared between operators, "
            "such as a list on the class, or does something draw random numbers without a seed?"
        )
    if fault := difference(expected, await run(cancels=True), ordered=ordered):
        raise AssertionError(f"cancelling reads changes the stream: {fault}")
    count = made(make_dataset).cardinality()
    if count >= 0 and min(count, limit) != len(expected):
        raise AssertionError(f"cardinality() is {count}, but there are {len(expected)} elements")


async def _read_cancelling(elements: DatasetIterator[Any], into: list[Seen], limit: int) -> None:
    """Cancels each read once before it lets one through."""
    for count in range(1, limit + 1):
        with anyio.CancelScope() as scope:
            scope.cancel()
            await read(elements, into, count)
        await read(elements, into, count)
        if len(into) < count:
            return
