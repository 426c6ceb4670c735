"""assert_cardinality: a length that the user declares, checked as the elements pass."""

from typing import Any

from aiodata.engine.core.context import Context
from aiodata.engine.core.run import Run
from aiodata.engine.core.stage import Chunk
from aiodata.engine.driver.builtin import ByPosition, OperatorNode
from aiodata.plan.node import INFINITE
from aiodata.plan.nodes.passing import DeclaredLength


class AssertCardinality(DeclaredLength, OperatorNode):
    kind = "assert_cardinality"

    def operator(self, context: Context) -> ByPosition:
        return _Checking(self.count, context.run)


class _Checking(ByPosition):
    def __init__(self, count: int, run: Run) -> None:
        self._count = count
        self._run = run

    def wanted(self, outputs: int) -> int:
        """The first element too many comes alone, after all the others."""
        return (
            outputs
            if self._count == INFINITE
            else max(min(outputs, self._count - self.position), 1)
        )

    def at(self, position: int, chunk: Chunk) -> Chunk:
        if self._count != INFINITE and position >= self._count:
            raise ValueError(
                f"the dataset was declared to have {self._count:,} elements, but has more"
            )
        return chunk

    def flush(self) -> list[Any]:
        if (self._count == INFINITE or self.position < self._count) and not self._run.draining:
            declared = "no end" if self._count == INFINITE else f"{self._count:,} elements"
            raise ValueError(
                f"the dataset was declared to have {declared}, but has {self.position:,}"
            )
        return []
