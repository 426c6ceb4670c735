"""take: the first elements."""

from aiodata.engine.core.context import Context
from aiodata.engine.core.stage import Chunk
from aiodata.engine.driver.builtin import ByPosition, OperatorNode
from aiodata.plan.node import INFINITE, UNKNOWN, Trait, argument, plan_node
from aiodata.plan.nodes.passing import NOOP
from aiodata.plan.nodes.slicing import Slicing


@plan_node
class Take(Slicing, OperatorNode):
    kind = "take"
    passes_over_rows = False
    count: int = argument()

    def traits(self) -> Trait:
        return NOOP if self.count < 0 else self.declares

    def sliced(self, numbers: range) -> range:
        return numbers if self.count < 0 else numbers[: self.count]

    def cardinality(self) -> int:
        size = self.input.cardinality()
        if self.count == 0 or (size == INFINITE and self.count > 0):
            return self.count
        return size if self.count < 0 or size == UNKNOWN else min(size, self.count)

    def operator(self, context: Context) -> ByPosition:
        return _Taking(self.count)


class _Taking(ByPosition):
    only_slices = True

    def __init__(self, count: int) -> None:
        self.count = count

    def wanted(self, outputs: int) -> int:
        return min(outputs, self.count - self.position)

    def at(self, position: int, chunk: Chunk) -> Chunk:
        return chunk
