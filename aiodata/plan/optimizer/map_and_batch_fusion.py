"""A map and its batch are joined: workers send back one stacked array for each chunk."""

from aiodata.plan.node import Node, Trait
from aiodata.plan.nodes.batch import Batch
from aiodata.plan.nodes.calls import Calls
from aiodata.plan.optimizer.rule import Rule


def _fuse(node: Node) -> Node | None:
    # A collate function must get the elements as they were made, not views of a shared array.
    if not isinstance(node, Batch) or node.collate is not None:
        return None
    before = node.input
    if not isinstance(before, Calls) or not before.has(Trait.ONE_TO_ONE) or before.has(Trait.NOOP):
        return None
    return node.changed(inputs=(before.changed(stacks=True),), fused_with_input=True)


RULE = Rule("map_and_batch_fusion", True, _fuse)
