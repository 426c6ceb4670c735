"""unbatch: the rows of each batch."""

from typing import Any

from aiodata.elements.batches import rows_of
from aiodata.engine.core.context import Context
from aiodata.engine.core.stage import Stage, runs
from aiodata.engine.driver.builtin import Builtin, OperatorNode
from aiodata.engine.driver.operator_stage import OperatorStage
from aiodata.engine.stages.batches.slices import SlicingStage
from aiodata.plan.node import UNKNOWN, Trait


class Unbatch(OperatorNode):
    """As the hidden first half of `rebatch`, it leaves the rows of Arrow batches in Arrow."""

    kind = "unbatch"
    declares = Trait.EXPANDS | Trait.MAKES_COLUMNS

    def cardinality(self) -> int:
        size, rows = self.input.cardinality(), self.input.rows()
        if size == 0 or rows == 0:
            return 0
        if rows is None:
            return UNKNOWN
        return size if size < 0 else size * rows

    def operator(self, context: Context) -> Builtin:
        return _Unbatching(keep_arrow=self.internal)


class _Unbatching(Builtin):
    def __init__(self, keep_arrow: bool) -> None:
        self._keep_arrow = keep_arrow

    def wanted(self, outputs: int) -> int:
        return 1

    def process(self, element: Any) -> list[Any]:
        return list(rows_of(element, keep_arrow=self._keep_arrow))


@runs(Unbatch)
def _start(node: Unbatch, context: Context) -> Stage:
    return (SlicingStage if node.columnar else OperatorStage)(node, context)
