"""Deals what all old workers had left out to a new set of workers."""

from collections.abc import Callable, Iterator, Sequence
from functools import singledispatch
from itertools import count
from typing import Any, TypeVar

from aiodata.engine.checkpoint.snapshot import Snapshot, Unfinished
from aiodata.errors import CheckpointError
from aiodata.plan.node import Node, State, Trait
from aiodata.plan.tree import walk

_N = TypeVar("_N", bound=Node)

Passes = dict[int, State]  # snapshots by epoch or pass; a pass that is missing has not begun


class Resharder:
    """Walks the plan from the consumer up to the workers' shards, for one pass.

    `old` has each old worker's snapshot, or None where it is past this point for good. Every new
    worker makes the same walk with the same turns, and keeps what falls to its own index.
    """

    def __init__(
        self, old: Sequence[Snapshot | None], workers: int, index: int, turns: Iterator[int]
    ) -> None:
        self.old = old
        self.workers = workers
        self.index = index
        self.new = Snapshot()
        self.pooled: list[Any] = []  # what waited at the output of the node being visited
        self._turns = turns

    def visit(self, node: Node) -> None:
        while node.has(Trait.TRANSPARENT):
            node = node.input
        key, before = node.key, self.old
        self.pooled = [x for old in before if old for x in old.waiting.get(key, ())]
        if not node.has(Trait.WORKER_SHARD):  # a shard deals these itself
            self.new.hold_at(key, self.share(self.pooled))
        self.old = [None if old is None or key in old.ended else old for old in before]
        if between := _down_to_block_shard(node):
            self._deal_whole_blocks(between)
        else:
            _reshard(node, self)
        self.old = before

    def _deal_whole_blocks(self, nodes: list[Node]) -> None:
        """Keeps together what a worker held between a batch and the shard that was moved above it.

        Dealt one by one it would make other batches, and more remainders to drop.
        """
        batch, shard = nodes[0], nodes[-1]
        keys = {node.key for node in nodes[1:]}
        work = []
        for old in filter(None, self.old):
            if waiting := {key: held for key, held in old.waiting.items() if key in keys}:
                work.append(Unfinished({"states": {}, "waiting": waiting, "ended": [shard.key]}))
        self.new.hold_at(batch.key, self.share(work))
        self.old = [old if old and keys.isdisjoint(old.ended) else None for old in self.old]
        self.pooled = []
        _reshard(shard, self)

    def share(self, items: Sequence[Any]) -> list[Any]:
        return [item for item in items if next(self._turns) % self.workers == self.index]

    def states(self, node: Node) -> list[State | None]:
        """Each old worker's own state of the node: empty if not begun, None if ended."""
        return [None if old is None else old.states.get(node.key, {}) for old in self.old]

    def adopt(self, plan: Node, old: Snapshot) -> None:
        """Takes over one old worker's state of a part that is the same on all workers."""
        for key in {node.key for node in walk(plan)}:
            if key in old.states:
                self.new.states[key] = old.states[key]
            self.new.hold_at(key, old.waiting.get(key, ()))
            if key in old.ended:
                self.new.ended.append(key)

    def passes(self, plan_of: Callable[[int], Node], old: Sequence[tuple[float, Passes]]) -> Passes:
        """Deals every pass that some old worker has begun, given each one's current pass."""
        begun = [number for _, passes in old for number in passes]
        first = int(min(current for current, _ in old))
        dealt = {}
        for number in range(first, max(begun, default=first) + 1):
            snapshots = [None if at > number else Snapshot(own.get(number)) for at, own in old]
            resharder = Resharder(snapshots, self.workers, self.index, self._turns)
            resharder.visit(plan_of(number))
            dealt[number] = resharder.new.plain
        return dealt


def reshard_inputs(node: Node, resharder: Resharder) -> None:
    """For a node without a state of its own: only what waits at its inputs is shared out."""
    if node.has(Trait.POSITIONAL) or not node.inputs:
        reason = "depends on each worker's own positions" if node.inputs else "is not sharded"
        raise CheckpointError(
            f"cannot resume on another number of workers: {node.place} {reason}. "
            "Put it before auto_shard, with the AUTO or DATA policy, or keep the worker count"
        )
    for each in node.inputs:
        resharder.visit(each)


_reshard = singledispatch(reshard_inputs)


def reshards(
    kind: type[_N],
) -> Callable[[Callable[[_N, Resharder], None]], Callable[[_N, Resharder], None]]:
    """Registers the function that writes a new worker's share of all old workers' states."""
    return _reshard.register(kind)


def _down_to_block_shard(node: Node) -> list[Node]:
    """The nodes from `node` to a worker's shard, if it is the first batch that the shard passed."""
    nodes: list[Node] = []
    while len(node.inputs) == 1 and not node.has(Trait.POSITIONAL):
        nodes.append(node)
        node = node.input
    batches = [each for each in nodes if not each.has(Trait.ONE_TO_ONE)]
    passed = getattr(node, "batches", 0) if node.has(Trait.WORKER_SHARD) else 0
    return [*nodes, node] if 0 < passed == len(batches) and batches[0] is nodes[0] else []


def reshard_epochs(
    plan_of: Callable[[int], Node], old: Sequence[tuple[float, Passes]], workers: int, index: int
) -> tuple[Passes, bool]:
    """Also says whether anything was dealt that the workers' shards do not deal themselves."""
    turns = count()
    dealt = Resharder((), workers, index, turns).passes(plan_of, old)
    return dealt, next(turns) > 0
