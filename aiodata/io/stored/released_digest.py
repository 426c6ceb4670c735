"""The digest as the first release made it, to find the caches that it filled. Do not improve it.

That release left out each variable that a function seemed to change, which could hide a changed
setting. So no file is written under this digest, and a match comes with a warning.
"""

import dis
import functools
from collections.abc import MutableMapping, MutableSequence, MutableSet
from itertools import pairwise
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from aiodata.io.stored.digest import ENTRY_POINTS, Digester
from aiodata.plan.code_names import instructions, names_in

_CONTAINERS = (MutableSequence, MutableMapping, MutableSet, np.ndarray)
_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_FAST")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_PART_STORES = ("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR")
_MUTATORS = {
    *("add", "append", "appendleft", "clear", "discard", "extend", "insert", "pop", "popitem"),
    *("popleft", "put", "put_nowait", "remove", "setdefault", "update"),
    *("__delitem__", "__setitem__"),
}


class ReleasedDigester(Digester):
    def _variable(self, name: str, value: Any, code: CodeType) -> bytes:
        if isinstance(value, ModuleType):
            return super()._variable(name, value, code)
        refilled = (name, None) in _changes(code) and isinstance(value, _CONTAINERS)
        if refilled or name in names_in(code).assigned:
            return b"changed"
        return self.digest(value, _changed_attributes(code, name))

    def _member(self, name: str, value: Any, code: CodeType) -> bytes:
        changed = any(attribute == name for _, attribute in _changes(code))
        return b"changed" if changed else self.digest(value)

    def _owner(self, method: Any) -> bytes:
        function, owner = getattr(method, "__func__", None), method.__self__
        if isinstance(function, FunctionType):
            return self.digest(owner, _changed_by(function))
        return self.digest(type(owner) if method.__name__ in _MUTATORS else owner)

    def _state(self, value: Any, without: frozenset[str]) -> bytes:
        changed = (_changed_by(getattr(type(value), name, None)) for name in ENTRY_POINTS)
        return super()._state(value, without.union(*changed))


def _changed_by(method: Any) -> frozenset[str]:
    if not isinstance(method, FunctionType) or not method.__code__.co_argcount:
        return frozenset()
    return _changed_attributes(method.__code__, method.__code__.co_varnames[0])


def _changed_attributes(code: CodeType, variable: str) -> frozenset[str]:
    return frozenset(part for name, part in _changes(code) if name == variable and part)


@functools.lru_cache(maxsize=1024)
def _changes(code: CodeType) -> set[tuple[str, str | None]]:
    """`(name, None)` for a variable that seems changed, and `(name, attribute)` for a part."""
    changed: set[tuple[str, str | None]] = set()
    for steps in instructions(code):
        # `log.append(x)` and `counts[key] += 1` start in the source where their variable does.
        changes = {
            _start(step): step
            for step in steps
            if step.opname in _PART_STORES
            or (step.opname in _ATTRIBUTE_LOADS and step.argval in _MUTATORS)
        }
        changes.pop(None, None)
        for step, following in pairwise(steps):
            if step.opname.startswith(_LOADS) and (change := changes.get(_start(step))):
                if following.opname in _ATTRIBUTE_LOADS and following is not change:
                    changed.add((step.argval, following.argval))
                else:
                    attribute = change.argval if change.opname == "STORE_ATTR" else None
                    changed.add((step.argval, attribute))
    return changed


def _start(instruction: dis.Instruction) -> tuple[int | None, int] | None:
    place = instruction.positions
    return None if place is None or place.col_offset is None else (place.lineno, place.col_offset)
