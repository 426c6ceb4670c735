"""Chooses the source for a value that the user wants to iterate."""

from collections import deque
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
    Set,
    ValuesView,
)
from typing import Any

import numpy as np

from aiodata.elements.keys import ascending
from aiodata.elements.unstacking import leading_length
from aiodata.engine.stages.sources.lookup import Indexed, Items, Slices, items
from aiodata.engine.stages.sources.streams import Iterated, OneShot
from aiodata.plan.node import Node
from aiodata.plan.nodes.numbers import Range, positions


def slices_of(tensors: Any, name: str | None) -> Node:
    return Slices(inputs=positions(leading_length(tensors)), data=tensors, name=name)


def sequence(data: Any, name: str | None) -> Node:
    if not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise TypeError(f"seq must have __len__ and __getitem__, got {data!r}")
    if isinstance(data, range):
        return Range(numbers=data, name=name)
    if type(data) is np.ndarray:
        return slices_of(data, name)
    return items(data, Items if type(data) in (list, tuple) else Indexed, name)


def listed(container: Iterable[Any]) -> list[Any]:
    """A set's own order differs between processes."""
    return ascending(container) if isinstance(container, set | frozenset) else list(container)


def iterable(data: Any, name: str | None) -> Node:
    if isinstance(data, Iterator | AsyncIterator):
        return OneShot(make=lambda: data, name=name)
    if isinstance(data, deque | Mapping | Set | ValuesView):
        return sequence(listed(data), name)
    if isinstance(data, Sequence | np.ndarray):
        return sequence(data, name)
    if isinstance(data, Iterable | AsyncIterable):
        return Iterated(make=lambda: data, name=name)
    hint = "; for a function, use from_generator" if callable(data) else ""
    raise TypeError(f"from_iterable needs a sync or async iterable, got {data!r}{hint}")
