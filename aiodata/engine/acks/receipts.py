"""The consumer's side of acknowledgement: what it has received, and when that is finished."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, Protocol

from aiodata.engine.acks.tickets import Ticket
from aiodata.engine.acks.tracker import Acks
from aiodata.engine.tasks.threads import atomic
from aiodata.errors import AiodataError
from aiodata.plan.node import Node, Trait, find

AckMode = Literal["auto", "manual"]


class Pipeline(Protocol):
    """What the consumer shares with the stages."""

    acks: Acks
    stopping: bool
    error: BaseException | None

    def abort(self, error: BaseException) -> None: ...


class Receipts:
    """Where no source waits for its elements, those pass through it as they are."""

    def __init__(self, run: Pipeline, plan: Node, mode: AckMode, *, tracked: bool) -> None:
        self.are_kept = tracked
        self.acknowledges = find(plan, Trait.ACKNOWLEDGES) is not None
        self.commits = find(plan, Trait.COMMITS) is not None
        #: Called in a read that would never end, as the source waits for this consumer's ack.
        self.on_stall: Callable[[], None] | None = None
        self._run, self._acks = run, run.acks
        self._received: list[Ticket] = []  # delivered and not yet finished
        self._finishes_on_read = mode == "auto"
        self._lends = False  # tickets have been handed on, to be finished elsewhere
        self._checkpoints = 0  # in progress
        self._checkpointed: Ticket | None = None  # `ack` commits the tickets up to this one
        self._abandoned = False

    def before_read(self) -> None:
        if self._received and self._finishes_on_read:
            self.finish()

    def receive(self, chunk: list[Any]) -> list[Any]:
        """The elements for the consumer."""
        return self._keep(chunk) if self.are_kept else chunk

    @atomic
    def _keep(self, tickets: list[Ticket]) -> list[Any]:
        values = [ticket.value for ticket in tickets]  # first: another reader may finish them
        self._received += tickets
        return values

    def receive_next(self, ticket: Ticket) -> Any:
        """`before_read` and `receive` for one element, on the consumer's loop."""
        if self._received and self._finishes_on_read:
            self._received.pop().finish()  # each read leaves only one
        self._received.append(ticket)
        return ticket.value

    def take_back(self, chunk: list[Any], *, lends: bool = False) -> list[Any]:
        """Undoes the last `receive`, which gave `chunk`. With `lends`, others will finish them."""
        if not self.are_kept:
            return chunk
        self._lends |= lends
        tickets = self._received[-len(chunk) :]
        del self._received[-len(chunk) :]
        return tickets

    @atomic
    def finish(self) -> None:
        received, self._received = self._received, []
        for ticket in received:
            ticket.finish()

    def _unfinished(self) -> list[Ticket]:
        return self._received + self._acks.uncommitted

    def may_ack(self) -> bool:
        """Whether a source may still hear of something, after the end of the stream."""
        return bool(self._lends or (self._unfinished() and self._acks.trackers))

    @contextmanager
    def checkpointing(self) -> Iterator[None]:
        self._checkpoints += 1
        try:
            yield
        finally:
            self._checkpoints -= 1

    def as_of_now(self) -> Callable[[], None]:
        """What to call once the consumer has a checkpoint of this moment, which `ack` commits."""
        last = next(reversed(self._acks.uncommitted), None)

        def checkpointed() -> None:
            if last is not None and last.open:
                self._checkpointed = last

        return checkpointed

    def ack(self) -> None:
        run, uncommitted = self._run, self._acks.uncommitted
        if run.stopping and self.acknowledges and (self._received or self._abandoned):
            raise AiodataError(
                "ack() came after the iterator was closed or had failed, so the last elements "
                "were not acknowledged"
            ) from run.error
        self.finish()
        if (last := self._checkpointed) is not None:
            self._checkpointed, count = None, uncommitted.index(last) + 1
            for ticket in uncommitted[:count]:
                ticket.finish()
            del uncommitted[:count]

    def wait_for_commits(self) -> None:
        """For a writer, whose `ack()` must cover only what it has written."""
        if self._received and self.acknowledges and not self._finishes_on_read:
            raise AiodataError(
                "the iterator has given elements that are not acknowledged. Call its ack() before "
                "passing it to a writer"
            )
        self.finish()
        self._finishes_on_read = False
        self.on_stall = self._fail

    def check_for_stall(self) -> None:
        will_commit = self._checkpointed is not None or self._checkpoints
        on_stall = self.on_stall or (self._fail if self.commits and not will_commit else None)
        if on_stall is not None and self._acks.source_waits_for(self._unfinished):
            on_stall()

    def is_at_limit(self) -> bool:
        return self._acks.is_blocked_by(self._unfinished)

    def _fail(self) -> None:
        if not self.is_at_limit():
            return
        self._run.abort(
            AiodataError(
                "the source has given Options.max_unacked elements since the last commit. Raise "
                "that, give a writer roll=Roll(...), or store a checkpoint() and call ack()"
            )
        )

    def abandon(self) -> None:
        """After the last ack: an Inbox counts these as delivered, and no source hears of them."""
        self._abandoned = bool(self._received)
        self.finish()
