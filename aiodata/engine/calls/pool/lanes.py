"""Lanes that send chunks of elements to workers outside the loop."""

import reprlib
from concurrent.futures import BrokenExecutor
from functools import partial
from itertools import islice, takewhile
from time import perf_counter
from typing import Any

import anyio

from aiodata.elements.columns.block import as_rows
from aiodata.engine.calls.attempts import Attempts
from aiodata.engine.calls.lanes import Lanes, Work
from aiodata.engine.calls.pool.resources import LEAVING_SECONDS, token_of
from aiodata.engine.calls.pool.sources import ExecutorSource, release_all
from aiodata.engine.calls.pool.supervisor import (
    MOST_DEATHS,
    ExecutorSupervisor,
    LinkSupervisor,
    StageFault,
    Supervisor,
)
from aiodata.engine.calls.slot import DONE, FAILED, PENDING, Slot
from aiodata.engine.tasks.backend import GRACE_SECONDS
from aiodata.engine.tasks.channel import pop_many
from aiodata.engine.tasks.threads import in_thread
from aiodata.errors import WorkerError, add_note
from aiodata.log import logger
from aiodata.plan.nodes.calls import Calls
from aiodata.workers.errors import CarriedError
from aiodata.workers.shipment import Shipment

_TRIP_SECONDS = 0.025  # long beside a round trip, and short enough for a checkpoint to wait
_LARGEST_TRIP = 4096
_CANNOT_CROSS = (
    "elements and results must be pickled to cross between processes; pass plain data, "
    'or use executor="thread"'
)


