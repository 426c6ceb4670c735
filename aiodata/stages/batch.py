"""batch, padded_batch, unbatch and rebatch."""

from collections.abc import Callable, Mapping
from dataclasses import field
from typing import Any

import anyio

from aiodata.formats.stacking import stack, unstack
from aiodata.plan.functions import Function
from aiodata.plan.node import INFINITE, UNKNOWN, Node, State, plan_node
from aiodata.runtime.context import Context
from aiodata.runtime.holding import HoldingStage
from aiodata.runtime.snapshot import Snapshot
from aiodata.runtime.stage import Chunk, Chunks, Stage
from aiodata.runtime.threads import in_thread

_LARGE_BATCH_BYTES = 2**20  # copying more takes longer than handing it to a thread


@plan_node
class Batch(Node):
    kind = "batch"
    sizes: tuple[int, ...]  # used in turn
    drop_remainder: bool = False
    timeout: float | None = None
    collate: Function | None = None
    stacker: Callable[[list[Any]], Any] = field(default_factory=lambda: stack)
    off_loop: bool = False  # large batches are copied on a thread

    def cardinality(self) -> int:
        size = self.input.cardinality()
        if size in (0, INFINITE):
            return size
        if size == UNKNOWN or self.timeout is not None or len(self.sizes) > 1:
            return UNKNOWN
        return size // self.sizes[0] if self.drop_remainder else -(-size // self.sizes[0])

    def rows(self) -> int | None:
        fixed = self.drop_remainder and len(self.sizes) == 1 and self.collate is None
        return self.sizes[0] if fixed else None

    def arguments(self) -> Mapping[str, Any]:
        sizes = self.sizes[0] if len(self.sizes) == 1 else list(self.sizes)
        return {"batch_size": sizes, "drop_remainder": self.drop_remainder or None}

    def tuning(self) -> Mapping[str, Any]:
        return {"timeout": self.timeout}

    def varies(self) -> str | None:
        if self.timeout is None:
            return None
        return "batches by time, which differs between workers; batch after the shard"

    def start(self, context: Context) -> Stage:
        return _BatchStage(self, context)


class PaddedBatch(Batch):
    kind = "padded_batch"


class Rebatch(Batch):
    kind = "rebatch"


class _BatchStage(HoldingStage):
    node: Batch

    def __init__(self, node: Batch, context: Context) -> None:
        timed = node.timeout is not None
        super().__init__(node, context, timed=timed, can_flush=not node.drop_remainder)
        self.held: Chunk = []
        self.turn: int = context.state(node).get("turn", 0)
        if node.fused_with_input and not self.tracked and not timed:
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
            if chunk := await self._make(self.held[:size]):
                yield chunk

    async def _collect(self, size: int) -> bool:
        """Reads until there is a batch to emit. True at the end of the input."""
        timeout, deadline = self.node.timeout, None
        while len(self.held) < size:
            wanted = size
            if timeout is None and len(self.node.sizes) == 1:
                wanted *= self.want  # asking for several batches at once saves many short reads
                if self.node.fused_with_input and not self.tracked:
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

    async def _make(self, parts: Chunk) -> Chunk:
        node, elements = self.node, self.values(parts)
        count = len(parts)
        try:
            if node.collate is not None:
                batch = await self.call(node.collate.given, elements)
            elif node.off_loop and self.upstream.meter.element_bytes * count > _LARGE_BATCH_BYTES:
                batch = await in_thread(node.stacker, elements)
                self.run.had_turn()  # so the next copy starts before the consumer takes the loop
            else:
                batch = node.stacker(elements)
        except Exception as error:
            await self.report(elements, error)
            self.discard(parts)
            chunk = []
        else:
            chunk = [self.combined(batch, parts)]
        del self.held[:count]
        self.turn = (self.turn + 1) % len(node.sizes)
        return chunk

    def state(self, snapshot: Snapshot) -> State:
        snapshot.hold(self.upstream, self.held)
        return {"turn": self.turn}


class Unbatch(Node):
    kind = "unbatch"

    def cardinality(self) -> int:
        size, rows = self.input.cardinality(), self.input.rows()
        if size == 0 or rows == 0:
            return 0
        if rows is None:
            return UNKNOWN
        return size if size < 0 else size * rows

    def start(self, context: Context) -> Stage:
        return _UnbatchStage(self, context)


class _UnbatchStage(Stage):
    def __init__(self, node: Unbatch, context: Context) -> None:
        super().__init__(node, context)
        self.held: Chunk = []
        self.rows: Chunk = []
        self.delivered = 0

    async def generate(self) -> Chunks:
        while chunk := await self.pull(1):
            self.held, self.rows, self.delivered = chunk, [], 0
            batch = self.value(chunk[0])
            try:
                rows = unstack(batch)
            except Exception as error:
                await self.report(batch, error)
                rows = []
            self.held, self.rows = [], chunk[0].expand(rows) if self.tracked else rows
            self.discard(chunk)
            while chunk := self.rows[self.delivered : self.delivered + self.want]:
                self.delivered += len(chunk)
                yield chunk

    def state(self, snapshot: Snapshot) -> None:
        snapshot.hold(self, self.rows[self.delivered :])
        snapshot.hold_at(self.upstream.node.key, self.held)
