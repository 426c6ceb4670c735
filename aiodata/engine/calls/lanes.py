"""Lanes: the long-lived tasks or threads of a parallel stage, and the queues that feed them."""

import sys
import threading
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from time import monotonic, perf_counter
from typing import Any

from aiodata.elements.keys import as_key
from aiodata.engine.calls.slot import DONE, FAILED, PENDING, Slot, Step
from aiodata.engine.core.stage import Stage
from aiodata.engine.tasks.signal import Signal
from aiodata.engine.tasks.threads import join, start_thread
from aiodata.errors import add_note
from aiodata.plan.functions import is_awaitable


class Work:
    """The queues between a stage and its lanes, which may be threads."""

    def __init__(self, stage: Stage, steps: Sequence[Step]) -> None:
        self.run = stage.run
        self.label = stage.node.place
        self.steps = steps
        self.step_seconds = stage.meter.part_seconds if len(steps) > 1 else None
        self.spawn = stage.spawn
        self.todo: deque[Slot] = deque()
        self.completed: deque[Slot] = deque()
        self.changed = Signal()  # wakes the stage
        self.enough = 1  # fewer completed slots would be of no use to the stage's reader
        self.halted = False
        self.awaits = False  # a thread's call has returned a coroutine
        self.returned = False  # a thread has put a slot back, for a task to await
        self.fault: BaseException | None = None  # ends the stage, whatever is ignored

    def has_begun_call(self) -> bool:
        """Whether the next slot has a coroutine from a thread. A checkpoint must let it finish."""
        try:
            return self.awaits and self.todo[0].detail is not None
        except IndexError:
            return False


class Lanes:
    """Starts lanes as there is work for them, up to `limit`."""

    elements_per_call = 1
    uses_cores = True
    started_at_once = sys.maxsize

    def __init__(self, work: Work) -> None:
        self.work = work
        self.limit = 1
        self.count = 0
        self.busy = 0
        self.available = Signal()

    def start_lane(self) -> None:
        raise NotImplementedError

    def dispatch(self) -> None:
        self.available.notify(len(self.work.todo))
        self.start_lanes(self.started_at_once)

    def start_lanes(self, most: int) -> None:
        needed = min(self.limit, self.busy + len(self.work.todo)) - self.count
        for _ in range(min(needed, most)):
            self.count += 1
            self.start_lane()

    def calling(self) -> int:
        return self.busy

    def has_news(self) -> bool:
        return bool(self.work.todo) or self.work.halted or self.count > self.limit

    async def next_turn(self) -> bool:
        """Waits until a task may take a slot. False if its lane should end instead."""
        work, run = self.work, self.work.run
        while not work.halted and self.count <= self.limit:
            if not work.todo:
                await self.available.wait(self.has_news)
            elif run.pauses and not work.has_begun_call():
                await run.resumed.wait(lambda: not run.pauses or work.has_begun_call())
            elif perf_counter() > run.next_turn:
                await run.give_turn()
            else:
                return True
        self.count -= 1
        self.available.notify(1)
        return False

    def call_ended(self, *, urgent: bool = True) -> None:
        work = self.work
        if urgent or len(work.completed) >= work.enough or len(work.todo) < self.limit:
            work.changed.notify()
        if work.run.pauses:
            work.run.call_ended.notify()

    async def stop(self) -> None:
        """Called when the stage's tasks have ended."""


class TaskLanes(Lanes):
    # Making hundreds of tasks would hold up the loop and the first calls, so each starts the next.
    started_at_once = 16

    def __init__(self, work: Work, *, uses_cores: bool = False, is_async: bool = False) -> None:
        super().__init__(work)
        self.uses_cores = uses_cores
        self._latest = 0.0  # when the last call began
        (first, is_filter), *others = work.steps
        # One async map is the common case, and is worth a path without the general steps.
        self._only_map = first if is_async and not (is_filter or others) else None

    def start_lane(self) -> None:
        self.work.spawn(self._serve)

    async def _serve(self) -> None:
        work, run, only_map = self.work, self.work.run, self._only_map
        todo, completed, listeners = work.todo, work.completed, work.changed.waiters
        self.start_lanes(1)
        now, waited = perf_counter(), False
        while True:
            at_once = todo and (waited or now < run.next_turn) and self.count <= self.limit
            if not at_once or run.pauses or work.halted:
                if not await self.next_turn():
                    return
                now = perf_counter()
            try:
                slot = todo.popleft()
            except IndexError:  # a thread that is about to retire took it
                continue
            self.busy += 1
            slot.started = self._latest = now
            if only_map is None:
                await slot.complete(work.steps, work.step_seconds)
            else:
                try:
                    slot.value = await only_map(slot.value)
                    slot.outcome = DONE
                except BaseException as error:
                    slot.raised(error)
            self.busy -= 1
            waited = self._latest is not now  # another lane ran, so the loop has had its turn
            now = perf_counter()
            slot.seconds = now - slot.started
            completed.append(slot)
            if listeners or run.pauses:
                self.call_ended(urgent=slot.outcome != DONE)
            del slot


