"""Following elements from a source that wants to know when they are finished."""

from collections import Counter
from collections.abc import Iterable, Sequence, Sized
from itertools import chain, repeat
from typing import Any, Protocol

from aiodata.codec import values as codec
from aiodata.contract import MadeFrom, Operator, defines
from aiodata.elements.structure import detach
from aiodata.engine.tasks.threads import atomic
from aiodata.errors import AiodataError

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


class OperatorTickets:
    """Ties an operator's outputs to the tickets of the inputs that they were made from.

    The operator sees bare values, so the tickets of those that it holds wait here.
    """

    def __init__(self, operator: Operator[Any, Any], *, resumed: bool) -> None:
        self._operator = operator
        self._resumed = resumed  # it may hold copies from a checkpoint, which have no tickets
        self.searches = defines(type(operator), "held") and not operator.names_inputs
        self._waiting: dict[int, list[Ticket]] = {}  # by the id of the value, oldest first
        self._count = 0
        if operator.names_inputs:
            operator._let_go = []

    def held(self) -> Iterable[Ticket]:
        return chain.from_iterable(self._waiting.values())

    def after_call(self, given: Ticket | None, outputs: list[Any]) -> list[Ticket]:
        """The tickets of what `process` made of `given`, or of what `flush` or a timer made."""
        let_go, parts = self._operator._let_go, [] if given is None else [given]
        if let_go is None and not self.searches:
            if len(parts) == len(outputs) == 1:
                parts[0].value = outputs[0]
                return parts
            if given is None:
                return [Ticket(output, ()) for output in outputs]
            if not outputs:
                given.finish()
                return []
            return _shared(Ticket(None, parts), outputs)
        if given is not None:
            self._waiting.setdefault(id(given.value), []).append(given)
            self._count += 1
        if let_go is None:
            return self._after_search(outputs)
        tickets = [self._named(output, parts) for output in outputs]
        if let_go:
            for ticket in self._find(let_go, keep=False):
                ticket.finish()
            let_go.clear()
        return tickets

    def _named(self, output: Any, given: list[Ticket]) -> Ticket:
        if type(output) is not MadeFrom:
            return Ticket(output, _kept_open(given))
        parts = self._find(output.inputs, keep=output.keep)
        return Ticket(output.output, _kept_open(parts) if output.keep else parts)

    def _find(self, inputs: Iterable[Any], *, keep: bool) -> list[Ticket]:
        found: list[Ticket] = []
        waiting = self._waiting
        for key in dict.fromkeys(map(id, inputs)) if keep else map(id, inputs):
            if key not in waiting:
                self._refuse("made_from() and let_go() must get")
            elif keep:
                found += waiting[key]
            else:
                found.append(self._take(key))
        return found

    def _take(self, key: int) -> Ticket:
        tickets = self._waiting[key]
        self._count -= 1
        if len(tickets) == 1:
            del self._waiting[key]
        return tickets.pop(0)

    def _after_search(self, outputs: list[Any]) -> list[Ticket]:
        held = self._operator.held()
        if not outputs and isinstance(held, Sized) and len(held) == self._count:
            return []
        # Any held element may have gone into the outputs, also one that is still held afterwards.
        whole = Ticket(None, _kept_open(list(self.held())) if outputs else ())
        still = Counter(map(id, held))
        if not still.keys() <= self._waiting.keys():
            self._refuse("held() must return one flat list of")
        extra = [(key, len(tickets) - still[key]) for key, tickets in self._waiting.items()]
        released = [self._take(key) for key, count in extra for _ in range(count)]
        if released:
            whole.named = released
        for ticket in released:
            ticket.finish()
        return _shared(whole, outputs)

    def _refuse(self, what: str) -> None:
        if not self._resumed:
            raise AiodataError(
                f"{type(self._operator).__name__}.{what} the very objects that process() was "
                "given: not copies, parts, or lists or dicts of them"
            )


def _kept_open(tickets: list[Ticket]) -> list[Ticket]:
    for ticket in tickets:
        ticket.hold(1)
    return tickets


def _shared(whole: Ticket, outputs: list[Any]) -> list[Ticket]:
    tickets = whole.expand(outputs)
    whole.finish()
    return tickets
