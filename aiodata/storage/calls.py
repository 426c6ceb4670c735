"""Where the storage layer's work runs.

Requests to a server are asyncio tasks on one loop, which has a daemon thread of its own. So
they go on while the pipeline's loop is busy, share their connections, and serve trio as well.
Calls that block run on daemon threads, so that one that hangs stops neither closing nor exit.
"""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor, Future
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from aiodata.engine.tasks.backend import new_loop
from aiodata.engine.tasks.threads import Job, make_calls, result_of, settled, start_thread

T = TypeVar("T")

LOOP_THREAD = "storage loop"

_loops: dict[int, asyncio.AbstractEventLoop] = {}  # by process: a fork does not copy the thread


class _Mode(threading.local):
    blocking = False


_mode = _Mode()


def run_blocking(call: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine of the storage layer for a caller that cannot await. It needs no loop."""
    before, _mode.blocking = _mode.blocking, True
    try:
        call.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    finally:
        _mode.blocking = before
    call.close()
    raise RuntimeError("run_blocking was given a coroutine that needs an event loop")


def is_blocking() -> bool:
    """Whether the caller runs under `run_blocking`."""
    return _mode.blocking


async def outcome(future: Future[T]) -> T:
    """Waits on any loop, or without one. If this is cancelled, the work goes on."""
    if not _mode.blocking:
        await settled(future)
    return result_of(future)


def storage_loop() -> asyncio.AbstractEventLoop:
    """It starts with the first URL and stays, as do the connections that are pooled on it."""
    if (loop := _loops.get(os.getpid())) is None:
        new = new_loop()
        if (loop := _loops.setdefault(os.getpid(), new)) is new:
            threading.Thread(target=loop.run_forever, name=LOOP_THREAD, daemon=True).start()
        else:
            new.close()  # Another thread was faster.
    return loop


async def on_storage_loop(call: Callable[..., Coroutine[Any, Any, T]], *args: Any) -> T:
    """Awaits `call(*args)` as a task of the storage loop. Cancelling this cancels that."""
    if threading.current_thread().name == LOOP_THREAD:
        return await call(*args)
    future = asyncio.run_coroutine_threadsafe(call(*args), storage_loop())
    try:
        return await outcome(future)
    finally:
        future.cancel()


class DaemonThread(Executor):
    """Makes calls in turn, so that a clean-up comes after a call that was abandoned.

    The standard executors' threads are joined at exit, where a hung call would block for ever.
    """

    def __init__(self, name: str = "storage") -> None:
        self._name = name
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        self.thread: threading.Thread | None = None

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.put((future, partial(fn, *args, **kwargs)))
        self.thread = self.thread or start_thread(self._name, partial(make_calls, self._jobs))
        return future

    async def call(self, fn: Callable[..., T], *args: Any) -> T:
        return fn(*args) if _mode.blocking else await outcome(self.submit(fn, *args))

    def soon(self, fn: Callable[..., object], *args: Any) -> None:
        """Makes the call after those before it, and does not wait for it."""
        if _mode.blocking:
            fn(*args)
        else:
            self.submit(fn, *args)

    def shutdown(self, wait: bool = False, *, cancel_futures: bool = False) -> None:
        """Lets the thread end after the calls that it has. It never waits."""
        if self.thread is not None:
            self._jobs.put(None)
            self._jobs, self.thread = SimpleQueue(), None

    __del__ = shutdown
