"""The outside names that a function's code mentions."""

import dis
import functools
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple


class Names(NamedTuple):
    """Each in the order of its first use."""

    read: list[str]  # globals
    attributes: list[str]
    assigned: list[str]  # globals, and variables that nested functions share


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
        assigned=used_by("STORE_GLOBAL", "STORE_DEREF"),
    )
