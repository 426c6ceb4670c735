"""Groups: window, group_by_window, bucket_by_sequence_length and a padded_batch that sorts."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

from aiodata import arguments
from aiodata.codec import values
from aiodata.contract import Operator
from aiodata.elements.keys import ascending
from aiodata.elements.padding import pad_and_stack
from aiodata.elements.stacking import stack
from aiodata.elements.structure import IMMUTABLE, transpose
from aiodata.plan.functions import Function, then
from aiodata.plan.node import Node, Pass, Trait, argument, regrouped_cardinality
from aiodata.plan.nodes.batch import checked_cost
from aiodata.plan.nodes.calls import FlatMap, Map
from aiodata.plan.nodes.operator import OperatorNode
from aiodata.plan.seeds import Draws, Seeded


class SlidingWindows(OperatorNode):
    kind = "window"
    declares = Trait.POSITIONAL | Trait.SELF_CONTAINED
    size: int = argument()
    shift: int = argument()
    stride: int = argument()
    drop_remainder: bool = argument()
    as_dataset: Callable[[list[Any]], Any]

    @property
    def span(self) -> int:
        return (self.size - 1) * self.stride + 1

    def cardinality(self) -> int:
        size = self.input.cardinality()
        if size < 0:
            return size
        if self.drop_remainder:
            return max(0, (size - self.span) // self.shift + 1)
        return -(-size // self.shift)

    def operator(self, context: Pass) -> Operator[Any, Any]:
        return _Windowing(self)


class _Windowing(Operator[Any, Any]):
    names_inputs = True

    def __init__(self, node: SlidingWindows) -> None:
        self.node, self.span = node, node.span
        self.elements: list[Any] = []
        self.to_skip = 0

    def inputs_needed(self, outputs: int) -> int:
        return self.to_skip + self.span - len(self.elements) + (outputs - 1) * self.node.shift

    def process(self, element: Any) -> list[Any]:
        if self.to_skip:
            self.to_skip -= 1
            self.let_go([element])
            return []
        self.elements.append(element)
        return [self.next_window()] if len(self.elements) == self.span else []

    def flush(self) -> Iterator[Any]:
        while self.elements and not self.node.drop_remainder:
            yield self.next_window()

    def next_window(self) -> Any:
        node = self.node
        members = self.elements[:: node.stride]
        self.to_skip = max(0, node.shift - len(self.elements))
        self.let_go(self.elements[: node.shift])
        del self.elements[: node.shift]
        return self.made_from(transpose(members, node.as_dataset), members, keep=True)

    def held_as_input(self) -> list[Any]:
        return self.elements

    def get_state(self) -> Any:
        return {"to_skip": self.to_skip}

    def set_state(self, state: Any) -> None:
        self.to_skip = state["to_skip"]


class Group(OperatorNode):
    """Gives (key, elements) when a group is full, and the rest in key order at the end."""

    kind = "group"
    declares = Trait.READS_VALUES | Trait.GROUPS_BY_KEY
    key_of: Callable[[Any], Any]
    size_of: Callable[[Any], Any]
    sizes: Any  # what decides the sizes, where that is plain data
    drop_remainder: bool = False
    part_of: str

    @property
    def title(self) -> str:
        return self.part_of

    def arguments(self) -> Mapping[str, Any]:
        return {"sizes": self.sizes, "drop_remainder": self.drop_remainder or None}

    def operator(self, context: Pass) -> Operator[Any, Any]:
        return _Grouping(self)


class _WithKey(NamedTuple):
    """A member of an open group in a checkpoint. The key function may have changed it."""

    key: Any
    element: Any


values.register(_WithKey, "with_key", tuple, lambda plain: _WithKey(*plain))


class _Grouping(Operator[Any, Any]):
    names_inputs = True

    def __init__(self, node: Group) -> None:
        self.node = node
        self.flushes_early = not node.drop_remainder
        self.groups: dict[Any, tuple[int, list[Any]]] = {}  # by key: the size, and the members

    def inputs_needed(self, outputs: int) -> int | None:
        if len(self.groups) > 16:
            return None
        return min((size - len(members) for size, members in self.groups.values()), default=1)

    def process(self, element: Any) -> Any:
        if type(element) is _WithKey:
            return self.sort(*element)
        if type(key := self.node.key_of(element)) in IMMUTABLE and key in self.groups:
            return self.add(key, element)
        return then(key, lambda key: self.sort(key, element))

    def sort(self, key: Any, element: Any) -> Any:
        key = key.item() if getattr(key, "ndim", None) == 0 else key  # tensors hash by address
        if key in self.groups:
            return self.add(key, element)
        return then(self.node.size_of(key), lambda size: self.begin(key, size, element))

    def begin(self, key: Any, size: Any, element: Any) -> list[Any]:
        self.groups[key] = (arguments.integer("a window's size", size, 1), [])
        return self.add(key, element)

    def add(self, key: Any, element: Any) -> list[Any]:
        size, members = self.groups[key]
        members.append(element)
        return [self.close(key)] if len(members) == size else []

    def flush(self) -> list[Any]:
        keys = [] if self.node.drop_remainder else ascending(self.groups)
        return [self.close(key) for key in keys]

    def close(self, key: Any) -> Any:
        members = self.groups.pop(key)[1]
        return self.made_from((key, members), members)

    def held_as_input(self) -> Iterable[Any]:
        for key, (_, members) in self.groups.items():
            can_be_stored = values.foreign_type(key) is None
            yield from (_WithKey(key, each) if can_be_stored else each for each in members)


class _ReduceWindows(FlatMap):
    kind = "group_by_window"


def group_by_window(
    plan: Node,
    key_func: Function,
    reduce_window: Callable[[Any, list[Any]], Any],
    size: int | Function,
    name: str | None,
) -> Node:
    groups = Group(
        inputs=(plan,),
        key_of=key_func.call,
        size_of=size.given if isinstance(size, Function) else lambda _: size,
        sizes=None if isinstance(size, Function) else size,
        part_of=_ReduceWindows.kind,
        name=name,
        internal=True,
    )
    fn = Function(reduce_window, lambda group: reduce_window(*group))
    return _ReduceWindows(inputs=(groups,), fn=fn, name=name)


class _PadBuckets(Map):
    kind = "bucket_by_sequence_length"


@dataclass(frozen=True)
class Buckets:
    length_of: Function
    boundaries: tuple[int, ...]
    sizes: tuple[int, ...]
    padded_shapes: Any
    padding_values: Any
    pad_to_boundary: bool
    no_padding: bool

    def __post_init__(self) -> None:
        if len(self.sizes) != len(self.boundaries) + 1:
            raise ValueError(
                f"bucket_batch_sizes must have one more entry than bucket_boundaries "
                f"({len(self.boundaries)}), got {len(self.sizes)}"
            )
        if list(self.boundaries) != sorted(self.boundaries):
            raise ValueError(f"bucket_boundaries must be ascending, got {list(self.boundaries)}")

    def bucket(self, element: Any) -> Any:
        return then(self.length_of.call(element), lambda n: bisect_right(self.boundaries, n))

    def batch(self, group: tuple[int, list[Any]]) -> Any:
        bucket, elements = group
        if self.no_padding:
            return stack(elements)
        if self.pad_to_boundary and bucket == len(self.boundaries):
            raise ValueError(
                "with pad_to_bucket_boundary, every length must be below the last of "
                f"bucket_boundaries {list(self.boundaries)}"
            )
        length = self.boundaries[bucket] - 1 if self.pad_to_boundary else None
        return pad_and_stack(
            elements, self.padded_shapes, self.padding_values, pad_unknown_to=length
        )

    def over(self, plan: Node, drop_remainder: bool, name: str | None) -> Node:
        groups = Group(
            inputs=(plan,),
            key_of=self.bucket,
            size_of=self.sizes.__getitem__,
            sizes=(self.boundaries, self.sizes),
            drop_remainder=drop_remainder,
            part_of=_PadBuckets.kind,
            name=name,
            internal=True,
        )
        return _PadBuckets(inputs=(groups,), fn=Function(self.batch, self.batch), name=name)


class SortByCost(Seeded, OperatorNode):
    """Gives the list of each batch's elements."""

    kind = "padded_batch"
    declares = Trait.READS_VALUES
    budget: float
    window: int
    cost_of: Function

    def cardinality(self) -> int:
        return regrouped_cardinality(self.input)

    def arguments(self) -> Mapping[str, Any]:
        return {"batch_size": self.budget, "sort_window": self.window, "seed": self.seed}

    def operator(self, context: Pass) -> Operator[Any, Any]:
        return _Sorting(self, Draws(self, context))


