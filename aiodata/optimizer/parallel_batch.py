"""Batches that turn out large are copied on a thread, off the loop."""

from aiodata.optimizer.rule import Rule
from aiodata.plan.node import Node
from aiodata.stages.batch import Batch


def _mark(node: Node) -> Node | None:
    return node.changed(off_loop=True) if isinstance(node, Batch) and not node.collate else None


RULE = Rule("parallel_batch", True, _mark)
