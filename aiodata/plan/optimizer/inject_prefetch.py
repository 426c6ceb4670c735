"""Adds prefetch(AUTOTUNE) when the last stage only works while it is being read."""

from aiodata.arguments import AUTOTUNE
from aiodata.plan.node import Node, Trait
from aiodata.plan.nodes.passing import Prefetch
from aiodata.plan.optimizer.rule import Rule, loses_read_ahead

_NAME = "inject_prefetch"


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
    return Prefetch(inputs=(plan,), size=AUTOTUNE, key=plan.key, origin=plan.origin, notes=(_NAME,))


RULE = Rule(_NAME, True, whole=_inject, reads_ahead=True)
