"""Drops the stages that change nothing."""

from aiodata.plan.node import Node, Trait
from aiodata.plan.optimizer.rule import Rule


def _drop(node: Node) -> Node | None:
    if not node.has(Trait.NOOP):
        return None
    return node.input.changed(notes=tuple(dict.fromkeys((*node.input.notes, *node.notes))))


RULE = Rule("noop_elimination", True, _drop)
