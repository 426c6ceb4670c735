"""load: a saved dataset as a random-access source."""

from collections.abc import Mapping
from dataclasses import field
from typing import Any

from aiodata.engine.core.context import Context
from aiodata.engine.core.snapshot import Snapshot
from aiodata.engine.core.stage import Chunks, Stage, runs
from aiodata.engine.failures import GAP
from aiodata.engine.tasks.threads import in_thread
from aiodata.errors import DataLossError
from aiodata.fields import NO_EFFECT
from aiodata.io.stored.file import BLOCK_BYTES, BlockReader, Index
from aiodata.plan.node import Node, Trait, plan_node
from aiodata.plan.random_access import LOOKS_UP

# A trip to a thread costs as much as reading 400 small rows, and a checkpoint has these positions.
_FEWEST_A_READ, _MOST_A_READ = 256, 2048


@plan_node
class Load(Node):
    kind = "load"
    declares = LOOKS_UP | Trait.SELF_CONTAINED
    paths: tuple[str, ...]
    index: Index
    allow_pickle: bool = field(metadata=NO_EFFECT)

    def tuning(self) -> Mapping[str, Any]:
        return {"files": len(self.paths), "length": self.index.count}

    def files(self) -> tuple[tuple[str, ...], Mapping[str, Any] | None]:
        return self.paths[:1], None  # It ends in a digest of all shards.


@runs(Load)
class _LoadStage(Stage):
    def __init__(self, node: Load, context: Context) -> None:
        super().__init__(node, context)
        self.wanted: list[int] = []
        self._reader = BlockReader(node.paths, node.index, node.allow_pickle)
        in_a_block = BLOCK_BYTES * node.index.count // (sum(node.index.sizes) or 1)
        self._at_once = min(max(in_a_block, _FEWEST_A_READ), _MOST_A_READ)

    async def generate(self) -> Chunks:
        found: list[Any] = []  # the elements at the first of the wanted positions
        while True:
            self.wanted = self.wanted or list(await self.pull(max(self.want, self._at_once)))
            if not self.wanted:
                return
            try:
                found = found or await in_thread(self._reader.read, self.wanted)
            except DataLossError as error:
                await self.report(self.wanted[0], error, leaves_gap=self.context.gaps)
                del self.wanted[0]
                if self.context.gaps:
                    yield [GAP]
                continue
            chunk = found[: self.want]
            del found[: len(chunk)], self.wanted[: len(chunk)]
            yield chunk

    def state(self, snapshot: Snapshot) -> None:
        snapshot.hold_at(self.node.input.key, self.wanted)

    async def release(self) -> None:
        self._reader.close()
