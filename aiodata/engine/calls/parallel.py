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
from aiodata.engine.failures import blame
from aiodata.engine.tasks.channel import pop_many
from aiodata.plan.node import Node, Trait, find
from aiodata.plan.nodes.calls import Calls

_WIDEST_PER_CALL = 32
_MOST_WAITING_FOR_KEYS = 1024
_HANDOFF_SECONDS = 0.002  # quick calls are handed over in rounds that last about this long


class LanesStage(BufferedStage, CallingStage):
    """`feed` admits a slot for each input, lanes make the calls, and `produce` delivers them."""

    def set_calls(self, settings: Calls, caller: Caller) -> None:
        self.settings, self.caller = settings, caller
        self.parts = self.node.parts()
        self.work = Work(self, caller.steps)
        self.filters = tuple(is_filter for _, is_filter in caller.steps)
        self.ordered = settings.deterministic is not False
        self.slots: deque[Slot] = deque()  # in delivery order; unordered, only settled ones
        self._unsettled: dict[Slot, None] = {}  # unordered: the others, oldest first
        self.unfinished = 0
        self.lanes = Lanes(self.work)
        self._retired: list[Lanes] = []
        self.tuned = TunedLimit(self.run.budget, self.meter)
        self.input_ended = False
        self._input_error: Exception | None = None

    # What a subclass defines.

    async def feed(self) -> None:
        """Reads the input to its end."""
        raise NotImplementedError

    def collect(self, calls: list[Slot]) -> None:
        """Takes what the lanes have finished."""
        raise NotImplementedError

    def tune(self) -> None:
        """Called after each round of deliveries."""

    def after_input(self) -> None:
        """Called once no more will come, also after an error."""

    # What it uses.

    def admit(self, slots: list[Slot]) -> None:
        self.unfinished += len(slots)
        if self.ordered:
            self.slots.extend(slots)
        else:
            self._unsettled.update(dict.fromkeys(slots))

    def settle(self, slots: list[Slot]) -> None:
        """Their outcomes are final, so they may be delivered."""
        self.unfinished -= len(slots)
        for slot in slots:
            slot.collected = True
        if not self.ordered:
            self.slots.extend(slots)
            for slot in slots:
                del self._unsettled[slot]

    def inside(self) -> int:
        """How many elements it has admitted, and its reader has not taken."""
        return len(self.channel.items) + len(self.slots) + len(self._unsettled)

    # Running.

    async def _first_lanes(self) -> Lanes:
        if not self.settings.is_parallel:
            return TaskLanes(self.work)
        return await lanes_for(self.settings, self.work, self.caller, self.context.nodes)

    async def _move_to(self, lanes: Lanes) -> None:
        self._retired.append(self.lanes)
        self.lanes = lanes
        lanes.limit = self.settings.calls or 1
        if lanes.limit == AUTOTUNE:
            await self.tuned.begin(lanes, self.settings.executor)

    async def _feed(self) -> None:
        try:
            await self.feed()
        except Exception as error:
            self._input_error = error
        self.input_ended = True
        self.after_input()
        self.work.changed.notify()

    def _has_news(self) -> object:
        work, has_ended = self.work, self.input_ended and not self.unfinished
        is_next_settled = self.slots and self.slots[0].collected
        return work.completed or has_ended or work.returned or work.fault or is_next_settled

    async def produce(self) -> None:
        work = self.work
        try:
            await self.caller.acquire(self)
            await self._move_to(await self._first_lanes())
            self.spawn(self._feed)
            self.lanes.dispatch()
            while True:
                await work.changed.wait(self._has_news)
                if work.returned:
                    work.returned = False
                    self.run.resumed.notify()  # a paused lane may finish that call
                if work.awaits and isinstance(self.lanes, ThreadLanes):
                    await self._move_to(TaskLanes(work))
                self._collect()
                while self._deliver():
                    await self.settle_failure(self.slots[0])
                if work.fault is not None:
                    raise work.fault
                if self.input_ended and not self.unfinished:
                    break
                self.tune()
                self.channel.room.notify()
                if work.todo:
                    self.lanes.dispatch()
        finally:
            work.halted = True
            self.lanes.available.notify()
        if self._input_error is not None:
            raise self._input_error

    def _collect(self) -> None:
        if calls := pop_many(self.work.completed, len(self.work.completed)):
            if (tuner := self.tuned.tuner) is not None:
                for call in calls:
                    tuner.record(call.started, call.seconds)
            self.collect(calls)

    def _deliver(self) -> bool:
        """Passes on the settled slots at the front. True if a failed one is next."""
        if chunk := self.take_outputs(slots := self.slots):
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
        slots = (*self.slots, *self._unsettled)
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

    def cancel(self) -> None:
        self.work.halted = True
        super().cancel()
        self.run.call_ended.notify()

    async def release(self) -> None:
        self.run.budget.core_users.discard(self.tuned)
        for lanes in (self.lanes, *self._retired):
            try:
                await lanes.stop()
            except Exception as error:  # the other stages must still be closed
                self.run.abort(blame(error, self.node))
        for slot in list(self.work.todo):
            slot.abandon()
        for queue in (self.work.todo, self.work.completed, self.slots, self._unsettled):
            queue.clear()
        await self.caller.release(self)


