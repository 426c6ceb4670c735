"""unbatch: the rows of each batch."""

from collections.abc import Sequence
from typing import Any, cast

from aiodata.elements.batches import rows_of, slicer
from aiodata.elements.structure import is_arrow_batch
from aiodata.engine.checkpoint.snapshot import Snapshot
from aiodata.engine.core.context import Context
from aiodata.engine.core.stage import Chunk, Chunks, Stage, runs
from aiodata.engine.driver.builtin import Builtin, OperatorNode
from aiodata.engine.driver.operator_stage import OperatorStage
from aiodata.plan.node import UNKNOWN, Trait


class Unbatch(OperatorNode):
    """As the hidden first half of `rebatch`, it leaves the rows of Arrow batches in Arrow."""

    kind = "unbatch"
    declares = Trait.EXPANDS | Trait.MAKES_COLUMNS

    def cardinality(self) -> int:
        size, rows = self.input.cardinality(), self.input.rows()
        if size == 0 or rows == 0:
            return 0
        if rows is None:
            return UNKNOWN
        return size if size < 0 else size * rows

    def operator(self, context: Context) -> Builtin:
        return _Unbatching(keep_arrow=self.internal)


class _Unbatching(Builtin):
    def __init__(self, keep_arrow: bool) -> None:
        self._keep_arrow = keep_arrow

    def wanted(self, outputs: int) -> int:
        return 1

    def process(self, element: Any) -> list[Any]:
        return list(rows_of(element, keep_arrow=self._keep_arrow))


class _SlicingStage(Stage):
    """Gives slices of each batch, as blocks of columns."""

    def __init__(self, node: Unbatch, context: Context) -> None:
        super().__init__(node, context)
        self._failed: Chunk = []  # until `ignore_errors` has taken it
        self._clear()

    def _clear(self) -> None:
        self._batch: Any = None
        self._count, self._slice = slicer([], keep_arrow=False)
        self._delivered = 0

    async def generate(self) -> Chunks:
        while chunk := await self.pull(1):
            self._batch = chunk[0]
            try:
                self._count, self._slice = slicer(self._batch, keep_arrow=self.node.internal)
            except Exception as error:
                self._failed = chunk
                await self.report(self._batch, error)
                self._failed = []
            while (start := self._delivered) < self._count:
                self._delivered = min(start + self.want, self._count)
                yield cast("Chunk", self._slice(start, self._delivered))
            self._clear()
            del chunk

    def state(self, snapshot: Snapshot) -> None:
        snapshot.check(self)
        unread: Sequence[Any] = self._failed
        if self._delivered < self._count and is_arrow_batch(type(self._batch)):
            unread = [self._batch.slice(self._delivered)]  # As rows, it would lose its types.
        elif self._delivered < self._count:
            snapshot.hold_at(self.node.key, self._slice(self._delivered, self._count))
        snapshot.hold_at(self.node.input.key, unread)


@runs(Unbatch)
def _start(node: Unbatch, context: Context) -> Stage:
    return (_SlicingStage if node.columnar else OperatorStage)(node, context)
