"""Deals what all old workers had left out to a new set of workers.

`flat_map` may turn a prompt into four samples, which a later `batch(4)` or `group_by_window`
collects again. Such siblings are not dealt apart.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum, auto
from functools import singledispatch
from itertools import count
from typing import Any, TypeVar

from aiodata.engine.core.snapshot import Snapshot, Unfinished
from aiodata.errors import CheckpointError
from aiodata.plan.node import Node, State, Trait, past_transparent, walk
from aiodata.plan.nodes.batch import Batch
from aiodata.plan.nodes.calls import Calls, Interleave
from aiodata.plan.nodes.passing import Repeat
from aiodata.plan.nodes.shard import Even, Shard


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


_N = TypeVar("_N", bound=Node)

Passes = dict[int, State]  # snapshots by epoch or pass; a pass that is missing has not begun

_SAME_COUNT = Trait.ONE_TO_ONE | Trait.SHUFFLES

REFUSAL = "cannot resume on another number of workers"
NEEDS_VIRTUAL_SHARDS = (
    f'{REFUSAL}: with Options(checkpoint="positions") that needs auto_shard(virtual_shards=...)'
)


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
        self.new.mark_unsigned({key for each in old if each for key in each.unsigned})
        self.pooled: list[Any] = []  # what waited at the output of the node being visited
        self._turns = turns
        self._to_even: list[tuple[int, Any]] = []  # by key: what counts as one output of a stretch
        self._grouping: Grouping | None = None  # set while a later stage may group what is held
        self._bundled: set[int] = set()  # keys of nodes whose held elements are already dealt

    def visit(self, node: Node) -> None:
        node = past_transparent(node)
        key, before, grouping = node.key, self.old, self._grouping
        if any(old and key in old.rewinds for old in before):  # left from an earlier resume
            raise CheckpointError(NEEDS_VIRTUAL_SHARDS)
        if grouping is not None and not gives_siblings(node, grouping):
            self._grouping = None
        if self._grouping is not None and key not in self._bundled:
            self._deal_in_order(_plain_stretch(node, self._grouping))
        waiting = [old.waiting.get(key, ()) if old else () for old in before]
        if node.has(Trait.WORKER_SHARD):  # a shard deals these itself
            self.pooled = [element for held in waiting for element in held]
        elif _evened_by(node):
            self._to_even += [(key, element) for held in waiting for element in held]
        else:
            self.new.hold_at(key, self._share_of(node, waiting))
        if self._to_even and not node.has(_SAME_COUNT):
            self._deal_evenly(_evened_by(node))
        self.old = [None if old is None or key in old.ended else old for old in before]
        if between := _down_to_block_shard(node):
            self._deal_whole_blocks(between)
        else:
            if self._grouping is not Grouping.BY_KEY:
                self._grouping = grouping_of(node) or self._grouping
            _reshard(node, self)
        self.old, self._grouping = before, grouping

    def _deal_in_order(self, nodes: list[Node]) -> None:
        """Makes one bundle of what each worker held in these stages.

        A new worker that takes over from two old ones finishes one bundle before the other.
        """
        if not nodes:
            return
        keys, source = {node.key for node in nodes}, past_transparent(nodes[-1].input).key
        cuts = [_cut(old or Snapshot(), keys, source) for old in self.old]
        bundles = [[Unfinished(cut)] if cut["states"] or cut["waiting"] else [] for cut in cuts]
        self.new.hold_at(nodes[0].key, self._share_of(nodes[0], bundles))
        self._bundled |= keys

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
        self.deal(batch, work)
        self.old = [old if old and keys.isdisjoint(old.ended) else None for old in self.old]
        self.pooled = []
        _reshard(shard, self)

    def _deal_evenly(self, even: Even) -> None:
        """The last round is dropped or padded, as the shard's own is."""
        held, self._to_even = self._to_even, []
        rounds = -(-len(held) // self.workers) if even == "pad" else len(held) // self.workers
        for turn in range(self.index, rounds * self.workers, self.workers):
            key, element = held[turn % len(held)]
            self.new.hold_at(key, [element])

    def deal(self, node: Node, held: Sequence[Any]) -> None:
        """Shares out more elements that wait at the node's output."""
        if even := _evened_by(node):
            self._to_even = [(node.key, element) for element in held]
            self._deal_evenly(even)
        else:
            self.new.hold_at(node.key, self.share(held))

    def share(self, items: Sequence[Any]) -> list[Any]:
        return [item for item in items if next(self._turns) % self.workers == self.index]

    def share_held(self, node: Node, held: Callable[[State], Iterable[Any]]) -> list[Any]:
        """This worker's share of the work that `held` finds in each old state of the node."""
        return self._share_of(node, [held(state) if state else () for state in self.states(node)])

    def _share_of(self, node: Node, by_worker: Sequence[Iterable[Any]]) -> list[Any]:
        if node.key in self._bundled:
            return []
        dealt = self.share([item for held in by_worker for item in held])
        if self._grouping is None:
            return dealt
        # All that one old worker held goes to the same new one.
        return [item for held in by_worker[self.index :: self.workers] for item in held]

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
            if key in old.rewinds:
                self.new.rewind(key, old.rewinds[key])

    def passes(self, plan_of: Callable[[int], Node], old: Sequence[tuple[float, Passes]]) -> Passes:
        """Deals every pass that some old worker has begun, given each one's current pass."""
        begun = [number for _, passes in old for number in passes]
        first = int(min(current for current, _ in old))
        dealt = {}
        for number in range(first, max(begun, default=first) + 1):
            snapshots = [None if at > number else Snapshot(own.get(number)) for at, own in old]
            resharder = Resharder(snapshots, self.workers, self.index, self._turns)
            resharder._grouping = self._grouping
            resharder.visit(plan_of(number))
            dealt[number] = resharder.new.plain
        return dealt


def reshard_inputs(node: Node, resharder: Resharder) -> None:
    """For a node without a state of its own: only what waits at its inputs is shared out."""
    if node.has(Trait.POSITIONAL) or not node.inputs:
        reason = "depends on each worker's own positions" if node.inputs else "is not sharded"
        raise CheckpointError(
            f"{REFUSAL}: {node.place} {reason}. "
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


def _evened_by(node: Node) -> Even:
    """The `even` of the shard that gives this node equal counts on all workers."""
    while node.has(_SAME_COUNT) or isinstance(node, Batch | Repeat):
        node = node.input
    is_ranks = node.has(Trait.WORKER_SHARD) or node.worker_shares()
    return getattr(node, "even", None) if is_ranks else None


def _plain_stretch(node: Node, grouping: Grouping) -> list[Node]:
    """The maps, filters and expanding stages from `node` up that give siblings."""
    nodes = []
    while (isinstance(node, Calls) or node.has(Trait.EXPANDS)) and gives_siblings(node, grouping):
        nodes.append(node)
        node = past_transparent(node.input)
    return nodes


def _cut(old: Snapshot, keys: set[int], source: int) -> State:
    """The snapshot of the nodes with these keys alone, as if their source had ended."""
    cut = old.part(keys)
    cut.ended.append(source)
    return cut.plain


def _down_to_block_shard(node: Node) -> list[Node]:
    """The nodes from `node` to a worker's shard, if it is the first batch that the shard passed."""
    nodes: list[Node] = []
    while (len(node.inputs) == 1 or node.has(Trait.LOOKUP)) and not node.has(Trait.POSITIONAL):
        nodes.append(node)
        node = node.input
    batches = [each for each in nodes if not each.has(Trait.ONE_TO_ONE)]
    passed = node.batches if isinstance(node, Shard) and node.automatic else 0
    return [*nodes, node] if 0 < passed == len(batches) and batches[0] is nodes[0] else []


def reshard_epochs(
    plan_of: Callable[[int], Node], old: Sequence[tuple[float, Passes]], workers: int, index: int
) -> Passes:
    return Resharder((), workers, index, count()).passes(plan_of, old)
