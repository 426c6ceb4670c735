"""What runs inside a worker: one chunk of elements through a stage's functions."""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import countOf
from time import perf_counter
from typing import Any

from aiodata.engine.calls.loop import inline_loop
from aiodata.engine.calls.pool.payload import Payload
from aiodata.engine.calls.slot import DONE, FAILED, Slot, Step
from aiodata.workers import generators
from aiodata.workers.connection import Connection
from aiodata.workers.errors import CarriedError
from aiodata.workers.messages import SMALL_BYTES
from aiodata.workers.shipment import Shipment

_installed: Sequence[Step] = ()  # a dedicated worker serves one stage at a time
_allocate: Callable[[int], Any] | None = None  # a process's shared memory


def install(steps: Shipment, number: int) -> None:
    global _installed
    _installed = steps.open(number)
    if generators.find_imported():
        generators.reseed_imported(number)


def steps_in(sent: Payload | None) -> Sequence[Step]:
    """A dedicated worker is sent none."""
    return _installed if sent is None else sent.open()


def answer_calls(connection: Connection, steps: Shipment) -> None:
    """The function of a worker process. A call without a function is `install`."""
    global _installed, _allocate
    _allocate = connection.allocate
    try:
        while True:
            try:
                fn, args = connection.receive_blocking()
                connection.post(((fn or partial(install, steps))(*args), None))
            except Exception as error:
                if connection.has_ended:
                    return
                connection.post((None, CarriedError(error)))
            args = None
            connection.flush_blocking()
    finally:
        _installed, _allocate = (), None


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


def run_chunk(steps: Payload | None, values: list[Any], seconds: float, stacks: bool) -> Any:
    """Stops early after `seconds`, so that a slow call does not hold back finished ones.

    Gives (outputs, whether they are stacked, the slots that are not DONE, time, time per step).
    """
    functions = steps_in(steps)
    step_seconds = [0.0] * len(functions) if len(functions) > 1 else None
    outputs: Any = []
    unusual = {}
    started = perf_counter()
    for slot in _slots(functions, values, outputs, started + seconds):
        slot.complete_blocking(functions, step_seconds)
        if slot.outcome != DONE:
            error = CarriedError(slot.detail) if slot.outcome == FAILED else None
            unusual[len(outputs)] = (slot.outcome, slot.step, error)
            if not (error and slot.step):
                slot.value = None  # the stage still has the first step's input
        outputs.append(slot.value)
        if perf_counter() - started > seconds:
            break
    elapsed = perf_counter() - started
    packed = None
    if stacks and len(outputs) > 1 and not unusual and "numpy" in sys.modules:
        from aiodata.elements.allocator import allocating_with

        with allocating_with(_allocate):
            packed = _in_columns(outputs)
    result = outputs if packed is None else packed
    return result, packed is not None, unusual, elapsed, step_seconds


def _in_columns(rows: list[Any]) -> Any | None:
    """What `unstack` turns back into these rows, if that is quicker than loading each array."""
    import numpy as np

    from aiodata.elements.stacking import pack_rows

    kind = type(first := rows[0])
    if countOf(map(type, rows), kind) < len(rows):
        return None
    if issubclass(kind, np.generic) and first.dtype.kind in "biufc":
        return np.array(rows, kind)
    if kind is np.ndarray and first.nbytes >= SMALL_BYTES:  # each has a block of its own
        return None
    if kind is tuple and len(set(map(len, rows))) == 1:
        fields = rows
    elif kind is dict and len(set(map(tuple, rows))) == 1 and set(map(type, first)) == {str}:
        fields = [*map(dict.values, rows)]
    else:
        return pack_rows(rows)
    lists = [*map(list, zip(*fields, strict=True))]
    columns = [column if (packed := _in_columns(column)) is None else packed for column in lists]
    if all(type(column) is list for column in columns):
        return None
    return tuple(columns) if kind is tuple else dict(zip(first, columns, strict=True))


def run_in_payloads(steps: Payload | None, inputs: Payload, *settings: Any) -> Payload:
    return Payload(run_chunk(steps, inputs.open(), *settings))
