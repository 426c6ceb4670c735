"""Copying a small snapshot at once, so that the stream can go on while the copy is encoded."""

import copy
from functools import partial
from typing import Any

import numpy as np

from aiodata.elements.structure import IMMUTABLE, detach, field_names, is_tensor_type, kind_of
from aiodata.engine.acks.tickets import Ticket, copied
from aiodata.engine.checkpoint.snapshot import Snapshot

# About 5 ms of the loop's time, in units of copying one small container.
_BUDGET = 10_000
_ITEMS_A_UNIT = 16
_BYTES_A_UNIT = 2048


class _NotCheap(Exception):
    pass


def quick_copy(snapshot: Snapshot) -> Snapshot | None:
    """None if it is too large, or holds an object that might change and cannot be copied."""
    copier = _Copier()
    try:
        twin = Snapshot(copier.copy(snapshot.plain), allow_pickle=snapshot.allow_pickle)
    except (_NotCheap, RecursionError):
        return None
    for step in snapshot.blocking_steps:  # each fills in a part of the state that it was given
        if not isinstance(step, partial):
            return None
        arguments = [copier.twins.get(id(argument), argument) for argument in step.args]
        twin.blocking_steps.append(partial(step.func, *arguments, **step.keywords))
    return twin


class _Copier:
    def __init__(self) -> None:
        self.twins: dict[int, Any] = {}
        self._left = _BUDGET

    def _spend(self, units: int) -> None:
        self._left -= 1 + units
        if self._left < 0:
            raise _NotCheap

    def copy(self, value: Any) -> Any:
        cls: Any = type(value)
        if cls is dict or cls is list:
            self._spend(len(value) // _ITEMS_A_UNIT)
            parts = self._all(value.values() if cls is dict else value)
            twin = self.twins[id(value)] = (
                dict(zip(value, parts, strict=True)) if cls is dict else parts
            )
            return twin
        if cls is tuple or kind_of(cls) == "namedtuple":
            self._spend(len(value) // _ITEMS_A_UNIT)
            return tuple.__new__(cls, self._all(value))
        if (cls is np.ndarray and not value.dtype.hasobject) or is_tensor_type(cls):
            self._spend(value.nbytes // _BYTES_A_UNIT)
            return detach(value)
        if cls is set or cls is bytearray:
            self._spend(len(value) // _ITEMS_A_UNIT)
            return value.copy()
        self._spend(0)
        if cls is Ticket:
            return copied(value, self.copy(value.value))
        if kind_of(cls) == "dataclass":
            twin = copy.copy(value)
            for name in field_names(cls):
                if hasattr(value, name):
                    object.__setattr__(twin, name, self.copy(getattr(value, name)))
            return twin
        if cls.__hash__ in (None, object.__hash__):  # what hashes by its value does not change
            raise _NotCheap
        return value

    def _all(self, parts: Any) -> list[Any]:
        return [part if type(part) in IMMUTABLE else self.copy(part) for part in parts]
