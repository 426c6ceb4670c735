"""Makes the node of `distribute`."""

import contextlib

from aiodata import arguments
from aiodata.arguments import AUTOTUNE
from aiodata.distribute import division as divisions
from aiodata.distribute import stage  # noqa: F401
from aiodata.distribute.copies import Copies
from aiodata.engine.calls.pool.processes import Processes
from aiodata.engine.calls.pool.ray import RayExecutor
from aiodata.engine.stages.passing import Progress, Throttle
from aiodata.errors import ShardingError
from aiodata.plan.node import Node, Trait, find, rewrite
from aiodata.plan.nodes.passing import Prefetch, WithOptions
from aiodata.plan.placing import options_of


class Distributed(Copies):
    """Defined where its stage is imported, so that it also runs after it was pickled."""


def distributed(
    plan: Node,
    workers: int,
    executor: object,
    shards: int | None,
    deterministic: bool | None,
    name: str | None,
    *,
    balances: bool = True,
) -> Node:
    if not isinstance(executor, Processes | RayExecutor):
        error = ValueError if isinstance(executor, str) else TypeError
        raise error(f'executor must be "process", "ray" or a RayExecutor, got {executor!r}')
    options, later = options_of(plan), []
    # These concern the one stream that the consumer sees, and not each copy's.
    while isinstance(plan, Prefetch | Progress | Throttle | WithOptions):
        later.append(plan)
        plan = plan.input
    _check(plan, str(executor) if isinstance(executor, Processes) else "ray")
    is_ordered = arguments.optional_flag("deterministic", deterministic)
    node = Distributed(
        plan=rewrite(plan, lambda each: each.in_worker()),
        workers=workers if workers == AUTOTUNE else arguments.integer("num_workers", workers, 1),
        shards=arguments.optional_integer("shards", shards, 1),
        balances=balances,
        deterministic=None if is_ordered and balances else is_ordered,
        executor=executor,
        name=name,
    )
    # This looks at the files now, as listing does, and not on a loop. Later options may yet mend
    # what it finds wrong.
    with contextlib.suppress(ShardingError):
        node.configured(options)
    last: Node = node
    for each in reversed(later):
        last = last if isinstance(each, WithOptions) else each.over(last)
    return last


def _check(plan: Node, executor: str) -> None:
    instead = f'Read it here, and send out the work with map(executor="{executor}")'
    if source := find(plan, Trait.ACKNOWLEDGES | Trait.COMMITS):
        raise ShardingError(
            f"distribute cannot know when you have finished with an element, and {source.place} "
            f"acknowledges them. {instead}"
        )
    if source := find(plan, Trait.LIVE | Trait.ONE_SHOT):
        raise ShardingError(
            f"only this process can read {source.place}, and only once, so workers cannot each "
            f"run it. {instead}"
        )
    divisions.check_divisible(plan)
