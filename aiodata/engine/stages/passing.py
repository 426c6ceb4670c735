"""The stage that passes every element on unchanged."""

from aiodata.engine.core.stage import Chunks, Stage


class PassStage(Stage):
    """Runs a node that changes nothing, where the optimizer has not dropped it."""

    async def generate(self) -> Chunks:
        while chunk := await self.pull(self.want):
            yield chunk
