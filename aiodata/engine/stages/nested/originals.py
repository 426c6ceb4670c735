"""Keeps the input of an open inner dataset as it was before the function saw it.

A resume calls the function again and skips what was delivered. If the checkpoint held the input
that the function has used, say a list that it pops, the skipped elements would be new ones.
"""

import copy
import functools
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from aiodata.elements.sizes import nbytes
from aiodata.elements.structure import IMMUTABLE, detach
from aiodata.engine.core.context import Context

_MOST_COPIED_BYTES = 4 << 20  # for each part of an input; a larger one is only watched
_MOST_FIELDS = 64
_DEEPEST_FIELD = 3
_SAMPLED_ITEMS = 64
_TRUSTED_AFTER = 8  # calls that gave containers, with none that gave anything else
_OWN_WAYS = frozenset({"__new__", "__del__", "__reduce__", "__reduce_ex__", "__getstate__"})


class Original:
    """`value` is a copy, apart from parts too large to copy and objects that hide their state."""

    __slots__ = ("_is_late", "_watched", "value")

    def __init__(self, element: Any, *, is_late: bool = False) -> None:
        self._is_late = is_late  # the function had already been called
        self._watched: list[tuple[Any, object]] = []
        self.value = self._copy(element, 0)

    def may_have_changed(self) -> bool:
        return self._is_late or any(_sample(part) != was for part, was in self._watched)

    def _copy(self, part: Any, depth: int) -> Any:
        cls: Any = type(part)
        if cls in IMMUTABLE:
            return part
        if depth < _DEEPEST_FIELD:
            depth += 1
            if cls is dict and len(part) <= _MOST_FIELDS:
                if IMMUTABLE.issuperset(map(type, part.values())):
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
            if nbytes(part) <= _MOST_COPIED_BYTES:
                is_flat = cls is list and IMMUTABLE.issuperset(map(type, part))
                return part.copy() if is_flat else detach(part)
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


class Originals:
    """Decides which inputs to copy. A function that gives lists is never called again."""

    def __init__(self, context: Context) -> None:
        resumable = not any(node.cannot_resume() for node in context.nodes.values())
        self._needed = resumable and not context.run.tracking
        self.gave_lazy = False
        self._calls = 0

    def before_call(self, element: Any, *, is_lazy: bool = False) -> Original | None:
        if not self._needed or type(element) in IMMUTABLE:
            return None
        self._calls += 1
        is_likely = is_lazy or self.gave_lazy or self._calls <= _TRUSTED_AFTER
        return Original(element) if is_likely else None

    def after_lazy_result(self, element: Any, original: Original | None) -> Original | None:
        self.gave_lazy = True
        if original is None and self._needed and type(element) not in IMMUTABLE:
            return Original(element, is_late=True)
        return original
