"""through: an operator of the user's."""

from collections.abc import Callable, Mapping
from typing import Any

from aiodata.contract import Operator, defines
from aiodata.engine.checkpoint.resharding import reshards
from aiodata.engine.core.context import Context
from aiodata.engine.driver.builtin import OperatorNode, hand_over_states
from aiodata.errors import AiodataError
from aiodata.plan.node import Node, Trait, plan_node
from aiodata.plan.tree import find


@plan_node
class Through(OperatorNode):
    kind = "through"
    make: Callable[[], Operator[Any, Any]]
    operator_type: type[Operator[Any, Any]]

    def subject(self) -> str:
        return self.operator_type.__name__

    def traits(self) -> Trait:
        kind = self.operator_type
        counts = Trait.ONE_TO_ONE | Trait.KEEPS_GAPS if kind.one_to_one else Trait.READS_VALUES
        return counts | Trait.POSITIONAL if kind.positional else counts

    def arguments(self) -> Mapping[str, Any]:
        return {"operator": self.operator_type.__name__}

    def cannot_resume(self) -> str | None:
        if defines(self.operator_type, "get_state"):
            return None
        return f"{self.operator_type.__name__} does not define get_state() and set_state()"

    def operator(self, context: Context) -> Operator[Any, Any]:
        return self.make()


def through(plan: Node, make: Callable[[], Operator[Any, Any]], name: str | None) -> Node:
    if not isinstance(operator := make() if callable(make) else None, Operator):
        raise TypeError(
            "make_operator must be an Operator class, or a function that makes an Operator, "
            f"got {make!r}"
        )
    kind = type(operator)
    if make() is operator:
        raise ValueError(f"make_operator must make a new {kind.__name__} at each call")
    if kind.one_to_one and (defines(kind, "flush") or defines(kind, "held")):
        raise TypeError(f"{kind.__name__} is one_to_one, so it cannot define flush() or held()")
    source = find(plan, Trait.ACKNOWLEDGES)
    if source and defines(kind, "flush") and not defines(kind, "held"):
        raise AiodataError(
            f"{kind.__name__} defines flush() but not held(), so {source.place} would acknowledge "
            "elements that it still holds. Return them from held()"
        )
    return Through(inputs=(plan,), make=make, operator_type=kind, name=name)


reshards(Through)(hand_over_states)
