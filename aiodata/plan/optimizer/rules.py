"""The rules, in the order in which they run."""

from aiodata.options import OptimizationOptions
from aiodata.plan.node import Node
from aiodata.plan.optimizer import (
    columnar_batching,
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
from aiodata.plan.optimizer.rule import Rule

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
    columnar_batching.RULE,
    seq_interleave_prefetch.RULE,
    inject_prefetch.RULE,
)


def rules_for(options: OptimizationOptions, *, in_step: bool, injects: bool) -> list[Rule]:
    """The rules that are on. `in_step`: no stage may be made to run ahead of its reader."""
    return [
        rule
        for rule in RULES
        if rule.is_on(options)
        and not (rule.reads_ahead and in_step)
        and (injects or rule is not inject_prefetch.RULE)
    ]


def optimize(plan: Node, rules: list[Rule]) -> tuple[Node, list[Rule]]:
    """The rewritten plan, and the rules that changed it."""
    fired = []
    for rule in rules:
        if (rewritten := rule.apply(plan)) is not plan:
            fired.append(rule)
        plan = rewritten
    return plan, fired
