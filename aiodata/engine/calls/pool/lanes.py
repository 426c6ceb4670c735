"""Lanes that send chunks of elements to workers outside the loop, and look after those workers."""

import reprlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from concurrent import futures
from concurrent.futures import BrokenExecutor, Executor, Future
from functools import partial
from itertools import islice, takewhile
from time import monotonic, perf_counter
from typing import Any

import anyio

from aiodata.elements.columns import as_rows
from aiodata.engine.calls.attempts import Attempts
from aiodata.engine.calls.lanes import Lanes, Work
from aiodata.engine.calls.pool import chunks, resources
from aiodata.engine.calls.pool.resources import LEAVING_SECONDS, token_of
from aiodata.engine.calls.pool.sources import ExecutorSource, Link, opened, release_all
from aiodata.engine.calls.slot import DONE, FAILED, PENDING, Slot, Step
from aiodata.engine.tasks.backend import GRACE_SECONDS
from aiodata.engine.tasks.channel import pop_many
from aiodata.engine.tasks.threads import in_thread, result_of, settled
from aiodata.errors import WorkerError, add_note
from aiodata.log import logger
from aiodata.plan.nodes.calls import Calls
from aiodata.workers.errors import CarriedError
from aiodata.workers.messages import Payload
from aiodata.workers.shipment import Shipment, new_number

_MOST_DEATHS = 3
_LINGER_SECONDS = 0.02
_TRIP_SECONDS = 0.025  # long beside a round trip, and short enough for a checkpoint to wait
_LARGEST_TRIP = 4096
_CANNOT_CROSS = (
    "elements and results must be pickled to cross between processes; pass plain data, "
    'or use executor="thread"'
)

_Timeout = Callable[[Awaitable[Any]], Awaitable[Any]]


class _StageFault(Exception):
    """Carries an error that is the stage's, not one element's."""

    def __init__(self, error: Exception | str, cause: Exception | None = None) -> None:
        self.error = WorkerError(error) if isinstance(error, str) else error
        if cause is not None:
            self.error.__cause__ = cause


class _Supervisor(ABC):
    failure: Exception | None = None  # of the resource's exit

    async def connect(self) -> None:  # noqa: B027
        """Returns once a worker is ready for a chunk."""

    @abstractmethod
    async def run_chunk(self, timed: _Timeout, *chunk: Any) -> Any:
        """What `chunks.run_chunk` gives. Raises `BrokenExecutor` if the worker died of it."""

    async def retire(self) -> None:  # noqa: B027
        """The lane is not needed any more."""

    @abstractmethod
    def finish(self) -> None:
        """Lets running calls end, so that the resource can be left. Blocks."""


class _LinkSupervisor(_Supervisor):
    """Has one worker for one lane, and replaces it when it is lost."""

    def __init__(self, new_link: Callable[[], Link], token: bytes | None) -> None:
        self._new_link, self._token = new_link, token
        self._link: Link | None = None
        self._is_sound = False  # it has started, and is not to be killed
        self._owes_reply = False
        self._finishing = threading.Lock()

    async def connect(self) -> None:
        deaths = 0
        while self._link is None:
            try:
                self._link, self._is_sound = await in_thread(self._new_link), False
                await in_thread(self._link.start)
                self._is_sound = True
                await self._ask()
                failure = self._token and (await self._ask(resources.enter))[1]
            except Exception as error:
                await self._kill()
                deaths += 1
                if not isinstance(error, BrokenExecutor) or deaths == _MOST_DEATHS:
                    message = f"a worker could not be given the function: {error!r}"
                    raise _StageFault(message, error) from None
            else:
                if failure:
                    raise _StageFault(failure.error)

    async def _ask(self, *request: Any) -> Any:
        """Without a request, it waits for the worker's first word."""
        assert self._link is not None
        self._owes_reply = True
        try:
            if request:
                await self._link.send(request)
            reply = await self._link.receive()
        except Exception as error:
            self._owes_reply = isinstance(error, BrokenExecutor)
            raise
        self._owes_reply = False
        if isinstance(reply, CarriedError):
            raise reply.error
        return reply

    async def run_chunk(self, timed: _Timeout, *chunk: Any) -> Any:
        try:
            return await timed(self._ask(chunks.run_chunk, *chunk))
        except Exception:
            if self._owes_reply:  # it is dead, or its call has run out of time
                await self._kill()
            raise

    async def _kill(self) -> None:
        self._is_sound = False
        await self.retire()

    async def retire(self) -> None:
        await in_thread(self.finish)

    def finish(self) -> None:
        with self._finishing:
            link, self._link = self._link, None
            if link is None:
                return
            if self._is_sound and (self._leave(link) if self._token else not self._owes_reply):
                link.stop()
            else:
                link.stop(0.0)

    def _leave(self, link: Link) -> bool:
        try:
            if self._owes_reply:
                link.receive_blocking(GRACE_SECONDS)
        except (TimeoutError, BrokenExecutor):
            return False
        except Exception:  # nobody wants that reply
            pass
        try:
            link.post((resources.leave, self._token))
            _, failure = link.receive_blocking(LEAVING_SECONDS)
        except TimeoutError:
            self.failure = WorkerError(f"a resource did not exit within {LEAVING_SECONDS:g} s")
            return False
        except Exception:  # the resource has gone with its process
            return False
        self.failure = self.failure if failure is None else failure.error
        return True


