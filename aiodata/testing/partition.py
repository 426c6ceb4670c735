"""assert_partition."""

from collections.abc import Callable
from typing import Any

from aiodata import arguments
from aiodata.dataset import Dataset
from aiodata.elements.unstacking import unstack
from aiodata.plan.node import INFINITE
from aiodata.plan.nodes.batch import Batch
from aiodata.plan.tree import walk
from aiodata.testing.comparing import Seen, difference, read_all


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
