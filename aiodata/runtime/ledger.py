"""Acknowledging one pass over a source, in source order."""

from collections import deque
from collections.abc import Iterable
from itertools import compress, islice, takewhile
from typing import TYPE_CHECKING, Any

from aiodata.plan.functions import Function, is_awaitable
from aiodata.plan.node import Node
from aiodata.runtime.failures import blame
from aiodata.runtime.signal import Signal
from aiodata.runtime.tickets import Ticket

if TYPE_CHECKING:
    from aiodata.runtime.run import Run


class Ledger:
    """The elements that were read and are not yet acknowledged."""

    def __init__(self, node: Node, ack: Function, run: "Run") -> None:
        self.node = node
        self.closed = False
        self.stalled = False  # the source waits for room
        self.changed = Signal()
        self.freed = Signal()
        self._ack = ack.given
        self._run = run
        self._limit = run.options.max_unacked
        self._overdraft = 0
        self._tickets: deque[Ticket] = deque()
        self._elements: deque[Any] = deque()
        self._ending = False
        self._retired = False
        self._past_leftovers = False

    def room(self) -> int:
        return max(self._limit - len(self._tickets), self._overdraft)

    def issue(self, elements: list[Any]) -> list[Ticket]:
        owners = (self,)
        tickets = [Ticket(element, owners) for element in elements]
        self._overdraft = 0
        self._tickets.extend(tickets)
        self._elements.extend(elements)
        return tickets

    def finish(self) -> None:
        if self.changed.waiters:
            self.changed.notify()

    def waits_for(self, held: Iterable[Ticket]) -> bool:
        """Whether the source cannot go on until one of these is finished."""
        if not self.stalled or self.room() > 0:
            return False
        oldest = self._tickets[0]
        return any(ticket.is_made_from(oldest) for ticket in held)

    def overdraw(self, count: int) -> None:
        """Lets the source pass its limit, for a stage that can only emit when it is full."""
        self._overdraft = count
        self.freed.notify()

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
            error.add_note("aiodata: raised by the source's ack function")
            raise blame(error, self.node)  # noqa: B904
