"""scan: a map that carries a state from each element to the next."""

import copy
from typing import Any

from aiodata.contract import Operator
from aiodata.errors import AiodataError
from aiodata.plan.calls.functions import Function, then
from aiodata.plan.node import Pass, Trait, plan_node
from aiodata.plan.nodes.operator import OperatorNode
from aiodata.plan.tree import find


@plan_node
class Scan(OperatorNode):
    kind = "scan"
    declares = Trait.POSITIONAL | Trait.ONE_TO_ONE | Trait.KEEPS_GAPS
    gives_users_objects = True
    initial: Any
    fn: Function

    def __post_init__(self) -> None:
        super().__post_init__()
        if source := find(self.input, Trait.ACKNOWLEDGES):
            raise AiodataError(
                f"scan's state would be lost on a restart, while {source.place} takes its elements "
                'for finished. Give the source position="checkpoint" (your own Source needs '
                "get_state), so that both are saved together; or gather elements with batch"
            )

    def operator(self, context: Pass) -> Operator[Any, Any]:
        return _Scanning(self)


class _Scanning(Operator[Any, Any]):
    def __init__(self, node: Scan) -> None:
        self.node = node
        self.carried = copy.deepcopy(node.initial)
        self.fn = given = node.fn.given
        if node.fn.spreads_beside_another:
            self.fn = lambda carried, element: given(carried, *element)

    def process(self, element: Any) -> Any:
        return then(self.fn(self.carried, element), self.keep)

    def keep(self, result: Any) -> list[Any]:
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(f"scan_func must return (new state, output), got {result!r}")
        self.carried = result[0]
        return [result[1]]

    def get_state(self) -> Any:
        return {"carried": self.carried}

    def set_state(self, state: Any) -> None:
        self.carried = state["carried"]
