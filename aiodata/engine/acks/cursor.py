"""Following elements by counting, where they reach the consumer one for one and in order."""

from typing import Any

from aiodata.engine.acks.orders import BAD_KEY, AckOrder, Order
from aiodata.engine.acks.tickets import Ticket, unowned
from aiodata.engine.tasks.atomic import atomic
from aiodata.engine.tasks.signal import Signal
from aiodata.errors import add_note


class Cursor(Ticket):
    """One ticket for all the elements of a source: each `finish` means the oldest open one.

    The stages pass bare elements. Only the consumer holds this, once for each that it has received.
    Nothing overtakes, so what is finished may be acknowledged whatever the source's order is.
    """

    __slots__ = ("_key_of", "_tickets", "changed", "done", "elements")

    def __init__(self, order: AckOrder, tickets: Order, changed: Signal) -> None:
        super().__init__(None, ())
        self.elements: list[Any] = []  # as the source gave them, oldest first
        self.done = 0  # how many of those are finished
        self.changed = changed
        self._key_of = order if callable(order) else None
        self._tickets = tickets

    def add(self, elements: list[Any]) -> None:
        """If this raises, it has cut the list down to the elements that it took."""
        checked: list[int] = []
        try:
            if self._key_of is not None:  # a bad key fails as it would with tickets
                checked += map(hash, map(self._key_of, elements))
        except Exception as error:
            del elements[len(checked) :]
            add_note(error, BAD_KEY)
            raise
        finally:
            self.elements += elements

    @atomic
    def finish(self) -> None:
        self.done += 1
        if self.changed.waiters:
            self.changed.notify()

    @atomic
    def take(self, unfinished: int = 0) -> list[Any]:
        """Removes the finished elements, and this many after them."""
        count, self.done = self.done + unfinished, 0
        taken = self.elements[:count]
        del self.elements[:count]
        return taken

    def split(self, count: int) -> list[Ticket]:
        """Tickets of their own for the oldest `count` open elements, which may then overtake."""
        if tickets := unowned(self.take(count)):
            self._tickets.add(tickets)
        done = len(tickets) - count
        for ticket in tickets[:done]:
            ticket.finish()
        return tickets[done:]
