"""One element on its way through a run of maps and filters, and the loop that runs many."""

import functools
from collections.abc import Callable, Sequence
from itertools import islice
from time import perf_counter
from typing import Any

from aiodata.elements.copies import Original
from aiodata.errors import AiodataError

Step = tuple[Callable[[Any], Any], bool]  # a function, and whether it is a filter's

PENDING, DONE, DROPPED, FAILED = range(4)


class Slot:
    """Until it is DONE, `value` is the input of the step numbered `step`."""

    __slots__ = (
        "collected",
        "deaths",
        "detail",
        "original",
        "outcome",
        "reached",
        "seconds",
        "started",
        "step",
        "ticket",
        "value",
    )

    def __init__(self, value: Any, ticket: Any = None, step: int = 0) -> None:
        self.value = value
        self.ticket = ticket
        self.step = step
        self.original: Original | None = None  # of the first step's input
        self.reached: tuple[int, Any] | None = None  # `step` and `value`, set as one
        self.outcome = PENDING
        self.detail: Any = None  # the exception if FAILED; else what the step returned to await
        self.collected = False  # its lane has handed it back, so the outcome is final
        self.started = self.seconds = 0.0
        self.deaths = -1  # from 0 on: it was in a chunk that failed, and now travels alone

    @classmethod
    def stopped_at(cls, step: int, ticket: Any, value: Any, detail: Any) -> "Slot":
        """The element at which an inline loop returned."""
        slot = cls(value, ticket, step)
        slot.detail = detail
        if isinstance(detail, Exception):
            slot.outcome = FAILED
        return slot

    def fail(self, error: Exception) -> None:
        self.outcome, self.detail = FAILED, error

    def raised(self, error: BaseException) -> None:
        """Fails the slot, also if its call awaited something that was cancelled.

        Raises the task's own cancellation, and an interrupt or exit.
        """
        if isinstance(error, Exception):
            self.fail(error)
            return
        from aiodata.engine.tasks.backend import is_stray_cancellation

        if not is_stray_cancellation(error):
            raise error
        failure = AiodataError("the call awaited a task or future that was cancelled")
        failure.__cause__ = error
        self.fail(failure)

    def accept(self, result: Any, steps: Sequence[Step]) -> None:
        if steps[self.step][1]:
            if not result:
                self.outcome = DROPPED
                return
            result = self.value
        self.reached = self.step, self.value = self.step + 1, result
        if self.step == len(steps):
            self.outcome = DONE

    def progress(self, steps: int) -> tuple[int, Any]:
        """The next step and its input; after the last, the output. A thread may be at work."""
        if self.outcome == DONE:
            return steps, self.value
        step, value = self.step, self.value
        return self.reached or (step, value)

    def advance(self, steps: Sequence[Step], seconds: list[float] | None = None) -> None:
        """Runs steps until there is an outcome, or something to await."""
        try:
            while self.outcome == PENDING:
                if seconds is None:
                    result = steps[self.step][0](self.value)
                else:
                    started = perf_counter()
                    result = steps[self.step][0](self.value)
                    seconds[self.step] += perf_counter() - started
                if hasattr(type(result), "__await__"):
                    self.detail = result
                    return
                self.accept(result, steps)
        except Exception as error:
            self.fail(error)

    async def complete(self, steps: Sequence[Step], seconds: list[float] | None = None) -> None:
        if self.detail is None:
            self.advance(steps, seconds)
        while self.outcome == PENDING:
            call, self.detail = self.detail, None
            started = 0.0 if seconds is None else perf_counter()
            try:
                result = await call
                if seconds is not None:
                    seconds[self.step] += perf_counter() - started
                self.accept(result, steps)
            except BaseException as error:
                self.raised(error)
            if self.outcome == PENDING:
                self.advance(steps, seconds)

    def complete_blocking(self, steps: Sequence[Step], seconds: list[float] | None) -> None:
        """For a worker that has no event loop of its own."""
        if self.detail is None:
            self.advance(steps, seconds)
        if self.outcome == PENDING:
            from aiodata.engine.tasks.backend import run_on_new_loop

            run_on_new_loop(lambda: self.complete(steps, seconds))

    def abandon(self) -> None:
        """Closes a coroutine that was made and will never be awaited."""
        if self.outcome == PENDING and (close := getattr(self.detail, "close", None)):
            self.detail = None
            close()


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
def inline_loop(filters: tuple[bool, ...], *, tracked: bool = False, stride: int = 1) -> Loop:
    """The hot loop for this shape of maps and filters. It reads the clock every `stride` elements.

    Looping over a list of steps for each element costs as much as the cheap functions themselves.
    """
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
