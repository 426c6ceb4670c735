"""Warns of a train/test split whose members change with the epoch."""

import weakref

from aiodata.log import warn
from aiodata.plan.node import Node, Trait

_warned_of_leakage: weakref.WeakSet[Node] = weakref.WeakSet()


def warn_of_leakage(node: Node, call: str) -> None:
    while node.has(Trait.LOOKUP) and not node.has(Trait.PER_EPOCH):
        node = node.input
    reshuffles = node.has(Trait.PER_EPOCH) and node.has(Trait.SHUFFLES | Trait.LOOKUP)
    if reshuffles and node not in _warned_of_leakage:
        _warned_of_leakage.add(node)
        warn(
            f"{call} straight after a reshuffle picks other elements in each epoch, so a "
            "train/test split made this way will leak. Use split(), or "
            "reshuffle_each_iteration=False"
        )
