"""The rules that fuse stages or let their work overlap, and the order of all rules."""

from collections.abc import Callable
from functools import partial

from aiodata.arguments import AUTOTUNE
from aiodata.options import OptimizationOptions
from aiodata.plan.node import Node, Trait
from aiodata.plan.nodes.batch import Batch
from aiodata.plan.nodes.calls import Calls, Fused
from aiodata.plan.nodes.interleave import Interleave
from aiodata.plan.nodes.operator import ExpressionFilter
from aiodata.plan.nodes.passing import Prefetch, Repeat
from aiodata.plan.optimizer.columnar_batching import COLUMNAR_BATCHING
from aiodata.plan.optimizer.rule import Rule, loses_read_ahead
from aiodata.plan.tree import find

_MOST_STEPS = 32  # each filter nests one level deeper, and Python limits nesting


def fuse(node: Node, accepts: Callable[[set[bool]], bool]) -> Node | None:
    """`accepts` is told which of maps (False) and filters (True) the one stage would run."""
    if not isinstance(node, Calls) or not isinstance(before := node.input, Calls):
        return None
    members = (*before.members(), *node.members())
    if (
        len(members) > _MOST_STEPS
        or not accepts({call.is_filter for call in members})
        or before.execution() != node.execution()
        or any(
            each.stands_alone or each.internal or each.has(Trait.NOOP) for each in (before, node)
        )
        # Plain functions run on threads and async ones as tasks, and one stage has only one kind.
        or (node.is_parallel and before.is_async != node.is_async)
    ):
        return None
    notes = tuple(dict.fromkeys((*before.notes, *node.notes)))
    return Fused(
        inputs=before.inputs,
        fused=members,
        key=node.key,
        origin=node.origin,
        notes=notes,
        **node.execution(),
    )


# Adjacent maps with the same settings become one stage, and one trip to a worker.
MAP_FUSION = Rule("map_fusion", False, lambda node: fuse(node, lambda filters: filters == {False}))


# Adjacent filters become one, which stops at the first that says no.
FILTER_FUSION = Rule(
    "filter_fusion", False, lambda node: fuse(node, lambda filters: filters == {True})
)


def _absorb(node: Node) -> Node | None:
    fused = None
    # Maps that come before the first filter join only once that filter has.
    while (larger := fuse(fused or node, lambda filters: filters == {False, True})) is not None:
        fused = larger
    return fused


# A run that has both maps and filters becomes one stage.
MAP_AND_FILTER_FUSION = Rule("map_and_filter_fusion", False, _absorb)


def _fuse_batch(node: Node) -> Node | None:
    # A collate function must get the elements as they were made, not views of a shared array.
    if not isinstance(node, Batch) or node.collate is not None:
        return None
    before = node.input
    if not isinstance(before, Calls) or not before.has(Trait.ONE_TO_ONE) or before.has(Trait.NOOP):
        return None
    return node.changed(inputs=(before.changed(stacks=True),), fused_with_input=True)


# A map and its batch are joined: workers send back one stacked array for each chunk.
MAP_AND_BATCH_FUSION = Rule("map_and_batch_fusion", True, _fuse_batch)


def _fuse_repeat(node: Node) -> Node | None:
    if not isinstance(node, Repeat) or node.count in (0, 1) or not node.input.has(Trait.SHUFFLES):
        return None
    return None if find(node, Trait.LIVE) else node.changed(fused_with_input=True)


# A shuffle and its repeat become one stage that fills the next epoch while this one drains.
SHUFFLE_AND_REPEAT_FUSION = Rule("shuffle_and_repeat_fusion", True, _fuse_repeat, reads_ahead=True)


def _drop_noop(node: Node) -> Node | None:
    if not node.has(Trait.NOOP):
        return None
    return node.input.changed(notes=tuple(dict.fromkeys((*node.input.notes, *node.notes))))


# Drops the stages that change nothing.
NOOP_ELIMINATION = Rule("noop_elimination", True, _drop_noop)


def _push_filter(node: Node) -> Node | None:
    return node.pushed_down() if isinstance(node, ExpressionFilter) else None


# A reader leaves out the partitions and row groups that the expression after it cannot match.
FILTER_PUSHDOWN = Rule("filter_pushdown", True, _push_filter)


_INJECTED = "inject_prefetch"


def parallelize(node: Node, *, filters: bool) -> Node | None:
    if not isinstance(node, Calls) or node.is_parallel or node.has(Trait.NOOP):
        return None
    if not node.has(Trait.STATELESS) or any(call.is_filter for call in node.members()) != filters:
        return None
    if node.has_key_or_resource:  # the resource might not be safe to share
        return None
    if node.has_attempts and not node.is_async:  # each call would need a thread of its own
        return None
    return node.changed(calls=AUTOTUNE, deterministic=True, starts_inline=True)


# A stateless sequential map becomes an ordered AUTOTUNE one.
MAP_PARALLELIZATION = Rule(
    "map_parallelization", True, partial(parallelize, filters=False), reads_ahead=True
)


# A stateless filter becomes an ordered AUTOTUNE one.
FILTER_PARALLELIZATION = Rule(
    "filter_parallelization", False, partial(parallelize, filters=True), reads_ahead=True
)


def _stack_off_loop(node: Node) -> Node | None:
    return node.changed(off_loop=True) if isinstance(node, Batch) and not node.collate else None


# Batches that turn out large are copied on a thread, off the loop.
PARALLEL_BATCH = Rule("parallel_batch", True, _stack_off_loop)


def _prefetch_inputs(node: Node) -> Node | None:
    if not isinstance(node, Interleave) or node.deterministic is False:
        return None
    # Every open input is read at once, so a lower limit on the calls would be broken.
    if node.calls not in (AUTOTUNE, node.cycle_length):
        return None
    return node.changed(calls=None, prefetches_inputs=True)


# An ordered parallel interleave becomes a sequential one over prefetched inputs.
SEQ_INTERLEAVE_PREFETCH = Rule("seq_interleave_prefetch", False, _prefetch_inputs)


def is_declined(plan: Node) -> bool:
    """Whether the user's plan ends in prefetch(0). Asked before any rule has dropped that."""
    while plan.has(Trait.TRANSPARENT):
        if isinstance(plan, Prefetch):
            return plan.size == 0
        plan = plan.input
    return False


def _inject(plan: Node) -> Node:
    if plan.has(Trait.CONCURRENT) or loses_read_ahead(plan):
        return plan
    return Prefetch(
        inputs=(plan,), size=AUTOTUNE, key=plan.key, origin=plan.origin, notes=(_INJECTED,)
    )


# Adds prefetch(AUTOTUNE) when the last stage only works while it is being read.
INJECT_PREFETCH = Rule(_INJECTED, True, whole=_inject, reads_ahead=True)


# shard_pushdown runs before these, and before the nodes get their keys: it changes which elements
# pass each stage, so a checkpoint records whether it ran.
RULES = (
    NOOP_ELIMINATION,
    FILTER_PUSHDOWN,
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


def optimize(plan: Node, rules: list[Rule]) -> Node:
    for rule in rules:
        plan = rule.apply(plan)
    return plan
