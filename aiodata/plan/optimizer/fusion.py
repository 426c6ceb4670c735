"""Joining two adjacent maps or filters, which three rules do."""

from collections.abc import Callable

from aiodata.plan.node import Node, Trait
from aiodata.plan.nodes.calls import Calls, Fused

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