class PoolLanes(Lanes):
    def __init__(self, work: Work, node: Calls, attempts: Attempts | None, others: int) -> None:
        """The pipeline's other stages ask for `others` workers of the same kind."""
        super().__init__(work)
        self._source: Any = node.executor
        self._stacks = node.stacks
        self._attempts, self._other_workers = attempts, others
        self._token = token_of(work.steps)
        self._had_failed_trip = False
        self._workers: list[Supervisor] = []
        self._steps: Shipment | None = None

    async def prepare(self) -> None:
        if isinstance(self._source, ExecutorSource):
            self._workers.append(ExecutorSupervisor(self._source.executor, self.work))
            return
        try:
            self._steps = await in_thread(Shipment, self.work.steps)
        except Exception as error:
            raise WorkerError(
                f"the function cannot be sent to another process: {error}. Make what it "
                'needs inside it, or use executor="thread"'
            ) from error

    def start_lane(self) -> None:
        if self._steps is not None:
            new_link = partial(self._source.callee, self._steps, self.limit + self._other_workers)
            self._workers.append(LinkSupervisor(new_link, self._token))
        self.work.spawn(partial(self._serve, self._workers[-1]))

    async def _serve(self, worker: Supervisor) -> None:
        work = self.work
        try:
            # Connected first, so that no element waits for a worker that may never come.
            await worker.connect()
            while await self.next_turn():
                slots = self._next_chunk()
                self.busy += 1
                try:
                    await self._see_through(worker, slots)
                finally:
                    self.busy -= 1
                    ended = [slot for slot in slots if slot.outcome != PENDING]
                    if len(ended) < len(slots):
                        work.todo.extendleft(s for s in reversed(slots) if s.outcome == PENDING)
                    work.completed.extend(ended)
                    self.available.notify(len(work.todo))
                    self.call_ended()
                del slots, ended
                await worker.connect()
            await worker.retire()
        except StageFault as fault:
            work.fault = fault.error
            work.changed.notify()

    def _next_chunk(self) -> list[Slot]:
        todo = self.work.todo
        share = -(-len(todo) // max(self.count - self.busy, 1))
        size = min(self.elements_per_call, share)
        if self._had_failed_trip:  # its slots travel alone
            size = len([*takewhile(lambda slot: slot.deaths < 0, islice(todo, size))]) or 1
        return pop_many(todo, size)

    async def _see_through(self, worker: Supervisor, slots: list[Slot]) -> None:
        await self._trip(worker, slots)
        if self._attempts is None:
            return
        # All are judged at once, so that a wait which one of them asks for begins now.
        for slot, due in [(slot, self._retry_time(slot, 1)) for slot in slots]:
            failures = 1
            while due is not None:
                failures += 1
                slot.outcome, slot.detail = PENDING, None  # after a death it is any lane's again
                await self._trip(worker, [slot], max(due - anyio.current_time(), 0.0))
                due = self._retry_time(slot, failures)

    def _retry_time(self, slot: Slot, failures: int) -> float | None:
        if self._attempts is None or slot.outcome != FAILED or not slot.started:
            return None
        try:
            delay = self._attempts.next_delay(slot.detail, failures)
        except Exception as error:  # from the user's `when` or `wait`
            error.__context__ = slot.detail
            slot.fail(error)
            return None
        return None if delay is None else anyio.current_time() + delay

    async def _trip(
        self, worker: Supervisor, slots: list[Slot], delay: float | None = None
    ) -> None:
        """Slots that got no outcome stay PENDING, and are sent again."""
        await worker.connect()
        if self._attempts is not None:
            try:
                await self._attempts.wait_for_turn(slots[0].value, delay)  # with limits it is alone
            except Exception as error:  # from a limit's `cost`; no attempt has started
                slots[0].started = 0.0
                slots[0].fail(error)
                return
        slots[0].started = perf_counter()
        timed = self._attempts.within_timeout if self._attempts else lambda call: call
        values = [slot.value for slot in slots]
        try:
            result = await worker.run_chunk(timed, values, 2 * _TRIP_SECONDS, self._stacks)
        except BrokenExecutor as error:
            self._after_death(slots, error)
        except StageFault:
            raise
        except Exception as error:  # a timeout, or a value that cannot cross
            if len(slots) == 1:
                if "pickle" in str(error):
                    add_note(error, _CANNOT_CROSS)
                slots[0].fail(error)
            self._had_failed_trip = True
            for slot in slots:
                slot.deaths = max(slot.deaths, 0)
        else:
            self._fill(slots, *result)

    def _after_death(self, slots: list[Slot], cause: Exception) -> None:
        logger.warning("a worker died; its %d elements are run again", len(slots))
        self._had_failed_trip = True
        for slot in slots:
            slot.deaths = max(slot.deaths, 0) + (len(slots) == 1)
            if slot.deaths >= MOST_DEATHS:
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
        unusual: dict[int, tuple[int, int, CarriedError | None]],
        seconds: float,
        step_seconds: list[float] | None,
    ) -> None:
        outputs = as_rows(outputs)
        each = seconds / len(outputs)
        started = perf_counter() - seconds
        for index, (_, step, failure) in unusual.items():
            if failure is None or not step:
                outputs[index] = slots[index].value  # it did not come back
        for slot, output in zip(slots, outputs, strict=False):
            slot.outcome = DONE
            slot.value = output
            slot.started = started
            slot.seconds = each
        for index, (outcome, step, failure) in unusual.items():
            slot = slots[index]
            slot.outcome, slot.step, slot.detail = outcome, step, failure and failure.error
        if self.work.step_seconds is not None and step_seconds is not None:
            for step, spent in enumerate(step_seconds):
                self.work.step_seconds[step] += spent
        if self._attempts is None or not (self._attempts.timeout or self._attempts.limits):
            fitting = int(_TRIP_SECONDS / max(each, 1e-9))
            self.elements_per_call = max(1, min(fitting, 8 * self.elements_per_call, _LARGEST_TRIP))

    async def stop(self) -> None:
        """Raises what a resource's exit has raised."""
        workers, self._workers = self._workers, []
        patience = 2 * (GRACE_SECONDS + (LEAVING_SECONDS if self._token else 0.0))
        await release_all([worker.finish for worker in workers], patience)
        if self._steps is not None:
            self._steps.close()
        for worker in workers:
            if worker.failure is not None:
                raise worker.failure
