"""Rows stay in columns from their source, through stages that only choose rows, to a batch."""

from aiodata.plan.node import Node, Trait
from aiodata.plan.nodes.batch import Batch
from aiodata.plan.nodes.shard import Slicing
from aiodata.plan.optimizer.rule import Rule
from aiodata.plan.tree import find

_NAME = "columnar_batching"


def giving_columns(node: Node, passes: Trait = Trait.PASSES_COLUMNS) -> Node | None:
    """The node, for a reader that takes blocks of columns. None if none can reach it."""
    chain = []
    while not node.has(Trait.MAKES_COLUMNS):
        if not node.has(Trait.NOOP) and not (node.has(Trait.PASSES_COLUMNS) and node.has(passes)):
            return None
        chain.append(node)
        node = node.input
    if find(node, Trait.LIVE):  # Each of these rows needs a ticket of its own.
        return None
    node = _marked(node)
    for later in reversed(chain):
        node = _marked(later.over(node))
    return node


def _marked(node: Node) -> Node:
    marked = node.changed(columnar=True)
    return marked if node.internal else marked.noting(_NAME)


def _keep_columns(node: Node) -> Node | None:
    if isinstance(node, Batch) and node.takes_columns():
        columns = giving_columns(node.input)
    elif isinstance(node, Slicing) and node.passes_over_rows and not node.has(Trait.NOOP):
        # Rows that a shard or a skip drops are never made. A buffer is better off with rows.
        columns = giving_columns(node.input, Trait.POSITIONAL)
    else:
        return None
    return None if columns is None else node.over(columns)


COLUMNAR_BATCHING = Rule(_NAME, True, _keep_columns)
