"""A stage's task group."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Protocol

import anyio

from aiodata.engine.tasks.backend import interrupter
from aiodata.engine.tasks.signal import Signal
from aiodata.errors import AiodataError

if TYPE_CHECKING:
    from anyio.abc import TaskGroup

Job = Callable[[], Awaitable[object]]

#: Whether this code runs for a stage, where a call that blocks would hold up the pipeline.
in_pipeline = ContextVar("in_pipeline", default=False)


class Root(Protocol):
    """The pipeline's root task group, and where a fault of any task goes."""

    group: "TaskGroup"

    def abort(self, error: BaseException) -> None: ...


class HostedTaskGroup:
    """A task group that lives in a plain coroutine under the host, so nobody yields inside it."""

    def __init__(self, run: Root, owner: str = "the pipeline") -> None:
        self._owner = owner
        self.cancelled = False
        self._run = run
        self._group: TaskGroup | None = None
        self._waiting: list[Job] = []
        self._interrupts: set[Callable[[], None]] = set()
        self._open = False
        self._changed = Signal()

    def spawn(self, job: Job) -> None:
        if self.cancelled:
            return
        if self._group is not None:
            self._group.start_soon(self._member, job)
            return
        self._waiting.append(job)
        if not self._open:
            self._open = True
            self._run.group.start_soon(self._keep)

    def cancel(self) -> None:
        if not self.cancelled:
            self.cancelled = True
            self._waiting.clear()
            for interrupt in list(self._interrupts):
                interrupt()
            self._changed.notify()

    async def stop(self) -> None:
        self.cancel()
        await self._changed.wait(lambda: not self._open)

    async def _keep(self) -> None:
        try:
            async with anyio.create_task_group() as self._group:
                while self._waiting:
                    self._group.start_soon(self._member, self._waiting.pop(0))
                try:
                    await self._changed.wait(lambda: self.cancelled)
                finally:
                    self.cancel()
        finally:
            self._open = False
            self._group = None
            self._changed.notify()

    async def _member(self, job: Job) -> None:
        if self.cancelled:
            return
        in_pipeline.set(True)
        with anyio.CancelScope(shield=True) as scope:
            interrupt = interrupter(scope)
            self._interrupts.add(interrupt)
            try:
                await job()
            except anyio.get_cancelled_exc_class() as cancellation:
                if scope.cancel_called:
                    raise
                if not self.cancelled:
                    error = AiodataError(
                        f"a task of {self._owner} was cancelled from outside it. A timeout around "
                        "a generator's `yield` does that: it also runs while that is paused"
                    )
                    error.__cause__ = cancellation
                    self._run.abort(error)
            except BaseException as error:
                self._run.abort(error)
            finally:
                self._interrupts.discard(interrupt)
