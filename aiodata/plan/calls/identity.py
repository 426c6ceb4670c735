"""Tells whether two of the user's functions or arguments are the same, without running them."""

from collections.abc import Hashable
from contextlib import suppress
from functools import partial
from types import BuiltinMethodType, FunctionType, MethodType

from aiodata.elements.structure import IMMUTABLE


def identity_of(value: object, depth: int = 4) -> Hashable:
    """Equal for the lambdas that one line makes in a loop, unless they hold different values."""
    if type(value) in IMMUTABLE:
        return type(value), value
    if isinstance(value, BuiltinMethodType):
        return value
    held: list[object]
    if isinstance(value, partial):
        held = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, MethodType):
        held = [value.__func__, value.__self__]
    elif isinstance(value, FunctionType):
        held = [value.__code__, *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # its variable has no value yet
                held.append(cell.cell_contents)
    else:
        return id(value)
    return tuple(identity_of(each, depth - 1) for each in held) if depth else id(value)
