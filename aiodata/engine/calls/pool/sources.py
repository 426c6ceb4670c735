"""Workers outside the loop: where a map gets them, and what it needs of one."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from aiodata.engine.tasks.threads import settled

if TYPE_CHECKING:
    from aiodata.workers.shipment import Shipment


class Lease(ABC):
    """A worker that runs one call at a time. A future raises `BrokenExecutor` if it died."""

    @abstractmethod
    def submit(self, fn: Callable[..., Any], *args: Any) -> Future[Any]:
        """The call is sure to make progress only while one of the two waits is at work."""

    @abstractmethod
    def release(self, *, busy: bool) -> None:
        """Gives the worker back. A `busy` one is dead, or its call is to be stopped. May block."""

    def install(self) -> Future[Any]:
        """The call that has a dedicated worker load the stage's functions."""
        raise NotImplementedError

    async def wait(self, call: Future[Any]) -> None:
        await settled(call)

    def wait_blocking(self, call: Future[Any], seconds: float) -> None:
        futures.wait([call], seconds)


class WorkerSource(ABC):
    # A dedicated worker is one process: it keeps the function, and is replaced when it dies.
    dedicated = True
    # Another library does the pickling, so values travel inside a `Payload`.
    needs_payloads = True

    @abstractmethod
    def lease(self, steps: "Shipment | None", workers: int) -> Lease:
        """One of a pipeline's up to `workers` workers. A dedicated one has `steps`. May block."""

    def most_workers(self) -> int | None:
        """How many `AUTOTUNE` uses, if they do not run on this machine's cores. May block."""
        return None


@dataclass(frozen=True)
class ExecutorSource(WorkerSource):
    """A user's executor. It stays the user's: it is never shut down or replaced."""

    dedicated = False

    executor: Executor

    def lease(self, steps: object, workers: int) -> Lease:
        return _ExecutorLease(self.executor)

    def __str__(self) -> str:
        return type(self.executor).__name__


class _ExecutorLease(Lease):
    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._last: Future[Any] | None = None

    def submit(self, fn: Callable[..., Any], *args: Any) -> Future[Any]:
        self._last = self._executor.submit(fn, *args)
        return self._last

    def release(self, *, busy: bool) -> None:
        if self._last is not None:
            self._last.cancel()
