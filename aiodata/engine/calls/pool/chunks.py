"""What runs inside a worker: one chunk of elements through a stage's functions."""

import sys
from collections.abc import Iterator, Sequence
from functools import partial
from time import perf_counter
from typing import Any

from aiodata.engine.calls.loop import inline_loop
from aiodata.engine.calls.pool.payload import Payload
from aiodata.engine.calls.slot import DONE, FAILED, Slot, Step
from aiodata.workers import generators
from aiodata.workers.connection import Connection
from aiodata.workers.errors import CarriedError
from aiodata.workers.shipment import Shipment

_installed: Sequence[Step] = ()  # a dedicated worker serves one stage at a time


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
    global _installed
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
        _installed = ()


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

    Gives (outputs, the slots that are not DONE, time, time per step).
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
    if stacks and len(outputs) > 1 and not unusual and "numpy" in sys.modules:
        from aiodata.elements.columns.packed import PackedRows

        outputs = PackedRows.of(outputs) or outputs
    return outputs, unusual, elapsed, step_seconds


def run_in_payloads(steps: Payload | None, inputs: Payload, *settings: Any) -> Payload:
    return Payload(run_chunk(steps, inputs.open(), *settings))
