"""Grouping by key: the first half of group_by_window and of bucket_by_sequence_length."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from aiodata import arguments
from aiodata.elements.padding import pad_and_stack
from aiodata.elements.stacking import stack
from aiodata.engine.checkpoint.snapshot import Snapshot
from aiodata.engine.core.context import Context
from aiodata.engine.core.holding import HoldingStage
from aiodata.engine.core.stage import Chunk, Chunks, runs
from aiodata.plan.functions import Function, then
from aiodata.plan.node import Node, Trait, plan_node
from aiodata.plan.nodes.calls import Map
from aiodata.plan.nodes.interleave import FlatMap


@plan_node
class Group(Node):
    """Gives (key, elements) when a group is full, and the rest in key order at the end."""

    kind = "group"
    declares = Trait.READS_VALUES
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


@runs(Group)
class _GroupStage(HoldingStage):
    """Open groups are saved as unread input: grouping them again fills none."""

    node: Group

    def __init__(self, node: Group, context: Context) -> None:
        super().__init__(node, context, can_flush=not node.drop_remainder)
        self.groups: dict[Any, tuple[int, Chunk]] = {}
        self.unsorted: Chunk = []

    def holdings(self) -> Iterable[Any]:
        return chain.from_iterable(members for _, members in self.groups.values())

    async def generate(self) -> Chunks:
        while True:
            missing = min((size - len(members) for size, members in self._sample()), default=1)
            if chunk := await self.more(missing):
                self.unsorted = chunk[::-1]
                while self.unsorted:
                    if full := await self._sort_one():
                        yield full
                continue
            for key in _ascending(list(self.groups)) if self.can_flush else ():
                yield self._close(key)
            if chunk is not None:
                return

    def _sample(self) -> list[tuple[int, Chunk]]:
        return list(self.groups.values()) if len(self.groups) <= 16 else []

    async def _sort_one(self) -> Chunk:
        element = self.value(self.unsorted[-1])
        try:
            key = await self.call(self.node.key_of, element)
            key = key.item() if isinstance(key, np.generic) else key
            if key not in self.groups:
                size = await self.call(self.node.size_of, key)
                self.groups[key] = (arguments.integer("a window's size", size, 1), [])
        except Exception as error:
            await self.report(element, error)
            self.discard([self.unsorted.pop()])
            return []
        size, members = self.groups[key]
        members.append(self.unsorted.pop())
        return self._close(key) if len(members) == size else []

    def _close(self, key: Any) -> Chunk:
        _, members = self.groups.pop(key)
        return [self.combined((key, self.values(members)), members)]

    def state(self, snapshot: Snapshot) -> None:
        snapshot.hold(self.upstream, [*self.holdings(), *reversed(self.unsorted)])


def _ascending(keys: list[Any]) -> list[Any]:
    try:
        return sorted(keys)
    except TypeError:
        return sorted(keys, key=repr)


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
