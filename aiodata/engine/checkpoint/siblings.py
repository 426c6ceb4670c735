"""Finds where elements made from one input wait to be grouped, so that they are not dealt apart.

`flat_map` may turn a prompt into four samples, which a later `batch(4)` or `group_by_window`
collects again. A checkpoint finds them spread over the stages in between.
"""

from enum import Enum, auto

from aiodata.plan.node import Node, Trait
from aiodata.plan.nodes.batch import Batch
from aiodata.plan.nodes.interleave import Interleave


class Grouping(Enum):
    """How a later stage finds the elements that belong together."""

    BY_KEY = auto()
    BY_ORDER = auto()


def grouping_of(node: Node) -> Grouping | None:
    if node.has(Trait.GROUPS_BY_KEY):
        return Grouping.BY_KEY
    return Grouping.BY_ORDER if isinstance(node, Batch) else None


def gives_siblings(node: Node, grouping: Grouping) -> bool:
    """Whether several outputs may come from one element of the worker's shard, and be grouped."""
    if node.has(Trait.WORKER_SHARD):
        return False
    if grouping is Grouping.BY_ORDER and _parts_neighbours(node):
        return False
    if node.has(Trait.EXPANDS) or (grouping is Grouping.BY_KEY and node.has(Trait.READS_FILES)):
        return True
    return any(gives_siblings(each, grouping) for each in node.inputs)


def _parts_neighbours(node: Node) -> bool:
    takes_turns = isinstance(node, Interleave) and node.cycle_length > 1 == node.block_length
    return takes_turns or node.has(Trait.SHUFFLES)