class _Sorting(Operator[Any, Any]):
    names_inputs = flushes_early = True

    def __init__(self, node: SortByCost, draws: Draws) -> None:
        self.node, self.draws = node, draws
        self.window: list[tuple[float, Any]] = []

    def inputs_needed(self, outputs: int) -> int:
        return self.node.window - len(self.window)

    def process(self, element: Any) -> Any:
        return then(self.node.cost_of.call(element), lambda cost: self.add(cost, element))

    def add(self, cost: Any, element: Any) -> list[Any]:
        self.window.append((checked_cost(cost, self.node.budget), element))
        return self.flush() if len(self.window) == self.node.window else []

    def flush(self) -> list[Any]:
        batches: list[list[Any]] = []
        largest = 0.0
        for cost, element in sorted(self.window, key=itemgetter(0), reverse=True):
            if not batches or largest * (len(batches[-1]) + 1) > self.node.budget:
                batches.append([])
                largest = cost
            batches[-1].append(element)
        self.window = []
        drawn = sorted(zip(self.draws.take(len(batches)), batches, strict=True), key=itemgetter(0))
        return [self.made_from(batch, batch) for _, batch in drawn]

    def held_as_input(self) -> Iterable[Any]:
        return [element for _, element in self.window]

    def get_state(self) -> Any:
        return self.draws.state()

    def set_state(self, state: Any) -> None:
        """`Draws` has read it."""


class PadSorted(Map):
    kind = "padded_batch"
