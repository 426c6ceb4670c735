"""The task that owns an open pipeline, apart from its consumer."""

import atexit
import os
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any

import anyio

from aiodata.engine.core.buffered import BufferedStage
from aiodata.engine.core.context import Run
from aiodata.engine.tasks import backend
from aiodata.engine.tasks.group import HostedTaskGroup, Job
from aiodata.engine.tasks.signal import Signal
from aiodata.engine.tasks.threads import start_call, start_thread
from aiodata.errors import AiodataError

_in_background: set["Host"] = set()


class Host:
    """Starts the stages, does what the iterator asks of them, and cleans up after them."""

    def __init__(self, run: Run, root: BufferedStage, first_check: Callable[[], None] | None):
        self.run = run
        self.root: BufferedStage | None = root
        self.channel = root.channel
        self.started = False
        self.checked = first_check is None  # no element is delivered before this is true
        self.done = False
        self.complete = False  # the consumer has received the whole stream
        self.thread: threading.Thread | None = None
        self.changed = Signal()
        self.before_exit_checks: Callable[[], None] | None = None
        self._first_check = first_check
        self._requests: deque[Job] = deque()
        self._errands = HostedTaskGroup(run)

    def start(self, *, background: bool) -> None:
        if self.started:
            return
        self.started = True
        if background:
            _in_background.add(self)
            self.thread = start_thread("pipeline", self._serve_in_background)
        else:
            backend.spawn_detached(self._serve)

    def stop(self, *, later: bool = False) -> None:
        self.run.stop(later=later)
        if not self.started:
            self.started = True
            self._let_go()

    def submit(self, errand: Callable[[], Awaitable[Any]]) -> Future[Any]:
        """Runs `errand` on the pipeline's loop. Safe from any thread, and in a signal handler."""
        future: Future[Any] = Future()

        async def job() -> None:
            try:
                future.set_result(await errand())
            except Exception as error:
                future.set_exception(error)
            self.changed.notify()

        self._requests.append(job)
        self.run.changed.notify(later=True)
        return future

    def _serve_in_background(self) -> None:
        try:
            backend.run_on_new_loop(self._serve)
        except BaseException as error:
            self.run.abort(error)
            self._let_go()
        finally:
            _in_background.discard(self)

    async def _begin(self, root: BufferedStage) -> None:
        """Requests are served while the check runs, since storage may keep it waiting for long."""
        run = self.run
        if self._first_check is not None and not run.stopping:
            check = start_call("check", self._first_check)
            check.add_done_callback(lambda _: run.changed.notify())
            await self._serve_requests(until=check.done)
            if run.stopping:
                return
            if (error := check.exception()) is not None:
                run.abort(error)
                return
            self.checked = True
            self.changed.notify()
        if not run.stopping:
            root.begin()

    async def _serve_requests(self, until: Callable[[], bool]) -> None:
        run = self.run
        while not (run.stopping or until()):
            while self._requests:
                self._errands.spawn(self._requests.popleft())
            await run.changed.wait(lambda: run.stopping or self._requests or until())

    async def _serve(self) -> None:
        run, root = self.run, self.root
        assert root is not None
        try:
            async with anyio.create_task_group() as run.group:
                try:
                    await self._begin(root)
                    await self._serve_requests(until=lambda: run.stopping)
                except BaseException:
                    run.abort(AiodataError("the pipeline's event loop was shut down"))
                    raise
                finally:
                    with anyio.CancelScope(shield=True):
                        await self._shut_down(root)
        except Exception as error:
            run.abort(error)
        finally:
            self._let_go()

    async def _shut_down(self, root: BufferedStage) -> None:
        run = self.run
        self._errands.cancel()
        try:
            await root.close()
            await self._errands.stop()
            await run.acks.send_last()
        finally:
            run.acks.cancel()

    def _let_go(self) -> None:
        run = self.run
        try:
            if self.before_exit_checks is not None:
                self.before_exit_checks()
            while run.exit_checks:
                run.exit_checks.popitem()[1]()
        except Exception as error:  # a warning that was made an error
            run.abort(error)
        for stage in list(self.root.tree()) if self.root else ():
            stage.inputs = []  # so that a kept exception does not keep every buffer alive
        self.root = self.before_exit_checks = None
        run.budget.buffers.clear()
        self._requests.clear()
        self.channel.close(run.error)
        self.done = True
        self.changed.notify()


def _disown_after_fork() -> None:
    """The child has no copy of a host's thread. Nothing is cleaned up: it is all the parent's."""
    while _in_background:
        host = _in_background.pop()
        channel = host.channel
        for signal in (host.run.changed, host.changed, channel.readable, channel.room):
            signal.waiters.clear()
        channel.items.clear()
        channel.error = AiodataError(
            "this iterator was opened before fork(). Open the dataset in the child process"
        )
        channel.closed = host.done = True
        host.thread = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_after_fork)


@atexit.register
def _stop_background_hosts() -> None:
    hosts = [host for host in list(_in_background) if host.thread and host.thread.is_alive()]
    for host in hosts:
        host.stop(later=True)
    deadline = time.monotonic() + 1.0
    for host in hosts:
        host.changed.wait_blocking(lambda: host.done, deadline - time.monotonic())  # noqa: B023
