"""The stage after a source that acknowledges: it enters each element in a tracker."""

from functools import partial
from typing import Any, Protocol, runtime_checkable

from aiodata.contract import Source, defines
from aiodata.engine.acks.orders import AckOrder
from aiodata.engine.acks.tickets import unowned
from aiodata.engine.acks.tracker import AckTracker
from aiodata.engine.core.buffered import BufferedStage
from aiodata.engine.core.context import Context
from aiodata.engine.core.stage import Chunks, Stage, runs
from aiodata.engine.failures import blame
from aiodata.errors import AiodataError
from aiodata.plan.calls.functions import Function
from aiodata.plan.node import Node, Trait, plan_node


@runtime_checkable
class AcknowledgedSource(Protocol):
    """A source's stage that takes the acknowledgements of its own pass."""

    async def acknowledge(self, elements: list[Any]) -> None: ...


@runtime_checkable
class ConnectedSource(Protocol):
    """The stage of a `Source`, which stays connected until its last acknowledgement."""

    source: Source[Any]

    def end_acks(self) -> None: ...


@plan_node
class Acknowledge(Node):
    kind = "ack"
    declares = Trait.ACKNOWLEDGES | Trait.LIVE
    ack: Function | None = None  # None: the source's stage is an `AcknowledgedSource`
    order: AckOrder = "source"

    @property
    def label(self) -> str:
        return self.input.label

    def cannot_resume(self) -> str:
        return "its source keeps the position itself, and sends again what was not acknowledged"


class Commit(Acknowledge):
    """After a source whose position is in the checkpoint."""

    declares = Trait.COMMITS | Trait.LIVE

    def cannot_resume(self) -> None:  # type: ignore[override]
        return None


class _AcknowledgeStage(Stage):
    def __init__(self, node: Acknowledge, context: Context) -> None:
        super().__init__(node, context)
        self.tracked = True
        # A resume or a shard may stand between. There is none if the source had ended.
        self._connected = next((s for s in self.tree() if isinstance(s, ConnectedSource)), None)
        source = self._connected.source if self._connected else Source()
        if isinstance(self.upstream, AcknowledgedSource):
            ack = Function.of("ack", self.upstream.acknowledge)
        else:
            ack = node.ack or Function.of("ack", source.ack)
        order = source.ack_order if self._connected else node.order
        self.tracker = AckTracker(node, ack, self.run, order, self.run.options.max_unacked)
        self._partition_of = source.partition if defines(type(source), "partition") else None
        self._source = source

    def partitions(self) -> list[Any]:
        found = self._source.partitions() if self._partition_of else ()
        return [(self.node.key, each) for each in found]

    async def generate(self) -> Chunks:
        run, tracker = self.run, self.tracker
        run.trackers.add(tracker)
        run.acknowledgers.spawn(partial(self._keep_acknowledging, self.upstream))
        while True:
            if tracker.room() <= 0:
                await tracker.wait_for_room()
            if not (chunk := await self.pull(max(1, min(self.want, tracker.room())))):
                return
            try:
                tracker.add(tickets := unowned(chunk))
            except Exception as error:  # the elements before one with a bad key still pass
                self.error = blame(error, self.node)
            if self.node.has(Trait.COMMITS):  # a commit finishes these, whatever the stages do
                run.uncommitted += tickets
                tickets = unowned(chunk[: len(tickets)])
            if self._partition_of is not None:
                for ticket in tickets:
                    ticket.partition = self.node.key, self._partition_of(ticket.source)
            del chunk
            if tickets:
                yield tickets
            if self.error is not None:
                raise self.error

    async def _keep_acknowledging(self, source: Stage) -> None:
        try:
            await self.tracker.keep_acknowledging()
        finally:
            read = source.channel.written if isinstance(source, BufferedStage) else 0
            if (left := read - self.tracker.acknowledged) > 0:
                source.meter.count("unacknowledged", left)
            if self._connected is not None:
                self._connected.end_acks()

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
