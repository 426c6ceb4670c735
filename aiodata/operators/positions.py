"""The operators that go by position: take, skip, take_while, enumerate and assert_cardinality."""

from collections.abc import Sequence
from typing import Any

from aiodata.contract import Operator
from aiodata.plan.calls.functions import Function, then
from aiodata.plan.node import INFINITE, UNKNOWN, Pass, Trait, argument, plan_node
from aiodata.plan.nodes.operator import OperatorNode
from aiodata.plan.nodes.passing import NOOP, DeclaredLength
from aiodata.plan.nodes.shard import Slicing
from aiodata.plan.tree import is_self_contained


class Counting(Operator[Any, Any]):
    """Does not look at the values of its inputs, so it can take many at once."""

    position = 0

    def at(self, position: int, elements: Sequence[Any]) -> Sequence[Any]:
        """The outputs for elements of which the first has this position."""
        raise NotImplementedError

    def inputs_needed(self, outputs: int) -> int:
        return outputs

    def process_many(self, elements: Sequence[Any]) -> Sequence[Any]:
        self.position += len(elements)
        return self.at(self.position - len(elements), elements)

    def process(self, element: Any) -> Sequence[Any]:
        return self.process_many([element])

    def on_ignored(self) -> bool:
        return bool(self.process(None))

    def get_state(self) -> Any:
        return {"position": self.position}

    def set_state(self, state: Any) -> None:
        self.position = state["position"]


@plan_node
class Take(Slicing, OperatorNode):
    kind = "take"
    passes_over_rows = False
    count: int = argument()

    def traits(self) -> Trait:
        return NOOP if self.count < 0 else self.declares

    def sliced(self, numbers: range) -> range:
        return numbers if self.count < 0 else numbers[: self.count]

    def cardinality(self) -> int:
        size = self.input.cardinality()
        if self.count == 0 or (size == INFINITE and self.count > 0):
            return self.count
        return size if self.count < 0 or size == UNKNOWN else min(size, self.count)

    def operator(self, context: Pass) -> Counting:
        return _Taking(self.count)


class _Taking(Counting):
    def __init__(self, count: int) -> None:
        self.count = count

    def inputs_needed(self, outputs: int) -> int:
        return min(outputs, self.count - self.position)

    def at(self, position: int, elements: Sequence[Any]) -> Sequence[Any]:
        return elements


@plan_node
class Skip(Slicing, OperatorNode):
    kind = "skip"
    count: int = argument()

    def traits(self) -> Trait:
        return NOOP if self.count == 0 else self.declares

    def sliced(self, numbers: range) -> range:
        return numbers[:0] if self.count < 0 else numbers[self.count :]

    def cardinality(self) -> int:
        size = self.input.cardinality()
        if self.count < 0:
            return 0
        return size if size < 0 else max(0, size - self.count)

    def operator(self, context: Pass) -> Counting:
        return _Skipping(self.count)


class _Skipping(Counting):
    def __init__(self, count: int) -> None:
        self.count = count

    def inputs_needed(self, outputs: int) -> int:
        return 4096 if self.count < 0 else max(self.count - self.position, 0) or outputs

    def at(self, position: int, elements: Sequence[Any]) -> Sequence[Any]:
        return elements if 0 <= self.count <= position else []


@plan_node
class TakeWhile(OperatorNode):
    kind = "take_while"
    declares = Trait.POSITIONAL | Trait.SELECTS
    predicate: Function

    def operator(self, context: Pass) -> Operator[Any, Any]:
        return _TakingWhile(self.predicate, is_self_contained(self.input))


class _TakingWhile(Operator[Any, Any]):
    def __init__(self, predicate: Function, reads_early: bool) -> None:
        self.predicate = predicate.call
        self.reads_early = reads_early

    def inputs_needed(self, outputs: int) -> int:
        return outputs if self.reads_early else 1  # any element may be the last that is wanted

    def process(self, element: Any) -> Any:
        return then(self.predicate(element), lambda passes: [element] if passes else self.stop())


@plan_node
class Enumerate(OperatorNode):
    kind = "enumerate"
    declares = Trait.POSITIONAL | Trait.ONE_TO_ONE | Trait.KEEPS_GAPS | Trait.COUNTS_FAILURES
    first: int = argument("start")

    def operator(self, context: Pass) -> Counting:
        return _Enumerating(self.first)


class _Enumerating(Counting):
    def __init__(self, first: int) -> None:
        self.first = first

    def at(self, position: int, elements: Sequence[Any]) -> list[Any]:
        return list(enumerate(elements, self.first + position))


class AssertCardinality(DeclaredLength, OperatorNode):
    kind = "assert_cardinality"

    def operator(self, context: Pass) -> Counting:
        return _Checking(self.count)


class _Checking(Counting):
    def __init__(self, count: int) -> None:
        self.count = count

    def inputs_needed(self, outputs: int) -> int:
        """The first element too many comes alone, after all the others."""
        if self.count == INFINITE:
            return outputs
        return max(min(outputs, self.count - self.position), 1)

    def at(self, position: int, elements: Sequence[Any]) -> Sequence[Any]:
        if self.count != INFINITE and position >= self.count:
            raise ValueError(
                f"the dataset was declared to have {self.count:,} elements, but has more"
            )
        return elements

    def flush(self) -> None:
        if (self.count == INFINITE or self.position < self.count) and not self.was_drained:
            declared = "no end" if self.count == INFINITE else f"{self.count:,} elements"
            raise ValueError(
                f"the dataset was declared to have {declared}, but has {self.position:,}"
            )
