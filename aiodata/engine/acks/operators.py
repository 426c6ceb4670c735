"""Ties an operator's outputs to the tickets of the inputs that they were made from."""

from collections import Counter
from collections.abc import Iterable, Sized
from itertools import chain
from typing import Any

from aiodata.contract import MadeFrom, Operator, defines
from aiodata.engine.acks.tickets import Ticket
from aiodata.errors import AiodataError


class OperatorTickets:
    """The operator sees bare values, so the tickets of those that it holds wait here."""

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
