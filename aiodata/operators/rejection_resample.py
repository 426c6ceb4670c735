"""rejection_resample: drops elements at random, so that the classes have given shares."""

from collections.abc import Mapping
from typing import Any

from aiodata import arguments
from aiodata.contract import Operator
from aiodata.plan.functions import Function, then
from aiodata.plan.node import Node, Pass
from aiodata.plan.nodes.calls import Map
from aiodata.plan.nodes.operator import OperatorNode
from aiodata.plan.seeds import Draws, Seeded


class _Classify(Map):
    kind = "rejection_resample"


class _Reject(Seeded, OperatorNode):
    """Keeps each (class, element) with the chance that turns one distribution into the other."""

    kind = "rejection_resample"
    target: tuple[float, ...]
    initial: tuple[float, ...] | None

    def arguments(self) -> Mapping[str, Any]:
        return {"target_dist": self.target, "initial_dist": self.initial, "seed": self.seed}

    def operator(self, context: Pass) -> Operator[Any, Any]:
        return _Rejecting(self, Draws(self, context))


class _Rejecting(Operator[Any, Any]):
    def __init__(self, node: _Reject, draws: Draws) -> None:
        self.node = node
        self.draws = draws
        self.counts = [10] * len(node.target)  # without initial_dist, counted from an even start

    def inputs_needed(self, outputs: int) -> int:
        return outputs

    def process(self, element: tuple[int, Any]) -> list[Any]:
        label = element[0]
        self.counts[label] += 1
        found = self.node.initial or self.counts
        ratios = [t / f if f else 0.0 for t, f in zip(self.node.target, found, strict=True)]
        return [element] if self.draws.uniform() * max(ratios) < ratios[label] else []

    def get_state(self) -> Any:
        return {**self.draws.state(), "counts": list(self.counts)}

    def set_state(self, state: Any) -> None:
        self.counts = list(state["counts"])


def rejection_resample(
    plan: Node, class_func: Function, target: Any, initial: Any, seed: int | None, name: str | None
) -> Node:
    target = arguments.weights("target_dist", target)
    initial = None if initial is None else arguments.weights("initial_dist", initial)
    if initial is not None and len(initial) != len(target):
        raise ValueError(f"initial_dist must have {len(target)} entries, got {len(initial)}")

    def checked(label: Any) -> int:
        number = arguments.integer("the result of class_func", label, 0)
        if number >= len(target):
            raise ValueError(f"the result of class_func must be below {len(target)}, got {number}")
        return number

    def classify(element: Any) -> Any:
        return then(class_func.call(element), lambda label: (checked(label), element))

    pairs = _Classify(inputs=(plan,), fn=Function(classify, classify), name=name, internal=True)
    return _Reject(inputs=(pairs,), target=target, initial=initial, seed=seed, name=name)
