"""zip: one element of each input at a time."""

from collections.abc import Mapping
from typing import Any

from aiodata.elements.structure import map_leaves
from aiodata.engine.checkpoint.snapshot import Snapshot
from aiodata.engine.core.aligning import AligningStage
from aiodata.engine.core.context import Context
from aiodata.engine.core.stage import Chunk, Chunks, runs
from aiodata.engine.failures import GAP
from aiodata.engine.stages.joins.joining import JoiningStage
from aiodata.plan.node import INFINITE, UNKNOWN, Node, Trait, plan_node
from aiodata.plan.tree import find


@plan_node
class Zip(Node):
    kind = "zip"
    declares = Trait.POSITIONAL | Trait.KEEPS_GAPS
    layout: Any = None  # None for a flat tuple; else the structure, with input numbers as leaves

    def cardinality(self) -> int:
        sizes = [node.cardinality() for node in self.inputs]
        if UNKNOWN in sizes:
            return 0 if 0 in sizes else UNKNOWN
        return min((size for size in sizes if size != INFINITE), default=INFINITE)

    def arguments(self) -> Mapping[str, Any]:
        return {"inputs": len(self.inputs), "structure": self.layout}


@runs(Zip)
class _ZipStage(JoiningStage, AligningStage):
    node: Zip
    in_step = True

    def __init__(self, node: Zip, context: Context) -> None:
        super().__init__(node, context)
        self.held: list[Chunk] = [[] for _ in self.inputs]
        if find(node, Trait.ONE_SHOT | Trait.LIVE):
            self.largest_chunk = 1  # what is read past the end of a shorter input would be lost

    async def generate(self) -> Chunks:
        held = self.held
        while True:
            count = self.want
            for number, stage in enumerate(self.inputs):
                held[number] = held[number] or await self.pull(count, stage)
                if not (count := min(count, len(held[number]))):
                    return
            rows = list(zip(*(each[:count] for each in held), strict=True))
            held[:] = [each[count:] for each in held]
            if self.tracked or self.context.handlers or self.node.layout is not None:
                rows = self.without_gaps([self._element(row) for row in rows])
            if rows:
                yield rows

    def _element(self, row: tuple[Any, ...]) -> Any:
        values = tuple(map(self.value, row))
        if any(value is GAP for value in values):
            return self.combined(GAP, row)
        layout = self.node.layout
        return self.combined(
            values if layout is None else map_leaves(values.__getitem__, layout), row
        )

    def state(self, snapshot: Snapshot) -> dict[str, Any]:
        for stage, held in zip(self.inputs, self.held, strict=True):
            snapshot.hold(stage, held)
        return {}
