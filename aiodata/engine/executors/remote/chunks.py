"""What runs inside a worker: one chunk of elements through a stage's functions."""

import contextlib
import copyreg
import sys
import traceback
from collections.abc import Iterator, Sequence
from time import perf_counter
from types import FunctionType
from typing import Any

from aiodata.engine.executors.loop import inline_loop
from aiodata.engine.executors.remote.payload import Payload, pickled
from aiodata.engine.executors.slot import DONE, FAILED, Slot, Step
from aiodata.errors import WorkerError, add_note

_installed: Sequence[Step] = ()  # a dedicated worker serves one stage at a time


def install(steps: Payload) -> None:
    global _installed
    _installed = steps.open()


def steps_in(sent: Payload | None) -> Sequence[Step]:
    """A dedicated worker is sent none."""
    return _installed if sent is None else sent.open()


class RemoteError:
    """An exception that arrives with its traceback, even if it cannot be pickled."""

    def __init__(self, error: Exception) -> None:
        self.error = error

    def __reduce__(self) -> tuple[Any, ...]:
        error = self.error
        _let_headers_cross()
        # Pickle calls the class with `args`, which suits few __init__ methods that users write.
        forms = [error, (type(error), error.args, error.__dict__)]
        if type(error).__reduce__ is BaseException.__reduce__ and _has_own_init(error):
            forms.reverse()
        payloads = []
        for form in forms:
            with contextlib.suppress(Exception):
                payloads.append(pickled(form))
        return _arrived, (payloads, "".join(traceback.format_exception(error)).rstrip())


def _let_headers_cross() -> None:
    """aiohttp's errors hold their headers in a read-only view that refuses to be pickled."""
    if (multidict := sys.modules.get("multidict")) is not None:
        copyreg.pickle(multidict.CIMultiDictProxy, lambda view: (type(view), (view.copy(),)))


def _has_own_init(error: Exception) -> bool:
    return isinstance(type(error).__init__, FunctionType)


def _arrived(payloads: list[Payload], remote_traceback: str) -> RemoteError:
    for payload in payloads:
        with contextlib.suppress(Exception):
            error = payload.open()
            if isinstance(error, tuple):
                kind, args, attributes = error
                error = kind.__new__(kind, *args)
                BaseException.__init__(error, *args)
                error.__dict__.update(attributes)
            add_note(error, f"in the worker process:\n{remote_traceback}")
            return RemoteError(error)
    return RemoteError(
        WorkerError(f"a worker raised an exception that cannot be pickled:\n{remote_traceback}")
    )


def _slots(
    steps: Sequence[Step], values: list[Any], outputs: list[Any], deadline: float
) -> Iterator[Slot]:
    """The values that need a slot. A lone map's plain results go straight to `outputs`."""
    (function, is_filter), *others = steps
    if is_filter or others:
        yield from map(Slot, values)
        return
    loop = inline_loop((False,), tracked=False, gaps=False, stride=1)
    unread = iter(values)
    while stop := loop(unread, len(values), outputs, deadline, None, function):
        yield Slot.stopped_at(*stop)


def run_chunk(steps: Payload | None, inputs: Payload, seconds: float, stacks: bool) -> Payload:
    """Stops early after `seconds`, so that a slow call does not hold back finished ones.

    Gives (outputs, whether they are stacked, the slots that are not DONE, time, time per step).
    """
    functions = steps_in(steps)
    step_seconds = [0.0] * len(functions) if len(functions) > 1 else None
    outputs: Any = []
    unusual = {}
    values = inputs.open()
    started = perf_counter()
    for slot in _slots(functions, values, outputs, started + seconds):
        slot.complete_blocking(functions, step_seconds)
        if slot.outcome != DONE:
            error = RemoteError(slot.detail) if slot.outcome == FAILED else None
            unusual[len(outputs)] = (slot.outcome, slot.step, error)
            if not (error and slot.step):
                slot.value = None  # the stage still has the first step's input
        outputs.append(slot.value)
        if perf_counter() - started > seconds:
            break
    elapsed = perf_counter() - started
    packed = None
    if stacks and len(outputs) > 1 and not unusual:
        from aiodata.elements.stacking import pack_rows

        packed = pack_rows(outputs)
    result = outputs if packed is None else packed
    return Payload((result, packed is not None, unusual, elapsed, step_seconds))
