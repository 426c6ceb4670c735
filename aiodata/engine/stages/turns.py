"""Stages whose every output is the next element of one input: choose, sample and virtual shards."""

from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from aiodata import arguments
from aiodata.elements.columns import joined, taken
from aiodata.engine.core.context import Context
from aiodata.engine.core.resharding import Resharder, reshards
from aiodata.engine.core.snapshot import Snapshot
from aiodata.engine.core.stage import Chunk, Chunks, Saver, Stage, build, runs
from aiodata.engine.stages.joins import JoiningStage
from aiodata.engine.stages.positions import MarksStage
from aiodata.engine.tasks.channel import pop_many
from aiodata.errors import ShardingError
from aiodata.migrations.checkpoints import unused_draws
from aiodata.plan.node import UNKNOWN, Node, State, Trait, find, total_cardinality, walk
from aiodata.plan.nodes.shard import VirtualShards, for_shard
from aiodata.plan.seeds import Draws, Seeded


class TurnTakingStage(JoiningStage):
    """Reads a chunk of each input into a queue, from which a subclass takes single items.

    Where blocks of columns pass, the queues have places in `_blocks` and not rows.
    """

    def setup(self, node: Any, saved: State) -> None:
        self.queues: list[deque[Any]] = [deque() for _ in self.inputs]
        self._savers: list[Saver] = []
        self._blocks: dict[int, Sequence[Any]] = {}
        # What is read and then not needed might be lost, and failures would come out of turn.
        stream = find(node, Trait.ONE_SHOT | Trait.LIVE | Trait.PACED)
        self._singly = self.context.handlers or stream

    async def refill(self, number: int, count: int) -> bool:
        """Reads up to `count` elements into an empty queue. False at the input's end."""
        stage = self.inputs[number]
        if count > 1 and not (self._singly or stage.meter.foreign_type):
            affordable = self.run.budget.elements(stage.meter.element_bytes) // len(self.inputs)
            chunk = await self.pull(min(count, affordable or 1), stage)
        else:
            chunk = await self.pull(1, stage)
        if self._savers:
            self._savers[number] = _saver_of(stage)
        if self.node.columnar:
            self._blocks[number] = chunk
        self.queues[number] += range(len(chunk)) if self.node.columnar else chunk
        return bool(chunk)

    def gathered(self, items: Chunk, turns: list[int]) -> Chunk:
        """The outputs for the items that were taken, and the queues that each came from."""
        if not self.node.columnar:
            return items
        numbers, places = np.array(turns), np.array(items)
        order = numbers.argsort(kind="stable")
        spans = zip(*np.unique(numbers, return_index=True, return_counts=True), strict=True)
        parts = [self._blocks[n][places[at] : places[at] + count] for n, at, count in spans]
        return cast("Chunk", taken(joined(parts), order.argsort()))

    def input_savers(self) -> Callable[[list[int]], list[Callable[[Snapshot], None]]]:
        """For inputs that are `Marks`: given some last turns, saves each as it was before them."""
        self._savers = self._savers or list(map(_saver_of, self.inputs))
        savers, queued = self._savers.copy(), list(map(len, self.queues))

        def before(turns: list[int]) -> list[Callable[[Snapshot], None]]:
            undone = Counter(turns)
            return [partial(save, unread=queued[n] + undone[n]) for n, save in enumerate(savers)]

        return before

    def hold_queues(self, snapshot: Snapshot) -> None:
        for number, queue in enumerate(self.queues):
            if queue:
                held = self._blocks[number][queue[0] :] if self.node.columnar else queue
                snapshot.hold_at(self.inputs[number].node.key, held)


def _saver_of(stage: Stage) -> Saver:
    return cast("Saver", stage.saver())


class PlanningStage(TurnTakingStage):
    """Knows its next turns beforehand, and so how many elements it needs of each input."""

    def setup(self, node: Any, saved: State) -> None:
        super().setup(node, saved)
        self.planned: deque[int] = deque()

    async def plan(self) -> None:
        """Adds turns, unless the stream ends."""
        raise NotImplementedError

    def goes_on_without(self, number: int) -> bool:
        """Called when the input whose turn it was has ended."""
        raise NotImplementedError

    async def generate(self) -> Chunks:
        planned, queues = self.planned, self.queues
        while True:
            if not planned:
                await self.plan()
            items: Chunk = []
            turns, want = [], self.want
            while planned and len(items) < want and (queue := queues[planned[0]]):
                items.append(queue.popleft())
                turns.append(planned.popleft())
            if items:
                yield self.gathered(items, turns)
            elif not planned:
                return
            else:
                has_more = await self.refill(planned[0], min(planned.count(planned[0]), want))
                if not has_more and not self.goes_on_without(planned.popleft()):
                    return


