"""What a function's bytecode says about the outside names that it uses."""

import dis
from collections.abc import Iterator
from itertools import pairwise
from types import CodeType
from typing import NamedTuple

MUTATORS = frozenset(
    {
        *("add", "append", "appendleft", "clear", "discard", "extend", "insert", "pop"),
        *("popitem", "popleft", "put", "put_nowait", "remove", "setdefault", "update"),
        *("__delitem__", "__setitem__"),
    }
)

_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_FAST")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_PART_STORES = ("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR")


class Uses(NamedTuple):
    """`changed` holds `(name, None)` for a changed variable, `(name, attribute)` for a part."""

    global_names: list[str]
    attribute_names: list[str]
    rebound: set[str]
    changed: set[tuple[str, str | None]]

    def changed_attributes(self, variable: str) -> frozenset[str]:
        return frozenset(part for name, part in self.changed if name == variable and part)


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _start(instruction: dis.Instruction) -> tuple[int | None, int] | None:
    place = instruction.positions
    return None if place is None or place.col_offset is None else (place.lineno, place.col_offset)


def uses_of(function_code: CodeType) -> Uses:
    """The globals and attributes that the code names, and what it changes itself."""
    global_names: dict[str, None] = {}
    attribute_names: dict[str, None] = {}
    rebound: set[str] = set()
    changed: set[tuple[str, str | None]] = set()
    for code in _with_nested(function_code):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        # `log.append(x)` and `counts[key] += 1` start in the source where their variable does.
        changes = {
            _start(step): step
            for step in steps
            if step.opname in _PART_STORES
            or (step.opname in _ATTRIBUTE_LOADS and step.argval in MUTATORS)
        }
        changes.pop(None, None)
        for step, following in pairwise(steps):
            name = step.argval
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                global_names[name] = None
            elif step.opname in _ATTRIBUTE_LOADS:
                attribute_names[name] = None
            elif step.opname in ("STORE_GLOBAL", "STORE_DEREF"):
                rebound.add(name)
            if step.opname.startswith(_LOADS) and (change := changes.get(_start(step))):
                if following.opname in _ATTRIBUTE_LOADS and following is not change:
                    changed.add((name, following.argval))
                else:
                    changed.add((name, change.argval if change.opname == "STORE_ATTR" else None))
    return Uses(list(global_names), list(attribute_names), rebound, changed)
