"""The operators that go by position: take, skip, take_while, enumerate and assert_cardinality."""

import weakref
from collections.abc import Hashable, Sequence
from typing import Any

from aiodata.contract import Operator
from aiodata.plan.functions import Function, then
from aiodata.plan.node import INFINITE, UNKNOWN, Node, Pass, Trait, argument, is_self_contained
from aiodata.plan.nodes.operator import OperatorNode
from aiodata.plan.nodes.passing import NOOP, DeclaredLength, Repeat
from aiodata.plan.nodes.shard import Slicing
from aiodata.plan.text import signature

_cuts: weakref.WeakKeyDictionary[Node, set[Hashable]] = weakref.WeakKeyDictionary()


class Counting(Operator[Any, Any]):
    """Does not look at the values of its inputs, so it can take many at once."""

    position = 0

    def __init__(self, count: int) -> None:
        self.count = count  # what the subclass counts to, or from

    def at(self, position: int, elements: Sequence[Any]) -> Sequence[Any]:
        """The outputs for elements of which the first has this position."""
        return elements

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


def reshuffles(node: Node) -> bool:
    return node.has(Trait.PER_EPOCH) and node.has(Trait.SHUFFLES | Trait.LOOKUP)


class _Cut(Slicing, OperatorNode):
    """`take` or `skip`. After a reshuffle either is sound alone, but not the two at one place."""

    count: int = argument()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.count > 0:
            self._check(self.input)

    def _check(self, node: Node, *between: str) -> None:
        if reshuffles(node):
            cuts, other = _cuts.setdefault(node, set()), "skip" if self.kind == "take" else "take"
            if (other, self.count, between) in cuts:
                raise ValueError(
                    f"take({self.count}) and skip({self.count}) after {node.place} pick other "
                    "elements in each epoch, so held-out ones would be trained on. Use split(), or "
                    "pass reshuffle_each_iteration=False"
                )
            cuts.add((self.kind, self.count, between))
        elif not isinstance(node, Repeat) and not node.has(Trait.UNTRACKABLE):  # a cache: one order
            between += (signature(node),) if isinstance(node, Slicing) else ()
            for each in node.inputs:
                self._check(each, *between)


class Take(_Cut):
    kind = "take"
    passes_over_rows = False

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
    def inputs_needed(self, outputs: int) -> int:
        return min(outputs, self.count - self.position)


class Skip(_Cut):
    kind = "skip"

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
    def inputs_needed(self, outputs: int) -> int:
        return 4096 if self.count < 0 else max(self.count - self.position, 0) or outputs

    def at(self, position: int, elements: Sequence[Any]) -> Sequence[Any]:
        return elements if 0 <= self.count <= position else []


class TakeWhile(OperatorNode):
    kind = "take_while"
    declares = Trait.POSITIONAL | Trait.SELECTS
    predicate: Function

    def operator(self, context: Pass) -> Operator[Any, Any]:
        return _TakingWhile(self)


class _TakingWhile(Operator[Any, Any]):
    def __init__(self, node: TakeWhile) -> None:
        self.predicate, self.reads_early = node.predicate.call, is_self_contained(node.input)

    def inputs_needed(self, outputs: int) -> int:
        return outputs if self.reads_early else 1  # any element may be the last that is wanted

    def process(self, element: Any) -> Any:
        return then(self.predicate(element), lambda passes: [element] if passes else self.stop())


class Enumerate(OperatorNode):
    kind = "enumerate"
    declares = Trait.POSITIONAL | Trait.ONE_TO_ONE | Trait.KEEPS_GAPS | Trait.COUNTS_FAILURES
    first: int = argument("start")

    def operator(self, context: Pass) -> Counting:
        return _Enumerating(self.first)


class _Enumerating(Counting):
    def at(self, position: int, elements: Sequence[Any]) -> list[Any]:
        return list(enumerate(elements, self.count + position))


class AssertCardinality(DeclaredLength, OperatorNode):
    kind = "assert_cardinality"

    def operator(self, context: Pass) -> Counting:
        return _Checking(self.count)


class _Checking(Counting):
    def inputs_needed(self, outputs: int) -> int:
        """The first element too many comes alone, after all the others."""
        if self.count == INFINITE:
            return outputs
        return max(min(outputs, self.count - self.position), 1)

    def at(self, position: int, elements: Sequence[Any]) -> Sequence[Any]:
        if self.count != INFINITE and position >= self.count:
            raise self._differs("more")
        return elements

    def flush(self) -> None:
        if (self.count == INFINITE or self.position < self.count) and not self.was_drained:
            raise self._differs(f"{self.position:,}")

    def _differs(self, found: str) -> ValueError:
        declared = "no end" if self.count == INFINITE else f"{self.count:,} elements"
        return ValueError(f"the dataset was declared to have {declared}, but has {found}")
