"""Acknowledging one pass over a source."""

from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any, Protocol

from aiodata.engine.acks.orders import AckOrder, Chunks, Order, new_order
from aiodata.engine.acks.tickets import Ticket
from aiodata.engine.failures import blame
from aiodata.engine.tasks.signal import Signal
from aiodata.errors import add_note
from aiodata.plan.calls.functions import Function, is_awaitable
from aiodata.plan.node import Node, Trait

Holdings = Callable[[], Iterable[Ticket]]


class Pipeline(Protocol):
    """What a tracker shares with the stages."""

    draining: bool
    trackers: set["AckTracker"]
    stall_listeners: set[Signal]


class AckTracker:
    """The elements that were read and are not yet acknowledged."""

    def __init__(
        self, node: Node, ack: Function, run: Pipeline, order: AckOrder, limit: int
    ) -> None:
        self.node = node
        self.closed = False
        self.acknowledged = 0
        self.wants_flush = False  # the source gives no more until it hears of earlier elements
        self.stuck: list[Holdings] = []  # of stages that need more input to let go of these
        self.changed = Signal()
        self.freed = Signal()
        self._ack = ack.given
        self._run = run
        self._limit = limit
        self._stalled = False  # the source waits for room
        self._commits = node.has(Trait.COMMITS)
        self._tickets: Order = (
            Chunks(self.changed) if self._commits else new_order(order, self.changed)
        )
        self._sending = 0  # how many the ack function has been given, and is not done with
        self._ending = False
        self._retired = False

    def room(self) -> int:
        return self._limit - len(self._tickets) - self._sending

    async def wait_for_room(self) -> None:
        """Also returns if only another element can get things moving."""
        self._stalled = True
        self._announce_stall()
        try:
            await self.freed.wait(
                lambda: (
                    self.room() > 0
                    or self._run.draining
                    or any(self.waits_for(holdings) for holdings in self.stuck)
                )
            )
        finally:
            self._stalled = False

    def request_flush(self) -> None:
        self.wants_flush = True
        self._announce_stall()

    def is_at_limit(self) -> bool:
        return self._stalled and self.room() <= 0

    def _announce_stall(self) -> None:
        if self.wants_flush or self.is_at_limit():
            for listener in list(self._run.stall_listeners):
                listener.notify()

    def add(self, tickets: list[Ticket]) -> None:
        """If this raises, it has cut the list down to the tickets that it took."""
        self._tickets.add(tickets)

    def waits_for(self, held: Holdings) -> bool:
        """Whether the source cannot go on until one of these is finished."""
        is_stalled = self.is_at_limit() or (self.wants_flush and self._tickets)
        if not is_stalled or self._sending or self._tickets.has_finished():
            return False
        oldest = self._tickets.oldest()
        return any(ticket.is_made_from(oldest) for ticket in held())

    def is_blocked_by(self, held: Holdings) -> bool:
        """The same at `max_unacked` alone. A source that asks for a flush can do without."""
        return self.is_at_limit() and self.waits_for(held)

    def end(self) -> None:
        """No more will be finished."""
        self._ending = True
        self.changed.notify()

    def retire(self) -> None:
        """The source has ended, so the tracker may end as soon as it is empty."""
        self._retired = True
        self.changed.notify()

    def _is_over(self) -> bool:
        return self._ending or (self._retired and not self._tickets)

    async def keep_acknowledging(self) -> None:
        try:
            while not self._is_over() or self._tickets.has_finished():
                await self.changed.wait(lambda: self._is_over() or self._tickets.has_finished())
                await self._send(self._take_finished())
                self.freed.notify()
                self._announce_stall()  # past the limit, it now waits for another element
        finally:
            self.closed = True
            self._stalled = False
            self._tickets.clear()  # they and their owners refer to each other
            self._run.trackers.discard(self)
            self.freed.notify()

    def _take_finished(self) -> list[Any]:
        sources = [ticket.source for ticket in self._tickets.take_finished()]
        return list(chain.from_iterable(sources)) if self._commits else sources

    async def _send(self, elements: list[Any]) -> None:
        if not elements:
            return
        self._sending = count = len(elements)
        try:
            if is_awaitable(result := self._ack(elements)):
                await result
        except Exception as error:
            add_note(error, "raised by the source's ack function")
            raise blame(error, self.node)  # noqa: B904
        self._sending = 0
        self.acknowledged += count
