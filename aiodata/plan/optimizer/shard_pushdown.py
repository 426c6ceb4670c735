"""Moves each shard towards its source, so that a worker computes only its own elements."""

from aiodata.plan.node import Node, Trait
from aiodata.plan.nodes.batch import Batch
from aiodata.plan.nodes.calls import Calls
from aiodata.plan.nodes.shard import Shard
from aiodata.plan.optimizer.rule import Rule
from aiodata.plan.tree import find, rewrite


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
