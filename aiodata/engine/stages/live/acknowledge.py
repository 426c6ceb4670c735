"""The stage after a source that acknowledges: it enters each element in a tracker."""

from dataclasses import field
from functools import partial
from typing import Any, Protocol, runtime_checkable

from aiodata.engine.acks.orders import AckOrder
from aiodata.engine.acks.tickets import unowned
from aiodata.engine.acks.tracker import AckTracker
from aiodata.engine.core.buffered import BufferedStage
from aiodata.engine.core.context import Context
from aiodata.engine.core.stage import Chunk, Chunks, Stage, runs
from aiodata.engine.failures import blame
from aiodata.errors import AiodataError
from aiodata.fields import NO_EFFECT
from aiodata.plan.calls.functions import Function
from aiodata.plan.node import Node, Trait, plan_node
from aiodata.plan.nodes.calls import Calls
from aiodata.plan.nodes.passing import Relay


@runtime_checkable
class AcknowledgedSource(Protocol):
    """A source's stage that takes the acknowledgements of its own pass."""

    async def acknowledge(self, elements: list[Any]) -> None: ...


@runtime_checkable
class ConnectedSource(Protocol):
    """A source's stage that stays connected until its last acknowledgement."""

    def ack_order(self) -> AckOrder: ...

    def end_acks(self) -> None: ...


@plan_node
class Acknowledge(Node):
    kind = "ack"
    declares = Trait.ACKNOWLEDGES | Trait.LIVE
    ack: Function | None = None  # None: the source's stage is an `AcknowledgedSource`
    order: AckOrder = "source"
    # A `Cursor` follows its elements, so they need no tickets.
    counted: bool = field(default=False, metadata=NO_EFFECT)

    @property
    def label(self) -> str:
        return self.input.label

    def cannot_resume(self) -> str:
        return "its source keeps the position itself, and sends again what was not acknowledged"


def with_cursor(plan: Node) -> Node:
    """Spares the tickets if every element reaches the end of the plan, in the source's order."""
    chain, node = [], plan
    while isinstance(node, Relay | Calls) and node.has(Trait.ONE_TO_ONE) and not node.varies():
        chain.append(node)
        node = node.input
    if not isinstance(node, Acknowledge):
        return plan
    node = node.changed(counted=True)
    for later in reversed(chain):
        node = later.over(node)
    return node


class _AcknowledgeStage(Stage):
    def __init__(self, node: Acknowledge, context: Context) -> None:
        super().__init__(node, context)
        self.tracked = not node.counted
        if (ack := node.ack) is None:
            assert isinstance(self.upstream, AcknowledgedSource)
            ack = Function.of("ack", self.upstream.acknowledge)
        source, run = self.upstream, self.run
        order = source.ack_order() if isinstance(source, ConnectedSource) else node.order
        self.tracker = AckTracker(node, ack, run, order, run.options.max_unacked)
        if node.counted:
            run.cursor = self.tracker.cursor

    async def generate(self) -> Chunks:
        run, tracker = self.run, self.tracker
        run.trackers.add(tracker)
        run.acknowledgers.spawn(partial(self._keep_acknowledging, self.upstream))
        while True:
            if tracker.room() <= 0:
                await tracker.wait_for_room()
            if not (chunk := await self.pull(max(1, min(self.want, tracker.room())))):
                return
            if chunk := self._entered(chunk):
                yield chunk
            if self.error is not None:
                raise self.error

    def at_hand(self, want: int) -> Chunk:
        if self.error is not None or (room := self.tracker.room()) <= 0:
            return []
        chunk = self.upstream.at_hand(min(want, room))
        return chunk and self._entered(chunk)

    def _entered(self, chunk: Chunk) -> Chunk:
        """The elements before one with a bad key still pass. The next `take` raises."""
        try:
            if self.tracked:
                self.tracker.add(chunk := unowned(chunk))
            else:
                self.tracker.cursor.add(chunk)
        except Exception as error:
            self.error = blame(error, self.node)
        return chunk

    async def _keep_acknowledging(self, source: Stage) -> None:
        try:
            await self.tracker.keep_acknowledging()
        finally:
            read = source.channel.written if isinstance(source, BufferedStage) else 0
            if (left := read - self.tracker.acknowledged) > 0:
                source.meter.count("unacknowledged", left)
            if isinstance(source, ConnectedSource):
                source.end_acks()

    def drain(self) -> None:
        self.tracker.freed.notify()

    async def release(self) -> None:
        self.tracker.retire()


def refuse_if_nested(node: Node, context: Context) -> None:
    if context.path:
        raise AiodataError(
            f"{node.place} acknowledges, which a dataset inside flat_map or interleave "
            "cannot do. Combine such sources with Dataset.merge"
        )


@runs(Acknowledge)
def _start_acknowledge(node: Acknowledge, context: Context) -> Stage:
    refuse_if_nested(node, context)
    return _AcknowledgeStage(node, context)
