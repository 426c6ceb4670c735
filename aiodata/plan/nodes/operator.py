"""The node of an `Operator`: what the planner and a checkpoint must know about it."""

from typing import Any, ClassVar

from aiodata.contract import Operator
from aiodata.plan.node import Node, Pass, State


class OperatorNode(Node):
    gives_users_objects: ClassVar[bool] = False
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
