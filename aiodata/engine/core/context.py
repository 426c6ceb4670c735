"""What all stages of an open pipeline share, and what each is told about its own place."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from time import perf_counter
from typing import TYPE_CHECKING, Any

import anyio

from aiodata.engine.acks.tickets import Ticket
from aiodata.engine.acks.tracker import AckTracker, Holdings
from aiodata.engine.core.budget import Budget
from aiodata.engine.core.snapshot import Snapshot
from aiodata.engine.failures import Handler
from aiodata.engine.stats.meter import Meter
from aiodata.engine.tasks.group import HostedTaskGroup
from aiodata.engine.tasks.signal import Signal
from aiodata.options import Options
from aiodata.plan.node import Node, State

if TYPE_CHECKING:
    from anyio.abc import TaskGroup

TURN_SECONDS = 0.004  # inline work gives the loop a turn this often
_LONG_SECONDS = 0.05
_TURNS_TO_STOP = 8

Drain = Callable[[float | None], None]
PrepareInner = Callable[[Node], tuple[Node, dict[int, Node]]]


class Run:
    group: "TaskGroup"  # the root task group, owned by the host

    def __init__(
        self,
        options: Options,
        prepare_inner: PrepareInner,
        entropy: dict[Any, int],
        *,
        tracking: bool,
        by_position: bool = False,
    ) -> None:
        self.options = options
        self.prepare_inner = prepare_inner
        self.entropy = entropy  # the seeds of unseeded stages; saved in checkpoints
        self.tracking = tracking
        self.by_position = by_position
        self.measuring = options.statistics
        self.budget = Budget(options.autotune)
        self.next_turn = 0.0
        self.shared: dict[object, Any] = {}  # what a stage keeps from one pass to the next

        self.stopping = False
        self.draining = False
        self.suspends = False  # a drain leaves what the stages hold to a last checkpoint
        self.error: BaseException | None = None  # a fault that belongs to no place in the stream
        self.changed = Signal()  # wakes the host

        self.pauses = 0  # checkpoints in progress: no new call may start
        self.calls = 0
        self.resumed = Signal()
        self.call_ended = Signal()

        self.trackers: set[AckTracker] = set()
        self.uncommitted: list[Ticket] = []  # wait for a checkpoint, and its commit
        self.acknowledgers = HostedTaskGroup(self)
        self.stall_listeners: set[Signal] = set()
        self._followed: list[Run] = []  # the pipelines that `route` feeds this one from
        self.drain_listeners: list[Drain] = []
        self.drainer: Callable[[], Drain | None] = lambda: None  # a weak reference
        self.exit_checks: dict[object, Callable[[], None]] = {}

    def follow(self, source: "Run") -> None:
        """Makes this pipeline's stages give way when a source of that one is at `max_unacked`."""
        self._followed.append(source)
        source.stall_listeners |= self.stall_listeners
        self.stall_listeners = source.stall_listeners

    def all_trackers(self) -> list[AckTracker]:
        return [*self.trackers, *(each for run in self._followed for each in run.all_trackers())]

    def source_waits_for(self, held: Holdings) -> bool:
        """Whether a source at `max_unacked` cannot go on until one of these is finished."""
        return any(tracker.waits_for(held) for tracker in self.all_trackers())

    def drain(self, timeout: float | None) -> None:
        if (drain := self.drainer()) is not None:
            drain(timeout)

    async def give_turn(self) -> None:
        due = self.next_turn
        # After a long call, a stop or a Ctrl-C must get all the way here before the next begins.
        for _ in range(_TURNS_TO_STOP if due and perf_counter() > due + _LONG_SECONDS else 1):
            await anyio.lowlevel.checkpoint()
        if self.next_turn == due:  # the tasks that wake together share one allowance
            self.had_turn()

    def had_turn(self) -> None:
        self.next_turn = perf_counter() + TURN_SECONDS

    async def unpaused(self) -> None:
        await self.resumed.wait(lambda: not self.pauses)

    async def before_calls(self) -> None:
        """Gives the loop its turn if that is due, and waits for any checkpoint in progress."""
        if perf_counter() > self.next_turn:
            await self.give_turn()
        if self.pauses:
            await self.unpaused()

    async def calling(self, call: Awaitable[Any]) -> Any:
        """Awaits a user's call. A checkpoint waits for it, as it may be changing its input."""
        self.calls += 1
        try:
            return await call
        finally:
            self.end_call()

    def end_call(self) -> None:
        self.calls -= 1
        if self.pauses:
            self.call_ended.notify()

    def stop(self, *, later: bool = False) -> None:
        self.stopping = True
        self.changed.notify(later=later)

    def abort(self, error: BaseException) -> None:
        if self.error is None:
            self.error = error
        self.stop()


@dataclass(eq=False, repr=False)
class Context:
    run: Run
    epoch: int
    nodes: dict[int, Node]  # the user's plan by key, before the optimizer
    reader: Meter  # the meter of the stage that reads this one
    saved: Snapshot | None = None
    handlers: tuple[Handler, ...] = ()  # the later ignore_errors stages, nearest first
    ignoring: tuple[str, ...] = ()  # what each of those takes, in a form that can be stored
    on_gaps: tuple[Callable[[], None], ...] = ()  # of later caches: elements are missing
    matcher: Node | None = None  # a zip or shard on the way to them, which goes by position
    gaps: bool = False  # the reader wants a GAP for each ignored failure
    path: tuple[int, ...] = ()  # which inner dataset this is; empty at the top
    depth: int = 0  # of the plans that this inner dataset lies in
    outer: Ticket | None = None  # of the element that this inner dataset was made from
    serving: bool = False  # feeds the elements of a stream, so it goes on during a drain
    inner_check: Callable[[Node], None] | None = None  # a later shard vets each inner dataset
    held_back: int = 0  # how many epochs a later split has taken off `epoch`

    @property
    def entropy(self) -> dict[Any, int]:
        return self.run.entropy

    @property
    def tracking(self) -> bool:
        return self.run.tracking

    def but(self, **fields: Any) -> "Context":
        copy = object.__new__(Context)
        copy.__dict__.update(self.__dict__, **fields)
        return copy

    def state(self, node: Node) -> State:
        """The node's own saved state; empty on a fresh start."""
        return {} if self.saved is None else self.saved.states.get(node.key, {})

    def resuming(self, plain: State | None) -> "Context":
        return self.but(saved=None if plain is None else Snapshot(plain))
