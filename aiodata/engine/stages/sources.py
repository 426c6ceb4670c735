"""The sources that count or draw, and the choice of a source for a value to iterate."""

from collections import deque
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
    Set,
    ValuesView,
)
from contextlib import suppress
from typing import Any, cast

import numpy as np

from aiodata.elements.keys import ascending
from aiodata.elements.stacking import leading_length
from aiodata.engine.core.snapshot import Snapshot
from aiodata.engine.core.stage import Chunk, Chunks, Stage, runs
from aiodata.engine.stages.lookup import Copies, Indexed, Items, Slices, items
from aiodata.engine.stages.streams import Iterated, OneShot
from aiodata.plan.node import INFINITE, Node, State
from aiodata.plan.nodes.batch import Batch
from aiodata.plan.random_access import Range, positions
from aiodata.plan.seeds import Draws, Seeded

_SHORT = 128


@runs(Range)
class RangeStage(Stage):
    _as_ranges = False

    def setup(self, node: Range, saved: State) -> None:
        self.numbers = node.numbers
        self.position: int = saved.get("position", 0)

    def give_ranges(self) -> bool:
        self._as_ranges = True
        self.largest_chunk = 2**62
        return True

    async def generate(self) -> Chunks:
        while part := self.numbers[self.position : self.position + self.want]:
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
    def setup(self, node: Random, saved: State) -> None:
        self.draws = Draws(node, self.context)

    async def generate(self) -> Chunks:
        while True:
            yield [number >> 32 for number in self.draws.take(self.want)]

    def state(self, snapshot: Snapshot) -> State:
        return self.draws.state()


def slices_of(tensors: Any, name: str | None) -> Node:
    return Slices(inputs=positions(leading_length(tensors)), data=tensors, name=name)


def sequence(data: Any, name: str | None) -> Node:
    if not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise TypeError(f"seq must have __len__ and __getitem__, got {data!r}")
    if isinstance(data, range):
        return Range(numbers=data, name=name)
    if type(data) is np.ndarray:
        return slices_of(data, name)
    return items(data, Items if type(data) in (list, tuple) else Indexed, name)


def all_at_once(plan: Node) -> Chunk | None:
    """The elements of a short list or range, perhaps in batches. None for any other plan.

    Windows, groups and passes are mostly that, and their stages would cost five times as much.
    """
    if type(plan) is Batch and plan.collate is None and plan.timeout is None:
        if (rows := all_at_once(plan.input)) is None:
            return None
        (size,) = plan.sizes
        starts = range(0, len(rows) - (size - 1 if plan.drop_remainder else 0), size)
        with suppress(Exception):  # its stage reports that
            return [plan.stacked(rows[start : start + size]) for start in starts]
    elif type(plan) is Range:
        return None if plan.numbers[_SHORT:] else list(plan.numbers)
    elif isinstance(plan, Items) and type(plan) in (Items, Copies) and type(plan.input) is Range:
        return None if plan.input.numbers[_SHORT:] else plan.getter()(plan.input.numbers)
    return None


def listed(container: Iterable[Any]) -> list[Any]:
    """A set's own order differs between processes."""
    return ascending(container) if isinstance(container, set | frozenset) else list(container)


def iterable(data: Any, name: str | None) -> Node:
    if isinstance(data, Iterator | AsyncIterator):
        return OneShot(make=lambda: data, name=name)
    if isinstance(data, deque | Mapping | Set | ValuesView):
        return sequence(listed(data), name)
    if isinstance(data, Sequence | np.ndarray):
        return sequence(data, name)
    if isinstance(data, Iterable | AsyncIterable):
        return Iterated(make=lambda: data, name=name)
    hint = "; for a function, use from_generator" if callable(data) else ""
    raise TypeError(f"from_iterable needs a sync or async iterable, got {data!r}{hint}")
