"""Comparing elements by value, arrays and NaN included, and saying how two streams differ."""

import dataclasses
import reprlib
from collections import Counter
from collections.abc import AsyncIterator, Hashable, Mapping, Sequence, Set
from typing import Any

import numpy as np

from aiodata.dataset import Dataset
from aiodata.elements.structure import is_tensor_type
from aiodata.engine.stages.lookup import Copies

_SHOWN = 3


@dataclasses.dataclass(frozen=True)
class Seen:
    """An element as it was when it arrived."""

    value: Hashable
    element: Any = dataclasses.field(compare=False)

    @classmethod
    def of(cls, element: Any) -> "Seen":
        return cls(_frozen(element), element)

    def __repr__(self) -> str:
        return reprlib.repr(self.element)


def _frozen(x: Any) -> Any:
    kind: Any = type(x)
    if kind in (int, str, bytes):
        return x
    if isinstance(x, np.ndarray):
        return x.dtype, x.shape, _frozen(x.tolist()) if x.dtype.kind in "OTV" else x.tobytes()
    if isinstance(x, float | np.floating):
        return "float", float(x).hex()
    if isinstance(x, np.generic):
        return _frozen(x.item())
    if is_tensor_type(kind):
        return str(x.dtype), tuple(x.shape), _frozen(x.tolist())
    if isinstance(x, Mapping):
        return kind, frozenset((key, _frozen(value)) for key, value in x.items())
    if isinstance(x, Set):
        return kind, frozenset(x)
    if isinstance(x, Sequence) and not isinstance(x, str | bytes):
        return kind, tuple(map(_frozen, x))
    if dataclasses.is_dataclass(x):
        return kind.__qualname__, _frozen([getattr(x, f.name) for f in dataclasses.fields(x)])
    if isinstance(x, Dataset) and isinstance(x._node, Copies):  # a window
        return Dataset, _frozen(x._node.data)
    if kind.__hash__ not in (None, object.__hash__) or x is None or isinstance(x, type):
        return kind, x
    return kind.__qualname__, _frozen(x.__reduce_ex__(4)[1:3])  # what pickle would keep


async def read(elements: AsyncIterator[Any], into: list[Seen], limit: int | None = None) -> None:
    """Reads until `into` holds `limit` elements, or to the end."""
    while limit is None or len(into) < limit:
        try:
            into.append(Seen.of(await anext(elements)))
        except StopAsyncIteration:
            return


async def read_all(dataset: Dataset[Any], limit: int | None = None, **opening: Any) -> list[Seen]:
    found: list[Seen] = []
    async with dataset.open(**opening) as elements:
        await read(elements, found, limit)
    return found


def spread(length: int, most: int) -> list[int]:
    """Positions from 0 to `length`: all of them, or as many as `most` steps reach."""
    return sorted({length * step // most for step in range(most + 1)})


def difference(expected: list[Seen], found: list[Seen], *, ordered: bool) -> str | None:
    wanted, got = Counter(expected), Counter(found)
    surplus = list((got - wanted).elements())
    groups = {
        "lost": list((wanted - got).elements()),
        "repeated": [each for each in surplus if each in wanted],
        "unexpected": [each for each in surplus if each not in wanted],
    }
    faults = [
        f"{len(group)} {name} ({', '.join(map(repr, group[:_SHOWN]))}"
        f"{', ...' if len(group) > _SHOWN else ''})"
        for name, group in groups.items()
        if group
    ]
    if faults:
        return f"of {len(expected)} elements, {' and '.join(faults)}"
    for position, (was, now) in enumerate(zip(expected, found, strict=True) if ordered else ()):
        if was != now:
            return f"the order differs: element {position} is {now!r} instead of {was!r}"
    return None