def _needs_the_loop(error: RuntimeError) -> bool:
    return any(text in str(error) for text in ("no running event loop", "no current event loop"))


class ThreadLanes(Lanes):
    """Threads take slots themselves, so they never wait for the loop between two calls."""

    def __init__(self, work: Work, *, keeps_coroutines: bool) -> None:
        super().__init__(work)
        self.keeps_coroutines = keeps_coroutines  # else a coroutine goes back to the loop
        self._threads: list[threading.Thread] = []
        self._calling: set[int | None] = set()
        self._retiring = threading.Lock()

    def start_lane(self) -> None:
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        self._threads.append(start_thread("map", self._serve))

    def dispatch(self) -> None:
        self.busy = len(self._calling)
        with self._retiring:
            super().dispatch()

    def calling(self) -> int:
        return len(self._calling)

    def _retires(self) -> bool:
        with self._retiring:
            if retires := self.work.halted or self.work.awaits or self.count > self.limit:
                self.count -= 1
        if retires:
            self.available.notify()
        return retires

    def has_news(self) -> bool:
        return self.work.awaits or super().has_news()

    def _serve(self) -> None:
        work, run, me = self.work, self.work.run, threading.get_ident()
        while not ((work.halted or work.awaits or self.count > self.limit) and self._retires()):
            if not work.todo:
                self.available.wait_blocking(self.has_news)
            elif run.pauses:
                run.resumed.wait_blocking(lambda: not run.pauses)
            else:
                # Marked before the pause is checked again, so a checkpoint cannot miss the call.
                self._calling.add(me)
                routine = False
                try:
                    routine = not run.pauses and self._call_one()
                except BaseException as error:
                    work.fault = error
                    work.halted = True
                self._calling.discard(me)
                self.call_ended(urgent=not routine)

    def _call_one(self) -> bool:
        """True if the call gave an output."""
        work = self.work
        try:
            slot = work.todo.popleft()
        except IndexError:
            return False
        slot.started = perf_counter()
        if self.keeps_coroutines:
            slot.complete_blocking(work.steps, work.step_seconds)
        elif slot.detail is None:
            slot.advance(work.steps, work.step_seconds)
        if isinstance(slot.detail, RuntimeError) and _needs_the_loop(slot.detail):
            add_note(slot.detail, "a parallel plain function runs on a thread; make it `async def`")
            raise slot.detail
        if slot.outcome == PENDING:
            work.awaits = True
            work.todo.appendleft(slot)
            work.returned = True
            if work.halted:
                slot.abandon()
            return False
        succeeded = slot.outcome == DONE
        slot.seconds = perf_counter() - slot.started
        work.completed.append(slot)
        return succeeded

    async def stop(self) -> None:
        self.available.notify()
        told_at = monotonic()
        for thread in self._threads:
            await join(thread, busy=thread.ident in self._calling, told_at=told_at)
        self._threads = []


class CallQueue:
    """Lets every call start, in the order of arrival. All its methods run on the loop."""

    waiting = 0  # slots that no lane may take yet

    def __init__(self, work: Work) -> None:
        self.work = work

    def add(self, slots: Sequence[Slot]) -> None:
        self.work.todo.extend(slots)

    def finished(self, slots: Sequence[Slot]) -> None:
        """Told of slots that have an output, or were dropped. One that failed is not finished."""

    def clear(self) -> None:
        self.work.todo.clear()


class KeyedQueue(CallQueue):
    """Lets one call for each key start at a time. It remembers only keys that are at work."""

    def __init__(self, work: Work, key_of: Callable[[Any], Any]) -> None:
        super().__init__(work)
        self._key_of = key_of
        self._started: dict[Slot, Hashable] = {}
        self._behind: dict[Hashable, deque[Slot] | None] = {}

    def add(self, slots: Sequence[Slot]) -> None:
        work, behind = self.work, self._behind
        for slot in slots:
            try:
                key = self._key_of(slot.value)
                if is_awaitable(key):
                    raise TypeError(f"key must be a plain function, but it returned {key!r}")
                is_taken = (key := as_key(key)) in behind
            except Exception as error:
                slot.fail(error)
                work.completed.append(slot)
                work.changed.notify()
                continue
            if is_taken:
                line = behind[key] = behind[key] or deque()
                line.append(slot)
                self.waiting += 1
            else:
                behind[key], self._started[slot] = None, key
                work.todo.append(slot)

    def finished(self, slots: Sequence[Slot]) -> None:
        for slot in slots:
            if slot not in self._started or slot.outcome == FAILED:
                continue
            key = self._started.pop(slot)
            if line := self._behind[key]:
                self.waiting -= 1
                self._started[following := line.popleft()] = key
                self.work.todo.appendleft(following)  # it is older than those that are queued
            else:
                del self._behind[key]

    def clear(self) -> None:
        super().clear()
        self._started.clear()
        self._behind.clear()
