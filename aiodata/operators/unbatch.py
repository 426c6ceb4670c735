"""unbatch: the rows of each batch."""

from aiodata.elements.stacking import unstack
from aiodata.engine.checkpoint.snapshot import Snapshot
from aiodata.engine.core.context import Context
from aiodata.engine.core.stage import Chunk, Chunks, Stage, runs
from aiodata.plan.node import UNKNOWN, Node


class Unbatch(Node):
    kind = "unbatch"

    def cardinality(self) -> int:
        size, rows = self.input.cardinality(), self.input.rows()
        if size == 0 or rows == 0:
            return 0
        if rows is None:
            return UNKNOWN
        return size if size < 0 else size * rows


@runs(Unbatch)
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
