"""Following elements from a source that wants to know when they are finished."""

from collections.abc import Sequence
from itertools import repeat
from typing import Any, Protocol


class Owner(Protocol):
    def finish(self) -> None: ...


class Ticket:
    """An element in a tracked pipeline. It is finished once all that was made from it is."""

    __slots__ = ("open", "owners", "value")

    def __init__(self, value: Any, owners: Sequence[Owner]) -> None:
        self.value = value
        self.owners = owners
        self.open = 1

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
                owner.finish()
                continue
            owner.open -= 1  # finish(), without a call for each element of a batch
            if not owner.open:
                owner.value = None
                if owner.owners:
                    owner._tell_owners()

    def expand(self, values: Sequence[Any]) -> list["Ticket"]:
        """Tickets for elements made from this one, which stays open until it is finished too."""
        count = len(values)  # a call inside += would let a consumer's thread finish() halfway
        self.open += count
        owners = (self,)
        return [Ticket(value, owners) for value in values]

    def is_made_from(self, source: "Ticket") -> bool:
        return self is source or any(
            isinstance(owner, Ticket) and owner.is_made_from(source) for owner in self.owners
        )


def unowned(values: Sequence[Any]) -> list[Ticket]:
    """A ticket for each value. Filling them in here takes half the time of calling the class."""
    tickets = list(map(object.__new__, repeat(Ticket, len(values))))
    for ticket, value in zip(tickets, values, strict=True):
        ticket.value = value
        ticket.owners = ()
        ticket.open = 1
    return tickets


def joined(value: Any, parts: Sequence[Ticket]) -> Ticket:
    """The ticket of an element that takes the place of all its `parts`."""
    for part in parts:
        part.value = None
    return Ticket(value, parts)
