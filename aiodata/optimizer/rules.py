"""The rules, in the order in which they run."""

from aiodata.optimizer import (
    filter_fusion,
    filter_parallelization,
    inject_prefetch,
    map_and_batch_fusion,
    map_and_filter_fusion,
    map_fusion,
    map_parallelization,
    noop_elimination,
    parallel_batch,
    seq_interleave_prefetch,
    shuffle_and_repeat_fusion,
)
from aiodata.optimizer.rule import counts_failures
from aiodata.options import OptimizationOptions
from aiodata.plan.node import Node

# shard_pushdown runs before these, and before the nodes get their keys: it changes which elements
# pass each stage, so a checkpoint records whether it ran.
RULES = (
    noop_elimination.RULE,
    shuffle_and_repeat_fusion.RULE,
    map_fusion.RULE,
    filter_fusion.RULE,
    map_and_filter_fusion.RULE,
    map_parallelization.RULE,
    filter_parallelization.RULE,
    map_and_batch_fusion.RULE,
    parallel_batch.RULE,
    seq_interleave_prefetch.RULE,
    inject_prefetch.RULE,
)


class Optimizer:
    """The rules that are on for one pipeline, its inner datasets included."""

    def __init__(self, options: OptimizationOptions, plan: Node) -> None:
        in_step = counts_failures(plan)
        self._rules = [r for r in RULES if r.is_on(options) and not (r.reads_ahead and in_step)]

    def optimize(self, plan: Node, *, inner: bool = False) -> Node:
        for rule in self._rules:
            if not (inner and rule is inject_prefetch.RULE):
                plan = rule.apply(plan)
        return plan
