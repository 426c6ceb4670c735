"""The attempts of a call: waiting for their turn, timing them out and trying again."""

import inspect
from collections.abc import Awaitable, Callable, Hashable
from concurrent.futures import Future
from contextvars import copy_context
from functools import partial
from queue import SimpleQueue
from threading import Thread
from time import monotonic
from typing import Any

import anyio

from aiodata.elements.copies import own_copy
from aiodata.elements.keys import as_key
from aiodata.engine.core.stage import Stage
from aiodata.engine.tasks import backend
from aiodata.engine.tasks.backend import shared_clock
from aiodata.engine.tasks.signal import Signal
from aiodata.engine.tasks.threads import Job, join, make_calls, result_of, settled, start_thread
from aiodata.errors import add_note
from aiodata.log import logger
from aiodata.plan.attempts import Claim, applies_to, delays, spend_at_once
from aiodata.plan.functions import is_awaitable
from aiodata.plan.nodes.calls import Call

_MOST_ABANDONED = 256  # against a server that hangs, threads would otherwise pile up for ever


_NO_KEY = object()


class _Hold:
    until = 0.0  # no attempt of any pass of the stage starts before


class Attempts:
    """How one stage makes each of its calls."""

    def __init__(self, stage: Stage, call: Call) -> None:
        self.retry, self.timeout, self.limits = call.retry, call.timeout, call.limits
        self.resting = 0  # calls that wait for an attempt; a checkpoint need not wait for them
        self._label, self._key_of = call.label, call.key_of
        self._meter = stage.meter
        self._run = stage.run
        self._hold: _Hold = stage.run.shared.setdefault((stage.sharing_key, _Hold), _Hold())
        self._clock: Callable[[], float] | None = None
        self.threads = _Threads(self._label)

    def _may_start(self) -> bool:
        """Counts the attempt if so. It spares most calls a claim."""
        if self._hold.until or not self.limits:
            return not self._hold.until
        clock = self._clock
        return clock is not None and not self._run.pauses and spend_at_once(self.limits, clock)

    async def wait_for_turn(self, element: Any, delay: float | None = None) -> None:
        """Returns once `delay` and any hold have passed, and the limits have counted an attempt."""
        if delay is None and not (self.limits or self._hold.until):
            return
        run, claim = self._run, Claim(self.limits, [element])
        clock = self._clock = self._clock or shared_clock()
        self.resting += 1
        run.call_ended.notify()
        try:
            while True:
                if delay is not None:
                    await anyio.sleep(delay)
                if run.pauses:
                    await run.unpaused()
                if (delay := self._hold.until - clock()) > 1e-9:
                    continue
                self._hold.until = 0.0
                if claim.is_kept_elsewhere:
                    await claim.spend_at_home()
                if not (delay := claim.try_to_spend(clock)):
                    return
        finally:
            self.resting -= 1
            claim.withdraw()

    async def within_timeout(self, call: Awaitable[Any]) -> Any:
        if self.timeout is None:
            return await call
        finished, result = await backend.within(self.timeout, call)
        if finished:
            return result
        raise TimeoutError(f"the call took more than its timeout of {self.timeout:g} s")

    def next_delay(self, error: Exception, failures: int) -> float | None:
        """The seconds until a call that has now failed this often is tried again; None if never."""
        retry = self.retry
        if retry is not None and applies_to(retry, error):
            delay, asked = delays(retry, error, failures)
            if asked:
                self._hold.until = max(self._hold.until, shared_clock()() + asked)
            if failures <= retry.retries:
                self._meter.count("retried")
                logger.warning(
                    "stage %r: retry %d of %d in %.2f s after %r",
                    *(self._label, failures, retry.retries, delay, error),
                )
                return delay
        if failures > 1:
            add_note(error, f"gave up after {failures} attempts")
        return None

    def around(self, fn: Callable[[Any], Any], *, on_thread: bool) -> Callable[[Any], Any]:
        threads = self.threads

        async def once(element: Any, key: Hashable) -> Any:
            nonlocal on_thread
            result = await threads.call(fn, element, key) if on_thread else fn(element)
            if not is_awaitable(result):
                return result
            on_thread = False  # it only makes coroutines, which needs no thread
            return await result

        async def call(element: Any) -> Any:
            failures, delay = 0, None
            key = as_key(self._key_of.call(element)) if on_thread and self._key_of else _NO_KEY
            spare = own_copy(element) if self.retry else None  # an attempt may change its input
            while True:
                if on_thread:
                    await threads.wait_for_room()
                if delay is not None or not self._may_start():
                    await self.wait_for_turn(element, delay)
                try:
                    if on_thread or self.timeout is not None:
                        return await self.within_timeout(once(element, key))
                    result = fn(element)
                    return await result if is_awaitable(result) else result
                except Exception as error:
                    failures += 1
                    if (delay := self.next_delay(error, failures)) is None:
                        raise
                element = own_copy(spare)

        return call


class _Threads:
    """A thread for each running attempt. One that ran out of time is left behind."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._abandoned: dict[Future[Any], Hashable] = {}  # with the key of each
        self._ended = Signal()
        self._idle: list[tuple[Thread, SimpleQueue[Job | None]]] = []

    async def wait_for_room(self) -> None:
        if (count := len(self._abandoned)) >= _MOST_ABANDONED:
            logger.warning(
                "stage %r: %d calls still run after their timeout; waiting for one to end",
                *(self._label, count),
            )
            await self._ended.wait(lambda: len(self._abandoned) < _MOST_ABANDONED)

    async def call(self, fn: Callable[[Any], Any], element: Any, key: Hashable) -> Any:
        if key is not _NO_KEY:  # a call that ran out of time must not land after a later one
            await self._ended.wait(lambda: key not in list(self._abandoned.values()))
        if self._idle:
            thread, jobs = self._idle.pop()
        else:
            thread = start_thread("attempt", partial(make_calls, jobs := SimpleQueue()))
        future: Future[Any] = Future()
        jobs.put((future, partial(copy_context().run, fn, element)))
        try:
            await settled(future)
        except BaseException:
            jobs.put(None)
            self._abandoned[future] = key
            future.add_done_callback(self._forget)
            raise
        self._idle.append((thread, jobs))
        error = future.exception()
        if isinstance(error, RuntimeError) and "event loop" in str(error):
            add_note(error, "a plain function runs on a thread here; write it as `async def`")
        return result_of(future)

    async def stop(self) -> None:
        idle, self._idle = self._idle, []
        for _, jobs in idle:
            jobs.put(None)
        for thread, _ in idle:
            await join(thread, busy=False, told_at=monotonic())

    def _forget(self, future: Future[Any]) -> None:
        if future.exception() is None and inspect.iscoroutine(result := future.result()):
            result.close()
        del self._abandoned[future]
        self._ended.notify()
