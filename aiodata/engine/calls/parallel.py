"""Calls on several lanes at once, delivered in order or as they finish."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from aiodata.arguments import AUTOTUNE
from aiodata.engine.calls.calling import MOST_COPIED_BYTES, Caller, CallingStage
from aiodata.engine.calls.concurrency import TunedLimit, lanes_for
from aiodata.engine.calls.lanes import CallQueue, KeyedQueue, Lanes, TaskLanes, ThreadLanes, Work
from aiodata.engine.calls.pool.sources import WorkerSource
from aiodata.engine.calls.slot import DONE, DROPPED, FAILED, PENDING, Slot
from aiodata.engine.core.buffered import BufferedStage
from aiodata.engine.core.context import Context
from aiodata.engine.core.originals import Originals
from aiodata.engine.core.snapshot import Redo, Snapshot
from aiodata.engine.core.stage import Chunk
from aiodata.engine.failures import GAP, blame
from aiodata.engine.tasks.channel import pop_many
from aiodata.plan.node import Node, Trait
from aiodata.plan.nodes.calls import Calls
from aiodata.plan.tree import find

_WIDEST_PER_CALL = 32
_MOST_WAITING_FOR_KEYS = 1024
_HANDOFF_SECONDS = 0.002  # quick calls are handed over in rounds that last about this long


class ParallelStage(BufferedStage, CallingStage):
    """A feeder admits inputs to the window, lanes make the calls, and `produce` collects them."""

    def __init__(
        self,
        node: Calls,
        context: Context,
        inputs: Sequence[Node] | None = None,
        caller: Caller | None = None,
    ):
        super().__init__(node, context, inputs)
        self.settings = node
        self.parts = node.parts()
        self.caller = caller or Caller(self, node)
        self.work = Work(self, self.caller.steps)
        key_of = node.members()[0].key_of
        self.queue = CallQueue(self.work) if key_of is None else KeyedQueue(self.work, key_of.call)
        self._is_keyed = key_of is not None
        self.filters = tuple(is_filter for _, is_filter in self.work.steps)
        self.ordered = node.deterministic is not False
        self.slots: deque[Slot] = deque()  # in delivery order; unordered, only finished ones
        self._uncollected: dict[Slot, None] = {}  # unordered: the others, oldest first
        self.unfinished = 0
        self.mean_seconds = 0.0
        self.collected = 0
        self.lanes: Lanes = Lanes(self.work)
        self._retired: list[Lanes] = []
        self._tuned = TunedLimit(self.run.budget, self.meter)
        # Elements that queued for a lane after a rate limit would start in a burst.
        self._paced = find(node, Trait.PACED) is not None
        self._stride = 1
        self._misses = 0
        self._idled = False  # a lane had no work because the reader was away
        self._widens_for_batches = not (context.handlers or find(node, Trait.ONE_SHOT))
        self._batch_size = 1
        self._batch_end = 0  # a count of outputs at which one of the reader's batches is full
        self._failures = 0  # collected, and waiting for their turn
        self._originals: Originals | None = None  # a worker process changes only its own copy
        if not isinstance(node.executor, WorkerSource):
            self._originals = Originals(
                context, MOST_COPIED_BYTES, needed=True, steps=len(self.parts)
            )
        self._input_ended = False
        self._input_error: Exception | None = None
        if node.window is None:
            self.run.budget.buffers.add(self)

    # How many calls.

    async def _first_lanes(self) -> Lanes:
        return await lanes_for(self.settings, self.work, self.caller, self.context.nodes)

    async def _use(self, lanes: Lanes) -> None:
        self._retired.append(self.lanes)
        self.lanes = lanes
        lanes.limit = self.settings.calls or 1
        if lanes.limit == AUTOTUNE:
            await self._tuned.begin(lanes, self.settings.executor)

    def _tune(self) -> None:
        lanes, channel = self.lanes, self.channel
        missed = channel.misses > self._misses
        self._misses = channel.misses
        if missed:
            # Quick calls, or a reader that comes in bursts, as a batch does, need more room.
            if self._idled or 2 * self._stride * self.mean_seconds < _HANDOFF_SECONDS:
                self._stride = min(2 * self._stride, _WIDEST_PER_CALL // 2)
            self._idled = False
        elif self.unfinished < lanes.limit and len(channel.items) > lanes.limit:
            self._idled = True
        if self.settings.calls == AUTOTUNE:
            starved, startable = missed or not channel.items, self.unfinished - self.queue.waiting
            self._tuned.adjust(lanes, wanted=starved and startable >= lanes.limit)

    # The window.

    def capacity(self) -> int:
        lanes = self.lanes
        per_lane = max(self._stride, lanes.elements_per_call)
        if self._widens_for_batches:
            per_lane = max(per_lane, min(self._batch_size // lanes.limit, _WIDEST_PER_CALL // 2))
        return self.settings.window or 2 * lanes.limit * per_lane

    def _room(self) -> int:
        room = self._window_room()
        return (
            min(room, self.lanes.limit - self.unfinished + self.queue.waiting)
            if self._paced
            else room
        )

    def _window_room(self) -> int:
        """Results that wait behind a slow call widen the window; a slow reader does not."""
        ready = len(self.channel.items)
        inside = ready + len(self.slots) + (0 if self.ordered else self.unfinished)
        if (window := self.settings.window) is not None:
            return window - inside
        lanes = self.lanes
        size = max(self.meter.element_bytes, self.upstream.meter.element_bytes)
        affordable = self.run.budget.elements(size)
        promised = 1 if self.settings.calls == AUTOTUNE else lanes.limit
        affordable = max(affordable, promised)
        widest = min(_WIDEST_PER_CALL * lanes.limit * lanes.elements_per_call, affordable)
        if not self.meter.element_bytes:  # until an output has shown how large they are
            widest = min(widest, 2 * promised)
        room = min(self.capacity() - self.unfinished - ready, widest - inside)
        if waiting := self.queue.waiting:  # these leave the lanes to elements with other keys
            most_waiting = max(_MOST_WAITING_FOR_KEYS, widest)
            return min(room + waiting, affordable - inside, most_waiting - waiting)
        return room

    async def _feed(self) -> None:
        work, room = self.work, self.channel.room
        try:
            while not work.halted:
                if (free := self._room()) <= 0:
                    if self.channel.items:
                        await self.blocked(room.wait(lambda: self._room() > 0))
                    else:
                        await room.wait(lambda: self._room() > 0)
                    continue
                if not (chunk := await self.pull(free)):
                    break
                self._admit(chunk)
                del chunk
        except Exception as error:
            self._input_error = error
        self._input_ended = True
        work.changed.notify()

    def _admit(self, chunk: Chunk) -> None:
        slots = [Slot(item.value, item) for item in chunk] if self.tracked else [*map(Slot, chunk)]
        if self.context.gaps:
            for slot in slots:
                if slot.value is GAP:
                    slot.outcome = DONE
        self._keep_originals(slots)
        self._enter(slots, all_pending=not self.context.gaps)
        self.lanes.dispatch()

    def _keep_originals(self, slots: list[Slot]) -> None:
        if self._originals and (kept := self._originals.of([slot.value for slot in slots])):
            for slot, original in zip(slots, kept, strict=True):
                slot.original = original

    def _enter(self, slots: list[Slot], *, all_pending: bool = False) -> None:
        self.unfinished += len(slots)
        if self.ordered:
            self.slots.extend(slots)
        else:
            self._uncollected.update(dict.fromkeys(slots))
        if not all_pending and (done := [slot for slot in slots if slot.outcome == DONE]):
            slots = [slot for slot in slots if slot.outcome == PENDING]
            self.work.completed.extend(done)
            self.work.changed.notify()
        self.queue.add(slots)

    # Collecting.

    def feeds_batches(self, size: int, missing: int) -> None:
        channel = self.channel
        self._batch_size, self._batch_end = size, channel.written - len(channel.items) + missing
        self._set_enough()
        if len(self.work.completed) >= self.work.enough:
            self.work.changed.notify()

    def _set_enough(self) -> None:
        """Waking the loop for each output would take a tenth of a core from threads of 3 ms."""
        tuning = (tuner := self._tuned.tuner) is not None and not tuner.is_resting
        at_once = tuning or self.run.draining or self._failures or self._is_keyed
        size = 1 if at_once else self._batch_size
        missing = (self._batch_end - self.channel.written - 1) % size + 1
        out_of_order = len(self.slots) - self.unfinished if self.ordered else 0
        self.work.enough = missing - out_of_order

    def drain(self) -> None:
        self._set_enough()
        self.work.changed.notify()

    def _has_news(self) -> bool:
        work = self.work
        ended = self._input_ended and not self.unfinished
        return bool(work.completed) or ended or work.returned or work.fault is not None

    async def produce(self) -> None:
        work = self.work
        try:
            await self.caller.acquire(self)
            await self._use(await self._first_lanes())
            self.spawn(self._feed)
            self.lanes.dispatch()
            while True:
                await work.changed.wait(self._has_news)
                if work.returned:
                    work.returned = False
                    self.run.resumed.notify()  # a paused lane may finish that call
                if work.awaits and isinstance(self.lanes, ThreadLanes):
                    await self._use(TaskLanes(work))
                self._collect()
                while self._deliver():
                    await self.settle_failure(self.slots[0])
                    self.queue.finished([self.slots[0]])
                    self._failures -= 1
                if work.fault is not None:
                    raise work.fault
                if self._input_ended and not self.unfinished:
                    break
                self._tune()
                self._set_enough()
                self.channel.room.notify()
                if work.todo:
                    self.lanes.dispatch()
        finally:
            work.halted = True
            self.lanes.available.notify()
        if self._input_error is not None:
            raise self._input_error

    def _collect(self) -> None:
        completed = self.work.completed
        if not (slots := pop_many(completed, len(completed))):
            return
        self.unfinished -= len(slots)
        self.collected += len(slots)
        self.queue.finished(slots)
        if not self.ordered:
            self.slots.extend(slots)
            for slot in slots:
                del self._uncollected[slot]
        seconds = 0.0
        for slot in slots:
            slot.collected = True
            seconds += slot.seconds
            if slot.outcome == FAILED:
                self._failures += 1
        weight = len(slots) / min(self.collected, len(slots) + 64)
        self.mean_seconds += (seconds / len(slots) - self.mean_seconds) * weight
        self.meter.work(seconds / self.lanes.limit)
        if slot.outcome != FAILED and slot.started > self.meter.next_sample:
            self.meter.sample(slot.value, slot.started)  # it may wait long behind a slow call
        if (tuner := self._tuned.tuner) is not None:
            for slot in slots:
                tuner.record(slot.started, slot.seconds)

    def _deliver(self) -> bool:
        """Passes on the finished slots at the front. True if a failed one is next."""
        slots = self.slots
        chunk: Chunk = []
        while slots and slots[0].collected and (outcome := slots[0].outcome) != FAILED:
            slot = slots.popleft()
            if outcome != DONE:
                self.emit(slot, chunk)
            elif (ticket := slot.ticket) is None:
                chunk.append(slot.value)
            else:
                ticket.value = slot.value
                chunk.append(ticket)
        if chunk:
            self.put(chunk)
        return bool(slots) and slots[0].collected

    # State and clean-up.

    def is_calling(self) -> bool:
        """Calls that were cancelled, or left behind on a thread, count no longer."""
        if self.tasks is None or self.tasks.cancelled:
            return False
        if self.work.has_begun_call() and not self.work.halted:
            return True
        return sum(lanes.calling() for lanes in (self.lanes, *self._retired)) > self.caller.resting

    def state(self, snapshot: Snapshot) -> None:
        steps = self.work.steps
        slots = (*self.slots, *self._uncollected)
        held = [self.saved(slot) for slot in slots if slot.outcome != DROPPED]
        if not self.ordered:
            held.sort(key=lambda progress: -progress[0])
        unstarted: deque[Any] = deque()
        while held and held[-1][0] == 0:
            unstarted.appendleft(held.pop()[1])
        outputs = [
            value if step == len(steps) else Redo(self.parts[step].input.key, value)
            for step, value in held
        ]
        snapshot.hold(self, [*self.channel.items.copy(), *outputs])
        snapshot.hold(self.upstream, unstarted)

    def adopt(self, waiting: Sequence[Any]) -> bool:
        """Takes a checkpoint's outputs and unfinished calls, so that those run side by side."""
        # Workers outside the loop always begin at the first step.
        parts = self.parts[:1] if isinstance(self.settings.executor, WorkerSource) else self.parts
        steps = {part.input.key: step for step, part in enumerate(parts)}
        slots = []
        for item in waiting:
            if type(item) is not Redo:
                slots.append(slot := self.slot(item))
                slot.outcome = DONE
            elif item.after in steps:
                slots.append(slot := self.slot(item.value))
                slot.step = steps[item.after]
            else:
                return False
        self._keep_originals([slot for slot in slots if slot.outcome == PENDING and not slot.step])
        self._enter(slots)
        return True

    def cancel(self) -> None:
        self.work.halted = True
        super().cancel()
        self.run.call_ended.notify()

    async def release(self) -> None:
        self.run.budget.buffers.discard(self)
        self.run.budget.core_users.discard(self._tuned)
        for lanes in (self.lanes, *self._retired):
            try:
                await lanes.stop()
            except Exception as error:  # the other stages must still be closed
                self.run.abort(blame(error, self.node))
        for slot in list(self.work.todo):
            slot.abandon()
        for queue in (self.queue, self.work.completed, self.slots, self._uncollected):
            queue.clear()
        await self.caller.release(self)
