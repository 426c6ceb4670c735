"""The consumer's side of acknowledgement: what it has received, and when that is finished."""

from collections.abc import Callable
from typing import Any, Literal, Protocol

from aiodata.engine.acks.tickets import Ticket
from aiodata.engine.acks.tracker import AckTracker, Holdings
from aiodata.engine.tasks.threads import atomic
from aiodata.errors import AiodataError
from aiodata.plan.node import Node, Trait
from aiodata.plan.tree import find

AckMode = Literal["auto", "manual"]


class Pipeline(Protocol):
    """What the consumer shares with the stages."""

    stopping: bool
    error: BaseException | None
    uncommitted: list[Ticket]

    def source_waits_for(self, held: Holdings) -> bool: ...

    def all_trackers(self) -> list[AckTracker]: ...

    def abort(self, error: BaseException) -> None: ...


class Receipts:
    def __init__(self, run: Pipeline, plan: Node, mode: AckMode) -> None:
        self.received: list[Ticket] = []  # delivered and not yet finished
        self.finishes_on_read = mode == "auto"
        self.acknowledges = find(plan, Trait.ACKNOWLEDGES) is not None
        self.commits = find(plan, Trait.COMMITS) is not None
        self.lends = False  # tickets have been handed on, to be finished elsewhere
        self.checkpoints = 0  # in progress
        #: Called in a read that would never end, as the source waits for this consumer's ack.
        self.on_stall: Callable[[], None] | None = None
        self._run = run
        self._checkpointed: Ticket | None = None  # `ack` commits the tickets up to this one
        self._abandoned = False

    @atomic
    def receive(self, tickets: list[Ticket]) -> list[Any]:
        values = [ticket.value for ticket in tickets]  # first: another reader may finish them
        self.received += tickets
        return values

    @atomic
    def finish(self) -> None:
        received, self.received = self.received, []
        for ticket in received:
            ticket.finish()

    def unfinished(self) -> list[Ticket]:
        return self.received + self._run.uncommitted

    def lend(self, count: int) -> list[Ticket]:
        """Hands over the tickets of the last elements received."""
        self.lends = True
        lent = self.received[-count:]
        del self.received[-count:]
        return lent

    def checkpointed(self, last: Ticket | None) -> None:
        """A checkpoint has been taken after the source gave this element."""
        if last is not None and last.open:
            self._checkpointed = last

    def ack(self) -> None:
        run = self._run
        if run.stopping and self.acknowledges and (self.received or self._abandoned):
            raise AiodataError(
                "ack() came after the iterator was closed or had failed, so the last elements "
                "were not acknowledged"
            ) from run.error
        self.finish()
        if (last := self._checkpointed) is not None:
            self._checkpointed, count = None, run.uncommitted.index(last) + 1
            for ticket in run.uncommitted[:count]:
                ticket.finish()
            del run.uncommitted[:count]

    def wait_for_commits(self) -> None:
        """For a writer, whose `ack()` must cover only what it has written."""
        if self.received and self.acknowledges and not self.finishes_on_read:
            raise AiodataError(
                "the iterator has given elements that are not acknowledged. Call its ack() before "
                "passing it to a writer"
            )
        self.finish()
        self.finishes_on_read = False
        self.on_stall = self._fail

    def check_for_stall(self) -> None:
        will_commit = self._checkpointed is not None or self.checkpoints
        on_stall = self.on_stall or (self._fail if self.commits and not will_commit else None)
        if on_stall is not None and self._run.source_waits_for(self.unfinished):
            on_stall()

    def is_at_limit(self) -> bool:
        return any(each.is_blocked_by(self.unfinished) for each in self._run.all_trackers())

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
        self._abandoned = bool(self.received)
        self.finish()