class ParallelStage(LanesStage):
    """Each element is one call. The window bounds how many it has admitted."""

    def __init__(
        self,
        node: Calls,
        context: Context,
        inputs: Sequence[Node] | None = None,
        caller: Caller | None = None,
    ):
        super().__init__(node, context, inputs)
        self.set_calls(node, caller or Caller(self, node))
        key_of = node.members()[0].key_of
        self.queue = CallQueue(self.work) if key_of is None else KeyedQueue(self.work, key_of.call)
        self._is_keyed = key_of is not None
        self.mean_seconds = 0.0
        self.collected = 0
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
        if node.window is None:
            self.run.budget.buffers.add(self)

    def tune(self) -> None:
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
            self.tuned.adjust(lanes, wanted=starved and startable >= lanes.limit)
        self._set_enough()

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
        ready, inside = len(self.channel.items), self.inside()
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

    async def feed(self) -> None:
        room = self.channel.room
        while not self.work.halted:
            if (free := self._room()) <= 0:
                wait = room.wait(lambda: self._room() > 0)
                await (self.blocked(wait) if self.channel.items else wait)
            elif chunk := await self.pull(free):
                self._keep_originals(slots := self.slots_for(chunk))
                self._enter(slots, all_pending=not self._gets_gaps)
                self.lanes.dispatch()
                del chunk, slots
            else:
                return

    def _keep_originals(self, slots: list[Slot]) -> None:
        if self._originals and (kept := self._originals.of([slot.value for slot in slots])):
            for slot, original in zip(slots, kept, strict=True):
                slot.original = original

    def _enter(self, slots: list[Slot], *, all_pending: bool = False) -> None:
        self.admit(slots)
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
        tuning = (tuner := self.tuned.tuner) is not None and not tuner.is_resting
        at_once = tuning or self.run.draining or self._failures or self._is_keyed
        size = 1 if at_once else self._batch_size
        missing = (self._batch_end - self.channel.written - 1) % size + 1
        out_of_order = len(self.slots) - self.unfinished if self.ordered else 0
        self.work.enough = missing - out_of_order

    def drain(self) -> None:
        """Its timeout must not find outputs that still wait for the rest of a batch."""
        self._set_enough()
        self.work.changed.notify()

    def collect(self, calls: list[Slot]) -> None:
        self.settle(calls)
        self.queue.finished(calls)
        self.collected += len(calls)
        seconds = 0.0
        for slot in calls:
            seconds += slot.seconds
            if slot.outcome == FAILED:
                self._failures += 1
        weight = len(calls) / min(self.collected, len(calls) + 64)
        self.mean_seconds += (seconds / len(calls) - self.mean_seconds) * weight
        self.meter.work(seconds / self.lanes.limit)
        if slot.outcome != FAILED and slot.started > self.meter.next_sample:
            self.meter.sample(slot.value, slot.started)  # it may wait long behind a slow call

    async def settle_failure(self, slot: Slot) -> None:
        await super().settle_failure(slot)
        self.queue.finished([slot])
        self._failures -= 1

    def adopt(self, waiting: Sequence[Any]) -> bool:
        """Takes a checkpoint's outputs and unfinished calls, so that those run side by side."""
        # Workers outside the loop always begin at the first step.
        parts = self.parts[:1] if isinstance(self.settings.executor, WorkerSource) else self.parts
        steps = {part.input.key: step for step, part in enumerate(parts)}
        if any(type(item) is Redo and item.after not in steps for item in waiting):
            return False
        slots = self.slots_for([item.value if type(item) is Redo else item for item in waiting])
        for item, slot in zip(waiting, slots, strict=True):
            if type(item) is Redo:
                slot.step = steps[item.after]
            else:
                slot.outcome = DONE
        self._keep_originals([slot for slot in slots if slot.outcome == PENDING and not slot.step])
        self._enter(slots)
        return True

    async def release(self) -> None:
        self.run.budget.buffers.discard(self)
        await super().release()
        self.queue.clear()
