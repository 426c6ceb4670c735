"""The optimizer: rules that rewrite a plan, and change only its speed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from aiodata.arguments import AUTOTUNE
from aiodata.options import OptimizationOptions
from aiodata.plan.node import Node, Trait, find, rewrite, walk
from aiodata.plan.nodes.batch import Batch
from aiodata.plan.nodes.calls import Calls, Fused, Interleave
from aiodata.plan.nodes.operator import ExpressionFilter
from aiodata.plan.nodes.passing import Prefetch, Repeat
from aiodata.plan.nodes.shard import Shard, Slicing

_MOST_STEPS = 32  # each filter nests one level deeper, and Python limits nesting


@dataclass(frozen=True, eq=False, repr=False)
class Rule:
    """`name` is its option. It rewrites each node in turn, or the `whole` plan at once."""

    name: str
    each: Callable[[Node], Node | None] | None = None
    whole: Callable[[Node], Node] | None = None
    on_by_default: bool = True
    reads_ahead: bool = False

    def is_on(self, options: OptimizationOptions) -> bool:
        wish: bool | None = getattr(options, self.name)
        if wish is not None:
            return wish
        return self.on_by_default and options.apply_default_optimizations is not False

    def apply(self, plan: Node) -> Node:
        return self.whole(plan) if self.whole else rewrite(plan, self._noted)

    def _noted(self, node: Node) -> Node | None:
        changed = self.each(node) if self.each else None
        if changed is None or (self.reads_ahead and loses_read_ahead(node)):
            return None
        return changed.noting(self.name)


def loses_read_ahead(plan: Node) -> bool:
    """Whether reading ahead could lose elements on a `break`, or defeat a rate limit."""
    return find(plan, Trait.ONE_SHOT | Trait.PACED) is not None


def counts_failures(plan: Node) -> bool:
    """Whether the order in which stages fail decides the result, so none may run ahead."""
    return any(
        node.has(Trait.IGNORES_ERRORS) and node.tuning()["limit"] is not None for node in walk(plan)
    )


def giving_columns(node: Node, passes: Trait = Trait.PASSES_COLUMNS) -> Node | None:
    """The node, for a reader that takes blocks of columns. None if none can reach it."""
    # The rows of a live source each need a ticket of their own.
    return None if find(node, Trait.LIVE) else _giving_columns(node, passes)


def _giving_columns(node: Node, passes: Trait) -> Node | None:
    if node.has(Trait.MAKES_COLUMNS):
        return _marked(node)
    if not node.has(Trait.NOOP) and not (node.has(Trait.PASSES_COLUMNS) and node.has(passes)):
        return None
    inputs = [*filter(None, (_giving_columns(each, passes) for each in node.inputs))]
    # Blocks of different kinds could not be joined, and would give a writer other types than rows.
    makers = {each and each.title for each in (find(each, Trait.MAKES_COLUMNS) for each in inputs)}
    are_alike = len(inputs) == len(node.inputs) and len(makers) == 1
    return _marked(node.over(*inputs)) if are_alike else None


def _marked(node: Node) -> Node:
    marked = node.changed(columnar=True)
    return marked if node.internal else marked.noting(COLUMNAR_BATCHING.name)


def _keep_columns(node: Node) -> Node | None:
    if isinstance(node, ExpressionFilter) or (isinstance(node, Batch) and node.takes_columns()):
        columns = giving_columns(node.input)
    elif isinstance(node, Slicing) and node.passes_over_rows and not node.has(Trait.NOOP):
        # Rows that a shard or a skip drops are never made. A buffer is better off with rows.
        columns = giving_columns(node.input, Trait.POSITIONAL)
    else:
        return None
    return None if columns is None else node.over(columns)


COLUMNAR_BATCHING = Rule("columnar_batching", _keep_columns)


def _can_pass_batch(node: Batch) -> bool:
    if node.timeout is not None or len(node.sizes) > 1:
        return False
    if node.collate is not None and not (node.collate.stateless or node.collate.given is list):
        return False
    # Stopping between a map and its batch would save little, and keep the two from fusing.
    before = _past_buffers(node.input)
    return not isinstance(before, Calls) or _can_pass_map(before)


def _past_buffers(node: Node) -> Node:
    """A checkpoint knows nothing of prefetches and no-ops, so they must not decide a place."""
    while node.has(Trait.TRANSPARENT) and node.has(Trait.STATELESS):
        node = node.input
    return node


def _can_pass_map(node: Node) -> bool:
    return node.has(Trait.ONE_TO_ONE) and node.has(Trait.STATELESS) and not node.varies()


def _lowered(shard: Shard, only_lookups: bool) -> Node:
    above = shard.input
    if _past_buffers(above).has(Trait.LOOKUP) or (above.has(Trait.NOOP) and not only_lookups):
        moved = shard
    elif not only_lookups and _can_pass_map(above):
        moved = shard.noting(SHARD_PUSHDOWN.name)
    elif not only_lookups and isinstance(above, Batch) and _can_pass_batch(above):
        size = above.sizes[0]
        least = shard.least * size if above.drop_remainder else (shard.least - 1) * size + 1
        moved = shard.changed(block=shard.block * size, least=least, batches=shard.batches + 1)
        moved = moved.noting(SHARD_PUSHDOWN.name)
    else:
        return shard
    return above.over(_lowered(moved.over(above.input), only_lookups))


def lower_shards(plan: Node, *, only_lookups: bool = False) -> Node:
    """With `only_lookups`, a shard only goes inside a random-access source that it follows."""
    only_lookups = only_lookups or find(plan, Trait.IGNORES_ERRORS) is not None

    def lower(node: Node) -> Node | None:
        if not isinstance(node, Shard) or node.is_hint or node.has(Trait.NOOP):
            return None
        return _lowered(node, only_lookups or node.of_files)

    return rewrite(plan, lower)


# It runs before the other rules, and before the nodes get their keys: it changes which elements
# pass each stage, so a checkpoint records whether it ran.
SHARD_PUSHDOWN = Rule("shard_pushdown", whole=lower_shards)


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
    """Batches that turn out large are copied on a thread."""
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
