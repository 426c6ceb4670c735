"""scan: a map that carries a state from each element to the next."""

import copy
from collections import deque
from typing import Any

import numpy as np

from aiodata.engine.core.context import Context
from aiodata.engine.driver.builtin import Builtin, OperatorNode
from aiodata.log import advise
from aiodata.plan.calls.functions import Function, then
from aiodata.plan.node import Trait, plan_node
from aiodata.plan.tree import find


@plan_node
class Scan(OperatorNode):
    kind = "scan"
    declares = Trait.POSITIONAL | Trait.ONE_TO_ONE | Trait.KEEPS_GAPS
    initial: Any
    fn: Function

    def operator(self, context: Context) -> Builtin:
        return (_WatchedScanning if find(self, Trait.LIVE) else _Scanning)(self)


class _Scanning(Builtin):
    def __init__(self, node: Scan) -> None:
        self.node = node
        self.carried = copy.deepcopy(node.initial)
        self.fn = given = node.fn.given
        if node.fn.spreads_beside_another:
            self.fn = lambda carried, element: given(carried, *element)

    def process(self, element: Any) -> Any:
        return then(self.fn(self.carried, element), self.keep)

    def keep(self, result: Any) -> list[Any]:
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(f"scan_func must return (new state, output), got {result!r}")
        self.carried = result[0]
        return [result[1]]

    def get_state(self) -> Any:
        return {"carried": self.carried}

    def set_state(self, state: Any) -> None:
        self.carried = state["carried"]


class _WatchedScanning(_Scanning):
    """Over a live source, which takes an element for finished as soon as its output is."""

    calls = 0
    has_warned = False

    def keep(self, result: Any) -> list[Any]:
        outputs = super().keep(result)
        self.calls += 1
        if self.calls < 64 or self.calls.bit_count() == 1:  # looking costs as much as the state
            self.check_state()
        return outputs

    def flush(self) -> None:
        self.check_state()

    def check_state(self) -> None:
        if not self.has_warned and _gathered(self.carried) > _gathered(self.node.initial):
            self.has_warned = True
            advise(
                f"the state of {self.node.place} grows. If it gathers elements for a later output, "
                "their source takes them for finished, and they are lost when the stream stops. "
                "Use batch, or an Operator with held() and flush()"
            )


def _gathered(state: Any) -> int:
    """How many items the sequences inside a state have."""
    if isinstance(state, dict):
        return sum(map(_gathered, state.values()))
    if isinstance(state, list | tuple | deque):
        return len(state) + sum(map(_gathered, state))
    if isinstance(state, str | bytes | bytearray):
        return len(state)
    return state.size if isinstance(state, np.ndarray) else 0
