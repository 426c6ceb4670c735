"""Grouping by key: the first half of group_by_window and of bucket_by_sequence_length."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from aiodata import arguments
from aiodata.codec import values
from aiodata.contract import Operator
from aiodata.elements.keys import ascending
from aiodata.plan.calls.functions import Function, then
from aiodata.plan.node import Node, Pass, Trait, plan_node
from aiodata.plan.nodes.interleave import FlatMap
from aiodata.plan.nodes.operator import OperatorNode


@plan_node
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

    def inputs_needed(self, outputs: int) -> int:
        groups = self.groups.values() if len(self.groups) <= 16 else ()
        return min((size - len(members) for size, members in groups), default=1)

    def process(self, element: Any) -> Any:
        if type(element) is _WithKey:
            return self.sort(*element)
        return then(self.node.key_of(element), lambda key: self.sort(key, element))

    def sort(self, key: Any, element: Any) -> Any:
        key = key.item() if isinstance(key, np.generic) else key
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
