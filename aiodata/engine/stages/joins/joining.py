"""The base of the stages that read several inputs in turn."""

from collections.abc import Sequence

from aiodata.engine.acks.tickets import Ticket
from aiodata.engine.core.stage import Chunks, Stage, build
from aiodata.plan.node import Node, Trait
from aiodata.plan.tree import find


class _TicketStage(Stage):
    """Gives an input the tickets that the stage's other inputs have."""

    counts_own_output = True

    def __init__(self, source: Stage) -> None:
        super().__init__(source.node, source.context, inputs=())
        self.inputs = [source]
        self.tracked = True

    async def generate(self) -> Chunks:
        while chunk := await self.upstream.take(self.want):
            yield [Ticket(element, ()) for element in chunk]


def _urgency(node: Node) -> int:
    return 2 if find(node, Trait.LIVE) else 1 if find(node, Trait.STREAMS) else 0


class JoiningStage(Stage):
    in_step = False  # an element of one input is only delivered with the help of the others

    def build_inputs(self, nodes: Sequence[Node]) -> list[Stage]:
        context = self.input_context()
        urgencies = [_urgency(node) if self.in_step else 0 for node in nodes]
        stages = [
            build(node, context.but(serving=context.serving or urgency < max(urgencies)))
            for node, urgency in zip(nodes, urgencies, strict=True)
        ]
        if any(stage.tracked for stage in stages):
            return [stage if stage.tracked else _TicketStage(stage) for stage in stages]
        return stages
