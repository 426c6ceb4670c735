"""The rules that fuse stages or let their work overlap, and the order of all rules."""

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


def _fuse(node: Node, *, filters: set[bool]) -> Node | None:
    """Adjacent stages with the same settings become one, and make one trip to a worker.

    `filters` says which of maps (False) and filters (True) that one must run.
    """
    if not isinstance(node, Calls) or not isinstance(before := node.input, Calls):
        return None
    members = (*before.members(), *node.members())
    if (
        len(members) > _MOST_STEPS
        or {call.is_filter for call in members} != filters
        or before.execution() != node.execution()
        or any(n.stands_alone or n.internal or n.has(Trait.NOOP) for n in (before, node))
        # Plain functions run on threads and async ones as tasks, and one stage has only one kind.
        or (node.is_parallel and before.is_async != node.is_async)
    ):
        return None
    fused = Fused(fused=members, key=node.key, origin=node.origin, **node.execution())
    return fused.over(*before.inputs).noting(*before.notes, *node.notes)


def _fuse_mixed(node: Node) -> Node | None:
    """Maps that come before the first filter join only once that filter has."""
    fused = _fuse(node, filters={False, True})
    return fused and (_fuse_mixed(fused) or fused)


def _fuse_batch(node: Node) -> Node | None:
    """A map and its batch are joined: workers send back one stacked array for each chunk."""
    # A collate function must get the elements as they were made, not views of a shared array.
    if not isinstance(node, Batch) or node.collate is not None:
        return None
    before = node.input
    if not isinstance(before, Calls) or not before.has(Trait.ONE_TO_ONE) or before.has(Trait.NOOP):
        return None
    return node.changed(inputs=(before.changed(stacks=True),), fused_with_input=True)


def _fuse_repeat(node: Node) -> Node | None:
    """A shuffle and its repeat become one stage that fills the next epoch while this one drains."""
    if not isinstance(node, Repeat) or node.count in (0, 1) or not node.input.has(Trait.SHUFFLES):
        return None
    return None if find(node, Trait.LIVE) else node.changed(fused_with_input=True)


def _drop_noop(node: Node) -> Node | None:
    return node.input.noting(*node.notes) if node.has(Trait.NOOP) else None


def _push_filter(node: Node) -> Node | None:
    """A reader leaves out the partitions and row groups that the expression cannot match."""
    return node.pushed_down() if isinstance(node, ExpressionFilter) else None


def _parallelize(node: Node, *, filters: bool) -> Node | None:
    """A stateless sequential map, or filter, becomes an ordered AUTOTUNE one."""
    if not isinstance(node, Calls) or node.is_parallel or node.has(Trait.NOOP):
        return None
    if not node.has(Trait.STATELESS) or any(call.is_filter for call in node.members()) != filters:
        return None
    if node.has_key_or_resource:  # the resource might not be safe to share
        return None
    if node.has_attempts and not node.is_async:  # each call would need a thread of its own
        return None
    return node.changed(calls=AUTOTUNE, deterministic=True, starts_inline=True)


def _stack_off_loop(node: Node) -> Node | None:
    return node.changed(off_loop=True) if isinstance(node, Batch) and not node.collate else None


def _prefetch_inputs(node: Node) -> Node | None:
    """An ordered parallel interleave becomes a sequential one over prefetched inputs."""
    if not isinstance(node, Interleave) or node.deterministic is False:
        return None
    # Every open input is read at once, so a lower limit on the calls would be broken.
    if node.calls not in (AUTOTUNE, node.cycle_length):
        return None
    return node.changed(calls=None, prefetches_inputs=True)


def is_declined(plan: Node) -> bool:
    """Whether the user's plan ends in prefetch(0). Asked before any rule has dropped that."""
    if isinstance(plan, Prefetch):
        return plan.size == 0
    return plan.has(Trait.TRANSPARENT) and is_declined(plan.input)


def _inject(plan: Node) -> Node:
    """Adds prefetch(AUTOTUNE) when the last stage only works while it is being read."""
    if plan.has(Trait.CONCURRENT) or loses_read_ahead(plan):
        return plan
    notes = ("inject_prefetch",)
    return Prefetch(inputs=(plan,), size=AUTOTUNE, key=plan.key, origin=plan.origin, notes=notes)


_opt_in = partial(Rule, on_by_default=False)
RULES = (
    Rule("noop_elimination", _drop_noop),
    Rule("filter_pushdown", _push_filter),
    Rule("shuffle_and_repeat_fusion", _fuse_repeat, reads_ahead=True),
    _opt_in("map_fusion", partial(_fuse, filters={False})),
    _opt_in("filter_fusion", partial(_fuse, filters={True})),
    _opt_in("map_and_filter_fusion", _fuse_mixed),
    Rule("map_parallelization", partial(_parallelize, filters=False), reads_ahead=True),
    _opt_in("filter_parallelization", partial(_parallelize, filters=True), reads_ahead=True),
    Rule("map_and_batch_fusion", _fuse_batch),
    Rule("parallel_batch", _stack_off_loop),
    COLUMNAR_BATCHING,
    _opt_in("seq_interleave_prefetch", _prefetch_inputs),
    Rule("inject_prefetch", whole=_inject, reads_ahead=True),
)


def rules_for(options: OptimizationOptions, *, in_step: bool, injects: bool) -> list[Rule]:
    """The rules that are on. `in_step`: no stage may be made to run ahead of its reader."""
    allowed = (rule for rule in RULES if not (rule.reads_ahead and in_step))
    return [rule for rule in allowed if rule.is_on(options) and (injects or rule.whole != _inject)]


def optimize(plan: Node, rules: list[Rule]) -> Node:
    for rule in rules:
        plan = rule.apply(plan)
    return plan
