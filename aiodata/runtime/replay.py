"""Delivers the elements that a checkpoint found waiting at a stage's output."""

from collections import deque
from collections.abc import Iterable
from time import perf_counter
from typing import TYPE_CHECKING, Any

from aiodata.plan.node import Node, plan_node
from aiodata.runtime.snapshot import Redo, Snapshot
from aiodata.runtime.stage import Chunks, Stage

if TYPE_CHECKING:
    from aiodata.runtime.context import Context


@plan_node
class _Held(Node):
    kind = "restored"
    element: Any

    def start(self, context: "Context") -> Stage:
        return ReplayStage(self, context, [self.element], None)


class ReplayStage(Stage):
    """The waiting elements, then the `rest`: the stage itself, unless it had ended."""

    counts_own_output = True  # it shares the meter of the stage that it stands in for

    def __init__(
        self, node: Node, context: "Context", waiting: Iterable[Any], rest: Stage | None
    ) -> None:
        super().__init__(node, context, inputs=())
        self.waiting = deque(waiting)
        self.rest = rest
        self.redoing: Stage | None = None
        if self.waiting and type(self.waiting[0]) is not Redo:
            self.meter.sample(self.waiting[0], perf_counter())

    def children(self) -> list[Stage]:
        return [stage for stage in (self.redoing, self.rest) if stage is not None]

    async def generate(self) -> Chunks:
        waiting = self.waiting
        while waiting:
            chunk: list[Any] = []
            while waiting and len(chunk) < self.want and type(waiting[0]) is not Redo:
                chunk.append(waiting.popleft())
            if chunk:
                self.meter.elements += len(chunk)
                yield chunk
                continue
            plan = _feeding(self.context.nodes[self.node.key], waiting.popleft())
            self.redoing = self.context.resuming(None).build(plan)
            while chunk := await self.redoing.take(1):
                yield chunk
            self.redoing = None
        while self.rest is not None and (chunk := await self.rest.take(self.want)):
            yield chunk

    def save(self, snapshot: Snapshot) -> None:
        key = self.node.key
        if self.redoing is not None:
            for at, held in sorted(snapshot.nested(self.redoing)["waiting"].items(), reverse=True):
                redone = (x if at == key or type(x) is Redo else Redo(at, x) for x in held)
                snapshot.hold_at(key, redone)
        snapshot.hold_at(key, self.waiting)
        if self.rest is None:
            snapshot.ended.append(key)
        else:
            snapshot.add(self.rest)


def _feeding(node: Node, redo: Redo) -> Node:
    if node.key == redo.after:
        return _Held(element=redo.value, key=node.key, internal=True)
    return node.over(_feeding(node.input, redo))
