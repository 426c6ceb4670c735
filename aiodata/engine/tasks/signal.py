"""The one way in which tasks and threads wait for each other."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable

import anyio.lowlevel

from aiodata.engine.tasks.backend import TaskWaiter


class _ThreadWaiter:
    __slots__ = ("lock",)

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.lock.acquire()

    def wake(self, later: bool) -> None:
        self.lock.release()


class Signal:
    """Says that something changed. It belongs to no loop, and costs nothing while nobody waits.

    A waiter registers first and checks its condition afterwards, so no change is missed.
    """

    __slots__ = ("waiters",)

    def __init__(self) -> None:
        self.waiters: deque[TaskWaiter | _ThreadWaiter] = deque()

    def notify(self, count: int | None = None, *, later: bool = False) -> None:
        """Wakes `count` waiters, or all of them."""
        waiters = self.waiters
        left = len(waiters) if count is None else count
        while left > 0 and waiters:
            left -= 1
            try:
                waiter = waiters.popleft()
            except IndexError:  # another thread was faster
                return
            waiter.wake(later)

    async def wait(self, condition: Callable[[], object]) -> None:
        while not condition():
            waiter = TaskWaiter()
            self.waiters.append(waiter)
            if condition():
                self._forget(waiter)
                return
            try:
                await waiter.sleep()
            except BaseException:
                self._forget(waiter)
                raise

    async def wait_in_scope(self, condition: Callable[[], object]) -> None:
        """`wait`, for a task of the user's.

        anyio cancels only a wait that is not yet over. Beside inline work each one may be over
        by the time that it looks, and a cancel scope would then never take effect.
        """
        await anyio.lowlevel.checkpoint_if_cancelled()
        await self.wait(condition)

    def wait_blocking(self, condition: Callable[[], object], timeout: float | None = None) -> None:
        deadline = None if timeout is None else time.monotonic() + timeout
        while not condition():
            waiter = _ThreadWaiter()
            self.waiters.append(waiter)
            left = -1.0 if deadline is None else max(0.0, deadline - time.monotonic())
            if condition() or not waiter.lock.acquire(timeout=left):
                self._forget(waiter)
                return

    def _forget(self, waiter: TaskWaiter | _ThreadWaiter) -> None:
        with contextlib.suppress(ValueError, IndexError):
            self.waiters.remove(waiter)
