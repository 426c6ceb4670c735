"""The handles that a consumer holds. Nothing refers back to them, so dropping one closes it."""

import sys
import threading
from time import perf_counter
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

import anyio

from aiodata.runtime.outlet import Outlet
from aiodata.runtime.run import TURN_SECONDS
from aiodata.runtime.stage import LARGEST_CHUNK
from aiodata.runtime.threads import in_thread

if TYPE_CHECKING:
    from aiodata.runtime.statistics import Stats

T_co = TypeVar("T_co", covariant=True)

# For a consumer that has long been this quick, the clock would be a tenth of its work.
_QUICK_SECONDS = 50e-6
_QUICK_STRIDE = 16


class _Handle:
    def __init__(self, outlet: Outlet) -> None:
        self._outlet = outlet
        self._items = outlet.channel.items
        self._room = outlet.channel.room
        self._writers = self._room.waiters
        self._tracked = outlet.tracked
        self._next_turn = self._clocked = 0.0
        self._quick = 0  # how often in a row the clock showed that hardly any time had passed
        self._unclocked = 0

    @property
    def epoch(self) -> int:
        """The epoch of this pass; after a resume, the checkpoint's."""
        return self._outlet.epoch

    def ack(self) -> None:
        """With `open(ack="manual")`: finishes every element received so far."""
        self._outlet.ack()

    def drain(self, timeout: float | None = None) -> None:
        """Stops the sources. Reading goes on through what was already read, then ends normally.

        After `timeout` seconds, calls that still run are cancelled and stay unacknowledged.
        Safe to call from a signal handler or another thread.
        """
        self._outlet.drain(timeout)

    def stats(self) -> "Stats":
        """Where the time has gone so far, stage by stage."""
        return self._outlet.stats()


async def _read(outlet: Outlet, most: int) -> list[Any]:
    """Up to `most` elements; empty at the end. Nothing is awaited once they are popped."""
    channel = outlet.channel
    outlet.before_read()
    outlet.reading_since = started = perf_counter()
    try:
        if channel.items:
            await anyio.lowlevel.checkpoint()
        while not (chunk := outlet.pop(most)):
            if outlet.closed or channel.is_spent():
                if outlet.reach_end():
                    await outlet.host.changed.wait(outlet.is_done)
                outlet.raise_failure()
                break
            await channel.readable.wait_in_scope(outlet.request(most))
        return chunk
    finally:
        outlet.waited += perf_counter() - started
        outlet.reading_since = None


async def _close(outlet: Outlet) -> None:
    outlet.close()
    with anyio.CancelScope(shield=True):
        await outlet.host.changed.wait(outlet.is_done)
        if (thread := outlet.host.thread) is not None:
            await in_thread(thread.join, 0.5)
    outlet.after_close()


class DatasetIterator(_Handle, Generic[T_co]):
    """An open pipeline: an async iterator and an async context manager. See `Dataset.open`."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T_co:
        if self._items and (self._unclocked or self._has_time()):
            self._unclocked -= 1
            element = self._items.popleft()
            if self._writers:
                self._room.notify()
            if self._tracked:
                outlet = self._outlet
                if outlet.acks_on_read:
                    outlet.finish_received()
                outlet.received.append(element)
                element = element.value
            return element  # type: ignore[no-any-return]
        try:
            if perf_counter() < self._next_turn and (chunk := self._outlet.pop_at_hand()):
                self._clocked = perf_counter()
                return chunk[0]  # type: ignore[no-any-return]
            if not (chunk := await _read(self._outlet, 1)):
                raise StopAsyncIteration
        except BaseException:
            del self  # a kept traceback must not keep the pipeline running
            raise
        self._clocked = perf_counter()
        self._next_turn = self._clocked + TURN_SECONDS
        return chunk[0]  # type: ignore[no-any-return]

    def _has_time(self) -> bool:
        """Whether the loop's next turn can wait. If so, allows some reads without the clock."""
        now = perf_counter()
        self._quick = self._quick + 1 if now - self._clocked < _QUICK_SECONDS else 0
        self._clocked = now
        if now < self._next_turn:
            self._unclocked = _QUICK_STRIDE if self._quick > 4 * _QUICK_STRIDE else 1
        return self._unclocked > 0

    async def __aenter__(self) -> Self:
        self._outlet.start()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Ends every stage, and returns when they have cleaned up."""
        self._next_turn = self._unclocked = 0
        await _close(self._outlet)

    async def checkpoint(self, *, allow_pickle: bool = False) -> bytes:
        """What remains after the elements received, for `Dataset.open(resume=...)`."""
        outlet = self._outlet
        request = outlet.request_checkpoint(allow_pickle)
        if request is not None:
            await outlet.host.changed.wait(lambda: request.done() or outlet.is_done())
            if request.done():
                return request.result()
        return await in_thread(outlet.checkpoint_result, request, allow_pickle)

    def __del__(self) -> None:
        self._outlet.close(later=True)


class ChunkIterator(DatasetIterator[T_co]):
    """For the library's own consumers, which read to the end."""

    async def next_chunk(self) -> list[T_co]:
        return await _read(self._outlet, LARGEST_CHUNK)


class SyncDatasetIterator(_Handle, Generic[T_co]):
    """The blocking twin of `DatasetIterator`. The pipeline runs on a thread of its own."""

    _reads_directly = False  # the outlet must see the first read

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T_co:
        if self._items and self._reads_directly and not self._outlet.closed:
            try:
                element = self._items.popleft()
            except IndexError:  # another thread reads too
                pass
            else:
                if self._room.waiters:
                    self._room.notify()
                return element  # type: ignore[no-any-return]
        try:
            if not (chunk := _read_blocking(self._outlet)):
                raise StopIteration
        except BaseException:
            del self
            raise
        self._reads_directly = not self._tracked
        return chunk[0]  # type: ignore[no-any-return]

    def __enter__(self) -> Self:
        self._outlet.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends every stage, and returns when they have cleaned up."""
        _close_blocking(self._outlet, None)
        self._outlet.after_close()

    def checkpoint(self, *, allow_pickle: bool = False) -> bytes:
        """What remains after the elements received, for `Dataset.open_sync(resume=...)`."""
        outlet = self._outlet
        request = outlet.request_checkpoint(allow_pickle)
        if request is not None:
            outlet.host.changed.wait_blocking(lambda: request.done() or outlet.is_done())
        return outlet.checkpoint_result(request, allow_pickle)

    def __del__(self) -> None:
        thread = self._outlet.host.thread
        can_wait = thread is not threading.current_thread() and not sys.is_finalizing()
        _close_blocking(self._outlet, 1.0 if can_wait and thread and thread.is_alive() else 0.0)


def _read_blocking(outlet: Outlet) -> list[Any]:
    channel = outlet.channel
    outlet.before_read()
    outlet.reading_since = started = perf_counter()
    try:
        while not (chunk := outlet.pop(1)):
            if outlet.closed or channel.is_spent():
                if outlet.reach_end():
                    _await_host(outlet, None)
                outlet.raise_failure()
                break
            channel.readable.wait_blocking(outlet.request(1))
        return chunk
    finally:
        outlet.waited += perf_counter() - started
        outlet.reading_since = None


def _close_blocking(outlet: Outlet, timeout: float | None) -> None:
    outlet.close(later=True)
    if timeout != 0:
        _await_host(outlet, timeout)


def _await_host(outlet: Outlet, timeout: float | None) -> None:
    outlet.host.changed.wait_blocking(outlet.is_done, timeout)
    if outlet.is_done() and (thread := outlet.host.thread) is not None:
        thread.join(0.5)
