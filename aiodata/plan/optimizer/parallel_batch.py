"""Batches that turn out large are copied on a thread, off the loop."""

from aiodata.plan.node import Node
from aiodata.plan.nodes.batch import Batch
from aiodata.plan.optimizer.rule import Rule


def _mark(node: Node) -> Node | None:
    return node.changed(off_loop=True) if isinstance(node, Batch) and not node.collate else None


RULE = Rule("parallel_batch", True, _mark)
