"""unique: the first occurrence of each element."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from aiodata.engine.core.context import Context
from aiodata.engine.driver.builtin import Builtin, OperatorNode
from aiodata.plan.node import Trait


class Unique(OperatorNode):
    kind = "unique"
    declares = Trait.POSITIONAL | Trait.SELECTS

    def operator(self, context: Context) -> Builtin:
        return _Deduplicating()


class _Deduplicating(Builtin):
    def __init__(self) -> None:
        self.seen: set[Hashable] = set()

    def process(self, element: Any) -> tuple[Any, ...]:
        key = element if type(element) in (int, str, bytes) else _identity(element)
        if key in self.seen:
            return ()
        self.seen.add(key)
        return (element,)

    def get_state(self) -> Any:
        return {"seen": list(self.seen)}

    def set_state(self, state: Any) -> None:
        self.seen = set(state["seen"])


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
