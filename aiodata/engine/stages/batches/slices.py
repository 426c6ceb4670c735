"""unbatch and rebatch under the columnar rule: slices of each batch, and no rows."""

from collections.abc import Sequence
from typing import Any, cast

from aiodata.elements.allocator import keep_freed_memory
from aiodata.elements.batches import slicer
from aiodata.elements.structure import is_arrow_batch
from aiodata.engine.checkpoint.snapshot import Snapshot
from aiodata.engine.core.context import Context
from aiodata.engine.core.stage import Chunk, Chunks, Stage
from aiodata.plan.node import Node

_KEPT_BYTES = 32 << 20


class SlicingStage(Stage):
    """Gives slices of each batch, as blocks of columns.

    It asks for a batch only when the last is copied. Even a read-only array from pyarrow may be a
    view of a buffer that its maker fills again.
    """

    def __init__(self, node: Node, context: Context) -> None:
        super().__init__(node, context)
        self._failed: Chunk = []  # until `ignore_errors` has taken it
        # It reads singly anyway, and the check for refills would keep the first batches alive.
        if self.upstream.gives_users_objects:
            self.upstream.meter.refills.is_watching = False
        self._clear()
        keep_freed_memory(_KEPT_BYTES)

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
