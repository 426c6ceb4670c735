"""What the first release took a function to change, going by its bytecode. Do not improve it.

It can be wrong, so it serves only to keep that release's behaviour: to find the caches that it
filled, and to leave a pool's workers the same globals.
"""

import dis
import functools
from itertools import pairwise
from types import CodeType

from aiodata.codec.code_names import instructions

_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_FAST")

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")

_PART_STORES = ("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR")

MUTATORS = {
    *("add", "append", "appendleft", "clear", "discard", "extend", "insert", "pop", "popitem"),
    *("popleft", "put", "put_nowait", "remove", "setdefault", "update"),
    *("__delitem__", "__setitem__"),
}


@functools.lru_cache(maxsize=1024)
def seeming_changes(code: CodeType) -> set[tuple[str, str | None]]:
    """`(name, None)` for a variable that seems changed, and `(name, attribute)` for a part."""
    changed: set[tuple[str, str | None]] = set()
    for steps in instructions(code):
        # `log.append(x)` and `counts[key] += 1` start in the source where their variable does.
        changes = {
            _start(step): step
            for step in steps
            if step.opname in _PART_STORES
            or (step.opname in _ATTRIBUTE_LOADS and step.argval in MUTATORS)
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
