"""The node of pack, and the checks of its arguments."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from aiodata import arguments
from aiodata.operators.packing.documents import Fields
from aiodata.operators.packing.packers import BestFitting, Concatenating, Packer
from aiodata.operators.packing.rows import PackState
from aiodata.plan.node import (
    Node,
    Pass,
    State,
    Trait,
    plan_node,
    regrouped_cardinality,
)
from aiodata.plan.nodes.operator import WholeStates


@plan_node
class Pack(WholeStates):
    kind = "pack"
    declares = Trait.READS_VALUES | Trait.SELF_CONTAINED
    length: int
    bins: int | None  # None for "concat"
    overlong: str
    padding_values: Any

    def cardinality(self) -> int:
        return regrouped_cardinality(self.input)

    def rows(self) -> int:
        return self.length

    def arguments(self) -> Mapping[str, Any]:
        return {
            "length": self.length,
            "method": "concat" if self.bins is None else "best_fit",
            "bins": self.bins,
            "overlong": self.overlong,
            "padding_values": self.padding_values or None,
            "eos": self.end_token(),
        }

    def end_token(self) -> int | None:
        return None

    def operator(self, context: Pass) -> Packer:
        settings = self.length, self.overlong, Fields(self.padding_values, self.end_token())
        if self.bins is None:
            return Concatenating(*settings, tracks=context.tracking)
        return BestFitting(*settings, tracks=context.tracking, bins=self.bins)

    def stored(self, state: PackState) -> State:
        return super().stored(state.plain())

    def state_that_flushes(self, outputs: list[Any]) -> PackState:
        return PackState.of_finished(outputs)


@plan_node
class _PackWithEos(Pack):
    """A class of its own, since a new field in `Pack` would change the digests of its caches."""

    eos: int

    def end_token(self) -> int:
        return self.eos


def pack(
    plan: Node,
    length: Any,
    method: Any,
    bins: Any,
    overlong: Any,
    padding: Any,
    name: str | None,
    eos: Any = None,
) -> Pack:
    arguments.choice("method", method, ("concat", "best_fit"))
    arguments.choice("overlong", overlong, ("error", "split", "truncate", "drop"))
    bins = arguments.integer("bins", bins, 1)
    is_dict = isinstance(padding, Mapping)
    kind = Pack if eos is None else partial(_PackWithEos, eos=arguments.integer("eos", eos, 0))
    return kind(
        inputs=(plan,),
        length=arguments.integer("length", length, 1),
        bins=bins if method == "best_fit" else None,
        overlong="split" if (method, overlong) == ("concat", "error") else overlong,
        padding_values={k: _number(v) for k, v in padding.items()} if is_dict else _number(padding),
        name=name,
    )


def _number(value: Any) -> float:
    plain = value.item() if isinstance(value, np.generic) else value
    if not isinstance(plain, int | float):
        raise TypeError(f"padding_values must be a number or a dict of numbers, got {value!r}")
    return plain
