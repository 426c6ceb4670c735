"""Tells a change that the user made, such as new weights, from one that a function makes itself.

A function that counts its calls or keeps a memo has another digest after each pass. The digest of
its *settings* leaves out what its own code changes, so it differs only if something else has.
"""

import dis
import functools
import random
import sys
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from aiodata.codec.code_names import instructions, names_in
from aiodata.elements.structure import is_tensor_type
from aiodata.io.provenance.digest import Digester, hash_of, is_users

_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST", "LOAD_ATTR")
_ITEM_STORES = ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR")
_MUTATORS = {
    *("add", "append", "appendleft", "clear", "discard", "extend", "fill", "insert", "move_to_end"),
    *("pop", "popitem", "popleft", "remove", "setdefault", "update"),
}
_NOT_CALLED = ("__init__", "__new__", "__post_init__", "__setstate__")


class Surveyor(Digester):
    """The whole digest, which also notes the code that it meets."""

    def __init__(self, stand_in: Callable[[Any], Any], *, without_code: bool = False) -> None:
        super().__init__(stand_in, without_code=without_code)
        self._codes: set[CodeType] = set()
        self._methods: dict[CodeType, str] = {}
        self._bound: set[CodeType] = set()
        self._cached: set[str] = set()
        self.bulk: dict[int, tuple[Any, bytes]] = {}  # digests that need no second look, by id

    def digest(self, value: Any, without: frozenset[str] = frozenset()) -> bytes:
        unpacked, is_new = self.unpacked_runs, (id(value), without) not in self._seen
        found = super().digest(value, without)
        is_rows = type(value) in (list, tuple) and len(value) >= self.fewest_rows
        if _is_array(value) or (is_rows and is_new and self.unpacked_runs == unpacked):
            self.bulk[id(value)] = value, found
        return found

    def _function(self, function: Any) -> Iterator[bytes]:
        if is_users(function.__globals__.get("__name__")):
            self._codes.add(function.__code__)
        return super()._function(function)

    def _method(self, method: Any) -> list[bytes]:
        if isinstance(function := getattr(method, "__func__", None), FunctionType):
            self._bound.add(function.__code__)
        return super()._method(method)

    def _class(self, cls: type) -> Iterator[bytes]:
        for name, member in list(vars(cls).items()):
            if isinstance(member, functools.cached_property):
                self._cached.add(name)
            elif isinstance(member, FunctionType):
                self._methods[member.__code__] = name
        return super()._class(cls)

    def own_names(self) -> frozenset[str]:
        """The variables and attributes that are changed by code which a pass may run."""
        idle = {
            code: name
            for code, name in self._methods.items()
            if code in self._codes - self._bound
            and (name in _NOT_CALLED or not (name.startswith("__") or name == "forward"))
        }
        names, waiting = set(self._cached), list(self._codes - idle.keys())
        while waiting:
            names |= _changed_by(code := waiting.pop())
            called = [each for each, name in idle.items() if name in names_in(code).attributes]
            waiting += [each for each in called if idle.pop(each)]
        return frozenset(names)


class SettingsDigester(Digester):
    """Its digests mean something only within one process."""

    def __init__(self, survey: Surveyor) -> None:
        super().__init__(survey._stand_in, without_code=survey._without_code)
        self._own = survey.own_names()
        self._bulk = survey.bulk
        self._arrays: list[bytes] | None = None  # those of the library's object that it is inside
        self.met_stream = False  # an iterator or a random generator, whose place is left out

    def digest(self, value: Any, without: frozenset[str] = frozenset()) -> bytes:
        if _is_stream(value):
            self.met_stream = True
            return b"stream"
        found = self._bulk[id(value)][1] if id(value) in self._bulk else super().digest(value)
        if self._arrays is not None and _is_array(value):
            self._arrays.append(found)
        return found

    def _variable(self, name: str, value: Any, code: CodeType) -> bytes:
        if name in self._own:
            return b"own"
        which = b"%d" % id(value) if _is_of_a_library(value) else b""
        return which + super()._variable(name, value, code)

    def _member(self, name: str, value: Any, code: CodeType) -> bytes:
        return self._variable(name, value, code)

    def _class_member(self, name: str, member: Any) -> Iterator[bytes]:
        return iter(()) if name in self._own else super()._class_member(name, member)

    def _defaults(self, function: Any) -> list[Any]:
        code, defaults = function.__code__, function.__defaults__ or ()
        named = zip(code.co_varnames[code.co_argcount - len(defaults) :], defaults, strict=False)
        return self._not_own([*named, *(function.__kwdefaults__ or {}).items()])

    def _not_own(self, named: Iterable[tuple[str, Any]]) -> list[Any]:
        return [value for name, value in named if name not in self._own]

    def _owner(self, method: Any) -> bytes:
        is_own = method.__name__ in _MUTATORS and not hasattr(method, "__func__")
        return b"own" if is_own else super()._owner(method)

    def _state(self, value: Any, without: frozenset[str]) -> bytes:
        if type(value) is functools.partial and isinstance(value.func, FunctionType):
            names = (*value.func.__code__.co_varnames, *[""] * len(value.args))
            named = [*zip(names, value.args, strict=False), *value.keywords.items()]
            return self._all([value.func, *self._not_own(named)])
        if self._arrays is not None or not _is_of_a_library(value):
            return super()._state(value, self._own)
        # Its code is not known, and tokenizers and the like change as they run. Weights do not.
        arrays: list[bytes] = []
        self._arrays = arrays
        try:
            super()._state(value, without)
        finally:
            self._arrays = None
        return hash_of(arrays)


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or is_tensor_type(type(value))


def _is_stream(value: Any) -> bool:
    cls = type(value)
    return (
        issubclass(cls, Iterator | AsyncIterator | random.Random | defaultdict)
        or cls.__module__.startswith("numpy.random")
        or cls is getattr(sys.modules.get("torch"), "Generator", None)
    )


def _is_of_a_library(value: Any) -> bool:
    package = type(value).__module__.partition(".")[0]
    is_known = package in ("aiodata", "numpy") or package in sys.stdlib_module_names
    return not is_known and not is_users(type(value).__module__)


@functools.lru_cache(maxsize=1024)
def _changed_by(code: CodeType) -> set[str]:
    """The last name in `self.log.append(x)`, `counts[key] += 1` or `self.last = x`."""
    names = set()
    for steps in instructions(code):
        last_loads: dict[Any, str] = {}  # by where their expression starts in the source
        second = ""  # Since Python 3.13 one instruction may load two, at the place of the first.
        for step in steps:
            place = step.positions or dis.Positions()
            start, is_mutator = (place.lineno, place.col_offset), step.argval in list(_MUTATORS)
            if step.opname in ("STORE_GLOBAL", "STORE_ATTR") or (
                step.opname == "STORE_DEREF" and step.argval in code.co_freevars
            ):
                names.add(step.argval)
            elif step.opname in _ITEM_STORES or (
                step.opname in ("LOAD_ATTR", "LOAD_METHOD") and is_mutator
            ):
                names.add(last_loads.get(start, second))
            elif "LOAD_FAST" in step.opname and isinstance(step.argval, tuple):
                last_loads[start], second = step.argval
            elif step.opname.startswith(_LOADS):
                last_loads[start] = step.argval
    return names
