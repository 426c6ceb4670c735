"""window: sliding windows, each a dataset of its own."""

from collections.abc import Callable, Iterator
from typing import Any

from aiodata.contract import Operator
from aiodata.elements.structure import transpose
from aiodata.plan.node import Pass, Trait, argument, plan_node
from aiodata.plan.nodes.operator import OperatorNode


@plan_node
class Window(OperatorNode):
    kind = "window"
    declares = Trait.POSITIONAL | Trait.SELF_CONTAINED
    size: int = argument()
    shift: int = argument()
    stride: int = argument()
    drop_remainder: bool = argument()
    as_dataset: Callable[[list[Any]], Any]

    @property
    def span(self) -> int:
        return (self.size - 1) * self.stride + 1

    def cardinality(self) -> int:
        size = self.input.cardinality()
        if size < 0:
            return size
        if self.drop_remainder:
            return max(0, (size - self.span) // self.shift + 1)
        return -(-size // self.shift)

    def operator(self, context: Pass) -> Operator[Any, Any]:
        return _Windowing(self)


class _Windowing(Operator[Any, Any]):
    names_inputs = True

    def __init__(self, node: Window) -> None:
        self.node = node
        self.span = node.span
        self.elements: list[Any] = []
        self.to_skip = 0

    def inputs_needed(self, outputs: int) -> int:
        return self.to_skip + self.span - len(self.elements) + (outputs - 1) * self.node.shift

    def process(self, element: Any) -> list[Any]:
        if self.to_skip:
            self.to_skip -= 1
            self.let_go([element])
            return []
        self.elements.append(element)
        return [self.next_window()] if len(self.elements) == self.span else []

    def flush(self) -> Iterator[Any]:
        while self.elements and not self.node.drop_remainder:
            yield self.next_window()

    def next_window(self) -> Any:
        node = self.node
        members = self.elements[:: node.stride]
        self.to_skip = max(0, node.shift - len(self.elements))
        self.let_go(self.elements[: node.shift])
        del self.elements[: node.shift]
        return self.made_from(transpose(members, node.as_dataset), members, keep=True)

    def held_as_input(self) -> list[Any]:
        return self.elements

    def get_state(self) -> Any:
        return {"to_skip": self.to_skip}

    def set_state(self, state: Any) -> None:
        self.to_skip = state["to_skip"]
