"""A shuffle and its repeat become one stage that fills the next epoch while this one drains."""

from aiodata.plan.node import Node, Trait
from aiodata.plan.nodes.repeat import Repeat
from aiodata.plan.optimizer.rule import Rule
from aiodata.plan.tree import find


def _fuse(node: Node) -> Node | None:
    if not isinstance(node, Repeat) or node.count in (0, 1) or not node.input.has(Trait.SHUFFLES):
        return None
    return None if find(node, Trait.LIVE) else node.changed(fused_with_input=True)


RULE = Rule("shuffle_and_repeat_fusion", True, _fuse, reads_ahead=True)
