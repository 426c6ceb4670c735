"""Stages that select or number elements by position: take, skip, take_while and enumerate."""

import weakref
from collections.abc import Mapping
from typing import Any

from aiodata.engine.checkpoint.snapshot import Snapshot
from aiodata.engine.core.context import Context
from aiodata.engine.core.positions import AligningStage, CountingStage
from aiodata.engine.core.stage import LARGEST_CHUNK, Chunk, Chunks, Stage, runs
from aiodata.engine.failures import GAP
from aiodata.engine.stages.passing import PassStage
from aiodata.engine.stages.sources.numbers import RangeStage
from aiodata.plan.functions import Function
from aiodata.plan.node import INFINITE, UNKNOWN, Node, Trait, plan_node
from aiodata.plan.nodes.passing import NOOP
from aiodata.plan.nodes.slicing import Slicing
from aiodata.plan.origin import warn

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


@plan_node
class Take(Slicing):
    kind = "take"
    count: int

    def traits(self) -> Trait:
        return NOOP if self.count < 0 else self.declares

    def sliced(self, numbers: range) -> range:
        return numbers if self.count < 0 else numbers[: self.count]

    def cardinality(self) -> int:
        size = self.input.cardinality()
        if self.count == 0 or (size == INFINITE and self.count > 0):
            return self.count
        return size if self.count < 0 or size == UNKNOWN else min(size, self.count)

    def arguments(self) -> Mapping[str, Any]:
        return {"count": self.count}


class _TakeStage(CountingStage):
    node: Take

    async def generate(self) -> Chunks:
        while (left := self.node.count - self.position) > 0:
            if not (chunk := await self.pull(min(self.want, left))):
                return
            self.position += len(chunk)
            yield chunk


@plan_node
class Skip(Slicing):
    kind = "skip"
    count: int

    def traits(self) -> Trait:
        return NOOP if self.count == 0 else self.declares

    def sliced(self, numbers: range) -> range:
        return numbers[:0] if self.count < 0 else numbers[self.count :]

    def cardinality(self) -> int:
        size = self.input.cardinality()
        if self.count < 0:
            return 0
        return size if size < 0 else max(0, size - self.count)

    def arguments(self) -> Mapping[str, Any]:
        return {"count": self.count}


class _SkipStage(CountingStage):
    node: Skip

    async def generate(self) -> Chunks:
        count = self.node.count
        if isinstance(self.upstream, RangeStage) and count > self.position:
            self.upstream.position += count - self.position
            self.position = count
        while count < 0 or self.position < count:
            left = LARGEST_CHUNK if count < 0 else count - self.position
            affordable = self.run.budget.elements(self.upstream.meter.element_bytes)
            if not (chunk := await self.pull(min(left, affordable))):
                return
            self.position += len(chunk)
            self.discard(chunk)
        while chunk := await self.pull(self.want):
            yield chunk


@plan_node
class TakeWhile(Node):
    kind = "take_while"
    declares = Trait.POSITIONAL | Trait.SELECTS
    predicate: Function


@runs(TakeWhile)
class _TakeWhileStage(Stage):
    def __init__(self, node: TakeWhile, context: Context) -> None:
        super().__init__(node, context)
        self.predicate = node.predicate.call
        self.held: Chunk = []

    async def generate(self) -> Chunks:
        while chunk := await self.pull(1):  # any element may be the last that is wanted
            self.held = chunk
            element = self.value(chunk[0])
            try:
                if not await self.call(self.predicate, element):
                    return
            except Exception as error:
                await self.report(element, error)
                self.discard(chunk)
                self.held = []
            else:
                self.held = []
                yield chunk

    def state(self, snapshot: Snapshot) -> None:
        snapshot.hold_at(self.upstream.node.key, self.held)


@plan_node
class Enumerate(Node):
    kind = "enumerate"
    declares = Trait.POSITIONAL | Trait.ONE_TO_ONE | Trait.KEEPS_GAPS
    first: int

    def arguments(self) -> Mapping[str, Any]:
        return {"start": self.first}


@runs(Enumerate)
class _EnumerateStage(AligningStage):
    node: Enumerate

    async def generate(self) -> Chunks:
        while chunk := await self.pull(self.want):
            pairs: Chunk = list(enumerate(self.values(chunk), self.node.first + self.position))
            self.position += len(chunk)
            if self.context.handlers:
                pairs = [GAP if pair[1] is GAP else pair for pair in pairs]
            if chunk := self.without_gaps(self.replaced(chunk, pairs)):
                yield chunk


@runs(Take)
def _start_take(node: Take, context: Context) -> Stage:
    return PassStage(node, context) if node.count < 0 else _TakeStage(node, context)


@runs(Skip)
def _start_skip(node: Skip, context: Context) -> Stage:
    return PassStage(node, context) if node.count == 0 else _SkipStage(node, context)
