"""What runs inside a worker: one chunk of elements through a stage's functions."""

import sys
from collections.abc import Iterator, Sequence
from time import perf_counter
from typing import Any

from aiodata.engine.calls.slot import DONE, FAILED, Slot, Step, inline_loop
from aiodata.workers.connection import Connection
from aiodata.workers.errors import CarriedError
from aiodata.workers.shipment import Delivery


def answer_calls(connection: Connection, delivery: Delivery, number: int) -> None:
    """Says None once it has the steps. Then answers each `(fn, *args)` with `fn(steps, *args)`."""
    steps = delivery.install(number)
    connection.send_blocking(None)
    while not connection.has_ended:
        try:
            fn, *args = connection.receive_blocking()
            connection.send_blocking(fn(steps, *args))
        except Exception as error:
            if not connection.has_ended:
                connection.send_blocking(CarriedError(error))
        args = []  # their memory goes back with the next reply


def _slots(
    steps: Sequence[Step], values: list[Any], outputs: list[Any], deadline: float
) -> Iterator[Slot]:
    """The values that need a slot. A lone map's plain results go straight to `outputs`."""
    (function, is_filter), *others = steps
    if is_filter or others:
        yield from map(Slot, values)
        return
    loop = inline_loop((False,))
    unread = iter(values)
    while stop := loop(unread, len(values), outputs, deadline, None, function):
        yield Slot.stopped_at(*stop)


def run_chunk(steps: Sequence[Step], values: list[Any], seconds: float, stacks: bool) -> Any:
    """Stops early after `seconds`, so that a slow call does not hold back finished ones.

    Gives (outputs, the slots that are not DONE, time, time per step).
    """
    step_seconds = [0.0] * len(steps) if len(steps) > 1 else None
    outputs: Any = []
    unusual = {}
    started = perf_counter()
    for slot in _slots(steps, values, outputs, started + seconds):
        slot.complete_blocking(steps, step_seconds)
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
        from aiodata.elements.batches import PackedRows

        outputs = PackedRows.of(outputs) or outputs
    return outputs, unusual, elapsed, step_seconds
