"""The source behind `Inbox.dataset()`."""

import threading
from collections import deque
from collections.abc import Hashable
from time import perf_counter
from typing import Any

from aiodata.elements.copies import are_immutable, own_copy
from aiodata.engine.acks.tickets import Ticket, unowned
from aiodata.engine.core.stage import Chunks, Stage, runs
from aiodata.engine.stats.meter import Meter
from aiodata.engine.tasks.channel import pop_many
from aiodata.engine.tasks.signal import Signal
from aiodata.plan.node import Node, State, Trait


class Mailbox:
    """The elements that an inbox has accepted. Producers may be on any thread."""

    def __init__(self) -> None:
        self.items: deque[Any] = deque()
        self.closed = False
        # Nothing is accepted once a reader has seen the end. A signal handler may re-enter.
        self.accepting = threading.RLock()
        self.readable = Signal()
        self.room = Signal()

    def close(self) -> None:
        with self.accepting:
            self.closed = True
        self.readable.notify(later=True)
        self.room.notify(later=True)

    def is_ready(self) -> object:
        return self.closed or self.items

    def take(self, most: int) -> list[Any] | None:
        """None at the end."""
        with self.accepting:
            if self.closed and not self.items:
                return None
            items = self.items
            chunk = [items.popleft()] if most == 1 and items else pop_many(items, most)
        if self.room.waiters:
            self.room.notify(len(chunk))
        return chunk


class _Undelivered:
    """The elements that one pipeline has taken from an inbox. It gives back those not finished."""

    def __init__(self, mailbox: Mailbox, meter: Meter) -> None:
        self._mailbox = mailbox
        self._meter = meter
        self._open: dict[Ticket, Any] = {}  # each as it was put in, which a map may change

    def add(self, elements: list[Any]) -> list[Ticket]:
        tickets, owners = unowned(elements), (self,)
        for ticket in tickets:
            ticket.owners = owners
        if not are_immutable(map(type, elements)):
            elements = list(map(own_copy, elements))
        self._open.update(zip(tickets, elements, strict=True))
        return tickets

    def finished(self, ticket: Ticket) -> None:
        self._open.pop(ticket, None)

    def __call__(self) -> None:
        left, self._open = list(self._open.values()), {}
        if left:
            self._meter.count("returned", len(left))
            with self._mailbox.accepting:
                self._mailbox.items.extendleft(reversed(left))
            self._mailbox.readable.notify()


class InboxSource(Node):
    kind = "inbox"
    declares = Trait.STREAMS | Trait.ONE_SHOT | Trait.LIVE
    mailbox: Mailbox

    def queue(self) -> Hashable:
        return self.mailbox

    def cannot_resume(self) -> str:
        return "what an Inbox has given cannot be read again. Stop with drain() instead"


@runs(InboxSource)
class _InboxStage(Stage):
    def setup(self, node: InboxSource, saved: State) -> None:
        self.mailbox = node.mailbox
        self.is_source = False  # it ends when the inbox is closed and empty
        fresh = _Undelivered(self.mailbox, self.meter)
        undelivered = self.run.exit_checks.setdefault(self.mailbox, fresh)
        assert isinstance(undelivered, _Undelivered)
        self.undelivered = undelivered

    async def generate(self) -> Chunks:
        mailbox, items = self.mailbox, self.mailbox.items
        while True:
            if not items:
                await self._wait_for_input()
            if (chunk := mailbox.take(self.want)) is None:
                return
            if chunk:
                yield self.undelivered.add(chunk) if self.tracked else chunk

    async def _wait_for_input(self) -> None:
        mailbox, meter = self.mailbox, self.meter
        meter.waiting_since = started = perf_counter()
        try:
            await mailbox.readable.wait(mailbox.is_ready)
        except BaseException:
            meter.seconds += perf_counter() - started  # `take` counts only reads that finish
            raise
        finally:
            meter.waiting_since = None
        self.run.had_turn()  # or the next stages would hold this element for a needless one

    def drain(self) -> None:
        self.mailbox.close()
