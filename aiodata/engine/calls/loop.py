"""The inline hot loop, written out for each shape of fused maps and filters.

Looping over a list of steps for each element costs as much as the cheap functions themselves.
"""

import functools
from collections.abc import Callable
from itertools import islice
from time import perf_counter
from typing import Any

# (items, their count, chunk, deadline, dropped, *functions) -> None, or where it stopped:
# (step, item, that step's input, its exception or the awaitable that it returned)
Loop = Callable[..., tuple[int, Any, Any, Any] | None]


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
def inline_loop(
    filters: tuple[bool, ...], *, tracked: bool = False, gaps: bool = False, stride: int
) -> Loop:
    """The loop reads the clock after every `stride` elements."""
    numbers = range(len(filters))
    lines: list[str] = []
    depth = 0

    def add(code: str, *, opens: bool = False) -> None:
        nonlocal depth
        lines.extend("    " * depth + line for line in code.splitlines())
        depth += opens

    functions = ", ".join(f"f{n}" for n in numbers)
    add(f"def loop(items, count, chunk, deadline, dropped, {functions}):", opens=True)
    add("".join(f"plain{n} = " for n in numbers) + "item = None")
    item = "item" if tracked else "x"
    if stride > 1:
        add(f"for _ in range(0, count, {stride}):", opens=True)
    add(f"for {item} in {f'islice(items, {stride})' if stride > 1 else 'items'}:", opens=True)
    if tracked:
        add("x = item.value")
    for n, is_filter in enumerate(filters):
        on_drop = ["item.finish()"] * tracked + [f"dropped[{n}] += 1"] * (n > 0)
        code = _FILTER if is_filter else _MAP
        add(code.format(n=n, on_drop="; ".join(on_drop) or "pass"), opens=is_filter)
    add("item.value = x\nchunk.append(item)" if tracked else "chunk.append(x)")
    depth = 2
    add("if clock() > deadline:\n    break")
    namespace: dict[str, Any] = {"clock": perf_counter, "islice": islice}
    exec(compile("\n".join(lines), "<aiodata inline loop>", "exec"), namespace)
    loop: Loop = namespace["loop"]
    return loop
