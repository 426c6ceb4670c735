"""The source behind the dataset that `route` gives to a branch."""

import sys
from collections.abc import Callable, Hashable
from time import perf_counter

from aiodata.elements.copies import own_copy
from aiodata.engine.acks.receipts import Receipts
from aiodata.engine.acks.tickets import Ticket, unowned
from aiodata.engine.acks.tracker import AckTracker
from aiodata.engine.core.context import Run
from aiodata.engine.core.stage import Chunk, Chunks, Stage, runs
from aiodata.engine.stages.acknowledge import refuse_if_nested
from aiodata.engine.tasks.channel import Channel
from aiodata.engine.tasks.signal import Signal
from aiodata.errors import AiodataError
from aiodata.plan.functions import Function
from aiodata.plan.node import LIVE_SOURCE, Node, State, Trait


class Junction:
    """What the source's pipeline and those of all branches share. Each may have its own thread."""

    def __init__(self, source: Run, receipts: Receipts, on_branch: Callable[[Run], None]) -> None:
        self.source = source
        self.is_live = receipts.are_kept  # the branches' channels then hold the source's tickets
        self.acknowledges = receipts.acknowledges
        self.on_branch = on_branch  # told of each one's pipeline, when that begins
        self.shares = False  # an element has gone to several branches, so each needs a copy
        self.changed = Signal()

    def give(self, items: Chunk, branches: "list[Branch]") -> None:
        self.shares |= len(branches) > 1
        if self.is_live and (more := len(branches) - 1):
            for ticket in items:
                if branches:
                    ticket.hold(more)
                else:
                    ticket.finish()
        for branch in branches:
            if self.acknowledges:
                branch.unfinished.update(items)
            if branch.wants_more:
                branch.channel.put(items)


class Branch:
    """The elements on their way to one branch, and those that it has not finished."""

    def __init__(self, name: Hashable, junction: Junction) -> None:
        self.name = name
        self.junction = junction
        self.channel = Channel()
        self.channel.room = junction.changed
        self.unfinished: set[Ticket] = set()
        self.reader: Run | None = None
        self.is_running = False  # its pipeline has begun, and has not cleaned up yet
        self.wants_more = True
        self.reached_end = False
        self.has_returned = False

    def finish(self, tickets: list[Ticket]) -> None:
        self.unfinished.difference_update(tickets)
        for ticket in tickets:
            ticket.finish()

    def take_no_more(self) -> None:
        self.wants_more = False
        self.channel.items.clear()
        self.junction.changed.notify()

    def ended(self) -> None:
        self.is_running = False
        self.junction.changed.notify()


class BranchSource(Node):
    kind = "route"
    branch: Branch

    @property
    def label(self) -> str:
        return f"route({self.branch.name!r})"

    def traits(self) -> Trait:
        acknowledges = self.branch.junction.acknowledges
        return Trait.STREAMS | Trait.LIVE | Trait.ACKNOWLEDGES if acknowledges else Trait.STREAMS

    def tuning(self) -> dict[str, str]:
        return {"branch": repr(self.branch.name)}

    def varies(self) -> str:
        return LIVE_SOURCE

    def cannot_resume(self) -> str:
        return "a branch gets its elements from route, which reads them only once"


@runs(BranchSource)
class _BranchStage(Stage):
    """Each element gets a ticket of the branch's own, whose source is the router's ticket."""

    def setup(self, node: BranchSource, saved: State) -> None:
        self._branch = branch = node.branch
        junction, run = branch.junction, self.run
        if branch.reader is not None or branch.has_returned:
            raise AiodataError(
                f"the dataset of branch {branch.name!r} can be read only once, and only until its "
                "function returns. To feed several consumers, give route a branch for each"
            )
        # It ends when the router has no more, and so cannot go on for another input.
        self.is_source, self.context = False, self.context.but(outlasts_drain=False)
        if junction.acknowledges:
            refuse_if_nested(node, self.context)
            run.acks.follow(junction.source.acks)
        branch.reader = run

    async def generate(self) -> Chunks:
        branch, run = self._branch, self.run
        branch.is_running = True
        run.exit_checks[branch] = branch.ended
        branch.junction.on_branch(run)
        if not self.tracked:
            while chunk := await self._next():
                yield self._own(self._untracked(chunk) if branch.junction.is_live else chunk)
            return
        # Only the source's own limit counts.
        ack = Function.of("ack", branch.finish)
        tracker = AckTracker(self.node, ack, run.acks, "any", limit=sys.maxsize)
        run.acks.start(tracker)
        while chunk := await self._next():
            tickets = unowned(chunk)
            tracker.add(tickets)
            yield self.replaced(tickets, self._own([ticket.value for ticket in chunk]))

    def _own(self, values: Chunk) -> Chunk:
        return list(map(own_copy, values)) if self._branch.junction.shares else values

    async def _next(self) -> Chunk:
        channel = self._branch.channel
        if not channel.is_ready():
            self.meter.waiting_since = perf_counter()
            try:
                await channel.readable.wait(channel.is_ready)
            finally:
                self.meter.waiting_since = None
        if not (chunk := channel.pop(self.want)):
            self._branch.reached_end = True
            if channel.error is not None:
                raise channel.error
        return chunk

    @staticmethod
    def _untracked(tickets: list[Ticket]) -> Chunk:
        """An Inbox counts an element as delivered once its branches have taken it."""
        values = [ticket.value for ticket in tickets]
        for ticket in tickets:
            ticket.finish()
        return values

    async def release(self) -> None:
        self._branch.take_no_more()
