"""Workers outside the loop: what a lane needs of one."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any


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
