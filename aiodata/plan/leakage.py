"""Refuses a train/test split whose members change with the epoch."""

import weakref

from aiodata.plan.node import Node, Trait
from aiodata.plan.nodes.repeat import Repeat

_cuts: weakref.WeakKeyDictionary[Node, set[tuple[str, int]]] = weakref.WeakKeyDictionary()


def reshuffles(node: Node) -> bool:
    return node.has(Trait.PER_EPOCH) and node.has(Trait.SHUFFLES | Trait.LOOKUP)


def check_cut(node: Node, call: str, count: int) -> None:
    """For `take` and `skip`. Either is sound alone, but not the two at one place."""
    if reshuffles(node):
        if ("skip" if call == "take" else "take", count) in _cuts.setdefault(node, set()):
            raise ValueError(
                f"take({count}) and skip({count}) after {node.place} pick other elements in each "
                "epoch, so held-out ones would be trained on. Use split(), or pass "
                "reshuffle_each_iteration=False"
            )
        _cuts[node].add((call, count))
    elif not isinstance(node, Repeat) and not node.has(Trait.UNTRACKABLE):  # a cache has one order
        for each in node.inputs:
            check_cut(each, call, count)
