"""The sources that count or draw: range, counter and random."""

from typing import cast

from aiodata.engine.checkpoint.snapshot import Snapshot
from aiodata.engine.core.context import Context
from aiodata.engine.core.stage import Chunk, Chunks, Stage, runs
from aiodata.plan.node import INFINITE, State
from aiodata.plan.nodes.numbers import Range
from aiodata.plan.seeds import Draws, Seeded


@runs(Range)
class RangeStage(Stage):
    def __init__(self, node: Range, context: Context) -> None:
        super().__init__(node, context)
        self.numbers = node.numbers
        self.position: int = context.state(node).get("position", 0)
        self._as_ranges = False

    def give_ranges(self) -> bool:
        self._as_ranges = True
        self.largest_chunk = 2**62
        return True

    async def generate(self) -> Chunks:
        while not self.drained and (
            part := self.numbers[self.position : self.position + self.want]
        ):
            self.position += len(part)
            yield cast("Chunk", part) if self._as_ranges else list(part)

    def state(self, snapshot: Snapshot) -> State:
        return {"position": self.position}


class Random(Seeded):
    kind = "random"

    def cardinality(self) -> int:
        return INFINITE


@runs(Random)
class _RandomStage(Stage):
    def __init__(self, node: Random, context: Context) -> None:
        super().__init__(node, context)
        self.draws = Draws(node, context)

    async def generate(self) -> Chunks:
        while not self.drained:
            yield [number >> 32 for number in self.draws.take(self.want)]

    def state(self, snapshot: Snapshot) -> State:
        return self.draws.state()
