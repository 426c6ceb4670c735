"""Looks after the workers of a map: gives them the functions and a resource, and lets them go."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from concurrent import futures
from concurrent.futures import BrokenExecutor, Executor, Future
from functools import partial
from typing import Any

from aiodata.engine.calls.lanes import Work
from aiodata.engine.calls.pool import chunks, resources
from aiodata.engine.calls.pool.resources import LEAVING_SECONDS
from aiodata.engine.calls.pool.sources import Link, opened
from aiodata.engine.calls.slot import Step
from aiodata.engine.tasks.backend import GRACE_SECONDS
from aiodata.engine.tasks.threads import in_thread, result_of, settled
from aiodata.errors import WorkerError
from aiodata.workers.errors import CarriedError
from aiodata.workers.messages import Payload
from aiodata.workers.shipment import Shipment, new_number

MOST_DEATHS = 3
_LINGER_SECONDS = 0.02

Timeout = Callable[[Awaitable[Any]], Awaitable[Any]]


class StageFault(Exception):
    """Carries an error that is the stage's, not one element's."""

    def __init__(self, error: Exception | str, cause: Exception | None = None) -> None:
        self.error = WorkerError(error) if isinstance(error, str) else error
        if cause is not None:
            self.error.__cause__ = cause


class Supervisor(ABC):
    failure: Exception | None = None  # of the resource's exit

    async def connect(self) -> None:  # noqa: B027
        """Returns once a worker is ready for a chunk."""

    @abstractmethod
    async def run_chunk(self, timed: Timeout, *chunk: Any) -> Any:
        """What `chunks.run_chunk` gives. Raises `BrokenExecutor` if the worker died of it."""

    async def retire(self) -> None:  # noqa: B027
        """The lane is not needed any more."""

    @abstractmethod
    def finish(self) -> None:
        """Lets running calls end, so that the resource can be left. Blocks."""


class LinkSupervisor(Supervisor):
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
                if not isinstance(error, BrokenExecutor) or deaths == MOST_DEATHS:
                    message = f"a worker could not be given the function: {error!r}"
                    raise StageFault(message, error) from None
            else:
                if failure:
                    raise StageFault(failure.error)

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

    async def run_chunk(self, timed: Timeout, *chunk: Any) -> Any:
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


class ExecutorSupervisor(Supervisor):
    """One for all lanes, since an executor gives any chunk to any of its workers."""

    def __init__(self, executor: Executor, work: Work) -> None:
        self._executor, self._work = executor, work
        self._steps = _SentSteps(work.steps)
        self._running: set[Future[Any]] = set()
        self._entries: set[bytes | None] = set()  # where the resource was entered

    async def run_chunk(self, timed: Timeout, *chunk: Any) -> Any:
        try:
            call = self._executor.submit(resources.enter_and_run, self._steps, Payload(chunk))
        except RuntimeError as error:  # it was shut down, which is no fault of this element's
            raise StageFault(f"the executor is broken: {error}", error) from None
        self._running.add(call)
        call.add_done_callback(self._note_entry)  # also if nobody waits for it any more
        try:
            await timed(settled(call))
        finally:
            call.cancel()
        loss = BrokenExecutor("it cancelled a call") if call.cancelled() else call.exception()
        if isinstance(loss, BrokenExecutor):
            raise StageFault(f"the executor is broken: {loss}", loss)
        (_, failure), payload = result_of(call)
        if failure is not None:
            raise StageFault(failure.error)
        return await opened(payload)

    def _note_entry(self, call: Future[Any]) -> None:
        if not call.cancelled() and call.exception() is None and (name := call.result()[0][0]):
            self._entries.add(name)
        self._running.discard(call)

    def finish(self) -> None:
        """An executor cannot address one worker, so all are asked until each has answered."""
        if (token := resources.token_of(self._work.steps)) is None:
            return
        for call in futures.wait(self._running.copy(), GRACE_SECONDS).done:
            self._note_entry(call)  # its callback may not have run yet
        if not (entries := self._entries.copy()):
            return
        leave = partial(resources.leave, None, token)
        failure, linger, deadline = None, 0.0, time.monotonic() + LEAVING_SECONDS
        try:
            while entries and (left := deadline - time.monotonic()) > 0:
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
