"""distribute: a whole pipeline on Ray actors, as one dataset."""

from typing import TypeVar

from aiodata import arguments
from aiodata.dataset import Dataset
from aiodata.distribute.shares import with_request
from aiodata.distribute.stage import Distributed
from aiodata.engine.calls.pool.ray import RayExecutor
from aiodata.errors import ShardingError
from aiodata.plan.node import Trait
from aiodata.plan.tree import find

T = TypeVar("T")


def distribute(
    ds: Dataset[T],
    num_workers: int,
    *,
    deterministic: bool | None = None,
    executor: RayExecutor | None = None,
    name: str | None = None,
) -> Dataset[T]:
    """The elements of `ds`, made by `num_workers` actors that each run one auto-shard of it.

    The actors give an element each in turn; with `deterministic=False`, whichever has one. A lost
    actor is replaced, and goes on from its last checkpoint. `executor` says what each actor holds.
    An `auto_shard` in `ds` marks where the actors divide the work. With its `virtual_shards`, a
    checkpoint resumes on another `num_workers`.

    >>> ds = distribute(Dataset.range(1000).auto_shard().map(str), num_workers=4)
    >>> ds.cardinality()
    1000
    """
    if not isinstance(ds, Dataset):
        raise TypeError(f"ds must be a Dataset, got {ds!r}")
    workers = arguments.integer("num_workers", num_workers, 1)
    deterministic = arguments.optional_flag("deterministic", deterministic)
    if executor is not None and not isinstance(executor, RayExecutor):
        raise TypeError(f"executor must be a RayExecutor, got {executor!r}")
    if source := find(ds._node, Trait.ACKNOWLEDGES):
        raise ShardingError(
            f"distribute cannot know when you have finished with an element, and {source.place} "
            'acknowledges them. Read it here, and send out the work with map(executor="ray")'
        )
    if source := find(ds._node, Trait.LIVE | Trait.ONE_SHOT):
        raise ShardingError(
            f"only this process can read {source.place}, and only once, so actors cannot each run "
            'it. Read it here, and send out the work with map(executor="ray")'
        )
    node = Distributed(
        plan=with_request(ds._node),
        workers=workers,
        deterministic=deterministic,
        executor=executor or RayExecutor(),
        name=name,
    )
    return Dataset[T](node).with_options(ds.options())  # they cover the consumer's side too
