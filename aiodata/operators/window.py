"""window: sliding windows, each a dataset of its own."""

from collections.abc import Callable, Mapping
from typing import Any

from aiodata.elements.structure import transpose
from aiodata.engine.checkpoint.snapshot import Snapshot
from aiodata.engine.core.context import Context
from aiodata.engine.core.stage import Chunk, Chunks, Stage, runs
from aiodata.plan.node import Node, State, Trait, plan_node


@plan_node
class Window(Node):
    kind = "window"
    declares = Trait.POSITIONAL | Trait.UNTRACKABLE
    size: int
    shift: int
    stride: int
    drop_remainder: bool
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

    def arguments(self) -> Mapping[str, Any]:
        names = ("size", "shift", "stride", "drop_remainder")
        return {name: getattr(self, name) for name in names}


@runs(Window)
class _WindowStage(Stage):
    node: Window

    def __init__(self, node: Window, context: Context) -> None:
        super().__init__(node, context)
        self.held: Chunk = []
        self.to_skip: int = context.state(node).get("to_skip", 0)

    async def generate(self) -> Chunks:
        node = self.node
        while True:
            while (missing := node.span - len(self.held)) > 0:
                if not (chunk := await self.pull(self.to_skip + missing)):
                    break
                self.held += chunk[self.to_skip :]
                self.to_skip = max(0, self.to_skip - len(chunk))
            if not self.held or (missing > 0 and node.drop_remainder):
                return
            elements = self.held[:: node.stride]
            try:
                windows = [transpose(elements, node.as_dataset)]
            except ValueError as error:
                await self.report(elements, error)
                windows = []
            self.to_skip = max(0, node.shift - len(self.held))
            del self.held[: node.shift]
            if windows:
                yield windows

    def state(self, snapshot: Snapshot) -> State:
        snapshot.hold(self.upstream, self.held)
        return {"to_skip": self.to_skip}
