"""The rules that let work overlap."""

from functools import partial

from aiodata.arguments import AUTOTUNE
from aiodata.plan.node import Node, Trait
from aiodata.plan.nodes.batch import Batch
from aiodata.plan.nodes.calls import Calls
from aiodata.plan.nodes.interleave import Interleave
from aiodata.plan.nodes.passing import Prefetch
from aiodata.plan.optimizer.rule import Rule, loses_read_ahead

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
