"""The only code that knows whether asyncio or trio is running."""

import contextvars
import sys
import time
from collections.abc import Awaitable, Callable, Coroutine
from importlib import import_module
from threading import get_ident
from typing import Any

import anyio

GRACE_SECONDS = 2.0  # how long cancelled user code may take to clean up

_detached: set[Any] = set()  # asyncio keeps only weak references to tasks


class TaskWaiter:
    """One wait of the current task, which `wake` ends."""

    __slots__ = ("_call_soon", "_event", "_is_trio", "_thread")

    def __init__(self) -> None:
        self._thread, loop = get_ident(), _asyncio_loop()
        self._is_trio = loop is None
        if self._is_trio:
            trio = sys.modules["trio"]
            self._event = trio.Event()
            self._call_soon = trio.lowlevel.current_trio_token().run_sync_soon
        else:
            self._event, self._call_soon = loop.create_future(), loop.call_soon_threadsafe

    def sleep(self) -> Any:
        return self._event.wait() if self._is_trio else self._event

    def _set(self) -> None:
        if self._is_trio:
            self._event.set()
        elif not self._event.done():
            self._event.set_result(None)

    def wake(self, later: bool) -> None:
        """Safe from any thread. With `later`, also from a finalizer or a signal handler."""
        try:
            if later or get_ident() != self._thread:
                self._call_soon(self._set)
            else:
                self._set()
        except RuntimeError:  # the loop has ended, so nobody waits any more
            pass


def _asyncio_loop() -> Any:
    """The running asyncio loop, or None under trio (also when trio is a guest of asyncio)."""
    if (asyncio := sys.modules.get("asyncio")) is None:
        return None
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        return None
    return None if "trio" in sys.modules and not asyncio.current_task(loop) else loop


def spawn_detached(main: Callable[[], Coroutine[Any, Any, None]]) -> None:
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


def shared_clock() -> Callable[[], float]:
    """The system's clock, or the running loop's if that is a virtual one.

    trio's own clock has a random offset, and uvloop's stands still during a turn of the loop.
    """
    if (loop := _asyncio_loop()) is None:
        clock = sys.modules["trio"].lowlevel.current_clock()
        is_real = type(clock).__module__.startswith("trio.") and not hasattr(clock, "jump")
    else:
        owner = next(cls for cls in type(loop).__mro__ if "time" in vars(cls))
        is_real = owner.__module__.startswith(("asyncio.", "uvloop.")) and "time" not in vars(loop)
    return time.monotonic if is_real else anyio.current_time


def wall_clock() -> Callable[[], float]:
    """`shared_clock`, set to the wall clock once, so that a checkpoint's times hold."""
    clock = shared_clock()
    offset = time.time() - clock()
    return lambda: clock() + offset