class Choose(Node):
    """The last input gives the choices."""

    kind = "choose_from_datasets"
    declares = Trait.POSITIONAL
    stop_on_empty: bool

    def arguments(self) -> Mapping[str, Any]:
        return {"datasets": len(self.inputs) - 1, "stop_on_empty_dataset": self.stop_on_empty}


@runs(Choose)
class _ChooseStage(PlanningStage):
    node: Choose
    in_step = True

    def setup(self, node: Choose, saved: State) -> None:
        super().setup(node, saved)
        self.exhausted: set[int] = set(saved.get("exhausted", ()))
        self._datasets = len(node.inputs) - 1
        self._choices = self.queues[self._datasets]  # of which the first are planned

    async def plan(self) -> None:
        if not self._choices and len(self.exhausted) < self._datasets:
            await self.refill(self._datasets, self.want)
        try:
            self.planned += map(self._checked, self.values(list(self._choices)))
        except (TypeError, ValueError):
            if not self.planned:
                raise

    def _checked(self, choice: Any) -> int:
        number = choice if type(choice) is int else arguments.integer("a choice", choice, 0)
        if not 0 <= number < self._datasets:
            arguments.integer("a choice", number, 0)
            raise ValueError(f"a choice must be below {self._datasets}, got {number}")
        return number

    def gathered(self, items: Chunk, turns: list[int]) -> Chunk:
        choices = pop_many(self._choices, len(items))
        return self.combined(self.values(items), zip(items, choices, strict=True))

    def goes_on_without(self, number: int) -> bool:
        choice = self._choices.popleft()
        if self.node.stop_on_empty:
            return False
        self.exhausted.add(number)
        self.discard([choice])
        return len(self.exhausted) < self._datasets

    def state(self, snapshot: Snapshot) -> State:
        snapshot.check(self.inputs[-1])
        self.hold_queues(snapshot)
        return {"exhausted": sorted(self.exhausted)}


class Sample(Seeded):
    kind = "sample_from_datasets"
    declares = Trait.PASSES_COLUMNS
    weights: tuple[float, ...]
    stop_on_empty: bool

    def traits(self) -> Trait:
        return super().traits() | (Trait.POSITIONAL if self.stop_on_empty else Trait.NONE)

    def cardinality(self) -> int:
        return UNKNOWN if self.stop_on_empty else total_cardinality(self.inputs)

    def arguments(self) -> Mapping[str, Any]:
        return {
            "weights": self.weights,
            "seed": self.seed,
            "stop_on_empty_dataset": self.stop_on_empty,
        }


@runs(Sample)
class _SampleStage(PlanningStage):
    node: Sample

    def setup(self, node: Sample, saved: State) -> None:
        super().setup(node, saved)
        self.draws = Draws(node, self.context)
        self.draws.count -= unused_draws(saved)
        self.open: list[int] = list(saved.get("open", range(len(node.inputs))))
        self._bounds: list[float] = []

    async def plan(self) -> None:
        if inputs := self.open:
            bounds = self._bounds = self._bounds or [
                *accumulate(self.node.weights[number] for number in inputs)
            ]
            total, last = bounds[-1], len(bounds) - 1
            self.planned += [
                inputs[bisect_right(bounds, (draw >> 11) / 2**53 * total, 0, last)]
                for draw in self.draws.take(self.want)
            ]

    def goes_on_without(self, number: int) -> bool:
        if self.node.stop_on_empty and not self.inputs[number].cut_short:
            return False
        self.draws.count -= len(self.planned)
        self.planned.clear()
        self.open.remove(number)
        self._bounds = []
        return True

    def state(self, snapshot: Snapshot) -> State:
        self.hold_queues(snapshot)
        draws = self.draws.count - len(self.planned)
        return {"seed": self.draws.words, "draws": draws, "open": list(self.open)}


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
