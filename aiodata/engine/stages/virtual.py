"""Virtual shards: a copy of the plan for each, read in turn."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

from aiodata.engine.core.context import Context
from aiodata.engine.core.resharding import Resharder, reshards
from aiodata.engine.core.snapshot import Snapshot
from aiodata.engine.core.stage import Chunk, Saver, Stage, build, runs
from aiodata.engine.stages.positions import MarksStage
from aiodata.engine.stages.turns import PlanningStage
from aiodata.errors import ShardingError
from aiodata.plan.node import Node, State, Trait
from aiodata.plan.nodes.shard import VirtualShards, for_shard
from aiodata.plan.tree import find, walk


@runs(VirtualShards)
class _VirtualShardsStage(PlanningStage):
    """A shard's state is whole in itself, so it can move to any worker.

    The next element comes from the shard that has given the fewest, so the turns go on rightly
    whichever shards a new worker gets.
    """

    node: VirtualShards

    def __init__(self, node: VirtualShards, context: Context) -> None:
        if live := find(node, Trait.LIVE | Trait.ONE_SHOT):
            raise ShardingError(
                f"each virtual shard reads its input anew, which {live.place} cannot"
            )
        saved = context.state(node).get("shards", {})
        self._saved: list[State] = [saved.get(shard, {}) for shard in node.own]
        super().__init__(node, context)
        self.given: list[int] = [state.get("given", 0) for state in self._saved]
        self._open = list(range(len(self.inputs)))
        self._last_turns: list[int] = []
        self._is_marked = isinstance(self.upstream, MarksStage)
        del self._saved

    def build_inputs(self, nodes: Sequence[Node]) -> list[Stage]:
        return list(map(self._copy, self.node.own, self._saved))

    def _copy(self, shard: int, saved: State) -> Stage:
        context = self.input_context()
        written = for_shard(context.nodes[self.node.key].input, shard)
        nodes = {node.key: node for node in walk(written) if not node.has(Trait.TRANSPARENT)}
        context = context.but(nodes={**context.nodes, **nodes})
        return build(for_shard(self.node.input, shard), context.resuming(saved.get("snapshot")))

    async def plan(self) -> None:
        fewest = min((self.given[number] for number in self._open), default=0)
        behind = [number for number in self._open if self.given[number] == fewest]
        rounds = self.want // len(behind) if behind and behind == self._open else 1
        self.planned += behind * (rounds or 1)

    async def refill(self, number: int, count: int) -> bool:
        early = self.early_inputs(self.inputs[number]) // len(self.inputs) * self._is_marked
        return await super().refill(number, max(count, early))

    def gathered(self, items: Chunk, turns: list[int]) -> Chunk:
        self._last_turns = turns
        for number, count in Counter(turns).items():
            self.given[number] += count
        return super().gathered(items, turns)

    def goes_on_without(self, number: int) -> bool:
        self._open.remove(number)
        self.planned.clear()
        return True

    def saver(self) -> Saver | None:
        if not self._is_marked:
            return None
        given, turns, inputs = list(self.given), self._last_turns, self.input_savers()

        def save(snapshot: Snapshot, unread: int) -> None:
            undone = turns[len(turns) - unread :]
            counts = Counter(undone)
            self._save(snapshot, [each - counts[n] for n, each in enumerate(given)], inputs(undone))

        return save

    def save(self, snapshot: Snapshot) -> None:
        def with_queue(number: int, inner: Snapshot) -> None:
            if queue := self.queues[number]:
                held = self._blocks[number][queue[0] :] if self.node.columnar else queue
                inner.hold(self.inputs[number], held)
            inner.add(self.inputs[number])

        if self._is_marked:
            super().save(snapshot)
        else:
            self._save(
                snapshot, self.given, [partial(with_queue, n) for n in range(len(self.given))]
            )

    def _save(
        self, snapshot: Snapshot, given: list[int], savers: Sequence[Callable[[Snapshot], None]]
    ) -> None:
        shards = {}
        for shard, count, save in zip(self.node.own, given, savers, strict=True):
            part: Any = SimpleNamespace(save=save)
            shards[shard] = {
                "given": count,
                "snapshot": snapshot.nested(part, even_if_finished=True),
            }
        snapshot.states[self.node.key] = {"shards": shards}


@reshards(VirtualShards)
def _reshard(node: VirtualShards, resharder: Resharder) -> None:
    states = resharder.states(node)
    ended = {"snapshot": {"states": {}, "waiting": {}, "ended": [node.input.key]}}
    shards = {}
    for shard in range(resharder.index, node.count, resharder.workers):
        state = states[shard % len(states)]
        shards[shard] = ended if state is None else state.get("shards", {}).get(shard, {})
    resharder.new.states[node.key] = {"shards": shards}
