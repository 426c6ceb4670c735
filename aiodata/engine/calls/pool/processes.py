"""Processes on this machine as the workers of a map."""

import contextlib
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future
from dataclasses import dataclass
from typing import Any

from aiodata.engine.calls.pool import chunks
from aiodata.engine.calls.pool.sources import Lease, WorkerSource
from aiodata.plan.sharding.launcher import local_ranks
from aiodata.workers.cores import threads_each
from aiodata.workers.errors import ConnectionClosed
from aiodata.workers.shipment import Shipment, new_number
from aiodata.workers.worker import Worker


@dataclass(frozen=True)
class Processes(WorkerSource):
    needs_payloads = False

    def lease(self, steps: Shipment | None, workers: int) -> Lease:
        assert steps is not None
        worker = Worker(chunks.answer_calls, steps, threads=threads_each(workers, local_ranks()))
        worker.start()
        return _ProcessLease(worker)

    def __str__(self) -> str:
        return "process"


class _ProcessLease(Lease):
    """Whoever waits for a call sends it and reads its reply, so no thread stands in between."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._unsent: list[Any] = []

    def submit(self, fn: Callable[..., Any], *args: Any) -> Future[Any]:
        self._unsent.append((fn, args))
        return Future()

    def install(self) -> Future[Any]:
        self._unsent.append((None, (new_number(),)))
        return Future()

    async def wait(self, call: Future[Any]) -> None:
        connection = self._worker.connection
        try:
            await connection.send(self._unsent.pop())
            _settle(call, *await connection.receive())
        except Exception as error:
            _fail(call, error)

    def wait_blocking(self, call: Future[Any], seconds: float) -> None:
        connection = self._worker.connection
        try:
            if self._unsent:
                connection.send_blocking(self._unsent.pop())
            with contextlib.suppress(TimeoutError):
                _settle(call, *connection.receive_blocking(seconds))
        except Exception as error:
            _fail(call, error)

    def release(self, *, busy: bool) -> None:
        if busy:
            self._worker.stop(0)
        else:
            self._worker.stop()


def _settle(call: Future[Any], result: Any, failure: Any) -> None:
    if failure is None:
        call.set_result(result)
    else:
        call.set_exception(failure.error)


def _fail(call: Future[Any], error: Exception) -> None:
    call.set_exception(BrokenExecutor(error) if isinstance(error, ConnectionClosed) else error)
