"""Runs a map, or a whole pipeline, on a Ray cluster. Call `ray.init()` first."""

from typing import TypeVar

from aiodata import arguments
from aiodata.dataset import Dataset
from aiodata.distribute.node import distributed
from aiodata.engine.calls.pool.ray import RayExecutor

__all__ = ["RayExecutor", "distribute"]

T = TypeVar("T")


def distribute(
    ds: Dataset[T],
    num_workers: int,
    *,
    deterministic: bool | None = None,
    executor: RayExecutor | None = None,
    name: str | None = None,
) -> Dataset[T]:
    """`ds.distribute(num_workers, executor="ray")`, with the shares that `auto_shard` would give.

    Actor `i` of `n` runs `ds.auto_shard(n, i)`, so whole files are dealt out whatever their sizes.
    An `auto_shard` in `ds` marks where the actors divide the work.

    >>> ds = distribute(Dataset.range(1000).auto_shard().map(str), num_workers=4)
    >>> ds.cardinality()
    1000
    """
    if not isinstance(ds, Dataset):
        raise TypeError(f"ds must be a Dataset, got {ds!r}")
    if executor is not None and not isinstance(executor, RayExecutor):
        raise TypeError(f"executor must be a RayExecutor, got {executor!r}")
    workers, actors = arguments.integer("num_workers", num_workers, 1), executor or RayExecutor()
    node = distributed(ds._node, workers, actors, None, deterministic, name, balances=False)
    return Dataset[T](node).with_options(ds.options())  # they cover the consumer's side too
