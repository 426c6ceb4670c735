"""The nodes of interleave and flat_map."""

import sys
from collections.abc import Mapping
from dataclasses import field
from typing import Any

from aiodata.fields import NO_EFFECT
from aiodata.options import Options
from aiodata.plan.calls.functions import Function
from aiodata.plan.node import UNKNOWN, Node, Trait, plan_node
from aiodata.plan.nodes.calls import UNORDERED, shown


@plan_node
class Interleave(Node):
    kind = "interleave"
    declares = Trait.READS_VALUES | Trait.EXPANDS
    fn: Function
    cycle_length: int = 1
    block_length: int = sys.maxsize
    calls: int | None = field(default=None, metadata=NO_EFFECT)
    deterministic: bool | None = field(default=None, metadata=NO_EFFECT)
    prefetches_inputs: bool = field(default=False, metadata=NO_EFFECT)

    @property
    def label(self) -> str:
        return self.name or (f"{self.kind}({self.fn.name})" if self.fn.name else self.kind)

    def cardinality(self) -> int:
        return 0 if self.input.cardinality() == 0 else UNKNOWN

    def arguments(self) -> Mapping[str, Any]:
        return {"cycle_length": self.cycle_length, "block_length": self.block_length}

    def tuning(self) -> Mapping[str, Any]:
        return {
            "fn": self.fn.name,
            "num_parallel_calls": shown(self.calls),
            "deterministic": self.deterministic,
            "prefetched_inputs": self.prefetches_inputs or None,
        }

    def configured(self, options: Options) -> Node:
        wish = options.deterministic if self.deterministic is None else self.deterministic
        return self.changed(deterministic=False if wish is False and self.calls else None)

    def varies(self) -> str | None:
        return UNORDERED if self.deterministic is False and self.calls else None


class FlatMap(Interleave):
    kind = "flat_map"

    def arguments(self) -> Mapping[str, Any]:
        return {}
