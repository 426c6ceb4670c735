"""The rules, in the order in which they run."""

from aiodata.options import OptimizationOptions
from aiodata.plan.node import Node
from aiodata.plan.optimizer.columnar_batching import COLUMNAR_BATCHING
from aiodata.plan.optimizer.concurrency import (
    FILTER_PARALLELIZATION,
    INJECT_PREFETCH,
    MAP_PARALLELIZATION,
    PARALLEL_BATCH,
    SEQ_INTERLEAVE_PREFETCH,
)
from aiodata.plan.optimizer.fusion import (
    FILTER_FUSION,
    MAP_AND_BATCH_FUSION,
    MAP_AND_FILTER_FUSION,
    MAP_FUSION,
    NOOP_ELIMINATION,
    SHUFFLE_AND_REPEAT_FUSION,
)
from aiodata.plan.optimizer.rule import Rule

# shard_pushdown runs before these, and before the nodes get their keys: it changes which elements
# pass each stage, so a checkpoint records whether it ran.
RULES = (
    NOOP_ELIMINATION,
    SHUFFLE_AND_REPEAT_FUSION,
    MAP_FUSION,
    FILTER_FUSION,
    MAP_AND_FILTER_FUSION,
    MAP_PARALLELIZATION,
    FILTER_PARALLELIZATION,
    MAP_AND_BATCH_FUSION,
    PARALLEL_BATCH,
    COLUMNAR_BATCHING,
    SEQ_INTERLEAVE_PREFETCH,
    INJECT_PREFETCH,
)


def rules_for(options: OptimizationOptions, *, in_step: bool, injects: bool) -> list[Rule]:
    """The rules that are on. `in_step`: no stage may be made to run ahead of its reader."""
    return [
        rule
        for rule in RULES
        if rule.is_on(options)
        and not (rule.reads_ahead and in_step)
        and (injects or rule is not INJECT_PREFETCH)
    ]


def optimize(plan: Node, rules: list[Rule]) -> tuple[Node, list[Rule]]:
    """The rewritten plan, and the rules that changed it."""
    fired = []
    for rule in rules:
        if (rewritten := rule.apply(plan)) is not plan:
            fired.append(rule)
        plan = rewritten
    return plan, fired
