"""Turns the user's plan into the one that runs."""

from dataclasses import dataclass

from aiodata.optimizer import shard_pushdown
from aiodata.optimizer.rules import Optimizer
from aiodata.options import Options
from aiodata.plan.node import Node, State
from aiodata.plan.origin import warn
from aiodata.plan.tree import numbered, rewrite, walk
from aiodata.sharding.policies import AutoShard, Sharder
from aiodata.stages.passing import WithOptions


def options_of(plan: Node, base: Options | None = None) -> Options:
    options = base or Options()
    for node in plan.inputs:
        options = options_of(node, options)
    return options.merge(plan.options) if isinstance(plan, WithOptions) else options


@dataclass(frozen=True)
class Placed:
    """The plan with its shards in place and its keys given, but not yet optimized."""

    plan: Node
    nodes: dict[int, Node]
    options: Options
    placement: State  # what decided where the shards went
    worker: tuple[int, int]  # how many workers auto_shard was told of, and which this is
    warnings: list[str]

    def warn(self) -> None:
        for message in self.warnings:
            warn(message)


def place(plan: Node, placement: State | None = None, base: Options | None = None) -> Placed:
    """`placement` is a checkpoint's: the pass that it was taken in ends as it began."""
    options = options_of(plan, base)
    workers = {(n.workers, n.index) for n in walk(plan) if isinstance(n, AutoShard)}
    plan = rewrite(plan, lambda node: node.configured(options))
    saved_policies = placement["policies"] if placement else None
    sharder = Sharder(options.distribute.auto_shard_policy, saved_policies)
    plan = shard_pushdown.shard_positions(sharder.apply(plan))
    pushes = placement["pushdown"] if placement else shard_pushdown.RULE.is_on(options.optimization)
    if pushes:
        plan = shard_pushdown.RULE.apply(plan)
    sharder.check_repeated_work(plan)
    plan, nodes = numbered(plan)
    placement = {"policies": sharder.chosen, "pushdown": pushes}
    # Requests that disagree do not describe one worker, and cannot be dealt anew.
    worker = min(workers) if len(workers) == 1 else (1, 0)
    if len(workers) > 1:
        placement["fixed"] = sorted(workers)
    return Placed(plan, nodes, options, placement, worker, sharder.warnings)


class Preparer:
    """Optimizes a pipeline, and then each inner dataset that its functions return."""

    def __init__(self, placed: Placed) -> None:
        self._options = placed.options
        self._optimizer = Optimizer(placed.options.optimization, placed.plan)
        self._last: tuple[Node, tuple[Node, dict[int, Node]]] | None = None
        self._untouched_shapes: set[tuple[type, ...]] = set()
        self.plan = self._optimizer.optimize(placed.plan)

    def inner(self, plan: Node) -> tuple[Node, dict[int, Node]]:
        if self._last is not None and self._last[0] is plan:
            return self._last[1]
        shape = tuple(map(type, walk(plan)))
        if shape in self._untouched_shapes:
            return numbered(plan)
        # A checkpoint does not record an inner dataset's placement, so no option may change it.
        placed = place(plan, {"policies": None, "pushdown": True}, self._options)
        placed.warn()
        optimizer = self._optimizer
        if WithOptions in shape:
            optimizer = Optimizer(placed.options.optimization, placed.plan)
        optimized = optimizer.optimize(placed.plan, inner=True)
        if optimized is placed.plan and not any(map(_needs_placing, walk(plan))):
            self._untouched_shapes.add(shape)  # rules change only speed, so skipping them is safe
        self._last = plan, (optimized, placed.nodes)
        return optimized, placed.nodes


def _needs_placing(node: Node) -> bool:
    return type(node).configured is not Node.configured or node.kind in ("shard", "auto_shard")
