"""Copies of an element, for code that may change it while someone else still needs it as it was."""

import contextlib
import copy
import functools
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from aiodata.elements.structure import IMMUTABLE, detach, is_tensor_type, kind_of, nbytes

_MOST_FIELDS = 64
_DEEPEST_FIELD = 3
_SAMPLED_ITEMS = 64
_OWN_WAYS = frozenset({"__new__", "__del__", "__reduce__", "__reduce_ex__", "__getstate__"})
_NEVER_CHANGED = ("jax", "pyarrow", "tensorflow")

are_immutable = IMMUTABLE.issuperset


def own_copy(element: Any) -> Any:
    """A copy to give to code of the user's. An object that is equal only to itself, such as a
    future or a connection, is shared: a copy of it would be another thing."""
    try:
        return _copied(element)
    except RecursionError:  # it contains itself
        return copy.deepcopy(element)


def _copied(element: Any) -> Any:
    cls: Any = type(element)
    if cls in IMMUTABLE:
        return element
    if cls is dict:
        if are_immutable(map(type, element.values())):
            return element.copy()
        return {key: _copied(value) for key, value in element.items()}
    if cls is list or cls is tuple:
        return element[:] if _is_flat(element) else cls(map(_copied, element))
    if cls is memoryview:
        return np.array(element).data
    if (twin := detach(element)) is element and cls.__hash__ is None:
        with contextlib.suppress(Exception):  # it holds something that cannot be copied
            return twin if cls.__module__.startswith(_NEVER_CHANGED) else copy.deepcopy(element)
    return twin


def _is_flat(items: list[Any] | tuple[Any, ...]) -> bool:
    """A long sequence, such as a text's tokens, is judged by a sample."""
    step = len(items) // 8 if len(items) > _MOST_FIELDS else 1
    return are_immutable(map(type, items[::-step]))


class Original:
    """An input as it was before a call, for a checkpoint that has to make the call again.

    `value` is a copy, apart from parts above `most_bytes` and objects that hide their state.
    """

    __slots__ = ("_most_bytes", "_watched", "value")

    def __init__(self, element: Any, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._watched: list[tuple[Any, object]] = []
        self.value = self._copy(element, 0)

    def is_intact(self) -> bool:
        """False if a part of which there is no copy has changed."""
        return all(_sample(part) == was for part, was in self._watched)

    def equals(self, element: Any) -> bool:
        return self.is_intact() and _are_equal(self.value, element)

    def _copy(self, part: Any, depth: int) -> Any:
        cls: Any = type(part)
        if cls in IMMUTABLE:
            return part
        if (cls is tuple or cls is list) and _is_flat(part):
            return part[:]
        if depth < _DEEPEST_FIELD:
            depth += 1
            if cls is dict and len(part) <= _MOST_FIELDS:
                if are_immutable(map(type, part.values())):
                    return part.copy()
                return {key: self._copy(value, depth) for key, value in part.items()}
            if (cls is tuple or cls is list) and len(part) <= _MOST_FIELDS:
                return cls([self._copy(item, depth) for item in part])
        try:
            if depth < _DEEPEST_FIELD and _is_plain_class(cls):
                twin = object.__new__(cls)
                vars(twin).update(self._copy(vars(part), depth))
                return twin
            if isinstance(part, Iterator) and cls.__module__ == "builtins":
                return copy.copy(part)
            if cls.__hash__ is object.__hash__ and kind_of(cls) == "leaf":
                return part  # `own_copy` shares it too
            if nbytes(part) <= self._most_bytes:
                return own_copy(part)
        except (RecursionError, TypeError):  # it contains itself, or is a generator
            pass
        self._watched.append((part, _sample(part)))
        return part


@functools.lru_cache(maxsize=1024)
def _is_plain_class(cls: Any) -> bool:
    """Whether an instance is no more than its `__dict__`."""
    bases = [vars(base) for base in cls.__mro__[:-1]]
    is_special = any(base.get("__slots__") or _OWN_WAYS.intersection(base) for base in bases)
    return bool(cls.__dictoffset__) and not is_special


def _sample(part: Any) -> object:
    """Something small that most changes to `part` would change."""
    if isinstance(part, np.ndarray):
        step = part.size // _SAMPLED_ITEMS or 1
        return part.shape, part.flat[: step * _SAMPLED_ITEMS : step].tobytes()
    if isinstance(part, list):
        return len(part), list(map(id, part[:: len(part) // _SAMPLED_ITEMS or 1]))
    return len(part) if isinstance(part, dict | set | deque | bytearray) else None


def _are_equal(twin: Any, value: Any) -> bool:
    """False also where that is hard to tell."""
    if twin is value or type(twin) is not type(value):
        return twin is value
    if isinstance(twin, dict):
        return twin.keys() == value.keys() and all(map(_are_equal, twin.values(), value.values()))
    if isinstance(twin, list | tuple):
        return len(twin) == len(value) and all(map(_are_equal, twin, value))
    if isinstance(twin, np.ndarray):
        return bool(twin.tobytes() == value.tobytes())
    if is_tensor_type(type(twin)):
        is_plain = twin.device.type == "cpu" and str(twin.layout) == "torch.strided"
        return is_plain and not twin.is_nested and bool(twin.equal(value))
    return hasattr(twin, "__dict__") and _are_equal(vars(twin), vars(value))
