"""The handles that a consumer holds. Nothing refers back to them, so dropping one closes it."""

import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

import anyio

from aiodata.engine.core.context import TURN_SECONDS
from aiodata.engine.core.stage import LARGEST_CHUNK
from aiodata.engine.running.pipeline import CLOSED_UNREAD, OpenPipeline
from aiodata.engine.tasks.threads import in_thread, result_of, settled, start_call
from aiodata.errors import AiodataError
from aiodata.plan.nodes.operator import is_endless

if TYPE_CHECKING:
    from aiodata.engine.stats.report import Stats

T_co = TypeVar("T_co", covariant=True)

# For a consumer that has long been this quick, the clock would be a tenth of its work.
_QUICK_SECONDS = 50e-6
_QUICK_STRIDE = 16


class _Handle:
    # At exit a finalizer may run after the globals of the modules are gone, `sys` among them.
    _is_exiting = staticmethod(sys.is_finalizing)

    def __init__(self, pipeline: OpenPipeline | Callable[[], OpenPipeline]) -> None:
        self._items: deque[Any] = deque()
        self._next_turn = self._clocked = 0.0
        self._quick = 0  # how often in a row the clock showed that hardly any time had passed
        self._unclocked = 0
        self._opened: OpenPipeline | None = None
        if callable(pipeline):
            self._open = pipeline
        else:
            self._attach(pipeline)

    def _attach(self, pipeline: OpenPipeline) -> OpenPipeline:
        self._room = pipeline.channel.room
        self._writers = self._room.waiters
        self._receive = pipeline.receipts.receive_next if pipeline.receipts.are_kept else None
        self._opened, self._items = pipeline, pipeline.channel.items
        return pipeline

    @property
    def _pipeline(self) -> OpenPipeline:
        return self._opened or self._attach(self._open())

    @property
    def epoch(self) -> int:
        """The epoch of this pass; after a resume, the checkpoint's."""
        return self._pipeline.epoch

    def ack(self) -> None:
        """With `open(ack="manual")`: finishes every element received so far.

        A source whose position is in the checkpoint is told that the last one is committed.
        """
        self._pipeline.ack()

    def drain(self, timeout: float | None = None) -> None:
        """Stops the sources. Reading goes on through what was already read, then ends normally.

        After `timeout` seconds, calls that still run are cancelled and stay unacknowledged.
        Safe to call from a signal handler or another thread.
        """
        self._pipeline.drain(timeout)

    def stats(self) -> "Stats":
        """Where the time has gone so far, stage by stage."""
        return self._pipeline.stats()


async def _read(pipeline: OpenPipeline, most: int) -> list[Any]:
    """Up to `most` elements; empty at the end. Nothing is awaited once they are popped."""
    channel = pipeline.channel
    pipeline.before_read()
    pipeline.reading_since = started = perf_counter()
    try:
        if channel.items:
            await anyio.lowlevel.checkpoint()
        while not (chunk := pipeline.pop(most)):
            if pipeline.closed or channel.is_spent():
                if pipeline.reach_end():
                    await pipeline.host.changed.wait(pipeline.is_done)
                pipeline.raise_failure()
                break
            await channel.readable.wait_in_scope(pipeline.request(most))
        return chunk
    finally:
        pipeline.waited += perf_counter() - started
        pipeline.reading_since = None


def _closed_unread() -> OpenPipeline:
    raise AiodataError(CLOSED_UNREAD)


async def _close(pipeline: OpenPipeline) -> None:
    pipeline.close()
    with anyio.CancelScope(shield=True):
        await pipeline.host.changed.wait(pipeline.is_done)
        if (thread := pipeline.host.thread) is not None:
            await in_thread(thread.join, 0.5)
    pipeline.after_close()


