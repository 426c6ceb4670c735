"""Following elements from a source that wants to know when they are finished."""

from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any, Protocol

from aiodata.codec import values as codec
from aiodata.elements.structure import detach
from aiodata.engine.tasks.threads import atomic

_MADE = object()  # stands for the source of a ticket that was made from others


class Owner(Protocol):
    def finished(self, ticket: "Ticket") -> None: ...


class Ticket:
    """An element in a tracked pipeline. It is finished once all that was made from it is.

    The ticket of an element that a source gave keeps that as its `source`, whatever becomes of
    `value`. In a branch of `route`, that element is a ticket of the pipeline before.
    """

    __slots__ = ("named", "open", "owners", "partition", "source", "value")
    named: list["Ticket"]  # set if it waits on more inputs than it was made from
    partition: Any  # set only by a source that has partitions

    def __init__(self, value: Any, owners: Sequence["Owner | Ticket"]) -> None:
        self.value = value
        self.source: Any = _MADE
        self.owners = owners
        self.open = 1

    @atomic
    def hold(self, count: int) -> None:
        """Keeps it open for `count` more calls of `finish`, which any thread may make."""
        self.open += count

    @atomic
    def finish(self) -> None:
        self.open -= 1
        if not self.open:
            self.value = None
            if self.owners:
                self._tell_owners()

    def _tell_owners(self) -> None:
        owners, self.owners = self.owners, ()
        for owner in owners:
            if type(owner) is not Ticket:
                owner.finished(self)  # type: ignore[union-attr]
                continue
            owner.open -= 1  # finish(), without a call for each element of a batch
            if not owner.open:
                owner.value = None
                if owner.owners:
                    owner._tell_owners()

    def expand(self, values: Sequence[Any]) -> list["Ticket"]:
        """Tickets for elements made from this one, which stays open until it is finished too."""
        self.hold(len(values))
        owners = (self,)
        return [Ticket(value, owners) for value in values]

    def is_made_from(self, source: "Ticket") -> bool:
        return self is source or any(part.is_made_from(source) for part in self._parts())

    def _parts(self) -> list["Ticket"]:
        return [part for part in (*self.owners, self.source) if isinstance(part, Ticket)]


def sources_of(tickets: Iterable[Ticket]) -> tuple[Any, ...]:
    """The elements of acknowledging sources that these unfinished tickets were made from."""
    found, seen, unseen = [], set(), list(tickets)[::-1]
    while unseen:
        if (ticket := unseen.pop()) not in seen:
            seen.add(ticket)
            if parts := getattr(ticket, "named", None) or ticket._parts():
                unseen += reversed(parts)
            elif ticket.source is not _MADE:
                found.append(ticket.source)
    return tuple(found)


def unowned(values: Sequence[Any]) -> list[Ticket]:
    """A source's tickets. Filling them in here takes half the time of calling the class."""
    tickets = list(map(object.__new__, repeat(Ticket, len(values))))
    for ticket, value in zip(tickets, values, strict=True):
        ticket.value = ticket.source = value
        ticket.owners = ()
        ticket.open = 1
    return tickets


def joined(value: Any, parts: Sequence[Ticket]) -> Ticket:
    """The ticket of an element that takes the place of all its `parts`."""
    for part in parts:
        part.value = None
    return Ticket(value, parts)


def partition_of(ticket: Ticket) -> Any:
    """That of the first element that it was made from; None if its source has no partitions."""
    while (partition := getattr(ticket, "partition", None)) is None and (parts := ticket._parts()):
        ticket = parts[0]
    return partition


def _standalone(value: Any, partition: Any, source: Any = _MADE) -> Ticket:
    ticket = Ticket(value, ())
    ticket.partition, ticket.source = partition, source
    return ticket


def _to_plain(ticket: Ticket) -> tuple[Any, ...]:
    """It keeps its own message, for a `Failure`. Shared ones would be stored many times over."""
    if ticket.source is _MADE:
        return ticket.value, partition_of(ticket)
    return ticket.value, partition_of(ticket), ticket.source


def copied(ticket: Ticket, value: Any) -> Ticket:
    """For a checkpoint. No source waits for the copy, since a commit stands for all it holds."""
    return _standalone(value, partition_of(ticket), detach(ticket.source))


codec.register(Ticket, "ticket", _to_plain, lambda plain: _standalone(*plain))
