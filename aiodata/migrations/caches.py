"""Caches and snapshots of version 1, whose `plan` is a list of descriptions and digests.

Those digests are made here as the releases made them. Do not improve them.
"""

import dis
import functools
import hashlib
import os
import re
from collections.abc import Callable, Iterator, MutableMapping, MutableSequence, MutableSet
from dataclasses import dataclass
from itertools import pairwise
from types import CodeType, FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

Plan = list[tuple[str, bytes]]

_SNAPSHOT_NAME = re.compile(r"[0-9a-f]{32}(\.[0-9a-f]{8})?\.aiodata")
_CONTAINERS = (MutableSequence, MutableMapping, MutableSet, np.ndarray)
_ENTRY_POINTS = ("__call__", "__getitem__", "__iter__", "__aiter__")
_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_FAST")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_PART_STORES = ("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR")
_MUTATORS = {
    *("add", "append", "appendleft", "clear", "discard", "extend", "insert", "pop", "popitem"),
    *("popleft", "put", "put_nowait", "remove", "setdefault", "update"),
    *("__delitem__", "__setitem__"),
}

# By recipe, as at its first pass: a function may go on to change the objects that it uses.
_stages: WeakKeyDictionary[Any, list[Plan]] = WeakKeyDictionary()


@dataclass
class Version1:
    """What the releases would have stored for a pipeline. Only a file of theirs needs it."""

    recipe: Any  # the pipeline's `Recipe`
    digester: type  # the present one
    identity: Callable[[str, Any], str]  # of a file, by its path and storage options
    ignores_failures: bool

    def snapshot_stems(self, names: list[str]) -> list[str]:
        """Those that the pipeline's snapshot may have, in a folder with these names."""
        plans = self._plans if any(map(_SNAPSHOT_NAME.fullmatch, names)) else []
        return [hashlib.blake2b(repr(plan).encode(), digest_size=16).hexdigest() for plan in plans]

    def upgraded(self, stored: Any) -> dict[str, Any]:
        """A file's `plan` as a record of version 2.

        One that ignored failures never matches: it does not say whether they were passing.
        """
        if isinstance(stored, dict):
            return stored
        stored = stored or []
        unordered = ("deterministic=False", b"") in stored
        matches = stored[: len(stored) - unordered] in self._plans
        doubt = None if matches else "its stages, functions or files have changed"
        made_from = {"stages": self.recipe.stages, "inputs": [], "opened": [], "doubt": doubt}
        return {**made_from, "unordered": unordered, "failures": None}

    @functools.cached_property
    def _plans(self) -> list[Plan]:
        recipe = self.recipe
        rest = [("a later ignore_errors", b"")] * self.ignores_failures
        for path, options in recipe.inputs.items():
            rest.append((f"the file {path}", self._content(path, options).encode()))
        if recipe not in _stages:
            _stages[recipe] = [
                recipe.digests(make(recipe.stand_in, without_code=recipe.version is not None))
                for make in _digesters(self.digester)
            ]
        return [stages + rest for stages in _stages[recipe]]

    def _content(self, path: str, options: Any) -> str:
        is_local = "://" not in path
        if is_local and os.path.isdir(path):
            return f"folder {os.stat(path).st_mtime_ns}"
        text = self.identity(path, options)
        if is_local and (status := os.stat(path)).st_size > 1 << 20:
            text += f" {status.st_mtime_ns}"
        return text


@functools.cache
def _digesters(present: Any) -> tuple[Any, Any]:
    """The digesters of the second and of the first release, as subclasses of the present one."""

    class Second(present):  # type: ignore[misc]
        def _rows(self, items: list[Any]) -> Any:
            return self._each(items)

    class First(Second):
        """It left out each variable that a function seemed to change. That could hide a setting,
        so here it is left out only while it is blank, as a new counter, log or memo is."""

        def _class_member(self, name: str, member: Any) -> Iterator[bytes]:
            yield self._all([name, member])

        def _variable(self, name: str, value: Any, code: CodeType) -> Any:
            if isinstance(value, ModuleType):
                return super()._variable(name, value, code)
            refilled = (name, None) in _seeming_changes(code) and isinstance(value, _CONTAINERS)
            if (refilled or name in _assigned(code)) and _is_blank(value):
                return b"changed"
            return self.digest(value, _changed_attributes(code, name))

        def _member(self, name: str, value: Any, code: CodeType) -> Any:
            changed = any(attribute == name for _, attribute in _seeming_changes(code))
            return b"changed" if changed and _is_blank(value) else self.digest(value)

        def _owner(self, method: Any) -> Any:
            function, owner = getattr(method, "__func__", None), method.__self__
            if isinstance(function, FunctionType):
                return self.digest(owner, _changed_by(function))
            is_left_out = method.__name__ in _MUTATORS and _is_blank(owner)
            return self.digest(type(owner) if is_left_out else owner)

        def _state(self, value: Any, without: frozenset[str]) -> Any:
            changed = (_changed_by(getattr(type(value), name, None)) for name in _ENTRY_POINTS)
            blank = (n for n in without.union(*changed) if _is_blank(getattr(value, n, None)))
            return super()._state(value, frozenset(blank))

    return Second, First


def _is_blank(value: Any) -> bool:
    if isinstance(value, _CONTAINERS):
        items = value.values() if isinstance(value, MutableMapping) else value
        return not np.any(value) if isinstance(value, np.ndarray) else all(map(_is_blank, items))
    return value is None or (isinstance(value, int | float | str | bytes) and not value)


def _changed_by(method: Any) -> frozenset[str]:
    if not isinstance(method, FunctionType) or not method.__code__.co_argcount:
        return frozenset()
    return _changed_attributes(method.__code__, method.__code__.co_varnames[0])


def _changed_attributes(code: CodeType, variable: str) -> frozenset[str]:
    return frozenset(part for name, part in _seeming_changes(code) if name == variable and part)


def _instructions(code: CodeType) -> Iterator[list[dis.Instruction]]:
    yield [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _assigned(code: CodeType) -> set[str]:
    steps = (step for steps in _instructions(code) for step in steps)
    return {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}


@functools.lru_cache(maxsize=1024)
def _seeming_changes(code: CodeType) -> set[tuple[str, str | None]]:
    """`(name, None)` for a variable that seems changed, and `(name, attribute)` for a part."""
    changed: set[tuple[str, str | None]] = set()
    for steps in _instructions(code):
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