class _SentSteps:
    """Calling it gives the steps. In each copy, random generators draw other numbers."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = steps
        self._shipment: Shipment | None = None
        self._packing = threading.Lock()

    def __call__(self) -> Sequence[Step]:
        return self._steps

    def __reduce__(self) -> tuple[Any, ...]:
        with self._packing:
            self._shipment = self._shipment or Shipment(self._steps)
        return partial, (self._shipment.delivery.open, new_number())


class _ExecutorSupervisor(_Supervisor):
    """One for all lanes, since an executor gives any chunk to any of its workers."""

    def __init__(self, executor: Executor, work: Work) -> None:
        self._executor, self._work = executor, work
        self._steps = _SentSteps(work.steps)
        self._running: set[Future[Any]] = set()
        self._entries: set[bytes | None] = set()  # where the resource was entered

    async def run_chunk(self, timed: _Timeout, *chunk: Any) -> Any:
        try:
            call = self._executor.submit(resources.enter_and_run, self._steps, Payload(chunk))
        except RuntimeError as error:  # it was shut down, which is no fault of this element's
            raise _StageFault(f"the executor is broken: {error}", error) from None
        self._running.add(call)
        call.add_done_callback(self._note_entry)  # also if nobody waits for it any more
        try:
            await timed(settled(call))
        finally:
            call.cancel()
        loss = BrokenExecutor("it cancelled a call") if call.cancelled() else call.exception()
        if isinstance(loss, BrokenExecutor):
            raise _StageFault(f"the executor is broken: {loss}", loss)
        (_, failure), payload = result_of(call)
        if failure is not None:
            raise _StageFault(failure.error)
        return await opened(payload)

    def _note_entry(self, call: Future[Any]) -> None:
        if not call.cancelled() and call.exception() is None and (name := call.result()[0][0]):
            self._entries.add(name)
        self._running.discard(call)

    def finish(self) -> None:
        """An executor cannot address one worker, so all are asked until each has answered."""
        if (token := token_of(self._work.steps)) is None:
            return
        for call in futures.wait(self._running.copy(), GRACE_SECONDS).done:
            self._note_entry(call)  # its callback may not have run yet
        if not (entries := self._entries.copy()):
            return
        leave = partial(resources.leave, None, token)
        failure, linger, deadline = None, 0.0, monotonic() + LEAVING_SECONDS
        try:
            while entries and (left := deadline - monotonic()) > 0:
                # With one worker left, the same idle other could take every single call.
                count = len(entries) + round(linger / _LINGER_SECONDS)
                for call in [self._executor.submit(leave, linger) for _ in range(count)]:
                    name, error = call.result(left)
                    entries.discard(name)
                    failure = error or failure
                linger += _LINGER_SECONDS
        except (RuntimeError, TimeoutError, futures.CancelledError):  # shut down, broken or busy
            pass
        name, error = leave()  # that of a pool of threads is in this process
        if failure := error or failure:
            self.failure = failure.error
        elif entries - {name} and self._work.fault is None:  # a broken one is reported already
            self.failure = WorkerError(
                f"{len(entries)} processes of the executor could not leave their resource. Keep "
                "the executor open, and not too busy to answer, until the pipeline has closed"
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
        self._workers: list[_Supervisor] = []
        self._steps: Shipment | None = None

    async def prepare(self) -> None:
        if isinstance(self._source, ExecutorSource):
            self._workers.append(_ExecutorSupervisor(self._source.executor, self.work))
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
            self._workers.append(_LinkSupervisor(new_link, self._token))
        self.work.spawn(partial(self._serve, self._workers[-1]))

    async def _serve(self, worker: _Supervisor) -> None:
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
        except _StageFault as fault:
            work.fault = fault.error
            work.changed.notify()

    def _next_chunk(self) -> list[Slot]:
        todo = self.work.todo
        share = -(-len(todo) // max(self.count - self.busy, 1))
        size = min(self.elements_per_call, share)
        if self._had_failed_trip:  # its slots travel alone
            size = len([*takewhile(lambda slot: slot.deaths < 0, islice(todo, size))]) or 1
        return pop_many(todo, size)

    async def _see_through(self, worker: _Supervisor, slots: list[Slot]) -> None:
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
        self, worker: _Supervisor, slots: list[Slot], delay: float | None = None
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
        except _StageFault:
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
