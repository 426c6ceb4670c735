"""What the inline and the parallel way of calling a user's functions have in common."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from aiodata.elements.structure import IMMUTABLE
from aiodata.engine.calls.pool.sources import WorkerSource
from aiodata.engine.calls.slot import DONE, DROPPED, FAILED, Loop, Slot, Step, inline_loop
from aiodata.engine.core.originals import changed_input
from aiodata.engine.core.stage import GAP, Chunk, Stage
from aiodata.plan.node import Node
from aiodata.plan.nodes.calls import Calls
from aiodata.plan.seeds import WithSeed

if TYPE_CHECKING:
    from aiodata.engine.calls.attempts import Attempts
    from aiodata.engine.calls.resource import LocalResource

MOST_COPIED_BYTES = 256 << 10  # of each part of an input, in case a checkpoint needs it


class CallingStage(Stage):
    """Runs each element through `parts`, the nodes of its steps."""

    parts: Sequence[Node]
    filters: tuple[bool, ...]

    def slots_for(self, chunk: Chunk) -> list[Slot]:
        """One that only keeps the place of an ignored failure is DONE at once."""
        slots = [Slot(item.value, item) for item in chunk] if self.tracked else [*map(Slot, chunk)]
        for slot in slots if self._gets_gaps else ():
            if slot.value is GAP:
                slot.outcome = DONE
        return slots

    def inline(self, steps: Sequence[Step]) -> tuple[Sequence[Step], Callable[..., Loop]]:
        """The steps to call for every input, and what makes a loop over them."""
        if self._gets_gaps:
            steps = [(partial(_unless_gap, fn), is_filter) for fn, is_filter in steps]
        return steps, partial(inline_loop, self.filters, tracked=self.tracked)

    def in_work(self) -> int:
        passed = self.meter.elements + sum(self.meter.part_dropped)
        return self.upstream.meter.elements - passed if self.inputs else 0

    def saved(self, slot: Slot) -> tuple[int, Any]:
        """The step at which a resume goes on, and its input; after the last, the output."""
        step, value = slot.progress(len(self.filters))
        if slot.original is not None and step < len(self.filters) and type(value) not in IMMUTABLE:
            if not slot.original.is_intact():
                raise changed_input(self.parts[step])
            step, value = 0, slot.original.value
        return step, self.for_snapshot(slot.ticket, value)

    async def settle_failure(self, slot: Slot) -> None:
        """Raises the slot's error, unless it is ignored."""
        part = self.parts[slot.step]
        element = slot.value.seeded_element if type(slot.value) is WithSeed else slot.value
        had_place, items = not any(self.filters[slot.step :]), [slot.ticket]
        if await self.report(element, slot.detail, part, items=items, had_place=had_place):
            slot.outcome, slot.value = DONE, GAP
        else:
            slot.outcome, slot.ticket = DROPPED, None
        slot.detail = None

    def take_outputs(self, slots: deque[Slot]) -> Chunk:
        """Takes away the first slots, up to one that has failed or is not settled."""
        chunk = []
        while slots and (slot := slots[0]).collected and slot.outcome != FAILED:
            slots.popleft()
            if slot.outcome == DROPPED:
                self.meter.part_dropped[slot.step] += 1
                if slot.ticket is not None:
                    slot.ticket.finish()
            elif (ticket := slot.ticket) is None:
                chunk.append(slot.value)
            else:
                ticket.value = slot.value
                chunk.append(ticket)
        return chunk

    def output_of(self, slot: Slot) -> Chunk:
        slot.collected = True
        return self.take_outputs(deque([slot]))


def _unless_gap(fn: Callable[[Any], Any], element: Any) -> Any:
    return GAP if element is GAP else fn(element)


class Caller:
    """A node's functions as steps, with their attempts and their resource."""

    attempts: "Attempts | None" = None
    _resource: "LocalResource | None" = None

    def __init__(self, stage: Stage, node: Calls) -> None:
        self.steps: Sequence[Step] = [(call.fn.call, call.is_filter) for call in node.members()]
        if not node.stands_alone:
            return
        from aiodata.engine.calls.attempts import Attempts
        from aiodata.engine.calls.pool.resources import WorkerCall
        from aiodata.engine.calls.resource import LocalResource

        (call,) = node.members()
        fn, in_workers = call.fn.call, isinstance(node.executor, WorkerSource)
        if call.resource is not None and in_workers:
            fn = WorkerCall(call.fn, call.resource)
        elif call.resource is not None:
            self._resource = LocalResource(stage, call, call.resource)
            if not stage.context.path:
                self._resource = stage.run.shared.setdefault(
                    (stage.sharing_key, LocalResource), self._resource
                )
            fn = self._resource.call
        if node.has_attempts:
            self.attempts = Attempts(stage, call)
            if not in_workers:
                on_thread = not node.is_async and (node.is_parallel or call.timeout is not None)
                fn = self.attempts.around(fn, on_thread=on_thread)
        self.steps = [(fn, False)]

    @property
    def resting(self) -> int:
        """How many calls are only waiting for their next attempt."""
        return 0 if self.attempts is None else self.attempts.resting

    async def acquire(self, user: Stage) -> None:
        if self._resource is not None:
            await self._resource.acquire(user)

    async def release(self, user: Stage) -> None:
        if self.attempts is not None:
            await self.attempts.threads.stop()
        if self._resource is not None:
            await self._resource.release(user)
