"""take_while: the elements before the first that fails a test."""

from typing import Any

from aiodata.engine.core.context import Context
from aiodata.engine.driver.builtin import Builtin, OperatorNode
from aiodata.plan.calls.functions import Function, then
from aiodata.plan.node import Trait, plan_node


@plan_node
class TakeWhile(OperatorNode):
    kind = "take_while"
    declares = Trait.POSITIONAL | Trait.SELECTS
    predicate: Function

    def operator(self, context: Context) -> Builtin:
        return _TakingWhile(self.predicate)


class _TakingWhile(Builtin):
    def __init__(self, predicate: Function) -> None:
        self.predicate = predicate.call

    def wanted(self, outputs: int) -> int:
        return 1  # any element may be the last that is wanted

    def process(self, element: Any) -> Any:
        return then(self.predicate(element), lambda passes: [element] if passes else self.stop())
