"""The nodes of an `Operator` and a `Source`: what the planner and a checkpoint must know."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import field
from typing import Any, ClassVar

from aiodata.arguments import NO_EFFECT
from aiodata.contract import Operator, Source, defines
from aiodata.plan.node import Node, Pass, State, Trait, of_kind
from aiodata.plan.nodes.passing import CHOOSES_ROWS


class OperatorNode(Node):
    gives_users_objects: ClassVar[bool] = False
    joins_partitions: ClassVar[bool] = False  # its outputs are one ordered stream of their own
    reads_epoch_zero: ClassVar[bool] = False  # its input comes in the same order in every epoch

    def operator(self, context: Pass) -> Operator[Any, Any]:
        """A new operator, for one pass."""
        raise NotImplementedError

    def stored(self, state: Any) -> State:
        """The operator's state as a checkpoint has it."""
        return state  # type: ignore[no-any-return]

    def restored(self, saved: State) -> Any:
        return saved

    def on_other_workers(self, states: list[State]) -> State | None:
        """The state that every new worker starts from, given those of the old ones."""
        return None

    def state_that_flushes(self, outputs: list[Any]) -> Any:
        """An operator's state from which `flush` gives these, if that is smaller than they are."""
        return None


class WholeStates(OperatorNode):
    """Its operator's state may be any value, and goes whole to one new worker."""

    def stored(self, state: Any) -> State:
        return {"operator": state}

    def restored(self, saved: State) -> Any:
        return saved["operator"]


class ExpressionFilter(OperatorNode):
    """What the planner knows of `filter(expression)`, without importing pyarrow."""

    kind = "filter"
    declares = CHOOSES_ROWS | Trait.READS_VALUES | Trait.STATELESS
    expression: Any

    def pushed_down(self) -> Node | None:
        """This node, over a reader that leaves out what cannot match. None if there is none."""
        raise NotImplementedError


class FromSource(Node):
    kind = "from_source"
    make: Callable[[], Source[Any]]
    source_type: type[Source[Any]]
    share: tuple[int, int] | None = field(default=None, metadata=NO_EFFECT)  # workers, and index
    identity: Hashable = field(default=None, metadata=NO_EFFECT)
    endless: bool = field(default=False, metadata=NO_EFFECT)

    def subject(self) -> str:
        return self.source_type.__name__

    def traits(self) -> Trait:
        kind, traits = self.source_type, Trait.STREAMS
        if defines(kind, "shard"):
            traits |= Trait.SHARDS_ITSELF
        return traits | Trait.LIVE if defines(kind, "ack") else traits

    def arguments(self) -> Mapping[str, Any]:
        return {"source": self.source_type.__name__}

    def queue(self) -> Hashable:
        return id(self) if self.identity is None else self.identity

    def cannot_resume(self) -> str | None:
        if self.has(Trait.LIVE) or defines(self.source_type, "get_state"):
            return None
        return f"{self.source_type.__name__} does not define get_state() and set_state()"


def is_endless(plan: Node) -> bool:
    return any(source.endless for source in of_kind(plan, FromSource))
