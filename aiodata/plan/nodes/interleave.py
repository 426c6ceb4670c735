"""The nodes of interleave and flat_map."""

import sys
from collections.abc import Mapping
from dataclasses import field
from typing import Any

from aiodata.arguments import NO_EFFECT, shown
from aiodata.plan.calls.functions import Function
from aiodata.plan.node import UNKNOWN, Trait, argument
from aiodata.plan.nodes.calls import Reorderable


class Interleave(Reorderable):
    kind = "interleave"
    declares = Trait.READS_VALUES | Trait.EXPANDS
    fn: Function
    cycle_length: int = argument(default=1)
    block_length: int = argument(default=sys.maxsize)
    prefetches_inputs: bool = field(default=False, metadata=NO_EFFECT)

    def subject(self) -> str | None:
        return self.fn.name

    def cardinality(self) -> int:
        return 0 if self.input.cardinality() == 0 else UNKNOWN

    def tuning(self) -> Mapping[str, Any]:
        return {
            "fn": self.fn.name,
            "num_parallel_calls": shown(self.calls),
            "deterministic": self.deterministic,
            "prefetched_inputs": self.prefetches_inputs or None,
        }


class FlatMap(Interleave):
    kind = "flat_map"

    def arguments(self) -> Mapping[str, Any]:
        return {}
