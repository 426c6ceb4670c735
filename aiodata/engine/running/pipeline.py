"""The consumer's end of a pipeline: everything that the async and the sync iterator share."""

import math
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Any

from aiodata import arguments
from aiodata.engine.acks.receipts import AckMode, Receipts
from aiodata.engine.checkpoint.checkpointer import Checkpointer, CheckpointRequest
from aiodata.engine.core.context import Suspended
from aiodata.engine.running.draining import drain
from aiodata.engine.running.host import Host
from aiodata.engine.stats.meter import Meter
from aiodata.engine.tasks.threads import result_of
from aiodata.errors import AiodataError, CheckpointError
from aiodata.plan.node import Node
from aiodata.plan.placing import last_node

if TYPE_CHECKING:
    from aiodata.engine.stats.report import Stats

CLOSED_UNREAD = "this iterator was closed before its first read. Read it inside its `with` block"


def _submit_drain(weak_host: Callable[[], Host | None], timeout: float) -> None:
    if (host := weak_host()) is not None:
        host.submit(lambda: drain(host.root, timeout))


class OpenPipeline:
    def __init__(
        self,
        host: Host,
        meter: Meter,
        checkpointer: Checkpointer,
        *,
        background: bool,
        ack: AckMode,
        on_complete: Callable[[], None],
    ) -> None:
        assert host.root is not None
        self.host = host
        self.run = host.run
        self.channel = host.channel
        self.receipts = receipts = Receipts(
            host.run, host.root.node, ack, tracked=host.root.tracked
        )
        #: Blocking readers take turns, or one could end the run while another has an element that
        #: is no longer in the channel, and not yet received or finished.
        self.turn = threading.RLock()
        self.closed = False
        self.waited = 0.0
        self.reading_since: float | None = None  # while a read waits
        self.meter = meter
        self.checkpointer = checkpointer
        self._background = background
        self._on_complete = on_complete
        self._failure: BaseException | None = None
        self._reported = False
        self.was_read = False
        self.run.suspends = receipts.commits
        self.run.drain_listeners.append(partial(_submit_drain, weakref.ref(host)))
        self._started_at: float | None = None
        self._ended_at: float | None = None
        host.before_exit_checks = receipts.abandon
        self.run.acks.stall_listeners.add(self.channel.readable)

    @property
    def epoch(self) -> int:
        return self.checkpointer.epoch

    @property
    def plan(self) -> Node:
        return last_node(self.checkpointer.nodes)

    def start(self) -> None:
        if self._started_at is None:
            self._started_at = perf_counter()
            self.host.start(background=self._background)

    # Reading.

    def before_read(self) -> None:
        if self.closed and not self.was_read:
            raise AiodataError(CLOSED_UNREAD)
        self.was_read = True
        self.start()
        if not self.closed:
            self.receipts.before_read()

    def request(self, count: int) -> Callable[[], bool]:
        """Asks for elements, and gives the condition on which to look again."""
        channel = self.channel
        written = channel.written
        channel.request(count)
        # Another reader may take what comes, and this one must then ask anew.
        return lambda: self._is_readable() or channel.written != written

    def _is_readable(self) -> bool:
        self.receipts.check_for_stall()
        return self.channel.is_ready() or self.closed

    def pop(self, most: int) -> list[Any]:
        if self.closed or self._failure is not None:
            return []
        chunk = self.channel.pop(most)
        if 0 < len(chunk) < most:
            self.channel.misses += 1  # a writer is never starved, yet gains from a larger buffer
        return self.receipts.receive(chunk)

    def put_back(self, element: Any) -> None:
        """Undoes the read that has just given `element`."""
        self.channel.items.extendleft(self.receipts.take_back([element]))

    def reach_end(self) -> bool:
        """Notes that nothing more will come. True if the host is ending, and worth waiting for."""
        host = self.host
        self._ended_at = self._ended_at or perf_counter()
        if not self.closed and self._failure is None:
            if isinstance(self.channel.error, Suspended) and not self.run.stopping:
                return False  # the stages stay, for a last checkpoint
            self._failure = self.channel.error
            if self._failure is None and self.run.error is None and not host.complete:
                host.complete = True
                if not self.run.draining:
                    self._on_complete()
            if self.receipts.may_ack() and not self.run.stopping:
                return False  # the consumer may still call ack()
        host.stop()
        return True

    def raise_failure(self) -> None:
        """Once a stream has failed, every read raises."""
        if self._failure is None:
            self._failure = self.run.error
        if self._failure is not None:
            self._reported = True
            raise self._failure

    # Acknowledging, draining and closing.

    def affordable(self) -> int:
        """How many of its elements one more buffer may hold."""
        root = self.host.root
        return self.run.budget.elements(root.meter.element_bytes if root else 0)

    def ack(self) -> None:
        self.receipts.ack()
        if self.host.complete or self._failure is not None:
            self.host.stop()

    def drain(self, timeout: float | None) -> None:
        seconds = arguments.optional_seconds("timeout", timeout, allow_zero=True)
        self.run.drain(math.inf if seconds is None else seconds)

    def take_over_from(self, earlier: "OpenPipeline") -> None:
        """For an iterator that opens its plan again, before its first read."""
        self.run.suspends |= earlier.run.suspends
        if earlier.run.draining:
            self.run.drain()

    def close(self, *, later: bool = False) -> None:
        self.closed = True
        self._ended_at = self._ended_at or perf_counter()
        self.host.stop(later=later)
        self.channel.items.clear()
        self.channel.readable.notify(later=later)

    def after_close(self) -> None:
        """Raises a fault of the clean-up, such as a failed last ack, unless a read has."""
        self.channel.items.clear()
        if self.run.error is not None and not self._reported:
            self._reported = True
            raise self.run.error

    def is_done(self) -> bool:
        return self.host.done

    # Checkpoints and statistics.

    @contextmanager
    def checkpointing(self, allow_pickle: bool, wait: bool) -> Iterator[Future[bytes] | None]:
        """Asks for a checkpoint, until the block is left. None if the stream has ended."""
        request = CheckpointRequest(
            arguments.flag("allow_pickle", allow_pickle),
            arguments.flag("wait", wait),
            self.receipts.as_of_now,
        )
        self.checkpointer.refuse_if_impossible(self.run)
        if self.host.complete:
            self.receipts.as_of_now()()
            yield None
            return
        self.start()
        try:
            with self.receipts.checkpointing():
                yield (future := self.host.submit(partial(self._checkpoint, request)))
                if future.done() and future.exception() is None:
                    request.on_delivery()
        finally:
            request.withdrawn = True
            self.run.call_ended.notify()

    async def _checkpoint(self, request: CheckpointRequest) -> bytes:
        host = self.host
        await host.changed.wait(lambda: host.checked)
        assert host.root is not None
        return await self.checkpointer.take(host.root, request)

    def checkpoint_result(self, request: Future[bytes] | None, allow_pickle: bool) -> bytes:
        """May block, if the stream has ended."""
        if request is not None and request.done():
            return result_of(request)
        if self.host.complete:
            return self.checkpointer.at_end(allow_pickle)
        if isinstance(self.run.error, CheckpointError):
            raise self.run.error
        raise CheckpointError(
            "the iterator was closed or has failed, and its state is gone. "
            "Take checkpoints while it is open"
        ) from (self.run.error if self._failure is None else self._failure)

    def stats(self) -> "Stats":
        from aiodata.engine.stats.statistics import collect

        now = self._ended_at or perf_counter()
        waited = self.waited + max(now - (self.reading_since or now), 0.0)
        elapsed = now - (self._started_at or now)
        return collect(self.meter, elapsed, waited, timed=self.run.measuring)
