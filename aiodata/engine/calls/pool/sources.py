"""Workers outside the loop: where a map or `distribute` gets them, and how it talks to one."""

from collections.abc import Callable, Iterable
from concurrent import futures
from dataclasses import dataclass
from typing import Any, Protocol

import anyio

from aiodata.engine.tasks.threads import in_thread, start_call


class Link(Protocol):
    """The line to a worker that serves one stage: a process on this machine, or a Ray actor."""

    def start(self) -> None:
        """May block."""

    async def send(self, message: Any) -> None:
        """It is dropped if the worker has gone."""

    def post(self, message: Any) -> None:
        """The same for a short message, without waiting."""

    async def receive(self) -> Any:
        """Raises `BrokenExecutor` if the worker is lost."""

    def receive_blocking(self, timeout: float) -> Any:
        """For the reply to a call, also after a wait for it was cancelled."""

    def stop(self, patience: float = ...) -> None:
        """Gives the worker so long to clean up. May block, and may be called at any time."""


class WorkerSource:
    def most_workers(self) -> int | None:
        """How many `AUTOTUNE` uses, if they do not run on this machine's cores. May block."""
        return None


@dataclass(frozen=True)
class ExecutorSource(WorkerSource):
    """A user's executor. It stays the user's: it is never shut down or replaced."""

    executor: futures.Executor

    def __str__(self) -> str:
        return type(self.executor).__name__


async def opened(payload: Any) -> Any:
    """The value of a `Payload`, or of a `Pickled`."""
    return await in_thread(payload.open) if payload.is_long else payload.open()


async def release_all(releases: Iterable[Callable[[], object]], patience: float) -> None:
    """Calls each on a thread of its own, which goes on if it takes too long."""
    if calls := [start_call("release", release) for release in releases]:
        with anyio.CancelScope(shield=True):
            await in_thread(futures.wait, calls, patience)
