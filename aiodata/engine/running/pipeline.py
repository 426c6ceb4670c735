"""The consumer's end of a pipeline: everything that the async and the sync iterator share."""

import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Any, Literal

from aiodata import arguments
from aiodata.engine.acks.tickets import Ticket
from aiodata.engine.core.run import Run
from aiodata.engine.failures import Suspended
from aiodata.engine.running.checkpointer import Checkpointer, CheckpointRequest, refuse_if_draining
from aiodata.engine.running.host import Host
from aiodata.engine.stats.meter import Meter
from aiodata.engine.tasks.atomic import atomic
from aiodata.engine.tasks.threads import result_of
from aiodata.errors import AiodataError, CheckpointError
from aiodata.plan.node import Node, Trait
from aiodata.plan.numbering import last_node
from aiodata.plan.tree import find

if TYPE_CHECKING:
    from aiodata.engine.stats.statistics import Stats

AckMode = Literal["auto", "manual"]

CLOSED_UNREAD = "this iterator was closed before its first read. Read it inside its `with` block"


def _fail_at_max_unacked(run: Run) -> None:
    run.abort(
        AiodataError(
            "this consumer acknowledges only after it has committed, but the source has "
            "reached Options.max_unacked. Raise that, or give the writer roll=Roll(...)"
        )
    )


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
        self.tracked = host.root.tracked
        self.acks_on_read = ack == "auto"
        self.received: list[Ticket] = []  # delivered and not yet finished
        #: Blocking readers take turns, or one could end the run while another has a ticket that
        #: is no longer in the channel, and not yet in `received` or finished.
        self.turn = threading.RLock()
        self.closed = False
        self.waited = 0.0
        self.reading_since: float | None = None  # while a read waits
        self._meter = meter
        self._checkpointer = checkpointer
        self._background = background
        #: Called in a read that would never end, as the source waits for this consumer's ack.
        self.on_stall: Callable[[], None] | None = None
        self._on_complete = on_complete
        self._failure: BaseException | None = None
        self._reported = False
        self._was_read = False
        self.acknowledges = self.tracked and find(host.root.node, Trait.ACKNOWLEDGES) is not None
        self.commits = find(host.root.node, Trait.COMMITS) is not None
        self._checkpointed: Ticket | None = None  # `ack` commits the tickets up to this one
        self._checkpoints = 0  # in progress
        if self.commits:
            self.run.suspends = True
            self.on_stall = self._fail_unless_committing
            self.run.stall_listeners.add(self.channel.readable)
        self._abandoned = False
        self._lends = False
        self.run.drainer = weakref.WeakMethod(self.drain)
        self._started_at: float | None = None
        self._ended_at: float | None = None
        if self.tracked:
            host.before_exit_checks = self._abandon_received

    @property
    def epoch(self) -> int:
        return self._checkpointer.epoch

    @property
    def plan(self) -> Node:
        return last_node(self._checkpointer.nodes)

    def start(self) -> None:
        if self._started_at is None:
            self._started_at = perf_counter()
            self.host.start(background=self._background)

    # Reading.

    def before_read(self) -> None:
        if self.closed and not self._was_read:
            raise AiodataError(CLOSED_UNREAD)
        self._was_read = True
        self.start()
        if self.received and self.acks_on_read and not self.closed:
            self.finish_received()

    def request(self, count: int) -> Callable[[], bool]:
        """Asks for elements, and gives the condition on which to look again."""
        channel = self.channel
        written = channel.written
        channel.request(count)
        # Another reader may take what comes, and this one must then ask anew.
        return lambda: self._is_readable() or channel.written != written

    def _is_readable(self) -> bool:
        if self.on_stall is not None and self.run.source_waits_for(self._unfinished):
            self.on_stall()
        return self.channel.is_ready() or self.closed

    def _unfinished(self) -> list[Ticket]:
        return self.received + self.run.uncommitted

    def _fail_unless_committing(self) -> None:
        if self._checkpointed is None and not self._checkpoints:
            self.run.abort(
                AiodataError(
                    "the source has given Options.max_unacked elements since the last commit. "
                    "Store a checkpoint() and call ack() more often, or use a writer, which does"
                )
            )

    def pop(self, most: int) -> list[Any]:
        if self.closed or self._failure is not None:
            return []
        chunk = self.channel.pop(most)
        if 0 < len(chunk) < most:
            self.channel.misses += 1  # a writer is never starved, yet gains from a larger buffer
        return self._receive(chunk) if self.tracked else chunk

    @atomic
    def _receive(self, chunk: list[Any]) -> list[Any]:
        values = [ticket.value for ticket in chunk]  # first: another reader may finish them
        self.received += chunk
        return values

    def put_back(self, element: Any) -> None:
        """Undoes the read that has just given `element`."""
        self.channel.items.appendleft(self.received.pop() if self.tracked else element)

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
            if (
                self._lends or (self._unfinished() and self.run.trackers)
            ) and not self.run.stopping:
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

    def ack_after_commits(self) -> None:
        """For a writer, whose `ack()` must cover only what it has written."""
        if self.received and self.acknowledges and not self.acks_on_read:
            raise AiodataError(
                "the iterator has given elements that are not acknowledged. Call its ack() before "
                "passing it to a writer"
            )
        self.finish_received()
        self.acks_on_read = False
        if self.tracked:
            self.on_stall = partial(_fail_at_max_unacked, self.run)
            self.run.stall_listeners.add(self.channel.readable)

    @atomic
    def finish_received(self) -> None:
        received, self.received = self.received, []
        for ticket in received:
            ticket.finish()

    def lend(self, elements: list[Any]) -> list[Ticket]:
        """Hands over the tickets of these, the last elements received, if there are tickets.

        The pipeline then stays open after its end, so that they can still be finished.
        """
        if not self.tracked:
            return []
        self._lends = True
        lent = self.received[-len(elements) :]
        del self.received[-len(elements) :]
        return lent

    def affordable(self) -> int:
        """How many of its elements one more buffer may hold."""
        root = self.host.root
        return self.run.budget.elements(root.meter.element_bytes if root else 0)

    def ack(self) -> None:
        if self.run.stopping and self.acknowledges and (self.received or self._abandoned):
            raise AiodataError(
                "ack() came after the iterator was closed or had failed, so the last elements "
                "were not acknowledged"
            ) from self.run.error
        self.finish_received()
        if (last := self._checkpointed) is not None:
            self._checkpointed, tickets = None, self.run.uncommitted
            count = tickets.index(last) + 1
            for ticket in tickets[:count]:
                ticket.finish()
            del tickets[:count]
        if self.host.complete or self._failure is not None:
            self.host.stop()

    def _abandon_received(self) -> None:
        """After the last ack: an Inbox counts these as delivered, and no source hears of them."""
        self._abandoned = bool(self.received)
        self.finish_received()

    def drain(self, timeout: float | None) -> None:
        seconds = arguments.optional_seconds("timeout", timeout, allow_zero=True)
        self.run.draining = True
        self.host.submit(lambda: self.host.drain(seconds))
        for listener in list(self.run.drain_listeners):
            listener(seconds)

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
            arguments.flag("allow_pickle", allow_pickle), arguments.flag("wait", wait)
        )
        self._checkpointer.refuse_if_unresumable()
        refuse_if_draining(self.run)
        if self.host.complete:
            self._checkpointed = self.run.uncommitted[-1] if self.run.uncommitted else None
            yield None
            return
        self.start()
        self._checkpoints += 1
        try:
            yield (future := self.host.submit(lambda: self._checkpointer.take(self.host, request)))
            if future.done() and future.exception() is None and request.covers is not None:
                self._checkpointed = request.covers if request.covers.open else None
        finally:
            self._checkpoints -= 1
            request.withdrawn = True
            self.run.call_ended.notify()

    def checkpoint_result(self, request: Future[bytes] | None, allow_pickle: bool) -> bytes:
        """May block, if the stream has ended."""
        if request is not None and request.done():
            return result_of(request)
        if self.host.complete:
            return self._checkpointer.at_end(allow_pickle)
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
        return collect(self._meter, elapsed, waited, timed=self.run.measuring)
