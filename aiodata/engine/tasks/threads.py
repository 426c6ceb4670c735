"""Blocking work on daemon threads, so that a call that hangs never blocks closing or exit."""

import contextvars
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from queue import SimpleQueue
from time import monotonic
from typing import Any, ParamSpec, TypeVar

from aiodata.engine.tasks.backend import GRACE_SECONDS
from aiodata.engine.tasks.channel import Channel
from aiodata.engine.tasks.signal import Signal

P = ParamSpec("P")
T = TypeVar("T")

_BUSY_PATIENCE_SECONDS = 0.1  # a thread that is inside the user's code for longer is left behind


def close(iterator: object) -> None:
    if callable(close_it := getattr(iterator, "close", None)):
        close_it()


async def aclose(iterator: object) -> None:
    try:
        if callable(close_it := getattr(iterator, "aclose", None)):
            await close_it()
    except BaseExceptionGroup as group:  # a task group in the generator wraps the GeneratorExit
        if (others := group.split(GeneratorExit)[1]) is not None:
            raise others from None


def start_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    run = contextvars.copy_context().run
    thread = threading.Thread(target=run, args=(target,), name=f"aiodata {name}", daemon=True)
    thread.start()
    return thread


async def settled(future: Future[Any]) -> None:
    """Waits until the future is done. Cancelling leaves the future as it is."""
    done = Signal()
    future.add_done_callback(lambda _: done.notify())
    await done.wait(future.done)


def result_of(future: Future[T]) -> T:
    """`Future.result` overlooks an exception that is falsy, such as an empty list of faults."""
    if (error := future.exception()) is not None:
        raise error
    return future.result()


def _settle(future: Future[T], call: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)


def start_call(name: str, fn: Callable[..., T], *args: Any) -> Future[T]:
    future: Future[T] = Future()
    start_thread(name, lambda: _settle(future, lambda: fn(*args)))
    return future


Job = tuple[Future[Any], Callable[[], Any]]


def make_calls(jobs: SimpleQueue[Job | None]) -> None:
    """For a thread that makes calls in turn, until it gets None."""
    while job := jobs.get():
        _settle(*job)
        del job


async def in_thread(fn: Callable[..., T], *args: Any) -> T:
    """Calls `fn` on a thread. If this is cancelled, the call goes on unobserved."""
    future = start_call("call", fn, *args)
    await settled(future)
    return result_of(future)


async def join(thread: threading.Thread, *, busy: bool, told_at: float) -> None:
    """Waits for a thread that was told to end: briefly, if it is `busy` with the user's code."""
    patience = told_at + (_BUSY_PATIENCE_SECONDS if busy else GRACE_SECONDS) - monotonic()
    if patience > 0:
        thread.join(0.0005)
        if thread.is_alive():
            await in_thread(thread.join, patience)


class ThreadReader:
    """Runs a blocking iterator on one thread of its own, into a channel."""

    def __init__(
        self,
        make: Callable[[], Iterator[Any]],
        channel: Channel,
        has_room: Callable[[], bool],
        deliver: Callable[[Any], None],
    ) -> None:
        self._channel, self._has_room = channel, has_room
        self._stopping = self._busy = False
        self._told_at = 0.0
        self._thread = start_thread("reader", lambda: self._read(make, deliver))

    def _read(self, make: Callable[[], Iterator[Any]], deliver: Callable[[Any], None]) -> None:
        has_room = self._has_room
        try:
            self._busy = True
            iterator = make()
            try:
                while True:
                    if not has_room():
                        self._busy = False
                        self._channel.room.wait_blocking(lambda: self._stopping or has_room())
                    if self._stopping:
                        break
                    self._busy = True
                    try:
                        element = next(iterator)
                    except StopIteration:
                        break
                    deliver(element)
                    del element  # so that the next one can be made in its memory
            finally:
                self._busy = False
                close(iterator)
        except BaseException as error:
            self._channel.close(error)
        else:
            self._channel.close()

    def cancel(self) -> None:
        self._stopping, self._told_at = True, self._told_at or monotonic()
        self._channel.room.notify()

    async def stop(self) -> None:
        self.cancel()
        await join(self._thread, busy=self._busy, told_at=self._told_at)


# Steps that the GIL keeps whole, such as `count -= 1`, are kept whole without it too.

_lock = threading.RLock()  # one for all, since a lock for each element would cost more


def _renew_after_fork() -> None:
    global _lock
    _lock = threading.RLock()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_renew_after_fork)


def atomic(fn: Callable[P, T]) -> Callable[P, T]:
    """On free-threaded Python, one thread at a time runs these functions. They must not wait.

    With the GIL this is `fn` itself, which other threads can interrupt only at a call or a loop.
    """
    if "free-threading" not in sys.version:
        return fn

    @functools.wraps(fn)
    def locked(*args: P.args, **kwargs: P.kwargs) -> T:
        with _lock:
            return fn(*args, **kwargs)

    return locked
