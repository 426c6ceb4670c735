"""Stages whose every output is the next element of one of their inputs: choose and sample."""

from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, cast

import numpy as np

from aiodata import arguments
from aiodata.elements.columns.block import joined, taken
from aiodata.engine.core.context import Context
from aiodata.engine.core.snapshot import Snapshot
from aiodata.engine.core.stage import Chunk, Chunks, Saver, Stage, runs
from aiodata.engine.stages.joins import JoiningStage
from aiodata.engine.tasks.channel import pop_many
from aiodata.migrations.checkpoints import unused_draws
from aiodata.plan.node import UNKNOWN, Node, State, Trait, plan_node, total_cardinality
from aiodata.plan.seeds import Draws, Seeded
from aiodata.plan.tree import find


class TurnTakingStage(JoiningStage):
    """Reads a chunk of each input into a queue, from which a subclass takes single items.

    Where blocks of columns pass, the queues have places in `_blocks` and not rows.
    """

    def __init__(self, node: Node, context: Context) -> None:
        super().__init__(node, context)
        self.queues: list[deque[Any]] = [deque() for _ in self.inputs]
        self._savers: list[Saver] = []
        self._blocks: dict[int, Sequence[Any]] = {}
        # What is read and then not needed might be lost, and failures would come out of turn.
        self._singly = context.handlers or find(node, Trait.ONE_SHOT | Trait.LIVE | Trait.PACED)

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

    def __init__(self, node: Node, context: Context) -> None:
        super().__init__(node, context)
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


@plan_node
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

    def __init__(self, node: Choose, context: Context) -> None:
        super().__init__(node, context)
        self.exhausted: set[int] = set(context.state(node).get("exhausted", ()))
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


@plan_node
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

    def __init__(self, node: Sample, context: Context) -> None:
        super().__init__(node, context)
        state = context.state(node)
        self.draws = Draws(node, context)
        self.draws.count -= unused_draws(state)
        self.open: list[int] = list(state.get("open", range(len(node.inputs))))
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
