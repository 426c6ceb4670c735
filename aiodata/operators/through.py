"""through: an operator of the user's."""

from collections.abc import Callable, Mapping
from typing import Any

from aiodata.contract import Operator, defines
from aiodata.errors import AiodataError
from aiodata.plan.node import Node, Pass, Trait, find
from aiodata.plan.nodes.operator import WholeStates


class Through(WholeStates):
    kind = "through"
    gives_users_objects = True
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

    def varies(self) -> str | None:
        timed = defines(self.operator_type, "on_timer")
        return "has a timer, which differs between workers; shard before it" if timed else None

    def cannot_resume(self) -> str | None:
        if defines(self.operator_type, "get_state"):
            return None
        return f"{self.operator_type.__name__} does not define get_state() and set_state()"

    def operator(self, context: Pass) -> Operator[Any, Any]:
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
    gives_later = defines(kind, "flush") or defines(kind, "on_timer")
    holds = kind.names_inputs or defines(kind, "held")
    if kind.one_to_one and (gives_later or holds):
        raise TypeError(f"{kind.__name__} is one_to_one, so it cannot define flush() or held()")
    source = find(plan, Trait.ACKNOWLEDGES)
    if source and gives_later and not holds:
        raise AiodataError(
            f"{kind.__name__} gives outputs later but does not define held(), so {source.place} "
            "would acknowledge elements that it still holds. Return them from held()"
        )
    return Through(inputs=(plan,), make=make, operator_type=kind, name=name)
