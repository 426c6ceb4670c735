"""The orders in which finished elements may be acknowledged: the source's, any, or by key.

Each keeps a source's tickets until `take_finished` gives them. Finishing its `oldest` frees some.

A consumer may finish tickets on its own thread. So `finished` only appends to a deque and sends a
signal, and all else runs on the pipeline's loop.
"""

from collections import deque
from collections.abc import Callable, Hashable
from itertools import compress, groupby
from operator import attrgetter
from typing import Any, Literal

from aiodata.engine.acks.tickets import Ticket
from aiodata.engine.tasks.channel import pop_many
from aiodata.engine.tasks.signal import Signal
from aiodata.errors import add_note
from aiodata.plan.functions import Function

AckOrder = Literal["source", "any"] | Callable[[Any], Hashable]

_is_open = attrgetter("open")
_source = attrgetter("source")


class _Queue:
    """Only its oldest ticket needs an owner: until that is finished there is nothing to do."""

    def __init__(self, changed: Signal) -> None:
        self.tickets: list[Ticket] = []
        self._changed = changed

    def add(self, tickets: list[Ticket]) -> None:
        if not self.tickets:
            tickets[0].owners = (self,)
        self.tickets += tickets

    def finished(self, ticket: Ticket) -> None:
        self._changed.notify()

    def has_finished(self) -> bool:
        return bool(self.tickets) and not self.tickets[0].open

    def take_finished(self) -> list[Ticket]:
        tickets = self.tickets
        count = next(compress(range(len(tickets)), map(_is_open, tickets)), len(tickets))
        finished = tickets[:count]
        del tickets[:count]
        if tickets:
            tickets[0].owners = (self,)
        return finished

    def oldest(self) -> Ticket:
        return self.tickets[0]

    def clear(self) -> None:
        self.tickets = []


class _AnyOrder:
    def __init__(self, changed: Signal) -> None:
        self._tickets: dict[Ticket, None] = {}  # oldest first
        self._finished: deque[Ticket] = deque()
        self._changed = changed

    def add(self, tickets: list[Ticket]) -> None:
        owners = (self,)
        for ticket in tickets:
            ticket.owners = owners
            self._tickets[ticket] = None

    def finished(self, ticket: Ticket) -> None:
        self._finished.append(ticket)
        if self._changed.waiters:
            self._changed.notify()

    def has_finished(self) -> bool:
        return bool(self._finished)

    def take_finished(self) -> list[Ticket]:
        finished = pop_many(self._finished, len(self._finished))
        for ticket in finished:
            del self._tickets[ticket]
        return finished

    def oldest(self) -> Ticket:
        return next(iter(self._tickets))

    def clear(self) -> None:
        self._tickets.clear()
        self._finished.clear()


class _KeyQueue(_Queue):
    def __init__(self, key: Hashable, due: "deque[_KeyQueue]", changed: Signal) -> None:
        super().__init__(changed)
        self.key = key
        self._due = due

    def finished(self, ticket: Ticket) -> None:
        self._due.append(self)
        self._changed.notify()


class _ByKey:
    """A key has a queue only while it has tickets, so the number of keys costs no memory."""

    def __init__(self, key_of: Function, changed: Signal) -> None:
        self._key_of = key_of.call
        self._queues: dict[Hashable, _KeyQueue] = {}
        self._due: deque[_KeyQueue] = deque()  # their oldest ticket is finished
        self._changed = changed

    def add(self, tickets: list[Ticket]) -> None:
        keys: list[Hashable] = []
        added = 0
        try:
            try:
                keys += map(self._key_of, map(_source, tickets))
            finally:
                for key, run in groupby(keys):  # a broker gives many of one partition in a row
                    if (queue := self._queues.get(key)) is None:
                        queue = self._queues[key] = _KeyQueue(key, self._due, self._changed)
                    start, added = added, added + len(list(run))
                    queue.add(tickets[start:added])
        except Exception as error:
            del tickets[added:]
            add_note(error, "raised by the source's ack_order function, or by its result")
            raise

    def has_finished(self) -> bool:
        return bool(self._due)

    def take_finished(self) -> list[Ticket]:
        finished: list[Ticket] = []
        for queue in pop_many(self._due, len(self._due)):
            while queue.has_finished():  # the next may have finished before it had an owner
                finished += queue.take_finished()
                if not queue.tickets:
                    del self._queues[queue.key]
        return finished

    def oldest(self) -> Ticket:
        return next(iter(self._queues.values())).oldest()

    def clear(self) -> None:
        for queue in self._queues.values():
            queue.clear()
        self._queues.clear()
        self._due.clear()


def checked_order(order: Any) -> AckOrder:
    if callable(order):
        if Function.of("ack_order", order).is_async:
            raise TypeError(f"ack_order must be a plain function, not an async one, got {order!r}")
    elif not isinstance(order, str) or order not in ("source", "any"):
        error = ValueError if isinstance(order, str) else TypeError
        raise error(f'ack_order must be "source", "any" or a function, got {order!r}')
    return order  # type: ignore[no-any-return]


def new_order(order: AckOrder, changed: Signal) -> _Queue | _AnyOrder | _ByKey:
    """`changed` is notified when there may be something to acknowledge."""
    if callable(order):
        return _ByKey(Function.of("ack_order", order), changed)
    return _AnyOrder(changed) if order == "any" else _Queue(changed)
