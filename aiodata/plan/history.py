"""Large states, as they were at an earlier moment.

A checkpoint by position needs one of many recent states, and copying each would cost too much.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from aiodata.plan.node import State


class Later(NamedTuple):
    """Stands for an operator's state, which `make` gives however the operator has gone on."""

    make: Callable[[], State]


class Journal:
    """A list of changes that keeps only those which somebody may still ask for.

    >>> journal = Journal()
    >>> journal.add("forgotten")
    >>> since = journal.from_now()
    >>> journal.add("kept")
    >>> since()
    ['kept']
    """

    def __init__(self) -> None:
        self._end: list[Any] = []  # becomes an entry and the next link

    def add(self, entry: Any) -> None:
        end, self._end = self._end, []
        end += entry, self._end

    def from_now(self) -> Callable[[], list[Any]]:
        start = self._end

        def entries() -> list[Any]:
            found, link = [], start
            while link:
                entry, link = link
                found.append(entry)
            return found

        return entries
