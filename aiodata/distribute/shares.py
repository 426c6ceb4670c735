"""Which part of a pipeline each actor runs, and how a lost part can be had again."""

from aiodata.errors import ShardingError
from aiodata.plan.node import UNKNOWN, Node, Trait
from aiodata.plan.nodes.numbers import Range
from aiodata.plan.seeds import Seeded
from aiodata.plan.sharding.policies import AutoShard
from aiodata.plan.sharding.requests import after_requests, requests, unsharded_inputs, with_requests
from aiodata.plan.tree import walk


def with_request(plan: Node) -> Node:
    """The plan with an auto_shard on every path, for `share_of` to divide further."""
    if not requests(plan):
        return AutoShard(inputs=(plan,), workers=1, index=0)
    _check_divisible(plan)
    return plan


def _check_divisible(plan: Node) -> None:
    for node in after_requests(plan):
        if node.has(Trait.POSITIONAL):
            raise ShardingError(
                f"{node.place} comes after auto_shard, so it would apply to each actor's own "
                "elements. Put it before auto_shard, or after distribute"
            )
        for branch in unsharded_inputs(node):
            source = next(each for each in walk(branch) if not each.inputs)
            raise ShardingError(
                f"every actor would give all of {source.place}, as only other branches have an "
                "auto_shard. Give it one too, or leave them all out"
            )


def share_of(plan: Node, count: int, index: int) -> Node:
    """The plan of one of `count` actors. Taking turns, they give what `plan` gives."""

    def divide(node: AutoShard) -> AutoShard:
        return node.changed(
            workers=node.workers * count,
            index=index * node.workers + node.index,
            even=node.even if node.workers > 1 else None,  # it evens out trainers, not actors
        )

    return with_requests(plan, divide)


def why_no_checkpoint(plan: Node) -> str | None:
    for node in walk(plan):
        if reason := node.cannot_resume():
            return f"{node.place} has no checkpoint: {reason}"
    return None


def is_replayable(placed: Node) -> bool:
    """Whether a second run from one checkpoint puts the same inputs in the same places.

    That holds, whatever the user's functions do, if no stage goes by time or by values.
    """
    return not why_no_checkpoint(placed) and all(map(_keeps_places, walk(placed)))


def _keeps_places(node: Node) -> bool:
    if node.has(Trait.IGNORES_ERRORS):
        return False
    if node.varies() and not isinstance(node, Seeded):  # a checkpoint has the drawn seed
        return False
    if not node.inputs or node.has(Trait.READS_FILES):
        return True
    # A stage that can count its outputs beforehand does not look at its inputs to choose them.
    countable = Range(numbers=range(1024))
    return node.over(*(countable for _ in node.inputs)).cardinality() != UNKNOWN
