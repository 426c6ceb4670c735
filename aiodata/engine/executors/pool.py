"""Lanes that send chunks of elements to workers outside the loop."""

import reprlib
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future
from itertools import islice, takewhile
from time import perf_counter
from typing import Any

import anyio

from aiodata.elements.stacking import unstack
from aiodata.engine.executors import remote
from aiodata.engine.executors.lanes import Lanes, Work
from aiodata.engine.executors.payload import Payload, pickled
from aiodata.engine.executors.retry import Attempts
from aiodata.engine.executors.slot import DONE, FAILED, PENDING, Slot
from aiodata.engine.executors.workers import Worker, WorkerSource
from aiodata.engine.tasks.backend import GRACE_SECONDS
from aiodata.engine.tasks.channel import pop_many
from aiodata.engine.tasks.threads import in_thread, result_of, settled, start_call, start_thread
from aiodata.errors import WorkerError
from aiodata.log import logger
from aiodata.notes import add_note

_TRIP_SECONDS = 0.025  # a round trip costs about a millisecond
_LARGEST_TRIP = 1024
_MOST_DEATHS = 3
_CANNOT_CROSS = (
    "elements and results must be pickled to cross between processes; pass plain data, "
    'or use executor="thread"'
)


class _Fault(Exception):
    """Carries an error that is the stage's, not one element's."""


class _Lane:
    """One worker, which is replaced when it is lost."""

    def __init__(self, source: WorkerSource, steps: Payload, workers: int) -> None:
        self.source = source
        self.steps = steps
        self.workers = workers
        self.leasing: Future[Worker] | None = None
        self.worker: Worker | None = None
        self.call: Future[Any] | None = None

    async def ask(self, fn: Callable[..., Any], *args: Any) -> Any:
        assert self.worker is not None
        try:
            self.call = call = self.worker.submit(fn, *args)
        except RuntimeError as error:  # it was shut down, which is no fault of this element's
            raise BrokenExecutor(error) from error
        await settled(call)
        if call.cancelled():
            self.call = None
            raise BrokenExecutor("it cancelled a call")
        if not isinstance(call.exception(), BrokenExecutor):
            self.call = None
        return result_of(call)

    async def connect(self) -> Worker:
        if self.call is not None:
            await in_thread(self.release)
        deaths = 0
        while self.worker is None:
            try:
                self.worker = await self._lease()
                if self.source.dedicated:
                    await self.ask(remote.install, self.steps)
            except Exception as error:
                await in_thread(self.release)
                deaths += 1
                if not isinstance(error, BrokenExecutor) or deaths == _MOST_DEATHS:
                    raise _Fault(f"a worker could not be given the function: {error!r}") from error
        return self.worker

    async def _lease(self) -> Worker:
        leasing = self.leasing = start_call("lease", self.source.lease, self.workers)
        await settled(leasing)
        self.leasing = None
        return leasing.result()

    def release(self) -> None:
        """May block."""
        worker, leasing, call = self.worker, self.leasing, self.call
        self.worker = self.leasing = self.call = None
        if leasing is not None and leasing.exception() is None:
            leasing.result().release(busy=True)
        if worker is not None:
            busy = call is not None and (
                not call.done() or call.cancelled() or call.exception() is not None
            )
            worker.release(busy=busy)


