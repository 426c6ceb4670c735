"""Random-access sources: a range of positions, and a stage that looks each one up.

A shard or a permutation goes between the two, so only the wanted elements are ever touched.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from time import perf_counter
from typing import Any, cast

import numpy as np

from aiodata.elements.columns.arrays import ArrayColumns, can_be_columns
from aiodata.elements.columns.block import as_positions
from aiodata.elements.structure import detach, fields_of
from aiodata.elements.unstacking import gather, leading_length
from aiodata.engine.core.context import Context
from aiodata.engine.core.stage import Chunk, Chunks, Stage, runs
from aiodata.engine.executors.slot import Step
from aiodata.engine.stages.calls.inline import InlineStage
from aiodata.engine.stages.sources.numbers import Range
from aiodata.plan.node import Node, Trait, plan_node

LOOKS_UP = Trait.LOOKUP | Trait.ONE_TO_ONE | Trait.STATELESS
_MOST_COPIED_BYTES = 4 * 2**20  # in one go, on the loop
_BULK_SECONDS = 0.003


def positions(count: int) -> tuple[Node]:
    return (Range(numbers=range(count), internal=True),)


@plan_node
class Items(Node):
    """The items of a list or tuple."""

    kind = "from_sequence"
    declares = LOOKS_UP
    data: Any

    def tuning(self) -> Mapping[str, Any]:
        return {"length": len(self.data)}

    def first_name(self) -> str | None:
        listed = type(self.data) in (list, tuple, np.ndarray) and len(self.data) > 0
        first = self.data[0] if listed else None
        return os.fsdecode(first) if isinstance(first, str | bytes | os.PathLike) else None

    def getter(self) -> Callable[[Sequence[int]], Chunk]:
        data = self.data
        return lambda wanted: [data[position] for position in wanted]


class Copies(Items):
    """Items that may be delivered again, so that changing one in place must not reach them."""

    kind = "from_tensors"

    def getter(self) -> Callable[[Sequence[int]], Chunk]:
        data = self.data
        return lambda wanted: [detach(data[position]) for position in wanted]


class Slices(Items):
    kind = "from_tensor_slices"

    def traits(self) -> Trait:
        return self._traits

    @cached_property
    def _traits(self) -> Trait:
        columnar = can_be_columns(self.data, with_pandas=True)
        return self.declares | Trait.MAKES_COLUMNS if columnar else self.declares

    def tuning(self) -> Mapping[str, Any]:
        return {"length": leading_length(self.data)}

    def rows(self) -> int | None:
        shapes = [getattr(leaf, "shape", ())[1:2] for _, leaf in fields_of(self.data)]
        return shapes[0][0] if len(set(shapes)) == 1 and shapes[0] else None

    def getter(self) -> Callable[[Sequence[int]], Chunk]:
        return partial(gather, self.data)


class Indexed(Items):
    """Anything with `__getitem__`, which may be slow or fail like any function of the user's."""


def items(data: Sequence[Any], kind: type[Items] = Items, name: str | None = None) -> Items:
    return kind(inputs=positions(len(data)), data=data, name=name)


class GatherStage(Stage):
    def __init__(self, node: Node, context: Context, get: Callable[[Sequence[int]], Sequence[Any]]):
        super().__init__(node, context)
        self.get = get

    def give_buffers(self) -> None:
        """Asked by a reader that makes an array of each chunk of positions."""

    async def generate(self) -> Chunks:
        meter = self.meter
        while True:
            most = _MOST_COPIED_BYTES // meter.element_bytes if meter.element_bytes else 1
            if not (wanted := await self.pull(min(self.want, most or 1))):
                return
            yield cast("Chunk", self.get(wanted))


class _IndexedStage(InlineStage):
    node: Indexed

    def make_steps(self) -> Sequence[Step]:
        return [(self.node.data.__getitem__, False)]


class _BulkIndexedStage(_IndexedStage):
    """Looks up each chunk with one `__getitems__`. If that fails, `__getitem__` finds out for
    which positions, so that errors come as they would without it."""

    def __init__(self, node: Indexed, context: Context) -> None:
        self._fetched: dict[int, Any] = {}
        self._most = 1
        self._seconds_each = float("inf")
        super().__init__(node, context)

    def make_steps(self) -> Sequence[Step]:
        data, fetched = self.node.data, self._fetched
        return [(lambda at: fetched.pop(at) if at in fetched else data[at], False)]

    async def pull(self, want: int, stage: Stage | None = None) -> Chunk:
        wanted = await super().pull(min(want, self._most), stage)
        self._fetched.clear()
        if wanted:
            started = perf_counter()
            try:
                found = self.node.data.__getitems__(list(wanted))
                self._fetched.update(dict(zip(wanted, found, strict=True)))
            except Exception:
                return wanted
            self._tune(len(wanted), perf_counter() - started)
        return wanted

    def _tune(self, count: int, seconds: float) -> None:
        """A call holds the loop, so it grows past a few milliseconds only while that pays."""
        if count == self._most:
            if seconds < _BULK_SECONDS or seconds / count < 0.75 * self._seconds_each:
                self._most *= 2
            self._seconds_each = seconds / count


def _has_bulk_lookup(data: Any) -> bool:
    """An inherited `__getitems__` would pass over a subclass's own `__getitem__`."""
    for cls in type(data).__mro__:
        if "__getitems__" in vars(cls) or "__getitem__" in vars(cls):
            return vars(cls).get("__getitems__") is not None
    return False


@runs(Indexed)
def _start_indexed(node: Indexed, context: Context) -> Stage:
    return (_BulkIndexedStage if _has_bulk_lookup(node.data) else _IndexedStage)(node, context)


@runs(Slices)
def _start_slices(node: Slices, context: Context) -> Stage:
    if not node.columnar:
        return _start_items(node, context)
    stage = GatherStage(node, context, lambda wanted: ArrayColumns(node.data, as_positions(wanted)))
    if not stage.upstream.give_ranges() and isinstance(stage.upstream, GatherStage):
        stage.upstream.give_buffers()
    return stage


@runs(Items)
def _start_items(node: Items, context: Context) -> Stage:
    return GatherStage(node, context, node.getter())
