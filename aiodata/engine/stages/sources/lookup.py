"""Random-access sources: a range of positions, and a stage that looks each one up.

A shard or a permutation goes between the two, so only the wanted elements are ever touched.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from aiodata.elements.stacking import gather, leading_length
from aiodata.elements.structure import detach, map_leaves
from aiodata.engine.core.context import Context
from aiodata.engine.core.stage import Chunk, Chunks, Stage, runs
from aiodata.engine.executors.slot import Step
from aiodata.engine.stages.calls.inline import InlineStage
from aiodata.engine.stages.sources.numbers import Range
from aiodata.plan.node import Node, Trait, plan_node

LOOKS_UP = Trait.LOOKUP | Trait.ONE_TO_ONE | Trait.STATELESS
_MOST_COPIED_BYTES = 4 * 2**20  # in one go, on the loop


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

    def tuning(self) -> Mapping[str, Any]:
        return {"length": leading_length(self.data)}

    def rows(self) -> int | None:
        shapes: list[tuple[int, ...]] = []
        map_leaves(lambda leaf: shapes.append(getattr(leaf, "shape", ())[1:2]), self.data)
        return shapes[0][0] if len(set(shapes)) == 1 and shapes[0] else None

    def getter(self) -> Callable[[Sequence[int]], Chunk]:
        return partial(gather, self.data)


class Indexed(Items):
    """Anything with `__getitem__`, which may be slow or fail like any function of the user's."""


def items(data: Sequence[Any], kind: type[Items] = Items, name: str | None = None) -> Items:
    return kind(inputs=positions(len(data)), data=data, name=name)


class GatherStage(Stage):
    def __init__(self, node: Node, context: Context, get: Callable[[Sequence[int]], Chunk]):
        super().__init__(node, context)
        self._get = get

    async def generate(self) -> Chunks:
        meter = self.meter
        while True:
            most = _MOST_COPIED_BYTES // meter.element_bytes if meter.element_bytes else 1
            if not (wanted := await self.pull(min(self.want, most or 1))):
                return
            yield self._get(wanted)


@runs(Indexed)
class _IndexedStage(InlineStage):
    node: Indexed

    def make_steps(self) -> Sequence[Step]:
        return [(self.node.data.__getitem__, False)]


@runs(Items)
def _start_items(node: Items, context: Context) -> Stage:
    return GatherStage(node, context, node.getter())
