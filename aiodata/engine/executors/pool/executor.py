"""A user's `concurrent.futures` executor as the workers of a map."""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from typing import Any

from aiodata.engine.executors.workers import Lease, WorkerSource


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
