"""bucket_by_sequence_length: groups by length, then pads each group."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import Any

from aiodata.elements.padding import pad_and_stack
from aiodata.elements.stacking import stack
from aiodata.operators.grouping import Group
from aiodata.plan.calls.functions import Function, then
from aiodata.plan.node import Node
from aiodata.plan.nodes.calls import Map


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
