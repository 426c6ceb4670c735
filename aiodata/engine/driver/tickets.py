"""Ties an operator's outputs to the tickets of the inputs that they were made from."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sized
from itertools import chain
from typing import Any

from aiodata.contract import Operator, defines
from aiodata.engine.acks.tickets import Ticket, joined
from aiodata.engine.driver.builtin import Builtin
from aiodata.errors import AiodataError


class OperatorTickets:
    """The operator sees bare values, so the tickets of those that it holds wait here."""

    def __init__(self, operator: Operator[Any, Any]) -> None:
        self._operator = operator
        self._holds = defines(type(operator), "held")
        self._waiting: dict[int, deque[Ticket]] = defaultdict(deque)  # by the id of the value
        self._count = 0

    def held(self) -> Iterable[Ticket]:
        return chain.from_iterable(self._waiting.values())

    def after_call(self, given: Ticket | None, outputs: list[Any]) -> list[Ticket]:
        """The tickets of what `process` made of `given`, or of what `flush` made."""
        if not self._holds:
            return _made_from([] if given is None else [given], outputs, finishes=True)
        if given is not None:
            self._waiting[id(given.value)].append(given)
            self._count += 1
        if isinstance(self._operator, Builtin):
            return [
                joined(output, [self._take(id(part)) for part in self._operator.parts(output)])
                for output in outputs
            ]
        # Any held element may have gone into these, also one that is still held afterwards.
        tickets = _made_from(list(self.held()), outputs, finishes=False) if outputs else []
        self._finish_released(search=bool(outputs))
        return tickets

    def after_failure(self, given: Ticket) -> None:
        if isinstance(self._operator, Builtin):
            given.finish()
        else:
            self.after_call(given, [])

    def _take(self, key: int) -> Ticket:
        ticket = self._waiting[key].popleft()
        self._count -= 1
        if not self._waiting[key]:
            del self._waiting[key]
        return ticket

    def _finish_released(self, *, search: bool) -> None:
        held = self._operator.held()
        if not search and isinstance(held, Sized) and len(held) == self._count:
            return
        still = Counter(map(id, held))
        if not still.keys() <= self._waiting.keys():
            raise AiodataError(
                f"{type(self._operator).__name__}.held() must return one flat list of the very "
                "objects that process() was given: not copies, parts, or lists or dicts of them"
            )
        for key, tickets in list(self._waiting.items()):
            for _ in range(len(tickets) - still[key]):
                self._take(key).finish()


def _made_from(parts: list[Ticket], outputs: list[Any], *, finishes: bool) -> list[Ticket]:
    """Unless this `finishes` the parts, each stays open until its holder finishes it too."""
    if finishes and len(parts) == len(outputs) == 1:
        parts[0].value = outputs[0]
        return parts
    if not finishes:
        for part in parts:
            part.hold(1)
    whole = Ticket(None, parts)
    tickets = whole.expand(outputs)
    whole.finish()
    return tickets
