"""The inline hot loop, written out for each shape of fused maps and filters.

Looping over a list of steps for each element costs as much as the cheap functions themselves.
"""

import functools
from collections.abc import Callable
from time import perf_counter
from typing import Any

from aiodata.runtime.failures import GAP

# (items, emit, deadline, dropped, *functions) -> None, or where it stopped:
# (step, item, that step's input, its exception or the awaitable that it returned)
Loop = Callable[..., tuple[int, Any, Any, Any] | None]

MOST_STEPS = 32  # each filter nests one level deeper, and Python limits nesting

_MAP = """\
try:
    y = f{n}(x)
except Exception as error:
    return {n}, item, x, error
if type(y) is not plain{n}:
    if hasattr(type(y), "__await__"):
        return {n}, item, x, y
    plain{n} = type(y)
x = y"""

_FILTER = """\
try:
    y = f{n}(x)
    if type(y) is not bool:
        if hasattr(type(y), "__await__"):
            return {n}, item, x, y
        y = bool(y)
except Exception as error:
    return {n}, item, x, error
if not y:
    {on_drop}
else:"""


@functools.cache
def inline_loop(filters: tuple[bool, ...], *, tracked: bool, gaps: bool) -> Loop:
    numbers = range(len(filters))
    lines = [
        f"def loop(items, emit, deadline, dropped, {', '.join(f'f{n}' for n in numbers)}):",
        "    " + "".join(f"plain{n} = " for n in numbers) + "item = None",
        f"    for {'item' if tracked else 'x'} in items:",
    ]
    depth = 2

    def add(code: str) -> None:
        lines.extend("    " * depth + line for line in code.splitlines())

    if tracked:
        add("x = item.value")
    if gaps:
        add(f"if x is GAP:\n    emit({'item' if tracked else 'x'})\n    continue")
    for n, is_filter in enumerate(filters):
        on_drop = ["item.finish()"] * tracked + [f"dropped[{n}] += 1"] * (n > 0)
        add((_FILTER if is_filter else _MAP).format(n=n, on_drop="; ".join(on_drop) or "pass"))
        depth += is_filter
    add("item.value = x\nemit(item)" if tracked else "emit(x)")
    depth = 2
    add("if clock() > deadline:\n    break")
    namespace: dict[str, Any] = {"clock": perf_counter, "GAP": GAP}
    exec(compile("\n".join(lines), "<aiodata inline loop>", "exec"), namespace)
    loop: Loop = namespace["loop"]
    return loop
