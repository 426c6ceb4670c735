"""Rows stay in columns from their source, through stages that only choose rows, to a batch."""

from aiodata.plan.node import Node, Trait
from aiodata.plan.nodes.batch import Batch
from aiodata.plan.nodes.operator import ExpressionFilter
from aiodata.plan.nodes.shard import Slicing
from aiodata.plan.optimizer.rule import Rule
from aiodata.plan.tree import find


def giving_columns(node: Node, passes: Trait = Trait.PASSES_COLUMNS) -> Node | None:
    """The node, for a reader that takes blocks of columns. None if none can reach it."""
    # The rows of a live source each need a ticket of their own.
    return None if find(node, Trait.LIVE) else _giving_columns(node, passes)


def _giving_columns(node: Node, passes: Trait) -> Node | None:
    if node.has(Trait.MAKES_COLUMNS):
        return _marked(node)
    if not node.has(Trait.NOOP) and not (node.has(Trait.PASSES_COLUMNS) and node.has(passes)):
        return None
    inputs = [*filter(None, (_giving_columns(each, passes) for each in node.inputs))]
    # Blocks of different kinds could not be joined, and would give a writer other types than rows.
    makers = {each and each.title for each in (find(each, Trait.MAKES_COLUMNS) for each in inputs)}
    are_alike = len(inputs) == len(node.inputs) and len(makers) == 1
    return _marked(node.over(*inputs)) if are_alike else None


def _marked(node: Node) -> Node:
    marked = node.changed(columnar=True)
    return marked if node.internal else marked.noting(COLUMNAR_BATCHING.name)


def _keep_columns(node: Node) -> Node | None:
    if isinstance(node, ExpressionFilter) or (isinstance(node, Batch) and node.takes_columns()):
        columns = giving_columns(node.input)
    elif isinstance(node, Slicing) and node.passes_over_rows and not node.has(Trait.NOOP):
        # Rows that a shard or a skip drops are never made. A buffer is better off with rows.
        columns = giving_columns(node.input, Trait.POSITIONAL)
    else:
        return None
    return None if columns is None else node.over(columns)


COLUMNAR_BATCHING = Rule("columnar_batching", _keep_columns)
