"""The sources that count or draw: range, counter and random."""

from collections.abc import Mapping
from typing import Any, cast

from aiodata.engine.checkpoint.snapshot import Snapshot
from aiodata.engine.core.context import Context
from aiodata.engine.core.stage import Chunk, Chunks, Stage, runs
from aiodata.plan.node import INFINITE, Node, State, Trait, plan_node
from aiodata.plan.seeds import Draws, Seeded


def length(numbers: range) -> int:
    """Unlike `len`, also past 2**63."""
    return max(0, -((numbers.start - numbers.stop) // numbers.step))


@plan_node
class Range(Node):
    kind = "range"
    declares = Trait.SELF_CONTAINED
    numbers: range

    def cardinality(self) -> int:
        return length(self.numbers)

    def arguments(self) -> Mapping[str, Any]:
        step = None if self.numbers.step == 1 else self.numbers.step
        return {"start": self.numbers.start, "stop": self.numbers.stop, "step": step}


class Counter(Range):
    kind = "counter"

    def cardinality(self) -> int:
        return INFINITE

    def arguments(self) -> Mapping[str, Any]:
        return {"start": self.numbers.start, "step": self.numbers.step}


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
