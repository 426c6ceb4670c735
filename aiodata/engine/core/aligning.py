"""The base of the stages whose positions must agree with others': shard and zip."""

from aiodata.engine.core.context import Context
from aiodata.engine.core.stage import Chunk, Stage
from aiodata.engine.failures import GAP


class AligningStage(Stage):
    """An ignored failure above it uses up a position, so that the other elements keep theirs."""

    def input_context(self) -> Context:
        context = self.context
        matcher = self.node if self.matches_positions() else context.matcher
        return context.but(reader=self.meter, gaps=self.takes_gaps(), matcher=matcher)

    def takes_gaps(self) -> bool:
        return bool(self.context.handlers)

    def matches_positions(self) -> bool:
        """Whether its positions must agree with those of another dataset, or another worker."""
        return True

    def without_gaps(self, chunk: Chunk) -> Chunk:
        if self.context.gaps or not self.upstream.context.gaps or not isinstance(chunk, list):
            return chunk
        gaps = [item for item in chunk if self.value(item) is GAP]
        chunk = [item for item in chunk if self.value(item) is not GAP]
        self.discard(gaps)
        return chunk
