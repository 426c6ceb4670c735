"""Acknowledging one pass over a source, in source order."""

from collections.abc import Callable, Iterable
from itertools import compress
from operator import attrgetter
from typing import Any, Protocol

from aiodata.engine.acks.tickets import Ticket, unowned
from aiodata.engine.failures import blame
from aiodata.engine.tasks.signal import Signal
from aiodata.notes import add_note
from aiodata.options import Options
from aiodata.plan.functions import Function, is_awaitable
from aiodata.plan.node import Node

Holdings = Callable[[], Iterable[Ticket]]

_is_open = attrgetter("open")


class Pipeline(Protocol):
    """What a tracker shares with the stages."""

    options: Options
    draining: bool
    trackers: set["AckTracker"]
    stall_listeners: set[Signal]


class AckTracker:
    """The elements that were read and are not yet acknowledged."""

    def __init__(self, node: Node, ack: Function, run: Pipeline) -> None:
        self.node = node
        self.closed = False
        self.acknowledged = 0
        self.stuck: list[Holdings] = []  # of stages that need more input to let go of these
        self.changed = Signal()
        self.freed = Signal()
        self._ack = ack.given
        self._run = run
        self._limit = run.options.max_unacked
        self._stalled = False  # the source waits for room
        self._tickets: list[Ticket] = []
        self._elements: list[Any] = []
        self._ending = False
        self._retired = False
        self._past_leftovers = False

    def room(self) -> int:
        return self._limit - len(self._tickets)

    async def wait_for_room(self) -> None:
        """Also returns if only another element can get things moving."""
        self._stalled = True
        self._announce_stall()
        try:
            await self.freed.wait(
                lambda: (
                    self.room() > 0
                    or self._run.draining
                    or any(self.waits_for(holdings()) for holdings in self.stuck)
                )
            )
        finally:
            self._stalled = False

    def _announce_stall(self) -> None:
        if self._stalled and self.room() <= 0:
            for listener in list(self._run.stall_listeners):
                listener.notify()

    def issue(self, elements: list[Any]) -> list[Ticket]:
        tickets = unowned(elements)
        self._tickets += tickets
        self._elements += elements
        self._watch_oldest()
        return tickets

    def _watch_oldest(self) -> None:
        """Only the oldest ticket needs an owner: until it is finished there is nothing to do."""
        if self._tickets:
            self._tickets[0].owners = (self,)

    def finish(self) -> None:
        self.changed.notify()

    def waits_for(self, held: Iterable[Ticket]) -> bool:
        """Whether the source cannot go on until one of these is finished."""
        if not self._stalled or self.room() > 0:
            return False
        oldest = self._tickets[0]
        return any(ticket.is_made_from(oldest) for ticket in held)

    def end(self, *, past_leftovers: bool) -> None:
        """No more will be finished. After a normal end, leftovers do not hold back the rest."""
        self._ending = True
        self._past_leftovers = past_leftovers
        self.changed.notify()

    def retire(self) -> None:
        """The source has ended, so the tracker may end as soon as it is empty."""
        self._retired = True
        self.changed.notify()

    def _is_over(self) -> bool:
        return self._ending or (self._retired and not self._tickets)

    def _has_finished(self) -> bool:
        return bool(self._tickets) and not self._tickets[0].open

    async def keep_acknowledging(self) -> None:
        try:
            while not self._is_over() or self._has_finished():
                await self.changed.wait(lambda: self._is_over() or self._has_finished())
                tickets = self._tickets
                count = next(compress(range(len(tickets)), map(_is_open, tickets)), len(tickets))
                await self._send(self._elements[:count])
                del tickets[:count], self._elements[:count]
                self._watch_oldest()
                self.freed.notify()
                self._announce_stall()  # past the limit, it now waits for another element
            if self._past_leftovers:
                finished = (not ticket.open for ticket in self._tickets)
                await self._send(list(compress(self._elements, finished)))
        finally:
            self.closed = True
            self._tickets, self._elements = [], []  # the oldest ticket refers back to the tracker
            self._run.trackers.discard(self)
            self.freed.notify()

    async def _send(self, elements: list[Any]) -> None:
        if not elements:
            return
        try:
            if is_awaitable(result := self._ack(elements)):
                await result
        except Exception as error:
            add_note(error, "raised by the source's ack function")
            raise blame(error, self.node)  # noqa: B904
        self.acknowledged += len(elements)
