"""Calls on the loop, one element after the other."""

from collections.abc import Iterator, Sequence
from itertools import islice
from operator import length_hint
from time import perf_counter
from typing import Any

from aiodata.elements.copies import Original
from aiodata.engine.calls.calling import MOST_COPIED_BYTES, Caller, CallingStage
from aiodata.engine.calls.slot import DROPPED, FAILED, PENDING, Slot, Step
from aiodata.engine.core.originals import Originals
from aiodata.engine.core.snapshot import Snapshot
from aiodata.engine.core.stage import LARGEST_CHUNK, Chunk, Chunks
from aiodata.plan.node import State
from aiodata.plan.nodes.calls import Calls

_CHUNK_SECONDS = 0.001  # inputs are asked for in chunks that take about this long
_LONGEST_SECONDS = 0.003  # a chunk that takes longer is cut, and what is ready goes on
_PROFILE_EVERY_SECONDS = 0.005
_PROFILED_AFTER_A_SLOW_CALL = 64
_CHEAP_PACE = 1024  # calls this quick cost little more than reading the clock after each would
_CHEAP_STRIDE = 16  # so many calls may pass unseen if a cheap function turns slow


class InlineStage(CallingStage):
    gives_users_objects = True

    def setup(self, node: Any, saved: State) -> None:
        self.parts = node.parts()
        steps = self.make_steps()
        self.filters = tuple(is_filter for _, is_filter in steps)
        self.steps, self._loop_for = self.inline(steps)
        self.leaving = False  # a subclass ends the generator at the next clean point
        self.awaits = False
        self._functions = [fn for fn, _ in self.steps]
        self._profiles = len(self.steps) > 1 and self.run.measuring
        self._next_profile = 0.0
        self._pace = 1
        self._profiles_due = 0
        self._inputs: Chunk = []
        self._given: Chunk = []  # their values
        self._kept: list[Original] | None = None  # one for each of `_inputs`
        # One trial for all passes.
        originals = Originals(self.context, MOST_COPIED_BYTES, steps=len(self.steps))
        self._originals: Originals = self.run.shared.setdefault((self.meter, Originals), originals)
        self._unread: Iterator[Any] = iter(())
        self._stopped: Slot | None = None  # failed, or has something to await
        self._calling = False
        self._took_one = False  # the running call's input is the last that `_unread` gave

    def make_steps(self) -> Sequence[Step]:
        raise NotImplementedError

    async def prepare(self) -> None:
        """Awaited before the first call."""

    def timed(self, count: int, seconds: float) -> None:
        """Told how long each chunk took."""

    async def generate(self) -> Chunks:
        run = self.run
        await self.prepare()
        while True:
            if not (left := length_hint(self._unread)):
                if self.leaving:
                    return
                # Asking for one at a time keeps objects that need pickle out of checkpoints.
                single = self.upstream.meter.foreign_type
                most = min(self._pace, self.early_inputs()) if self.awaits else self._pace
                self._inputs = await self.pull(1 if single else min(self.want, most))
                if not (left := len(self._inputs)):
                    return
                self._unread = iter(self._inputs)
                self._originals.needed |= self.awaits
                self._given = self.values(self._inputs)
                self._kept = self._originals.of(self._given)
            elif perf_counter() > run.next_turn:
                await run.give_turn()
            if run.pauses:
                await run.unpaused()

            chunk: Chunk = []
            started = perf_counter()
            if self.awaits and len(self.steps) == 1 and self._given is self._inputs:
                await self._await_calls(chunk)
            else:
                self._make_calls(chunk, left, started)
            seconds = perf_counter() - started
            if self._kept is not None:
                self._note_originals(self._kept)
            self._paced(left - length_hint(self._unread), seconds)
            if chunk:
                yield chunk
            if self._stopped is not None and (chunk := await self._finish(self._stopped)):
                yield chunk

    def _note_originals(self, kept: list[Original]) -> None:
        """Only a function that was seen to change its input is worth a copy for every call."""
        last = len(kept) - length_hint(self._unread) - 1
        if self._stopped is not None:
            self._stopped.original = kept[last]
        if not self._originals.needed:
            self._originals.needed = not kept[last].equals(self._given[last])

    def _make_calls(self, chunk: Chunk, left: int, started: float) -> None:
        """Stops at a call that fails or gives something to await."""
        meter, room = self.meter, self.want
        if self._profiles and (self._profiles_due or started > self._next_profile):
            self._next_profile = started + _PROFILE_EVERY_SECONDS
            self._profile_one(chunk)
            room = 0 if self._stopped or self._profiles_due else room - 1
            self._profiles_due = max(self._profiles_due - 1, 0)
        items = self._unread if left <= room else islice(self._unread, room)
        loop = self._loop_for(stride=_CHEAP_STRIDE if self._pace >= _CHEAP_PACE else 1)
        deadline = started + _LONGEST_SECONDS
        if stop := loop(items, left, chunk, deadline, meter.part_dropped, *self._functions):
            self._stopped = Slot.stopped_at(*stop)
        if (seconds := perf_counter() - started) > _CHUNK_SECONDS:
            meter.longest_block = max(meter.longest_block, seconds)

    async def _await_calls(self, chunk: Chunk) -> None:
        """Any call may wait for long, so each output is passed on before the next call starts."""
        run, offer, ((fn, is_filter),) = self.run, self.offer, self.steps
        self._calling = self._took_one = True
        try:
            for element in self._unread:
                try:
                    output = fn(element)
                    if hasattr(type(output), "__await__"):
                        output = await output
                    is_dropped = is_filter and not output
                except BaseException as error:
                    self._stopped = Slot(element)
                    self._stopped.raised(error)
                    return
                must_pause = run.pauses or perf_counter() > run.next_turn
                if is_dropped:
                    if must_pause:
                        return
                    continue
                if is_filter:
                    output = element
                if must_pause or self.want == 1 or offer is None or not offer(output):
                    chunk.append(output)
                    return
                self.want -= 1
                self.meter.elements += 1
        finally:
            self._took_one = False
            self._end_call()

    def _profile_one(self, chunk: Chunk) -> None:
        """Times each step on one element, so that statistics can tell fused stages apart."""
        (slot,) = self.slots_for([next(self._unread)])
        slot.advance(self.steps, self.meter.part_seconds)
        if slot.outcome in (PENDING, FAILED):
            self._stopped = slot
        else:
            chunk += self.output_of(slot)

    def _paced(self, count: int, seconds: float) -> None:
        if not length_hint(self._unread):
            self._inputs, self._given, self._unread, self._kept = [], [], iter(()), None
        fitting = int(count * _CHUNK_SECONDS / (seconds + 1e-9))
        if seconds > _CHUNK_SECONDS:
            self._pace = fitting or 1
            if fitting < 10:  # a sample by the clock would always fall just after the slow call
                self._profiles_due = _PROFILED_AFTER_A_SLOW_CALL
        elif fitting > self._pace:
            self._pace = min(fitting, 2 * self._pace, LARGEST_CHUNK)
        self.timed(count, seconds)

    async def _finish(self, slot: Slot) -> Chunk:
        if slot.outcome == PENDING:
            self.awaits = True
            if self.run.pauses:
                await self.run.unpaused()
            if self._calling:  # a checkpoint has begun to await it, and was given up
                await self.run.call_ended.wait(lambda: not self._calling)
            else:
                self._calling = True
                await self._complete(slot)
        if slot.outcome == FAILED:
            await self.settle_failure(slot)
        self._stopped = None
        return self.output_of(slot)

    async def _complete(self, slot: Slot) -> None:
        seconds = self.meter.part_seconds if len(self.steps) > 1 else None
        try:
            await slot.complete(self.steps, seconds)
        finally:
            self._end_call()

    def finish_begun_call(self) -> None:
        if (slot := self._stopped) and slot.outcome == PENDING and not self._calling:
            self.awaits = self._calling = True
            self.spawn(lambda: self._complete(slot))

    def _end_call(self) -> None:
        self._calling = False
        if self.run.call_ended.waiters:
            self.run.call_ended.notify()

    def is_calling(self) -> bool:
        return self._calling and not (self.tasks and self.tasks.cancelled)

    def state(self, snapshot: Snapshot) -> State | None:
        slot, called = self._stopped, len(self._inputs) - length_hint(self._unread)
        if self._took_one:
            slot = Slot(self._inputs[called - 1])
            slot.original = self._kept[called - 1] if self._kept else None
        if slot is not None and slot.outcome != DROPPED:
            step, value = self.saved(slot)
            if step == len(self.steps):
                snapshot.hold(self, [value])
            else:
                snapshot.hold_at(self.parts[step].input.key, [value])
        snapshot.hold_at(self.upstream.node.key, self._inputs[called:])
        return None

    async def release(self) -> None:
        if self._stopped is not None:
            self._stopped.abandon()
        self._inputs, self._unread, self._stopped = [], iter(()), None


class SequentialStage(InlineStage):
    """A map or a filter, or several fused ones."""

    node: Calls

    def make_steps(self) -> Sequence[Step]:
        self.caller = Caller(self, self.node)
        return self.caller.steps

    async def prepare(self) -> None:
        await self.caller.acquire(self)

    def is_calling(self) -> bool:
        return super().is_calling() and not self.caller.resting

    async def release(self) -> None:
        await super().release()
        await self.caller.release(self)
