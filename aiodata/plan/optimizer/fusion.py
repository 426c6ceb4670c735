"""The rules that make one stage of several."""

from collections.abc import Callable

from aiodata.plan.node import Node, Trait
from aiodata.plan.nodes.batch import Batch
from aiodata.plan.nodes.calls import Calls, Fused
from aiodata.plan.nodes.passing import Repeat
from aiodata.plan.optimizer.rule import Rule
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
