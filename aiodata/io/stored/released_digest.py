"""The digest as the first release made it, to find the caches that it filled. Do not improve it.

That release left out each variable that a function seemed to change, which could hide a changed
setting. So no file is written under this digest, and a match comes with a warning.
"""

from collections.abc import MutableMapping, MutableSequence, MutableSet
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from aiodata.codec.code_names import names_in
from aiodata.io.stored.digest import ENTRY_POINTS, Digester
from aiodata.plan.calls.released_guess import MUTATORS, seeming_changes

_CONTAINERS = (MutableSequence, MutableMapping, MutableSet, np.ndarray)


class ReleasedDigester(Digester):
    _skipped_members = ()

    def _variable(self, name: str, value: Any, code: CodeType) -> bytes:
        if isinstance(value, ModuleType):
            return super()._variable(name, value, code)
        refilled = (name, None) in seeming_changes(code) and isinstance(value, _CONTAINERS)
        if refilled or name in names_in(code).assigned:
            return b"changed"
        return self.digest(value, _changed_attributes(code, name))

    def _member(self, name: str, value: Any, code: CodeType) -> bytes:
        changed = any(attribute == name for _, attribute in seeming_changes(code))
        return b"changed" if changed else self.digest(value)

    def _owner(self, method: Any) -> bytes:
        function, owner = getattr(method, "__func__", None), method.__self__
        if isinstance(function, FunctionType):
            return self.digest(owner, _changed_by(function))
        return self.digest(type(owner) if method.__name__ in MUTATORS else owner)

    def _state(self, value: Any, without: frozenset[str]) -> bytes:
        changed = (_changed_by(getattr(type(value), name, None)) for name in ENTRY_POINTS)
        return super()._state(value, without.union(*changed))


def _changed_by(method: Any) -> frozenset[str]:
    if not isinstance(method, FunctionType) or not method.__code__.co_argcount:
        return frozenset()
    return _changed_attributes(method.__code__, method.__code__.co_varnames[0])


def _changed_attributes(code: CodeType, variable: str) -> frozenset[str]:
    return frozenset(part for name, part in seeming_changes(code) if name == variable and part)
