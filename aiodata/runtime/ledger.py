"""Acknowledging one pass over a source, in source order."""

from collections import deque
from collections.abc import Callable, Iterable
from itertools import compress, islice, takewhile
from typing import TYPE_CHECKING, Any

from aiodata.plan.functions import Function, is_awaitable
from aiodata.plan.node import Node
from aiodata.runtime.failures import blame
from aiodata.runtime.notes import add_note
from aiodata.runtime.signal import Signal
from aiodata.runtime.tickets import Ticket

if TYPE_CHECKING:
    from aiodata.runtime.run import Run

Holdings = Callable[[], Iterable[Ticket]]


class Ledger:
    """The elements that were read and are not yet acknowledged."""

    def __init__(self, node: Node, ack: Function, run: "Run") -> None:
        self.node = node
        self.closed = False
        self.stuck: list[Holdings] = []  # of stages that need more input to let go of these
        self.changed = Signal()
        self.freed = Signal()
        self._ack = ack.given
        self._run = run
        self._limit = run.options.max_unacked
        self._stalled = False  # the source waits for room
        self._tickets: deque[Ticket] = deque()
        self._elements: deque[Any] = deque()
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
        owners = (self,)
        tickets = [Ticket(element, owners) for element in elements]
        self._tickets.extend(tickets)
        self._elements.extend(elements)
        return tickets

    def finish(self) -> None:
        if self.changed.waiters:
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
        """The source has ended, so the ledger may end as soon as it is empty."""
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
                count = len(list(takewhile(lambda ticket: not ticket.open, self._tickets)))
                await self._send(list(islice(self._elements, count)))
                for _ in range(count):
                    self._tickets.popleft()
                    self._elements.popleft()
                self.freed.notify()
                self._announce_stall()  # past the limit, it now waits for another element
            if self._past_leftovers:
                finished = (not ticket.open for ticket in self._tickets)
                await self._send(list(compress(self._elements, finished)))
        finally:
            self.closed = True
            self._run.ledgers.discard(self)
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
