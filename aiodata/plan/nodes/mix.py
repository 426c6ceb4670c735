"""The node of mix, and the checks of its weights."""

from collections.abc import Callable, Mapping
from itertools import compress
from typing import Any

from aiodata import arguments
from aiodata.plan.functions import Function
from aiodata.plan.node import INFINITE, UNKNOWN, Node, Trait, total_cardinality

Schedule = Callable[[float], Mapping[str, float]]


class Mix(Node):
    """Its weights and names are not among its arguments, since a resume may change them."""

    kind = "mix"
    names: tuple[str, ...]  # of the inputs, sorted
    weights: tuple[float, ...] | Schedule
    cost: Function | None
    seed: int
    stops: bool  # at the end of the first input

    def traits(self) -> Trait:
        by_value = Trait.PASSES_COLUMNS if self.cost is None else Trait.READS_VALUES
        return by_value | Trait.REDEALT | (Trait.POSITIONAL if self.stops else Trait.NONE)

    @property
    def may_grow(self) -> bool:
        return not self.stops

    def weights_at(self, delivered: float) -> dict[str, float]:
        given = self.weights
        weights = checked_weights(self.names, given(delivered)) if callable(given) else given
        return dict(zip(self.names, weights, strict=True))

    def cardinality(self) -> int:
        if all(node.cardinality() == INFINITE for node in self.inputs):
            return INFINITE
        if self.stops or callable(self.weights):
            return UNKNOWN
        return total_cardinality(compress(self.inputs, self.weights))

    def tuning(self) -> Mapping[str, Any]:
        return {
            "weights": "a schedule" if callable(self.weights) else self.weights_at(0),
            "cost": self.cost and (self.cost.name or "a function"),
            "seed": self.seed,
            "exhausted": "stop" if self.stops else None,
        }


def checked_weights(names: tuple[str, ...], weights: object) -> tuple[float, ...]:
    """The weights in the order of `names`."""
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights must be a dict with a number for each dataset, got {weights!r}")
    if weights.keys() != set(names):
        raise ValueError(f"weights must have the names {list(names)}, got {list(weights)}")
    checked = tuple(arguments.real(f"weights[{n!r}]", weights[n], allow_zero=True) for n in names)
    if not any(checked):
        raise ValueError(f"weights must hold a number above 0, got {dict(weights)}")
    return checked
