"""To be deleted with the last import of it."""

from typing import Any

from aiodata.contract import Operator
from aiodata.engine.driver.operator_stage import hand_over_states as hand_over_states
from aiodata.plan.nodes.operator import WholeStates

OperatorNode = WholeStates


class Vectorized(Operator[Any, Any]):
    def process_many(self, elements: Any) -> Any:
        return self.process_all(elements) if len(elements) >= 8 else None  # type: ignore[attr-defined]