class DatasetIterator(_Handle, Generic[T_co]):
    """An open pipeline: an async iterator and an async context manager. See `Dataset.open`."""

    _reopen: Callable[..., OpenPipeline]
    _restoring: Future[OpenPipeline] | None = None

    async def _restored(self) -> OpenPipeline:
        """A large checkpoint is decoded on a thread, on entering or at the first read."""
        if self._opened is None:
            if self._restoring is None:
                self._restoring = start_call("resume", self._open)
                self._open = partial(result_of, self._restoring)
            await settled(self._restoring)
        return self._pipeline

    async def _restart(self, **settings: Any) -> None:
        """For a writer whose sink has a checkpoint. Nothing has been read yet."""
        earlier = await self._restored()
        pipeline = await in_thread(partial(self._reopen, **settings))
        self._attach(pipeline).take_over_from(earlier)
        await _close(earlier)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T_co:
        if self._items and (self._unclocked > 0 or self._has_time()):
            self._unclocked -= 1
            element = self._items.popleft()
            if self._writers:
                self._room.notify()
            return element if self._receive is None else self._receive(element)  # type: ignore[no-any-return]
        try:
            if not (chunk := await _read(self._opened or await self._restored(), 1)):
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
        pipeline = await self._restored()
        # A writer may still have to give it a position.
        if not (pipeline.receipts.commits or is_endless(pipeline.plan)):
            pipeline.start()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Ends every stage, and returns when they have cleaned up."""
        self._next_turn = self._unclocked = 0
        if self._opened is None:
            self._open = _closed_unread
        else:
            await _close(self._opened)

    async def checkpoint(self, *, allow_pickle: bool = False, wait: bool = True) -> bytes:
        """What remains after the elements received, for `Dataset.open(resume=...)`.

        It waits for the calls that are running. With `wait=False` it saves their inputs instead,
        and a resume makes them again.
        """
        pipeline = await self._restored()
        with pipeline.checkpointing(allow_pickle, wait) as request:
            if request is not None:
                await pipeline.host.changed.wait(lambda: request.done() or pipeline.is_done())
                if request.done():
                    return request.result()
        return await in_thread(pipeline.checkpoint_result, request, allow_pickle)

    def __del__(self) -> None:
        if self._opened is not None and not self._is_exiting():
            self._opened.close(later=True)


class ChunkIterator(DatasetIterator[T_co]):
    """For the library's own consumers, which read to the end."""

    async def next_chunk(self, most: int = LARGEST_CHUNK) -> list[T_co]:
        return await _read(self._pipeline, most)


class SyncDatasetIterator(_Handle, Generic[T_co]):
    """The blocking twin of `DatasetIterator`. The pipeline runs on a thread of its own."""

    _reads_directly = False  # the pipeline must see the first read

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T_co:
        if self._items and self._reads_directly and not self._pipeline.closed:
            try:
                element = self._items.popleft()
            except IndexError:  # another thread reads too
                pass
            else:
                if self._room.waiters:
                    self._room.notify()
                return element  # type: ignore[no-any-return]
        try:
            if not (chunk := _read_blocking(self._pipeline)):
                raise StopIteration
        except BaseException:
            del self
            raise
        self._reads_directly = self._receive is None
        return chunk[0]  # type: ignore[no-any-return]

    def __enter__(self) -> Self:
        self._pipeline.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends every stage, and returns when they have cleaned up."""
        _close_blocking(self._pipeline, None)
        self._pipeline.after_close()

    def checkpoint(self, *, allow_pickle: bool = False, wait: bool = True) -> bytes:
        """As `DatasetIterator.checkpoint`, for `Dataset.open_sync(resume=...)`."""
        pipeline = self._pipeline
        with pipeline.checkpointing(allow_pickle, wait) as request:
            if request is not None:
                pipeline.host.changed.wait_blocking(lambda: request.done() or pipeline.is_done())
        return pipeline.checkpoint_result(request, allow_pickle)

    def __del__(self) -> None:
        if self._is_exiting():
            return
        thread = self._pipeline.host.thread
        can_wait = thread is not threading.current_thread()
        _close_blocking(self._pipeline, 1.0 if can_wait and thread and thread.is_alive() else 0.0)


def _read_blocking(pipeline: OpenPipeline) -> list[Any]:
    channel = pipeline.channel
    with pipeline.turn:
        pipeline.before_read()
    pipeline.reading_since = started = perf_counter()
    try:
        while True:
            with pipeline.turn:
                if chunk := pipeline.pop(1):
                    return chunk
                at_end = pipeline.closed or channel.is_spent()
                is_ending = at_end and pipeline.reach_end()
            if is_ending:
                _await_host(pipeline, None)
            if at_end:
                pipeline.raise_failure()
                return []
            channel.readable.wait_blocking(pipeline.request(1))
    finally:
        pipeline.waited += perf_counter() - started
        pipeline.reading_since = None


def _close_blocking(pipeline: OpenPipeline, timeout: float | None) -> None:
    pipeline.close(later=True)
    if timeout != 0:
        _await_host(pipeline, timeout)


def _await_host(pipeline: OpenPipeline, timeout: float | None) -> None:
    pipeline.host.changed.wait_blocking(pipeline.is_done, timeout)
    if pipeline.is_done() and (thread := pipeline.host.thread) is not None:
        thread.join(0.5)
