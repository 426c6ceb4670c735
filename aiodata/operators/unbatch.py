"""unbatch: the rows of each batch."""

from typing import Any

from aiodata.elements.stacking import unstack
from aiodata.engine.core.context import Context
from aiodata.engine.driver.builtin import Builtin, OperatorNode
from aiodata.plan.node import UNKNOWN, Trait


class Unbatch(OperatorNode):
    kind = "unbatch"
    declares = Trait.EXPANDS

    def cardinality(self) -> int:
        size, rows = self.input.cardinality(), self.input.rows()
        if size == 0 or rows == 0:
            return 0
        if rows is None:
            return UNKNOWN
        return size if size < 0 else size * rows

    def operator(self, context: Context) -> Builtin:
        return _Unbatching()


class _Unbatching(Builtin):
    def wanted(self, outputs: int) -> int:
        return 1

    def process(self, element: Any) -> list[Any]:
        return unstack(element)
