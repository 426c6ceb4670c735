"""Refuses a train/test split whose members change with the epoch."""

import weakref
from collections.abc import Hashable

from aiodata.plan.node import Node, Trait
from aiodata.plan.nodes.passing import Repeat
from aiodata.plan.nodes.shard import Slicing
from aiodata.plan.text import signature

_cuts: weakref.WeakKeyDictionary[Node, set[Hashable]] = weakref.WeakKeyDictionary()


def reshuffles(node: Node) -> bool:
    return node.has(Trait.PER_EPOCH) and node.has(Trait.SHUFFLES | Trait.LOOKUP)


def check_cut(node: Node, call: str, count: int, between: tuple[str, ...] = ()) -> None:
    """For `take` and `skip`. Either is sound alone, but not the two at one place."""
    if reshuffles(node):
        if ("skip" if call == "take" else "take", count, between) in _cuts.setdefault(node, set()):
            raise ValueError(
                f"take({count}) and skip({count}) after {node.place} pick other elements in each "
                "epoch, so held-out ones would be trained on. Use split(), or pass "
                "reshuffle_each_iteration=False"
            )
        _cuts[node].add((call, count, between))
    elif not isinstance(node, Repeat) and not node.has(Trait.UNTRACKABLE):  # a cache has one order
        between += (signature(node),) if isinstance(node, Slicing) else ()
        for each in node.inputs:
            check_cut(each, call, count, between)
