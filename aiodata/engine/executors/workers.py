"""Workers outside the loop: what a lane needs of one, and a user's executor as one."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any

from aiodata.engine.executors.payload import Payload


class Worker(ABC):
    """Runs one call at a time. A call's future raises `BrokenExecutor` if the worker died."""

    @abstractmethod
    def submit(self, fn: Callable[..., Any], *args: Any) -> Future[Any]: ...

    @abstractmethod
    def release(self, *, busy: bool) -> None:
        """Gives the worker back. A `busy` one is dead, or its call is to be stopped. May block."""


class WorkerSource(ABC):
    # A dedicated worker is one process: it keeps the function, and is replaced when it dies.
    dedicated = True

    @abstractmethod
    def lease(self, workers: int) -> Worker:
        """A worker for one lane, of a pipeline that has up to `workers` of them. May block."""

    def most_workers(self) -> int | None:
        """How many `AUTOTUNE` uses, if they do not run on this machine's cores. May block."""
        return None

    def payload(self, steps: Any) -> Payload:
        """The stage's functions, ready to go to a worker."""
        return Payload(steps)


class ExecutorSource(WorkerSource):
    """A user's executor. It stays the user's: it is never shut down or replaced."""

    dedicated = False

    def __init__(self, executor: Executor) -> None:
        self.executor = executor

    def lease(self, workers: int) -> Worker:
        return _ExecutorWorker(self.executor)

    def payload(self, steps: Any) -> Payload:
        from aiodata.engine.executors.initialized import with_initialized_globals

        return with_initialized_globals(steps, self.executor)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ExecutorSource) and other.executor is self.executor

    def __hash__(self) -> int:
        return id(self.executor)

    def __str__(self) -> str:
        return type(self.executor).__name__


class _ExecutorWorker(Worker):
    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._last: Future[Any] | None = None

    def submit(self, fn: Callable[..., Any], *args: Any) -> Future[Any]:
        self._last = self._executor.submit(fn, *args)
        return self._last

    def release(self, *, busy: bool) -> None:
        if self._last is not None:
            self._last.cancel()
