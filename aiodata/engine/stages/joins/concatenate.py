"""concatenate: each input to its end, one after another."""

from aiodata.engine.core.stage import Chunks, runs
from aiodata.engine.stages.joins.joining import JoiningStage
from aiodata.plan.node import Node, Trait, total_cardinality

_LONG_CHAIN = 16


class Concatenate(Node):
    kind = "concatenate"
    declares = Trait.SELECTS | Trait.KEEPS_GAPS

    def cardinality(self) -> int:
        return total_cardinality(self.inputs)


def concatenate(first: Node, second: Node, name: str | None) -> Node:
    """A long chain of calls becomes one flat stage, which cannot overflow the stack.

    A short one stays as it was written, so that adding a prefetch leaves its checkpoints valid.
    """
    flat = [first, second]
    while isinstance(flat[0], Concatenate) and not flat[0].name:
        flat[:1] = flat[0].inputs
    return Concatenate(
        inputs=tuple(flat) if len(flat) > _LONG_CHAIN else (first, second), name=name
    )


@runs(Concatenate)
class _ConcatenateStage(JoiningStage):
    async def generate(self) -> Chunks:
        for stage in self.inputs:
            while chunk := await self.pull(self.want, stage):
                yield chunk
