"""progress: a bar that counts the elements as they pass."""

from aiodata.engine.core.stage import Chunks, Stage, runs
from aiodata.plan.node import Node, plan_node
from aiodata.plan.nodes.passing import PASSES_THROUGH


@plan_node
class Progress(Node):
    kind = "progress"
    declares = PASSES_THROUGH
    description: str | None


@runs(Progress)
class _ProgressStage(Stage):
    node: Progress

    async def generate(self) -> Chunks:
        from tqdm.auto import tqdm

        class Bar(tqdm):  # type: ignore[type-arg]
            monitor_interval = 0  # tqdm's monitor thread would outlive the pipeline

        count = self.node.cardinality()
        total = count if count >= 0 and self.context.saved is None else None
        with Bar(desc=self.node.description, total=total, miniters=1) as bar:
            while chunk := await self.pull(self.want):
                bar.update(len(chunk))
                yield chunk
