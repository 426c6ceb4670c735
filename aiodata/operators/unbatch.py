"""unbatch: the rows of each batch."""

from typing import Any

from aiodata.contract import Operator
from aiodata.elements.batches import rows_of
from aiodata.plan.node import UNKNOWN, Pass, Trait
from aiodata.plan.nodes.operator import OperatorNode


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

    def operator(self, context: Pass) -> Operator[Any, Any]:
        return _Unbatching(keep_arrow=self.internal)


class _Unbatching(Operator[Any, Any]):
    def __init__(self, keep_arrow: bool) -> None:
        self._keep_arrow = keep_arrow

    def inputs_needed(self, outputs: int) -> int:
        return 1

    def process(self, element: Any) -> list[Any]:
        return list(rows_of(element, keep_arrow=self._keep_arrow))
