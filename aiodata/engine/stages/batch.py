"""batch, padded_batch and rebatch by a plain count, and the slices that undo a batch."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, cast

import anyio

from aiodata.elements.allocator import keep_freed_memory
from aiodata.elements.batches import slicer
from aiodata.elements.columns.block import Columns, as_rows
from aiodata.elements.columns.buffer import RowBuffer
from aiodata.elements.structure import is_arrow_batch
from aiodata.engine.core.context import Context
from aiodata.engine.core.holding import HoldingStage
from aiodata.engine.core.snapshot import Snapshot
from aiodata.engine.core.stage import Chunk, Chunks, Stage, runs
from aiodata.engine.tasks.threads import in_thread
from aiodata.plan.node import Node, State, Trait
from aiodata.plan.nodes.batch import Batch, Batching
from aiodata.plan.tree import find

_LARGE_BATCH_BYTES = 2**20  # copying more takes longer than handing it to a thread
_LARGE_COLUMNS_BYTES = 4 * 2**20  # a column is one quick copy
_KEPT_BYTES = 32 << 20


class BatchingStage(HoldingStage):
    """Makes a batch of the elements that a subclass has collected."""

    node: Batching

    def __init__(self, node: Batching, context: Context) -> None:
        timed = node.timeout is not None
        super().__init__(node, context, timed=timed, can_flush=not node.drop_remainder)

    async def make(self, parts: Chunk) -> Chunk:
        """Empty if that failed, and the failure is ignored."""
        node, elements = self.node, self.values(parts)
        try:
            if node.collate is not None:
                batch = await self.call(node.collate.given, elements[:])
            elif node.off_loop and self._is_large(parts):
                batch = await in_thread(node.stacked, elements)
                self.run.had_turn()  # so the next copy starts before the consumer takes the loop
            else:
                batch = node.stacked(elements)
        except Exception as error:
            return await self.skipped(as_rows(elements), error, items=parts, had_place=False)
        return self.combined([batch], [parts])

    def _is_large(self, parts: Chunk) -> bool:
        as_rows_bytes = self.upstream.meter.element_bytes * len(parts)
        if isinstance(parts, list):
            return as_rows_bytes > _LARGE_BATCH_BYTES
        # Rows weigh many times what their columns do, so go by earlier batches.
        return (self.meter.element_bytes or as_rows_bytes) > _LARGE_COLUMNS_BYTES


@runs(Batch)
class _BatchStage(BatchingStage):
    node: Batch

    def __init__(self, node: Batch, context: Context) -> None:
        super().__init__(node, context)
        self.held = cast("Chunk", RowBuffer()) if node.input.columnar else []
        self.turn: int = context.state(node).get("turn", 0)
        is_plain = node.collate is None and len(node.sizes) == 1
        self._cuts_blocks = node.input.columnar and is_plain
        # A live source may wait for elements that the input keeps until there is a whole batch.
        self._is_fused = node.fused_with_input and not find(node, Trait.LIVE)
        if self._is_fused and node.timeout is None:
            self.upstream.offer = self._accept

    def _accept(self, item: Any) -> bool:
        if has_room := len(self.held) + 1 < self.node.sizes[self.turn]:
            self.held.append(item)
        return has_room

    def holdings(self) -> Chunk:
        return self.held

    async def generate(self) -> Chunks:
        node = self.node
        ended = False
        while True:
            size = node.sizes[self.turn]
            if len(self.held) < size and not ended:
                ended = await self._collect(size)
            if not self.held or (len(self.held) < size and node.drop_remainder):
                if self.held:
                    self.meter.count("dropped", len(self.held))
                return
            if self._cuts_blocks and self.want > 1 and (chunk := self._make_several(size)):
                yield chunk
                continue
            chunk = await self.make(self.held[:size])
            del self.held[:size]
            self.turn = (self.turn + 1) % len(node.sizes)
            if chunk:
                yield chunk

    def _make_several(self, size: int) -> Chunk:
        """Small batches from one block. Handing each on alone takes twice as long, at 16 rows."""
        block = cast("RowBuffer", self.held).first_part()
        affordable = _LARGE_BATCH_BYTES // (self.meter.element_bytes or _LARGE_BATCH_BYTES)
        count = min(self.want, len(block) // size, affordable)
        batches: Chunk = []
        if count > 1 and isinstance(block, Columns):
            with suppress(Exception):  # `make` reports it, after the batches before it
                for start in range(0, count * size, size):
                    batches.append(block[start : start + size].stacked())
            del self.held[: len(batches) * size]
        return batches

    async def _collect(self, size: int) -> bool:
        """Reads until there is a batch to emit. True at the end of the input."""
        timeout, deadline = self.node.timeout, None
        while len(self.held) < size:
            wanted = size
            if timeout is None and len(self.node.sizes) == 1:
                wanted *= self.want  # asking for several batches at once saves many short reads
                if self._is_fused:
                    self.upstream.feeds_batches(size, size - len(self.held))
            elif timeout is not None and self.held:
                deadline = deadline or anyio.current_time() + timeout
                if anyio.current_time() >= deadline:
                    break
            chunk = await self.more(wanted - len(self.held), deadline)
            if not chunk:
                return chunk is not None
            self.held += chunk
        return False

    def state(self, snapshot: Snapshot) -> State:
        snapshot.hold(self.upstream, self.held)
        return {"turn": self.turn}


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
