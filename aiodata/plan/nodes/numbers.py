"""The sources that count."""

from collections.abc import Mapping
from typing import Any

from aiodata.log import user_line
from aiodata.plan.node import INFINITE, Node, Trait


def length(numbers: range) -> int:
    """Unlike `len`, also past 2**63."""
    return max(0, -((numbers.start - numbers.stop) // numbers.step))


class Range(Node):
    kind = "range"
    declares = Trait.SELF_CONTAINED
    numbers: range

    def cardinality(self) -> int:
        return length(self.numbers)

    def arguments(self) -> Mapping[str, Any]:
        step = None if self.numbers.step == 1 else self.numbers.step
        return {"start": self.numbers.start, "stop": self.numbers.stop, "step": step}


class Counter(Range):
    kind = "counter"

    def cardinality(self) -> int:
        return INFINITE

    def arguments(self) -> Mapping[str, Any]:
        return {"start": self.numbers.start, "step": self.numbers.step}


def positions(count: int, origin: str | None = None) -> tuple[Node]:
    """The input of a random-access source."""
    return (Range(numbers=range(count), internal=True, origin=origin or user_line()),)
