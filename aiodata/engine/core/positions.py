"""Stages that count the positions of their inputs."""

from aiodata.engine.checkpoint.snapshot import Snapshot
from aiodata.engine.core.context import Context
from aiodata.engine.core.stage import Chunk, Stage
from aiodata.engine.failures import GAP
from aiodata.plan.node import Node, State


class CountingStage(Stage):
    """Its state is the number of inputs that it has seen."""

    def __init__(self, node: Node, context: Context) -> None:
        super().__init__(node, context)
        self.position: int = context.state(node).get("position", 0)

    def state(self, snapshot: Snapshot) -> State:
        return {"position": self.position}


class AligningStage(CountingStage):
    """An ignored failure above it uses up a position, so that the other elements keep theirs."""

    def input_context(self) -> Context:
        context = self.context
        matcher = self.node if self.matches_positions() else context.matcher
        return context.but(reader=self.meter, gaps=bool(context.handlers), matcher=matcher)

    def matches_positions(self) -> bool:
        """Whether its positions must agree with those of another dataset, or another worker."""
        return False

    def without_gaps(self, chunk: Chunk) -> Chunk:
        if self.context.gaps or not self.context.handlers:
            return chunk
        gaps = [item for item in chunk if self.value(item) is GAP]
        chunk = [item for item in chunk if self.value(item) is not GAP]
        self.discard(gaps)
        return chunk
