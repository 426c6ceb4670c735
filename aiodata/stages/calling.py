"""What the inline and the parallel way of calling a user's functions have in common."""

from collections.abc import Sequence
from typing import Any

from aiodata.plan.node import Node
from aiodata.runtime.executors.slot import DONE, DROPPED, Slot
from aiodata.runtime.failures import GAP
from aiodata.runtime.stage import Stage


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
