"""Maps and filters that remember earlier elements: scan, unique and rejection_resample."""

import copy
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from aiodata import arguments
from aiodata.engine.checkpoint.snapshot import Snapshot
from aiodata.engine.core.context import Context
from aiodata.engine.core.stage import runs
from aiodata.engine.executors.slot import Step
from aiodata.engine.random.draws import Draws, Seeded
from aiodata.engine.stages.calls.inline import InlineStage
from aiodata.plan.functions import Function, then
from aiodata.plan.node import Node, State, Trait, plan_node
from aiodata.plan.nodes.calls import Map


@plan_node
class Scan(Node):
    kind = "scan"
    declares = Trait.POSITIONAL | Trait.ONE_TO_ONE | Trait.KEEPS_GAPS
    initial: Any
    fn: Function


@runs(Scan)
class _ScanStage(InlineStage):
    node: Scan

    def __init__(self, node: Scan, context: Context) -> None:
        super().__init__(node, context)
        state = context.state(node)
        self.carried = state["carried"] if state else copy.deepcopy(node.initial)

    def make_steps(self) -> Sequence[Step]:
        fn = given = self.node.fn.given
        if self.node.fn.spreads_beside_another:
            fn = lambda carried, element: given(carried, *element)  # noqa: E731
        return [(lambda element: then(fn(self.carried, element), self._keep), False)]

    def _keep(self, result: Any) -> Any:
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(f"scan_func must return (new state, output), got {result!r}")
        self.carried, output = result
        return output

    def state(self, snapshot: Snapshot) -> State:
        super().state(snapshot)
        return {"carried": self.carried}


class Unique(Node):
    kind = "unique"
    declares = Trait.POSITIONAL | Trait.SELECTS


def _identity(element: Any) -> Hashable:
    if isinstance(element, np.ndarray):
        return ("array", element.shape, _identity(element.ravel().tolist()))
    if isinstance(element, tuple | list):
        return ("list" if isinstance(element, list) else "tuple", *map(_identity, element))
    if isinstance(element, dict):
        return frozenset((key, _identity(value)) for key, value in element.items())
    if type(element).__module__.startswith("torch"):  # tensors hash by address
        return _identity(element.tolist())
    hashable: Hashable = element
    return hashable


@runs(Unique)
class _UniqueStage(InlineStage):
    def __init__(self, node: Unique, context: Context) -> None:
        super().__init__(node, context)
        self.seen: set[Hashable] = set(context.state(node).get("seen", ()))

    def make_steps(self) -> Sequence[Step]:
        return [(self._is_new, True)]

    def _is_new(self, element: Any) -> bool:
        before = len(self.seen)
        self.seen.add(element if type(element) in (int, str, bytes) else _identity(element))
        return len(self.seen) > before

    def state(self, snapshot: Snapshot) -> State:
        super().state(snapshot)
        snapshot.check(self.upstream)
        return {"seen": list(self.seen)}


class _Classify(Map):
    kind = "rejection_resample"


@plan_node
class _Reject(Seeded):
    """Keeps each (class, element) with the chance that turns one distribution into the other."""

    kind = "rejection_resample"
    target: tuple[float, ...]
    initial: tuple[float, ...] | None

    def arguments(self) -> Mapping[str, Any]:
        return {"target_dist": self.target, "initial_dist": self.initial, "seed": self.seed}


@runs(_Reject)
class _RejectStage(InlineStage):
    node: _Reject

    def __init__(self, node: _Reject, context: Context) -> None:
        super().__init__(node, context)
        self.draws = Draws(node, context)
        # Without initial_dist the classes are counted, from an even start.
        self.counts = list(context.state(node).get("counts", [10] * len(node.target)))

    def make_steps(self) -> Sequence[Step]:
        return [(self._accepts, True)]

    def _accepts(self, pair: tuple[int, Any]) -> bool:
        self.counts[pair[0]] += 1
        found = self.node.initial or self.counts
        ratios = [t / f if f else 0.0 for t, f in zip(self.node.target, found, strict=True)]
        return self.draws.uniform() * max(ratios) < ratios[pair[0]]

    def state(self, snapshot: Snapshot) -> State:
        super().state(snapshot)
        return {**self.draws.state(), "counts": list(self.counts)}


def rejection_resample(
    plan: Node,
    class_func: Function,
    target: tuple[float, ...],
    initial: tuple[float, ...] | None,
    seed: int | None,
    name: str | None,
) -> Node:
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
