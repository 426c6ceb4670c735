"""sample_from_datasets: draws the next input at random, by weight."""

from bisect import bisect_right
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

from aiodata.engine.checkpoint.snapshot import Snapshot
from aiodata.engine.core.context import Context
from aiodata.engine.core.stage import Chunks, runs
from aiodata.engine.stages.joins.joining import JoiningStage
from aiodata.plan.node import UNKNOWN, State, Trait, plan_node, total_cardinality
from aiodata.plan.seeds import Draws, Seeded


@plan_node
class Sample(Seeded):
    kind = "sample_from_datasets"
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
class _SampleStage(JoiningStage):
    node: Sample

    def __init__(self, node: Sample, context: Context) -> None:
        super().__init__(node, context)
        state = context.state(node)
        self.draws = Draws(node, context)
        self.open: list[int] = list(state.get("open", range(len(node.inputs))))
        self.choice: int | None = state.get("choice")

    async def generate(self) -> Chunks:
        while self.open:
            bounds = list(accumulate(self.node.weights[number] for number in self.open))
            while True:
                if self.choice is None:
                    place = bisect_right(bounds, self.draws.uniform() * bounds[-1])
                    self.choice = self.open[min(place, len(bounds) - 1)]
                chunk = await self.pull(1, self.inputs[self.choice])
                choice, self.choice = self.choice, None
                if not chunk:
                    break
                yield chunk
            if self.node.stop_on_empty and not self.run.draining:
                return
            self.open.remove(choice)

    def state(self, snapshot: Snapshot) -> State:
        return {**self.draws.state(), "open": list(self.open), "choice": self.choice}
