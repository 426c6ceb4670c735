"""The only code that knows whether asyncio or trio is running."""

import contextvars
import sys
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator
from importlib import import_module
from threading import get_ident
from typing import Any, Protocol

import anyio

GRACE_SECONDS = 2.0  # how long cancelled user code may take to clean up

Main = Callable[[], Coroutine[Any, Any, None]]

_detached: set[Any] = set()  # asyncio keeps only weak references to tasks


class Waiter(Protocol):
    def wake(self, later: bool) -> None:
        """Safe from any thread. With `later`, also from a finalizer or a signal handler."""

    def run_now(self) -> bool:
        """Runs the waiting task up to its next wait, without a turn of the loop, if it can.

        False if the task was only woken, or if the caller must wait too, to be cancelled.
        """
        self.wake(False)
        return False


class TaskWaiter(Waiter, Protocol):
    def sleep(self) -> Awaitable[Any]: ...

    def sleep_again(self) -> Awaitable[Any]:
        """For a task that waits for every element, and so keeps its waiter."""


@types.coroutine
def _suspended_on(future: Any) -> Generator[Any, None, None]:
    """Like `await future`, but the task may be resumed while the future stays pending."""
    future._asyncio_future_blocking = True
    yield future


class _AsyncioWaiter:
    __slots__ = ("_done", "_future", "_loop", "_thread")

    def __init__(self, loop: Any) -> None:
        self._loop = loop
        self._future = loop.create_future()
        self._done: Any = None  # a finished future, once the waiter is used again and again
        self._thread = get_ident()

    def sleep(self) -> Any:
        return self._future

    def sleep_again(self) -> Any:
        if self._done is None:
            self._done = self._loop.create_future()
            self._done.set_result(None)
        if self._future.done():
            self._future = self._loop.create_future()
        return _suspended_on(self._future)

    def run_now(self) -> bool:
        # This takes the task's own next step, as the loop would have, so `current_task`, context
        # variables, timeouts and cancel scopes are all the task's. Eager tasks start the same way.
        future, loop, asyncio = self._future, self._loop, sys.modules["asyncio"]
        callbacks = future._callbacks
        if not callbacks or get_ident() != self._thread or not (me := asyncio.current_task(loop)):
            self.wake(False)
            return False
        step, context = callbacks[0]
        future.remove_done_callback(step)
        if (done := self._done) is None:
            (done := future).set_result(None)
        cancellations: int = me.cancelling()
        asyncio._leave_task(loop, me)
        try:
            context.run(step, done)
        finally:
            asyncio._enter_task(loop, me)
        return cancellations == me.cancelling()  # type: ignore[no-any-return]

    def _set(self) -> None:
        if not self._future.done():
            self._future.set_result(None)

    def wake(self, later: bool) -> None:
        try:
            if later or get_ident() != self._thread:
                self._loop.call_soon_threadsafe(self._set)
            else:
                self._set()
        except RuntimeError:  # the loop is closed, so nobody waits any more
            pass


class _TrioWaiter(Waiter):
    __slots__ = ("_event", "_thread", "_token")

    def __init__(self, trio: Any) -> None:
        self._event = trio.Event()
        self._token = trio.lowlevel.current_trio_token()
        self._thread = get_ident()

    def sleep(self) -> Any:
        return self._event.wait()

    def sleep_again(self) -> Any:
        self._event = type(self._event)()
        return self._event.wait()

    def wake(self, later: bool) -> None:
        try:
            if later or get_ident() != self._thread:
                self._token.run_sync_soon(self._event.set)
            else:
                self._event.set()
        except RuntimeError:  # the run has finished
            pass


def _asyncio_loop() -> Any:
    """The running asyncio loop, or None under trio (also when trio is a guest of asyncio)."""
    asyncio = sys.modules.get("asyncio")
    loop = asyncio._get_running_loop() if asyncio else None
    if loop is not None and "trio" in sys.modules and asyncio and not asyncio.current_task(loop):
        return None
    return loop


def task_waiter() -> TaskWaiter:
    loop = _asyncio_loop()
    return _TrioWaiter(sys.modules["trio"]) if loop is None else _AsyncioWaiter(loop)


def spawn_detached(main: Main) -> None:
    """Starts a task on the running loop that belongs to no caller's task group."""
    if (loop := _asyncio_loop()) is None:
        spawn = sys.modules["trio"].lowlevel.spawn_system_task
        spawn(main, name="aiodata host", context=contextvars.copy_context())
    else:
        task = loop.create_task(main(), name="aiodata host")
        _detached.add(task)
        task.add_done_callback(_detached.discard)


def new_loop() -> Any:
    """An asyncio loop: uvloop's, where that exists."""
    return import_module("asyncio" if sys.platform == "win32" else "uvloop").new_event_loop()


def run_on_new_loop(main: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
    import asyncio

    async def named() -> Any:
        import sniffio

        sniffio.current_async_library_cvar.set("asyncio")  # the copied context may say "trio"
        return await main()

    with asyncio.Runner(loop_factory=new_loop) as runner:
        return runner.run(named())


def interrupter(scope: "anyio.CancelScope") -> Callable[[], None]:
    """A function that stops the current task, which runs inside the shielded `scope`.

    A cancelled scope cancels every await, also those in a user's `finally`. So on asyncio the
    task is cancelled once, natively, and the scope only after a grace period.
    """
    if _asyncio_loop() is None:
        return scope.cancel
    task = sys.modules["asyncio"].current_task()

    def interrupt() -> None:
        if not task.cancelling():
            task.cancel()
        scope.deadline = anyio.current_time() + GRACE_SECONDS

    return interrupt


def is_stray_cancellation(error: BaseException) -> bool:
    """Whether this is asyncio's CancelledError in a task that nobody has cancelled."""
    if _asyncio_loop() is None:
        return False
    asyncio = sys.modules["asyncio"]
    return isinstance(error, asyncio.CancelledError) and not asyncio.current_task().cancelling()


async def within(seconds: float, call: Awaitable[Any]) -> tuple[bool, Any]:
    """(True, the result), or (False, None) after `seconds`. On asyncio, cancels only once."""
    if _asyncio_loop() is None:
        with anyio.move_on_after(seconds):
            return True, await call
        return False, None
    with anyio.move_on_after(seconds + GRACE_SECONDS):
        try:
            async with sys.modules["asyncio"].timeout(seconds) as timeout:
                return True, await call
        except TimeoutError:
            if not timeout.expired():
                raise
    return False, None
