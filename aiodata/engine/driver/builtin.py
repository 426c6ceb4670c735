"""The node of an operator, and the hints with which the built-in ones spare the driver work."""

from collections.abc import Iterable
from typing import Any

from aiodata.contract import Operator
from aiodata.engine.checkpoint.resharding import Resharder, reshard_inputs
from aiodata.engine.checkpoint.snapshot import Unfinished
from aiodata.engine.core.context import Context
from aiodata.engine.core.stage import Chunk
from aiodata.plan.node import Node, State


class OperatorNode(Node):
    """A node that an `Operator` runs."""

    def operator(self, context: Context) -> Operator[Any, Any]:
        """A new operator, for one pass."""
        raise NotImplementedError

    def input_context(self, context: Context) -> Context:
        """Lets the node change how its input is read, such as in which epoch."""
        return context

    def state_that_flushes(self, outputs: Chunk) -> Any:
        """An operator's state from which `flush` gives these, if that is smaller than they are."""
        return None

    def flushing(self, state: State) -> Unfinished:
        """Stands in a checkpoint for the outputs that are left in this state of the node."""
        return Unfinished({"states": {self.key: state}, "waiting": {}, "ended": [self.input.key]})


def hand_over_states(node: OperatorNode, resharder: Resharder) -> None:
    """Each old state goes whole to one new worker, which goes on from one and flushes any more."""
    states = resharder.share_held(node, lambda state: [state])
    if states:
        resharder.new.states[node.key] = states[0]
    for state in states[1:]:
        resharder.new.hold_at(node.key, [node.flushing(state)])
    reshard_inputs(node, resharder)


class Builtin(Operator[Any, Any]):
    """An operator that knows how far to read.

    Its state is a dict, or None. What it holds is not part of that: a checkpoint saves those
    elements as unread input, so that other workers can take them one by one.
    """

    flushes_early = False  # when an acknowledging source cannot go on without what it holds

    def wanted(self, outputs: int) -> int:
        """How many inputs it surely needs for so many outputs. 0 ends the stream."""
        return outputs

    def parts(self, output: Any) -> Iterable[Any]:
        """The held elements that this output alone was made from. Spares a search of `held`."""
        raise NotImplementedError

    def as_input(self) -> Iterable[Any]:
        """What it holds, as the inputs that bring a new operator to the same point."""
        return self.held()

    def get_state(self) -> Any:
        return None


class Vectorized(Operator[Any, Any]):
    """An operator that is faster with many inputs at once."""

    def process_all(self, elements: Chunk) -> Chunk | None:
        """What `process` would give for them in turn; or None, having changed nothing."""
        raise NotImplementedError


class ByPosition(Builtin):
    """Goes by the positions of its inputs and not their values, so it can take whole chunks."""

    only_slices = False  # its outputs are a slice of the chunk, which then need not be a list
    position = 0

    def at(self, position: int, chunk: Chunk) -> Chunk:
        """The outputs for a chunk whose first element has this position."""
        raise NotImplementedError

    def process_chunk(self, chunk: Chunk) -> Chunk:
        self.position += len(chunk)
        return self.at(self.position - len(chunk), chunk)

    def process(self, element: Any) -> Chunk:
        return self.process_chunk([element])

    def get_state(self) -> Any:
        return {"position": self.position}

    def set_state(self, state: Any) -> None:
        self.position = state["position"]
