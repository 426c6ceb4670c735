"""Retries and timeouts of one call."""

import inspect
import os
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import anyio

from aiodata.engine.stats.meter import Meter
from aiodata.engine.tasks import backend
from aiodata.engine.tasks.signal import Signal
from aiodata.engine.tasks.threads import result_of, settled, start_call
from aiodata.log import logger
from aiodata.notes import add_note
from aiodata.plan.functions import is_awaitable
from aiodata.plan.retry import Retry

_MOST_ABANDONED = 256  # against a server that hangs, threads would otherwise pile up for ever


@dataclass(frozen=True, eq=False, repr=False)
class Attempts:
    """How one stage makes each of its calls."""

    retry: Retry | None
    timeout: float | None
    label: str
    meter: Meter

    async def within_timeout(self, call: Awaitable[Any]) -> Any:
        if self.timeout is None:
            return await call
        finished, result = await backend.within(self.timeout, call)
        if finished:
            return result
        raise TimeoutError(f"the call took more than its timeout of {self.timeout:g} s")

    async def should_retry(self, error: Exception, failures: int) -> bool:
        """Waits out the backoff, if the call that has now failed this often gets another try."""
        retry = self.retry
        if retry is None or failures > retry.retries or not isinstance(error, retry.on):
            if failures > 1:
                add_note(error, f"gave up after {failures} attempts")
            return False
        longest = min(retry.backoff * 2.0 ** min(failures - 1, 64), retry.max_backoff)
        jitter = int.from_bytes(os.urandom(2)) / 2**16  # leaves the user's generator alone
        wait = longest * (1 + jitter) / 2
        self.meter.count("retried")
        logger.warning(
            "stage %r: retry %d of %d in %.2f s after %r",
            *(self.label, failures, retry.retries, wait, error),
        )
        await anyio.sleep(wait)
        return True

    def around(self, fn: Callable[[Any], Any], *, on_thread: bool) -> Callable[[Any], Any]:
        threads = _Threads(self.label)

        async def once(element: Any) -> Any:
            nonlocal on_thread
            result = await threads.call(fn, element) if on_thread else fn(element)
            if not is_awaitable(result):
                return result
            on_thread = False  # it only makes coroutines, which needs no thread
            return await result

        async def call(element: Any) -> Any:
            failures = 0
            while True:
                if on_thread:
                    await threads.wait_for_room()
                try:
                    return await self.within_timeout(once(element))
                except Exception as error:
                    failures += 1
                    if not await self.should_retry(error, failures):
                        raise

        return call


class _Threads:
    """A thread for each attempt, since one that ran out of time cannot be used again."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._abandoned: set[Future[Any]] = set()
        self._ended = Signal()

    async def wait_for_room(self) -> None:
        if (count := len(self._abandoned)) >= _MOST_ABANDONED:
            logger.warning(
                "stage %r: %d calls still run after their timeout; waiting for one to end",
                *(self._label, count),
            )
            await self._ended.wait(lambda: len(self._abandoned) < _MOST_ABANDONED)

    async def call(self, fn: Callable[[Any], Any], element: Any) -> Any:
        future = start_call("attempt", fn, element)
        try:
            await settled(future)
        except BaseException:
            self._abandoned.add(future)
            future.add_done_callback(self._forget)
            raise
        error = future.exception()
        if isinstance(error, RuntimeError) and "event loop" in str(error):
            add_note(error, "a plain function runs on a thread here; write it as `async def`")
        return result_of(future)

    def _forget(self, future: Future[Any]) -> None:
        if future.exception() is None and inspect.iscoroutine(result := future.result()):
            result.close()
        self._abandoned.discard(future)
        self._ended.notify()
