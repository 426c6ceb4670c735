"""Acknowledging the elements of a pipeline's sources."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import anyio

from aiodata.engine.acks.orders import AckOrder, new_order
from aiodata.engine.acks.tickets import Ticket
from aiodata.engine.failures import blame
from aiodata.engine.tasks.group import HostedTaskGroup, Root
from aiodata.engine.tasks.signal import Signal
from aiodata.errors import AiodataError, add_note
from aiodata.plan.functions import Function, is_awaitable
from aiodata.plan.node import Node, Trait, find, walk

Holdings = Callable[[], Iterable[Ticket]]

_LAST_ACK_SECONDS = 10.0


class Acks:
    """The trackers of one pipeline, and what its stages ask of them all."""

    def __init__(self, run: Root) -> None:
        self.trackers: set[AckTracker] = set()
        self.uncommitted: list[Ticket] = []  # wait for a checkpoint, and its commit
        self.stall_listeners: set[Signal] = set()  # told when a source waits for an ack
        self.is_limited = True
        self._run = run
        self._tasks = HostedTaskGroup(run)
        self._followed: list[Acks] = []  # of the pipelines that `route` feeds this one from

    def start(self, tracker: "AckTracker", afterwards: Callable[[], None] = lambda: None) -> None:
        """Has a task acknowledge its elements, which goes on after the stages have closed."""

        async def acknowledge() -> None:
            try:
                await tracker.keep_acknowledging()
            finally:
                afterwards()

        self.trackers.add(tracker)
        self._tasks.spawn(acknowledge)

    def follow(self, source: "Acks") -> None:
        """Makes this pipeline's stages give way when a source of that one is at `max_unacked`."""
        self._followed.append(source)
        source.stall_listeners |= self.stall_listeners
        self.stall_listeners = source.stall_listeners

    def _all(self) -> list["AckTracker"]:
        return [*self.trackers, *(each for acks in self._followed for each in acks._all())]

    def source_waits_for(self, held: Holdings) -> bool:
        """Whether a source cannot go on until one of these is finished."""
        return any(tracker.waits_for(held) for tracker in self._all())

    def is_blocked_by(self, held: Holdings) -> bool:
        """The same at `max_unacked` alone. A source that asks for a flush can do without."""
        return any(tracker.is_at_limit() and tracker.waits_for(held) for tracker in self._all())

    @contextmanager
    def exceeding_limit(self, held: Holdings) -> Iterator[None]:
        """Meanwhile a source that waits for one of these goes on, one element at a time."""
        trackers = self._all()
        for tracker in trackers:
            tracker.stuck.append(held)
            tracker.freed.notify()
        try:
            yield
        finally:
            for tracker in trackers:
                tracker.stuck.remove(held)

    def lift_limit(self) -> None:
        """For sources that read no more, and must pass on what they have. Any thread may call."""
        self.is_limited = False
        for tracker in list(self.trackers):
            tracker.freed.notify(later=True)

    async def send_last(self) -> None:
        trackers = list(self.trackers)
        for tracker in trackers:
            tracker.end()
        for tracker in trackers:
            with anyio.move_on_after(_LAST_ACK_SECONDS):
                await tracker.freed.wait(lambda: tracker.closed or self._tasks.cancelled)  # noqa: B023
            if not tracker.closed:
                late = f"did not return within {_LAST_ACK_SECONDS:g} s of the end"
                self._run.abort(AiodataError(f"the ack function of {tracker.node.place} {late}"))

    def cancel(self) -> None:
        self._tasks.cancel()


