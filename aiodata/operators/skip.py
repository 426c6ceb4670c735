"""skip: all but the first elements."""

from aiodata.elements.columns.block import as_rows
from aiodata.engine.core.context import Context
from aiodata.engine.core.stage import LARGEST_CHUNK, Chunk
from aiodata.engine.driver.builtin import ByPosition, OperatorNode
from aiodata.plan.node import Trait, argument, plan_node
from aiodata.plan.nodes.passing import NOOP
from aiodata.plan.nodes.slicing import Slicing


@plan_node
class Skip(Slicing, OperatorNode):
    kind = "skip"
    count: int = argument()

    def traits(self) -> Trait:
        return NOOP if self.count == 0 else self.declares

    def sliced(self, numbers: range) -> range:
        return numbers[:0] if self.count < 0 else numbers[self.count :]

    def cardinality(self) -> int:
        size = self.input.cardinality()
        if self.count < 0:
            return 0
        return size if size < 0 else max(0, size - self.count)

    def operator(self, context: Context) -> ByPosition:
        return _Skipping(self.count, self.columnar)


class _Skipping(ByPosition):
    only_slices = True

    def __init__(self, count: int, columnar: bool) -> None:
        self.count = count
        self._columnar = columnar

    def wanted(self, outputs: int) -> int:
        return LARGEST_CHUNK if self.count < 0 else max(self.count - self.position, 0) or outputs

    def at(self, position: int, chunk: Chunk) -> Chunk:
        if not 0 <= self.count <= position:
            return []
        return chunk if self._columnar else as_rows(chunk)
