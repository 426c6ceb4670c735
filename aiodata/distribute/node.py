"""The node of `distribute`."""

from aiodata import arguments
from aiodata.distribute.shares import with_request
from aiodata.distribute.stage import Distributed
from aiodata.engine.calls.pool.ray import RayExecutor
from aiodata.plan.node import Node


def distributed(
    plan: Node,
    workers: int,
    executor: object,
    shards: int | None,
    deterministic: bool,
    name: str | None,
) -> Node:
    if not isinstance(executor, RayExecutor):
        raise TypeError(f"executor must be a RayExecutor, got {executor!r}")
    return Distributed(
        plan=with_request(plan),
        workers=arguments.integer("num_workers", shards or workers, 1),
        deterministic=deterministic,
        executor=executor,
        name=name,
    )
