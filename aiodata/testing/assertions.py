"""The assertions: each runs a whole pipeline in several ways, and compares what it gives."""

from collections.abc import Callable
from typing import Any

import anyio

from aiodata import arguments
from aiodata.dataset import Dataset
from aiodata.elements.stacking import unstack
from aiodata.engine.running.iterator import DatasetIterator
from aiodata.operators.through import Through
from aiodata.options import OptimizationOptions, Options
from aiodata.plan.node import INFINITE, walk
from aiodata.plan.nodes.batch import Batch
from aiodata.plan.nodes.operator import FromSource
from aiodata.plan.nodes.shard import Shard
from aiodata.plan.optimizer import RULES, SHARD_PUSHDOWN
from aiodata.plan.placing import first_unordered, place
from aiodata.plan.sharding import AutoShard
from aiodata.testing.comparing import Seen, difference, read, read_all, spread
from aiodata.testing.leaks import Watch
from aiodata.testing.stage_checks import check_stage

_MOST_CUTS = 32
_RULES = (SHARD_PUSHDOWN, *RULES)


class _Pipeline:
    """The user's function that makes a dataset, and how its runs are compared."""

    def __init__(self, make: Callable[[], Dataset[Any]], ordered: bool | None, limit: int) -> None:
        self.limit = arguments.integer("limit", limit, 1)
        ordered = arguments.optional_flag("ordered", ordered)
        if not callable(make):
            raise TypeError(f"make_dataset must be a function that makes one, got {make!r}")
        self._make = make
        self._entropy: dict[Any, int] = {}
        self.plan = self.new()._node
        self.ordered = not first_unordered(place(self.plan).plan) if ordered is None else ordered

    def new(self) -> Dataset[Any]:
        if not isinstance(dataset := self._make(), Dataset):
            raise TypeError(f"make_dataset must return a Dataset, got {dataset!r}")
        return Dataset(dataset._node)  # at epoch 0, even if the function gives one object each time

    def open(self, options: Options | None = None) -> DatasetIterator[Any]:
        """Unseeded stages draw the same in all of these runs."""
        dataset = self.new() if options is None else self.new().with_options(options)
        dataset._opener.entropy = self._entropy
        return dataset.open()

    def check_complete(self, elements: list[Seen]) -> None:
        if not self.ordered and len(elements) >= self.limit:
            raise ValueError(
                "a pipeline without a fixed order can only be compared as a whole, and this one "
                f"has {self.limit} elements or more. Give it less data, or raise limit"
            )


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
    pipeline = _Pipeline(make_dataset, ordered, limit)
    pipeline.check_complete(trial := await read_all(pipeline.new(), limit))

    # One pass gives all the states and what must follow them, so unseeded stages can be checked.
    expected: list[Seen] = []
    states: dict[int, bytes] = {}
    async with pipeline.new().open() as elements:
        for cut in spread(len(trial), _MOST_CUTS):
            await read(elements, expected, cut)
            states[len(expected)] = await elements.checkpoint(allow_pickle=allow_pickle)
        await read(elements, expected, limit)

    for cut, state in states.items():
        rest = await read_all(pipeline.new(), limit - cut, resume=state, allow_pickle=allow_pickle)
        if fault := difference(expected, expected[:cut] + rest, ordered=pipeline.ordered):
            raise AssertionError(
                f"resuming after {cut} elements changes the stream: {fault}. {_suspect(pipeline)}"
            )


def _suspect(pipeline: _Pipeline) -> str:
    for node in walk(pipeline.plan):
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
    pipeline = _Pipeline(make_dataset, ordered, limit)
    ordered = pipeline.ordered
    sharded = any(isinstance(node, Shard | AutoShard) for node in walk(pipeline.plan))

    async def outcome(rules: set[str]) -> tuple[list[Seen], str | None]:
        switches: dict[str, Any] = {rule.name: rule.name in rules for rule in _RULES}
        found: list[Seen] = []
        async with pipeline.open(Options(optimization=OptimizationOptions(**switches))) as elements:
            try:
                await read(elements, found, limit)
            except Exception as error:
                return found, f"{type(error).__name__}: {error}"
        return found, None

    expected, error = await outcome(set())
    pipeline.check_complete(expected)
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
    """Check that a pipeline with your own operator, source or stage keeps the engine's promises.

    It is run many times, up to `limit` elements: whole, broken off, with cancelled reads, resumed
    and optimized. Each `Operator`, and each stage of your own with one input, also gets failing,
    acknowledging and drained inputs; an operator that is not `positional`, a change of workers.
    `resumes=False` leaves out all that needs a checkpoint.

    >>> import asyncio
    >>> asyncio.run(assert_contract(lambda: Dataset.range(10).batch(3)))
    """
    __tracebackhide__ = True
    arguments.flag("resumes", resumes)
    watch = Watch(tasks=True)
    await _check_promises(make_dataset, resumes, limit)
    if left := await watch.left_after_turns():
        raise AssertionError(f"the pipeline left behind: {', '.join(left)}")


async def _check_promises(make: Callable[[], Dataset[Any]], resumes: bool, limit: int) -> None:
    """Its datasets go when it returns. A file that one of them owns would look like a leak."""
    __tracebackhide__ = True
    await _check_runs_agree(pipeline := _Pipeline(make, None, limit))
    await assert_optimizer_safe(make, limit=limit)
    if resumes:
        await assert_resumable(make, limit=limit)
    for node in walk(pipeline.plan):
        await check_stage(node, resumes=resumes, limit=limit)
    async for _ in pipeline.new():
        break


async def _check_runs_agree(pipeline: _Pipeline) -> None:
    __tracebackhide__ = True

    async def run(*, cancels: bool = False) -> list[Seen]:
        found: list[Seen] = []
        async with pipeline.open() as elements:
            await (_read_cancelling if cancels else read)(elements, found, pipeline.limit)
        return found

    if not (expected := await run()):
        raise ValueError("the dataset is empty, so there is nothing to check")
    pipeline.check_complete(expected)
    if fault := difference(expected, await run(), ordered=pipeline.ordered):
        raise AssertionError(
            f"a second run gives another stream: {fault}. Is a state shared between operators, "
            "such as a list on the class, or does something draw random numbers without a seed?"
        )
    if fault := difference(expected, await run(cancels=True), ordered=pipeline.ordered):
        raise AssertionError(f"cancelling reads changes the stream: {fault}")
    count = pipeline.new().cardinality()
    if count >= 0 and min(count, pipeline.limit) != len(expected):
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
