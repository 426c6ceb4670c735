"""The assertions: each runs a whole pipeline in several ways, and compares what it gives."""

from collections.abc import Callable
from typing import Any

import anyio

from aiodata import arguments
from aiodata.dataset import Dataset
from aiodata.elements.unstacking import unstack
from aiodata.engine.running.iterator import DatasetIterator
from aiodata.operators.through import Through
from aiodata.options import OptimizationOptions, Options
from aiodata.plan.node import INFINITE
from aiodata.plan.nodes.batch import Batch
from aiodata.plan.nodes.operator import FromSource
from aiodata.plan.nodes.shard import Shard
from aiodata.plan.optimizer.rules import RULES
from aiodata.plan.optimizer.shard_pushdown import SHARD_PUSHDOWN
from aiodata.plan.sharding.policies import AutoShard
from aiodata.plan.tree import walk
from aiodata.testing.comparing import (
    Seen,
    check_complete,
    difference,
    keeps_order,
    made,
    read,
    read_all,
)
from aiodata.testing.leaks import Watch
from aiodata.testing.operator_checks import check_operator

_MOST_CUTS = 32
_RULES = (SHARD_PUSHDOWN, *RULES)


async def assert_resumable(
    make_dataset: Callable[[], Dataset[Any]],
    *,
    ordered: bool | None = None,
    limit: int = 1000,
    allow_pickle: bool = False,
) -> None:
    """Check that a new dataset, resumed from a checkpoint, gives the rest of the elements.

    It tries every position of a short stream, and 33 spread over the first `limit` elements of a
    longer one. The order must be the same too, unless the plan gives it up or `ordered` is False.

    >>> import asyncio
    >>> asyncio.run(assert_resumable(lambda: Dataset.range(10).shuffle(4).batch(3)))
    """
    __tracebackhide__ = True
    limit = arguments.integer("limit", limit, 1)
    ordered = arguments.optional_flag("ordered", ordered)
    ordered = keeps_order(made(make_dataset)) if ordered is None else ordered
    trial = await read_all(made(make_dataset), limit)
    check_complete(trial, limit, ordered=ordered)

    # One pass gives all the states and what must follow them, so unseeded stages can be checked.
    expected: list[Seen] = []
    states: dict[int, bytes] = {}
    async with made(make_dataset).open() as elements:
        for cut in sorted({len(trial) * step // _MOST_CUTS for step in range(_MOST_CUTS + 1)}):
            await read(elements, expected, cut)
            states[len(expected)] = await elements.checkpoint(allow_pickle=allow_pickle)
        await read(elements, expected, limit)

    for cut, state in states.items():
        rest = await read_all(
            made(make_dataset), limit - cut, resume=state, allow_pickle=allow_pickle
        )
        if fault := difference(expected, expected[:cut] + rest, ordered=ordered):
            raise AssertionError(
                f"resuming after {cut} elements changes the stream: {fault}. "
                + _suspect(make_dataset)
            )


def _suspect(make_dataset: Callable[[], Dataset[Any]]) -> str:
    for node in walk(made(make_dataset)._node):
        if node.kind in (Through.kind, FromSource.kind):
            return (
                f"Does get_state() of {node.place} return all that it remembers, also at its end, "
                "and does nothing undo set_state(), such as open()?"
            )
    return "Does a function keep a state of its own, or draw from a global random generator?"


async def assert_optimizer_safe(
    make_dataset: Callable[[], Dataset[Any]], *, ordered: bool | None = None, limit: int = 1000
) -> None:
    """Check that the optimizer changes neither the first `limit` elements nor the error.

    It compares no rule with each rule alone, the default ones and all of them. That finds a
    function that is marked `stateless` and is not, or functions that share a state.

    >>> import asyncio
    >>> asyncio.run(assert_optimizer_safe(lambda: Dataset.range(10).map(abs).map(str).batch(3)))
    """
    __tracebackhide__ = True
    limit = arguments.integer("limit", limit, 1)
    ordered = arguments.optional_flag("ordered", ordered)
    first = made(make_dataset)
    ordered = keeps_order(first) if ordered is None else ordered
    sharded = any(isinstance(node, Shard | AutoShard) for node in walk(first._node))
    entropy: dict[Any, int] = {}  # so that unseeded stages draw the same in every run

    async def outcome(rules: set[str]) -> tuple[list[Seen], str | None]:
        switches: dict[str, Any] = {rule.name: rule.name in rules for rule in _RULES}
        options = Options(optimization=OptimizationOptions(**switches))
        dataset = made(make_dataset).with_options(options)
        dataset._opener.entropy = entropy
        found: list[Seen] = []
        async with dataset.open() as elements:
            try:
                await read(elements, found, limit)
            except Exception as error:
                return found, f"{type(error).__name__}: {error}"
        return found, None

    expected, error = await outcome(set())
    check_complete(expected, limit, ordered=ordered)
    trials = {rule.name: {rule.name} for rule in _RULES}
    trials["the default rules"] = {rule.name for rule in _RULES if rule.on_by_default}
    trials["all rules"] = {rule.name for rule in _RULES}
    for name, rules in trials.items():
        found, found_error = await outcome(rules)
        if error and sharded and SHARD_PUSHDOWN.name in rules:
            # The error may have been that of another worker's element.
            found, found_error = found[: len(expected)], error
        # Without an order, it is open which elements come before an error.
        fault = None if error and not ordered else difference(expected, found, ordered=ordered)
        if found_error != error:
            fault = f"it ends with {found_error or 'no error'} instead of {error or 'no error'}"
        if fault:
            raise AssertionError(f"the stream changes with {name}: {fault}")


async def assert_partition(
    ds: Dataset[Any] | Callable[[int, int], Dataset[Any]], num_workers: int
) -> None:
    """Check that `num_workers` workers together get what one worker gets, each element once.

    `ds` is a dataset to which `auto_shard` is added, or a function of `(num_workers, index)` that
    shards in its own way. Batches may be made up differently, as long as their rows agree.

    >>> import asyncio
    >>> asyncio.run(assert_partition(Dataset.range(10).shuffle(4, seed=0), 3))
    >>> asyncio.run(assert_partition(lambda n, i: Dataset.range(10).shard(n, 0), 2))
    Traceback (most recent call last):
    AssertionError: 2 workers do not partition the dataset: of 10 elements, 5 lost (1, 3, 5, ...)...
    """
    __tracebackhide__ = True
    workers = arguments.integer("num_workers", num_workers, 1)
    share_of = ds.auto_shard if isinstance(ds, Dataset) else ds
    if not callable(share_of):
        raise TypeError(f"ds must be a Dataset or a function of (num_workers, index), got {ds!r}")
    whole = share_of(1, 0)
    if whole.cardinality() == INFINITE:
        raise ValueError("assert_partition needs a dataset that ends; check it without repeat()")
    found = [each for i in range(workers) for each in await read_all(share_of(workers, i), epoch=0)]
    expected = await read_all(whole, epoch=0)
    fault = difference(expected, found, ordered=False)
    for _ in (node for node in walk(whole._node) if isinstance(node, Batch)):
        if fault is None:
            break
        try:
            expected, found = _rows(expected), _rows(found)
        except (ValueError, TypeError):  # they are not batches any more
            break
        fault = difference(expected, found, ordered=False)
    if fault:
        raise AssertionError(f"{workers} workers do not partition the dataset: {fault}")


def _rows(batches: list[Seen]) -> list[Seen]:
    return [Seen.of(row) for batch in batches for row in unstack(batch.element)]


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