class PoolLanes(Lanes):
    def __init__(
        self, work: Work, source: WorkerSource, attempts: Attempts | None, *, stacks: bool
    ) -> None:
        super().__init__(work)
        self.largest_trip = _LARGEST_TRIP
        self.other_workers = 0  # of the pipeline's other stages
        self._source = source
        self._attempts = attempts
        self._stacks = stacks
        self._lanes: list[_Lane] = []
        self._steps = source.payload(work.steps)

    async def prepare(self) -> None:
        if self._source.dedicated:
            try:
                self._steps = await in_thread(pickled, self.work.steps)
            except Exception as error:
                raise WorkerError(
                    f"the function cannot be sent to another process: {error}. Make what it "
                    'needs inside it, or use executor="thread"'
                ) from error

    def start_lane(self) -> None:
        lane = _Lane(self._source, self._steps, self.limit + self.other_workers)
        self._lanes.append(lane)
        self.work.spawn(lambda: self._serve(lane))

    async def _serve(self, lane: _Lane) -> None:
        work = self.work
        try:
            # Connected first, so that no element waits for a worker that may never come.
            while await lane.connect() and await self.next_turn():
                slots = self._next_chunk()
                self.busy += 1
                try:
                    await self._see_through(lane, slots)
                finally:
                    self.busy -= 1
                    ended = [slot for slot in slots if slot.outcome != PENDING]
                    if len(ended) < len(slots):
                        work.todo.extendleft(s for s in reversed(slots) if s.outcome == PENDING)
                    work.completed.extend(ended)
                    self.available.notify(len(work.todo))
                    self.call_ended()
                del slots, ended
            await in_thread(lane.release)
        except _Fault as fault:
            work.fault = WorkerError(*fault.args)
            work.fault.__cause__ = fault.__cause__
            work.changed.notify()

    def _next_chunk(self) -> list[Slot]:
        todo = self.work.todo
        share = -(-len(todo) // max(self.count - self.busy, 1))
        size = min(self.elements_per_call, self.largest_trip, share)
        together = [*takewhile(lambda slot: slot.deaths < 0, islice(todo, size))]
        return pop_many(todo, len(together) or 1)

    async def _see_through(self, lane: _Lane, slots: list[Slot]) -> None:
        await self._trip(lane, slots)
        if self._attempts is None:
            return
        for slot in slots:
            failures = 1
            while slot.outcome == FAILED and await self._attempts.should_retry(
                slot.detail, failures
            ):
                failures += 1
                slot.outcome, slot.detail = PENDING, None
                await self._trip(lane, [slot])  # after a death it is any lane's again

    async def _trip(self, lane: _Lane, slots: list[Slot]) -> None:
        """Slots that got no outcome stay PENDING, and are sent again."""
        await lane.connect()
        steps = None if self._source.dedicated else self._steps
        inputs = Payload([slot.value for slot in slots])
        call = lane.ask(remote.run_chunk, steps, inputs, 2 * _TRIP_SECONDS, self._stacks)
        try:
            payload = await (self._attempts.within_timeout(call) if self._attempts else call)
            result = await in_thread(payload.open) if payload.is_large else payload.open()
        except BrokenExecutor as error:
            if not self._source.dedicated:
                raise _Fault(f"the executor is broken: {error}") from error
            self._after_death(slots, error)
        except Exception as error:  # a timeout, or a value that cannot cross
            if len(slots) == 1:
                if "pickle" in str(error):
                    add_note(error, _CANNOT_CROSS)
                slots[0].fail(error)
            for slot in slots:
                slot.deaths = max(slot.deaths, 0)
            if lane.call is not None:
                await in_thread(lane.release)
        else:
            self._fill(slots, *result)

    def _after_death(self, slots: list[Slot], cause: Exception) -> None:
        logger.warning("a worker died; its %d elements are run again", len(slots))
        for slot in slots:
            slot.deaths = max(slot.deaths, 0) + (len(slots) == 1)
            if slot.deaths >= _MOST_DEATHS:
                element = reprlib.repr(slot.value)
                stage = self.work.label
                error = WorkerError(
                    f"{slot.deaths} workers of {stage} died on the element {element}"
                )
                error.__cause__ = cause
                slot.fail(error)

    def _fill(
        self,
        slots: list[Slot],
        outputs: Any,
        stacked: bool,
        unusual: dict[int, tuple[int, int, remote.RemoteError | None]],
        seconds: float,
        step_seconds: list[float] | None,
    ) -> None:
        outputs = unstack(outputs) if stacked else outputs
        each = seconds / len(outputs)
        started = perf_counter() - seconds
        for index, (slot, output) in enumerate(zip(slots, outputs, strict=False)):
            slot.started, slot.seconds = started, each
            if index not in unusual:
                slot.outcome, slot.value = DONE, output
                continue
            slot.outcome, slot.step, failure = unusual[index]
            if failure is not None:
                slot.detail = failure.error
                if slot.step:
                    slot.value = output
        if self.work.step_seconds is not None and step_seconds is not None:
            for step, spent in enumerate(step_seconds):
                self.work.step_seconds[step] += spent
        if self._attempts is None or self._attempts.timeout is None:
            fitting = int(_TRIP_SECONDS / max(each, 1e-9))
            self.elements_per_call = max(1, min(fitting, 8 * self.elements_per_call, _LARGEST_TRIP))

    async def stop(self) -> None:
        lanes, self._lanes = self._lanes, []
        threads = [start_thread("release", lane.release) for lane in lanes]
        with anyio.CancelScope(shield=True):
            for thread in threads:
                await in_thread(thread.join, GRACE_SECONDS)
