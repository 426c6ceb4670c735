"""load: a saved dataset as a random-access source."""

from collections.abc import Mapping
from typing import Any

from aiodata.errors import DataLossError
from aiodata.io.stored_file import BlockReader, Index
from aiodata.plan.node import Node, plan_node
from aiodata.runtime.context import Context
from aiodata.runtime.failures import GAP
from aiodata.runtime.snapshot import Snapshot
from aiodata.runtime.stage import Chunk, Chunks, Stage
from aiodata.runtime.threads import in_thread
from aiodata.stages.lookup import LOOKS_UP


@plan_node
class Load(Node):
    kind = "load"
    declares = LOOKS_UP
    paths: tuple[str, ...]
    index: Index
    allow_pickle: bool

    def tuning(self) -> Mapping[str, Any]:
        return {"files": len(self.paths), "length": self.index.count}

    def files(self) -> tuple[tuple[str, ...], Mapping[str, Any] | None]:
        return self.paths[:1], None  # It ends in a digest of all shards.

    def start(self, context: Context) -> Stage:
        return _LoadStage(self, context)


class _LoadStage(Stage):
    def __init__(self, node: Load, context: Context) -> None:
        super().__init__(node, context)
        self.wanted: list[int] = []
        self._reader = BlockReader(node.paths, node.index, node.allow_pickle)

    async def generate(self) -> Chunks:
        found: dict[int, Any] = {}
        while True:
            self.wanted = self.wanted or list(await self.pull(self.want))
            if not self.wanted:
                return
            if self.wanted[0] not in found:
                found.clear()
                try:
                    found = await in_thread(self._reader.read, self.wanted)
                except DataLossError as error:
                    await self.report(self.wanted[0], error, leaves_gap=self.context.gaps)
                    del self.wanted[0]
                    if self.context.gaps:
                        yield [GAP]
                    continue
            chunk: Chunk = []
            for position in self.wanted[: self.want]:
                if position not in found:
                    break
                chunk.append(found.pop(position))
            self.wanted = self.wanted[len(chunk) :]
            yield chunk

    def state(self, snapshot: Snapshot) -> None:
        snapshot.hold_at(self.node.input.key, self.wanted)

    async def release(self) -> None:
        self._reader.close()
