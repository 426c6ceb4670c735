"""What the inline and the parallel way of calling a user's functions have in common."""

from collections.abc import Sequence
from typing import Any

from aiodata.engine.core.stage import Stage
from aiodata.engine.executors.retry import Attempts
from aiodata.engine.executors.slot import DONE, DROPPED, Slot, Step
from aiodata.engine.executors.workers import WorkerSource
from aiodata.engine.failures import GAP
from aiodata.engine.stats.meter import Meter
from aiodata.plan.node import Node
from aiodata.plan.nodes.calls import Calls


class CallingStage(Stage):
    """Runs each element through `parts`, the nodes of its steps."""

    parts: Sequence[Node]
    filters: tuple[bool, ...]

    def slot(self, item: Any) -> Slot:
        return Slot(item.value, item) if self.tracked else Slot(item)

    async def settle_failure(self, slot: Slot) -> None:
        """Raises the slot's error, unless it is ignored."""
        part = self.parts[slot.step]
        element = getattr(slot.value, "seeded_element", slot.value)
        leaves_gap = self.context.gaps and not any(self.filters[slot.step :])
        await self.report(element, slot.detail, part, leaves_gap=leaves_gap)
        if leaves_gap:
            slot.outcome, slot.value = DONE, GAP
        else:
            slot.outcome = DROPPED
        slot.detail = None

    def emit(self, slot: Slot, chunk: list[Any]) -> None:
        """Adds the output of a slot that is DONE, and forgets one that was DROPPED."""
        ticket = slot.ticket
        if slot.outcome == DROPPED:
            self.meter.part_dropped[slot.step] += 1
            if ticket is not None:
                ticket.finish()
        elif ticket is None:
            chunk.append(slot.value)
        else:
            ticket.value = slot.value
            chunk.append(ticket)


def attempts_of(node: Calls, meter: Meter) -> Attempts | None:
    call = node.members()[0]  # a stage with attempts is never fused
    return Attempts(call.retry, call.timeout, call.label, meter) if node.has_attempts else None


def steps_of(node: Calls, meter: Meter) -> Sequence[Step]:
    attempts = None if isinstance(node.executor, WorkerSource) else attempts_of(node, meter)
    if attempts is None:
        return tuple((call.fn.call, call.is_filter) for call in node.members())
    on_thread = not node.is_async and (node.is_parallel or attempts.timeout is not None)
    return [(attempts.around(node.members()[0].fn.call, on_thread=on_thread), False)]
