"""enumerate: a running number beside each element."""

from aiodata.engine.core.context import Context
from aiodata.engine.core.stage import Chunk
from aiodata.engine.driver.builtin import ByPosition, OperatorNode
from aiodata.plan.node import Trait, argument, plan_node


@plan_node
class Enumerate(OperatorNode):
    kind = "enumerate"
    declares = Trait.POSITIONAL | Trait.ONE_TO_ONE | Trait.KEEPS_GAPS
    first: int = argument("start")

    def input_context(self, context: Context) -> Context:
        return context.counting_failures()

    def operator(self, context: Context) -> ByPosition:
        return _Enumerating(self.first)


class _Enumerating(ByPosition):
    def __init__(self, first: int) -> None:
        self.first = first

    def at(self, position: int, chunk: Chunk) -> Chunk:
        return list(enumerate(chunk, self.first + position))
