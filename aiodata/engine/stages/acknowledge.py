"""The stage after a source that acknowledges: it enters each element in a tracker."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, runtime_checkable

from aiodata.contract import Source, defines
from aiodata.engine.acks.orders import AckOrder
from aiodata.engine.acks.tickets import Ticket, unowned
from aiodata.engine.acks.tracker import AckTracker
from aiodata.engine.core.buffered import BufferedStage
from aiodata.engine.core.context import Context
from aiodata.engine.core.stage import Chunks, Stage, runs
from aiodata.engine.failures import blame
from aiodata.errors import AiodataError
from aiodata.plan.functions import Function
from aiodata.plan.node import Node, Trait


@runtime_checkable
class ConnectedSource(Protocol):
    """The stage of a `Source`, which stays connected until its last acknowledgement."""

    source: Source[Any]
    on_elements: Callable[[], None] | None  # called when a read has given some

    def unread(self) -> list[Any] | None: ...

    def end_acks(self) -> None: ...


class Acknowledge(Node):
    kind = "ack"
    declares = Trait.ACKNOWLEDGES | Trait.LIVE
    ack: Function | None = None  # None: that of its `Source`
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


@runs(Acknowledge)
class _AcknowledgeStage(Stage):
    def __init__(self, node: Acknowledge, context: Context) -> None:
        refuse_if_nested(node, context)
        super().__init__(node, context)
        # A resume or a shard may stand between. There is none if the source had ended.
        self._connected = next((s for s in self.tree() if isinstance(s, ConnectedSource)), None)
        source = self._connected.source if self._connected else Source()
        ack = node.ack or Function.of("ack", source.ack)
        order = source.ack_order if self._connected else node.order
        self.tracker = AckTracker(node, ack, self.run.acks, order, self.run.options.max_unacked)
        self._source = source
        self._has_partitions = defines(type(source), "partition")
        self._latest: dict[Any, Ticket] = {}  # of each partition
        if self._connected is not None:
            source._on_flush = self.tracker.request_flush
            self._connected.on_elements = partial(setattr, self.tracker, "wants_flush", False)

    def input_context(self) -> Context:
        return super().input_context().but(tracking=False)

    def partitions(self) -> list[Any]:
        """Each with whether more of it is on the way. A source without any is one partition."""
        source, latest = self._source, self._latest
        unread = self._connected.unread() if self._connected else []
        busy = {name for name, ticket in latest.items() if ticket.open}
        busy.update(map(source.partition, (unread or [])[: None if self._has_partitions else 1]))
        return [
            ((self.node.key, each), unread is None or each in busy or source.is_behind(each))
            for each in (source.partitions() if self._has_partitions else [None])
        ]

    def _name_partitions(self, tickets: list[Ticket]) -> None:
        key, latest, partition = self.node.key, self._latest, self._source.partition
        name: tuple[int, Any] = key, None
        if not self._has_partitions:
            latest[None] = tickets[-1]
            for ticket in tickets:
                ticket.partition = name
            return
        for ticket in tickets:
            if (own := partition(ticket.source)) != name[1]:
                name = key, own
            ticket.partition = name
            latest[own] = ticket

    async def generate(self) -> Chunks:
        acks, tracker = self.run.acks, self.tracker
        acks.start(tracker, partial(self._after_last_ack, self.upstream))
        while True:
            if tracker.room() <= 0:
                await tracker.wait_for_room()
            if not (chunk := await self.pull(max(1, min(self.want, tracker.room())))):
                return
            tickets = unowned(chunk)
            try:
                if self.node.has(Trait.COMMITS):  # a commit finishes it, whatever the stages do
                    acks.uncommitted += unowned([chunk])
                    tracker.add(acks.uncommitted[-1:])
                else:
                    tracker.add(tickets)
            except Exception as error:  # the elements before one with a bad key still pass
                self.error = blame(error, self.node)
            if tickets and (self._has_partitions or self.node.has(Trait.COMMITS)):
                self._name_partitions(tickets)
            del chunk
            if tickets:
                yield tickets
            if self.error is not None:
                raise self.error

    def _after_last_ack(self, source: Stage) -> None:
        read = source.channel.written if isinstance(source, BufferedStage) else 0
        if (left := read - self.tracker.acknowledged) > 0:
            source.meter.count("unacknowledged", left)
        if self._connected is not None:
            self._connected.end_acks()

    async def release(self) -> None:
        self.tracker.retire()


def refuse_if_nested(node: Node, context: Context) -> None:
    if context.path:
        raise AiodataError(
            f"{node.place} acknowledges, which a dataset inside flat_map or interleave "
            "cannot do. Combine such sources with Dataset.merge"
        )