class AckTracker:
    """The elements of one pass over a source that were read and are not yet acknowledged."""

    def __init__(self, node: Node, ack: Function, acks: Acks, order: AckOrder, limit: int) -> None:
        self.node = node
        self.closed = False
        self.acknowledged = 0
        self.wants_flush = False  # the source gives no more until it hears of earlier elements
        self.stuck: list[Holdings] = []  # of stages that need more input to let go of these
        self.changed = Signal()
        self.freed = Signal()
        self._ack = ack.given
        self._acks = acks
        self._limit = limit
        self._stalled = False  # the source waits for room
        self._commits = node.has(Trait.COMMITS)  # if so, a ticket's `source` is a list of elements
        self._tickets = new_order("source" if self._commits else order, self.changed)
        self._pending = 0  # elements, also those that the ack function is not done with
        self._is_sending = False
        self._ending = False
        self._retired = False

    def room(self) -> int:
        return self._limit - self._pending

    async def wait_for_room(self) -> None:
        """Also returns if only another element can get things moving."""
        self._stalled = True
        self._announce_stall()
        try:
            await self.freed.wait(
                lambda: (
                    self.room() > 0
                    or not self._acks.is_limited
                    or any(self.waits_for(holdings) for holdings in self.stuck)
                )
            )
        finally:
            self._stalled = False

    def request_flush(self) -> None:
        self.wants_flush = True
        self._announce_stall()

    def is_at_limit(self) -> bool:
        return self._stalled and self.room() <= 0

    def _announce_stall(self) -> None:
        if self.wants_flush or self.is_at_limit():
            for listener in list(self._acks.stall_listeners):
                listener.notify()

    def add(self, tickets: list[Ticket]) -> None:
        """If this raises, it has cut the list down to the tickets that it took."""
        try:
            self._tickets.add(tickets)
        finally:
            self._pending += (
                sum(len(each.source) for each in tickets) if self._commits else len(tickets)
            )

    def waits_for(self, held: Holdings) -> bool:
        """Whether the source cannot go on until one of these is finished."""
        is_stalled = self.is_at_limit() or (self.wants_flush and self._pending)
        if not is_stalled or self._is_sending or self._tickets.has_finished():
            return False
        oldest = self._tickets.oldest()
        return any(ticket.is_made_from(oldest) for ticket in held())

    def end(self) -> None:
        """No more will be finished."""
        self._ending = True
        self.changed.notify()

    def retire(self) -> None:
        """The source has ended, so the tracker may end as soon as it is empty."""
        self._retired = True
        self.changed.notify()

    def _is_over(self) -> bool:
        return self._ending or (self._retired and not self._pending)

    async def keep_acknowledging(self) -> None:
        try:
            while not self._is_over() or self._tickets.has_finished():
                await self.changed.wait(lambda: self._is_over() or self._tickets.has_finished())
                await self._send(self._take_finished())
                self.freed.notify()
                self._announce_stall()  # past the limit, it now waits for another element
        finally:
            self.closed = True
            self._stalled, self._pending = False, 0
            self._tickets.clear()  # they and their owners refer to each other
            self._acks.trackers.discard(self)
            self.freed.notify()

    def _take_finished(self) -> list[Any]:
        sources = [ticket.source for ticket in self._tickets.take_finished()]
        return list(chain.from_iterable(sources)) if self._commits else sources

    async def _send(self, elements: list[Any]) -> None:
        if not elements:
            return
        count, self._is_sending = len(elements), True
        try:
            if is_awaitable(result := self._ack(elements)):
                await result
        except Exception as error:
            add_note(error, "raised by the source's ack function")
            raise blame(error, self.node)  # noqa: B904
        self._is_sending = False
        self._pending -= count
        self.acknowledged += count


def needs_tracking(plan: Node) -> bool:
    """Whether elements carry tickets. Refuses a plan that would need them and cannot have them."""
    if source := find(plan, Trait.COMMITS):
        for node in walk(plan):
            if reason := node.cannot_resume() or (
                node.has(Trait.UNTRACKABLE) and "it hides its inputs"
            ):
                raise AiodataError(
                    f"{source.place} keeps its position in checkpoints, which cannot cover "
                    f"{node.place}: {reason}"
                )
    trackable = True
    for node in walk(plan):
        if node.has(Trait.UNTRACKABLE) and find(node, Trait.LIVE):
            trackable = False
            if source := find(node, Trait.ACKNOWLEDGES):
                raise AiodataError(
                    f"{node.place} cannot tell which elements its outputs were made from, so "
                    f"{source.place} could not acknowledge them. Use map, flat_map, scan or batch"
                )
    if not trackable and (source := find(plan, Trait.ACKNOWLEDGES)):
        raise AiodataError(f"{source.place} cannot be combined with an Inbox that is not tracked")
    return trackable and find(plan, Trait.LIVE) is not None
