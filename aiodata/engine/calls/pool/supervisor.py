"""Looks after one worker of a map: leases it, gives it the function, and lets it go."""

import threading
import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import BrokenExecutor, Future
from typing import Any

from aiodata.engine.calls.pool import chunks, resources
from aiodata.engine.calls.pool.payload import Payload
from aiodata.engine.calls.pool.resources import LEAVING_SECONDS
from aiodata.engine.calls.pool.sources import Lease, WorkerSource
from aiodata.engine.tasks.backend import GRACE_SECONDS
from aiodata.engine.tasks.threads import in_thread, result_of, settled, start_call
from aiodata.errors import WorkerError
from aiodata.workers.shipment import Shipment

MOST_DEATHS = 3
_LINGER_SECONDS = 0.02


class StageFault(Exception):
    """Carries an error that is the stage's, not one element's."""

    def __init__(self, error: Exception | str, cause: Exception | None = None) -> None:
        self.error = WorkerError(error) if isinstance(error, str) else error
        if cause is not None:
            self.error.__cause__ = cause


class Supervisor:
    """Has one worker, and replaces it when it is lost. `token` names the stage's resource."""

    def __init__(
        self, source: WorkerSource, steps: Shipment | Payload, workers: int, token: bytes | None
    ) -> None:
        self.call: Future[Any] | None = None  # one that is running, or that broke the worker
        self.entries: set[bytes] = set()  # a user's executor: where the resource was entered
        self.failure: Exception | None = None  # of the resource's exit
        self._source = source
        self._steps = steps
        self._workers = workers
        self._token = token
        self._leasing: Future[Lease] | None = None
        self._worker: Lease | None = None
        self._releasing = threading.Lock()

    async def _ask(self, fn: Callable[..., Any], *args: Any) -> Any:
        assert self._worker is not None
        try:
            call = self._worker.submit(fn, *args)
        except RuntimeError as error:  # it was shut down, which is no fault of this element's
            raise BrokenExecutor(error) from error
        if fn is resources.enter_and_run:
            call.add_done_callback(self._note_entry)  # also if nobody waits for it any more
        return await self._answer_to(call)

    async def _answer_to(self, call: Future[Any]) -> Any:
        assert self._worker is not None
        self.call = call
        await self._worker.wait(call)
        if call.cancelled():
            self.call = None
            raise BrokenExecutor("it cancelled a call")
        if not isinstance(call.exception(), BrokenExecutor):
            self.call = None
        return result_of(call)

    def _note_entry(self, call: Future[Any]) -> None:
        if not call.cancelled() and call.exception() is None and (name := call.result()[0][0]):
            self.entries.add(name)

    async def run_chunk(self, values: list[Any], *settings: Any) -> Any:
        """What `chunks.run_chunk` gives, or a `Payload` of that."""
        if not self._source.needs_payloads:
            return await self._ask(chunks.run_chunk, None, values, *settings)
        chunk = (None if self._source.dedicated else self._steps, Payload(values), *settings)
        if self._source.dedicated or self._token is None:
            return await self._ask(chunks.run_in_payloads, *chunk)
        entry, payload = await self._ask(resources.enter_and_run, self._token, *chunk)
        _check(entry)
        return payload

    async def connect(self) -> None:
        if self.call is not None:
            await in_thread(self.release)
        deaths = 0
        while self._worker is None:
            try:
                self._worker = await self._lease()
                if self._source.dedicated:
                    await self._answer_to(self._worker.install())
                    if self._token is not None:
                        _check(await self._ask(resources.enter))
            except Exception as error:
                await in_thread(self.release)
                deaths += 1
                if isinstance(error, StageFault):
                    raise
                if not isinstance(error, BrokenExecutor) or deaths == MOST_DEATHS:
                    message = f"a worker could not be given the function: {error!r}"
                    raise StageFault(message, error) from None

    async def _lease(self) -> Lease:
        steps = self._steps if isinstance(self._steps, Shipment) else None
        leasing = self._leasing = start_call("lease", self._source.lease, steps, self._workers)
        await settled(leasing)
        self._leasing = None
        return leasing.result()

    def finish(self) -> None:
        """Lets the running call end, so that the resource can be left, and releases. May block."""
        worker, call = self._worker, self.call
        if self._token is not None and worker is not None and call is not None:
            if not call.done() and (self._source.dedicated or not call.cancel()):
                worker.wait_blocking(call, GRACE_SECONDS)
            if not self._source.dedicated and call.done():
                self._note_entry(call)
        self.release()

    def release(self) -> None:
        """May block."""
        with self._releasing:
            worker, leasing, call = self._worker, self._leasing, self.call
            self._worker = self._leasing = self.call = None
            if leasing is not None and leasing.exception() is None:
                leasing.result().release(busy=True)
            if worker is None:
                return
            busy = call is not None and (
                not call.done() or call.cancelled() or call.exception() is not None
            )
            if self._token is not None and self._source.dedicated and not busy:
                busy = not self._leave(worker)
            worker.release(busy=busy)

    def _leave(self, worker: Lease) -> bool:
        try:
            call = worker.submit(resources.leave, self._token)
            worker.wait_blocking(call, LEAVING_SECONDS)
            _, failure = call.result(0)
        except TimeoutError:
            self.failure = WorkerError(f"a resource did not exit within {LEAVING_SECONDS:g} s")
        except (BrokenExecutor, WorkerError):  # the resource has gone with its process
            pass
        else:
            self.failure = self.failure if failure is None else failure.error
            return True
        return False


def _check(entry: resources.Entry) -> None:
    if entry[1] is not None:
        raise StageFault(entry[1].error)


def leave_everywhere(
    source: WorkerSource, token: bytes, entries: set[bytes], has_failed: bool
) -> None:
    """An executor cannot address one worker, so all are asked until each has answered. Blocks."""
    worker, failure, linger = source.lease(None, 1), None, 0.0
    deadline = time.monotonic() + LEAVING_SECONDS
    try:
        while entries and (left := deadline - time.monotonic()) > 0:
            # With one worker left, the same idle other could take every single call.
            count = len(entries) + round(linger / _LINGER_SECONDS)
            for call in [worker.submit(resources.leave, token, linger) for _ in range(count)]:
                name, error = call.result(left)
                entries.discard(name)
                failure = failure if error is None else error
            linger += _LINGER_SECONDS
    except (RuntimeError, TimeoutError, futures.CancelledError):  # it is shut down, broken or busy
        pass
    name, error = resources.leave(token)  # that of a pool of threads is in this process
    if (failure := error or failure) is not None:
        raise failure.error
    if entries - {name} and not has_failed:
        raise WorkerError(
            f"{len(entries)} processes of the executor could not leave their resource. Keep the "
            "executor open, and not too busy to answer, until the pipeline has closed"
        )
