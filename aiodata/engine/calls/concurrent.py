"""What a parallel map and `map_batches` share: calls on lanes, and outputs in or out of order."""

from collections import deque
from typing import Any

from aiodata.arguments import AUTOTUNE
from aiodata.engine.calls.calling import Caller, CallingStage
from aiodata.engine.calls.concurrency import TunedLimit, lanes_for
from aiodata.engine.calls.lanes import Lanes, TaskLanes, ThreadLanes, Work
from aiodata.engine.calls.slot import DROPPED, FAILED, Slot
from aiodata.engine.core.buffered import BufferedStage
from aiodata.engine.core.snapshot import Redo, Snapshot
from aiodata.engine.failures import blame
from aiodata.engine.tasks.channel import pop_many
from aiodata.plan.nodes.calls import Calls


class LanesStage(BufferedStage, CallingStage):
    """`feed` admits a slot for each input, lanes make the calls, and `produce` delivers them."""

    def set_up(self, settings: Calls, caller: Caller) -> None:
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

    def _tune(self) -> None:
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

    async def _use(self, lanes: Lanes) -> None:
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
                if work.fault is not None:
                    raise work.fault
                if self.input_ended and not self.unfinished:
                    break
                self._tune()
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
        slots, count = self.slots, 0
        for slot in slots:
            if not slot.collected or slot.outcome == FAILED:
                break
            count += 1
        if chunk := self.outputs_of(pop_many(slots, count)):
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
