"""The outside names that a function's code mentions, and the lazy imports behind them."""

import dis
import functools
import sys
import types
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType
from typing import Any, NamedTuple


class Names(NamedTuple):
    """Each in the order of its first use."""

    read: list[str]  # globals
    attributes: list[str]
    imported: list[str]  # modules


def instructions(code: CodeType) -> Iterator[list[dis.Instruction]]:
    """Those of the code, then those of each function nested in it."""
    yield [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from instructions(constant)


@functools.lru_cache(maxsize=1024)
def names_in(code: CodeType) -> Names:
    steps = [step for steps in instructions(code) for step in steps]

    def used_by(*operations: str) -> list[str]:
        return list(dict.fromkeys(step.argval for step in steps if step.opname in operations))

    return Names(
        read=used_by("LOAD_GLOBAL", "LOAD_NAME"),
        attributes=used_by("LOAD_ATTR", "LOAD_METHOD"),
        imported=used_by("IMPORT_NAME"),
    )


# Python 3.15's `lazy import` leaves one in the globals until code first uses it.
_PLACEHOLDER = getattr(types, "LazyImportType", None)


def import_for(code: CodeType, namespace: dict[str, Any]) -> None:
    """Does the lazy imports that running the code could do, so that its globals can be read."""
    if _PLACEHOLDER is None:
        return
    names = names_in(code)
    reached = [_resolved(namespace, name) for name in names.read]
    visited = set()
    while reached:
        module = reached.pop()
        if isinstance(module, types.ModuleType) and module not in visited:
            visited.add(module)
            pending = list(getattr(sys, "lazy_modules", ()))
            for name in names.attributes:
                # After `lazy import a.b`, the module a has not even a placeholder for b.
                if any(f"{each}.".startswith(f"{module.__name__}.{name}.") for each in pending):
                    with suppress(ImportError):
                        getattr(module, name, None)
                reached.append(_resolved(vars(module), name))


def _resolved(namespace: dict[str, Any], name: str) -> Any:
    value: Any = namespace.get(name)
    if type(value) is _PLACEHOLDER:
        with suppress(ImportError):  # It may be optional, in a branch that never runs.
            value = namespace[name] = value.resolve()
    return value
