"""route: one stream, read once, for several consumers."""

from collections.abc import Awaitable, Callable, Hashable, Mapping
from functools import partial
from typing import Any, TypeVar

from aiodata.dataset import Dataset
from aiodata.engine.running.iterator import DatasetIterator
from aiodata.engine.running.router import Router
from aiodata.engine.stages.branch import Branch, BranchSource
from aiodata.errors import AiodataError
from aiodata.log import user_line
from aiodata.plan.functions import Function, is_awaitable

T = TypeVar("T")
Name = TypeVar("Name", bound=Hashable)


async def route(
    source: Dataset[T] | DatasetIterator[T],
    branches: Mapping[Name, Callable[[Dataset[T]], Awaitable[Any]]],
    *,
    key: Callable[..., Any] | None = None,
) -> dict[Name, Any]:
    """Reads `source` once, runs each branch on a dataset of its elements, and gives their results.

    `key(element)` names a branch, or gives a list of names. Without it every branch gets every
    element. The slowest branch holds the source back, and an error ends all. An element is
    acknowledged once all its branches have finished it. Pass `ds.open()` to be able to drain it.

    >>> import asyncio
    >>> branches = {"small": Dataset.to_list, "large": Dataset.to_list}
    >>> asyncio.run(route(Dataset.range(5), branches, key=lambda n: "small" if n < 2 else "large"))
    {'small': [0, 1], 'large': [2, 3, 4]}
    """
    if not isinstance(source, Dataset | DatasetIterator):
        kind = type(source).__name__
        raise TypeError(f"source must be a Dataset, or what its open() returns, got a {kind}")
    if not isinstance(branches, Mapping):
        raise TypeError(f"branches must be a dict of async functions, got {branches!r}")
    if not branches:
        raise ValueError("branches must hold at least one branch, got none")
    origin = user_line()
    consumers = {
        name: partial(_consume, Function.of(f"branch {name!r}", fn).given, origin)
        for name, fn in branches.items()
    }
    key_of = Function.optional("key", key)
    async with source.open(ack="manual") if isinstance(source, Dataset) else source as it:
        return await Router(it._pipeline, consumers, key_of).run()


async def _consume(fn: Callable[[Dataset[Any]], Any], origin: str, branch: Branch) -> Any:
    result = fn(Dataset(BranchSource(branch=branch, origin=origin)))
    if not is_awaitable(result):
        raise TypeError(
            f"a branch must be an async function that reads its dataset, but it returned {result!r}"
        )
    returned = await result
    if branch.reader is None:
        raise AiodataError(
            f"branch {branch.name!r} of the route at {origin} returned without reading its "
            "dataset, so it got no element. A branch is called once, with a Dataset: loop over "
            "that with `async for`, or give it to a writer"
        )
    return returned
