"""The node of pack, and the checks of its arguments."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from aiodata import arguments
from aiodata.engine.checkpoint.resharding import reshards
from aiodata.engine.core.stage import Chunk
from aiodata.engine.driver.builtin import OperatorNode, hand_over_states
from aiodata.operators.packing.packers import BestFitting, Concatenating, Packer, state_of
from aiodata.operators.packing.rows import contents_of
from aiodata.plan.node import INFINITE, UNKNOWN, Node, Trait, plan_node


@plan_node
class Pack(OperatorNode):
    kind = "pack"
    declares = Trait.READS_VALUES | Trait.SELF_CONTAINED
    length: int
    bins: int | None  # None for "concat"
    overlong: str
    padding_values: Any

    def cardinality(self) -> int:
        size = self.input.cardinality()
        return size if size in (0, INFINITE) else UNKNOWN

    def rows(self) -> int:
        return self.length

    def arguments(self) -> Mapping[str, Any]:
        return {
            "length": self.length,
            "method": "concat" if self.bins is None else "best_fit",
            "bins": self.bins,
            "overlong": self.overlong,
            "padding_values": self.padding_values or None,
        }

    def operator(self, context: Any) -> Packer:
        settings, tracks = (self.length, self.overlong, self.padding_values), context.run.tracking
        if self.bins is None:
            return Concatenating(*settings, tracks=tracks)
        return BestFitting(*settings, tracks=tracks, bins=self.bins)

    def state_that_flushes(self, outputs: Chunk) -> Any:
        dtypes = {name: array.dtype for name, array in list(outputs[0].items())[:-2]}
        return state_of(dtypes, list(map(contents_of, outputs)))


reshards(Pack)(hand_over_states)


def pack(
    plan: Node, length: Any, method: Any, bins: Any, overlong: Any, padding: Any, name: str | None
) -> Pack:
    arguments.choice("method", method, ("concat", "best_fit"))
    arguments.choice("overlong", overlong, ("error", "split", "truncate", "drop"))
    bins = arguments.integer("bins", bins, 1)
    is_dict = isinstance(padding, Mapping)
    return Pack(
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
