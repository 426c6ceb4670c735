"""What all stages of an open pipeline share, and what each is told about its own place."""

import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from time import perf_counter
from typing import TYPE_CHECKING, Any

import anyio

from aiodata.engine.acks.tracker import Acks
from aiodata.engine.core.budget import Budget
from aiodata.engine.core.snapshot import Snapshot
from aiodata.engine.failures import Handler
from aiodata.engine.stats.meter import Meter
from aiodata.engine.tasks.signal import Signal
from aiodata.options import Options
from aiodata.plan.node import Node, State, Trait, find
from aiodata.plan.nodes.shard import Shard

if TYPE_CHECKING:
    from anyio.abc import TaskGroup

TURN_SECONDS = 0.004  # inline work gives the loop a turn this often
_LONG_SECONDS = 0.05
_TURNS_TO_STOP = 8

PrepareInner = Callable[[Node], tuple[Node, dict[int, Node]]]


class Suspended(Exception):
    """How a drained source ends if a last checkpoint will follow.

    It travels as an error does: behind the earlier outputs, and with no stage flushing its state.
    """


class Run:
    group: "TaskGroup"  # the root task group, owned by the host

    def __init__(
        self,
        options: Options,
        prepare_inner: PrepareInner,
        entropy: dict[Any, int],
        *,
        by_position: bool,
    ) -> None:
        self.options = options
        self.prepare_inner = prepare_inner
        self.entropy = entropy  # the seeds of unseeded stages; saved in checkpoints
        self.by_position = by_position
        self.measuring = options.statistics
        self.budget = Budget(options.autotune)
        self.next_turn = 0.0
        self.shared: dict[object, Any] = {}  # what a stage keeps from one pass to the next

        self.stopping = False
        self.error: BaseException | None = None  # a fault that belongs to no place in the stream
        self.changed = Signal()  # wakes the host

        self.pauses = 0  # checkpoints in progress: no new call may start
        self.calls = 0
        self.resumed = Signal()
        self.call_ended = Signal()

        self.acks = Acks(self)
        self.exit_checks: dict[object, Callable[[], None]] = {}

        self.draining = False
        self.suspends = False  # a drain leaves what the stages hold to a last checkpoint
        self.drain_listeners: list[Callable[[float], None]] = []

    def drain(self, timeout: float = math.inf) -> None:
        """Sources end at their next turn, and the listeners do the rest. Any thread may call."""
        self.draining = True
        self.next_turn = min(self.next_turn, perf_counter())
        self.acks.lift_limit()
        for listener in list(self.drain_listeners):
            listener(timeout)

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


def _is_shard(node: Node) -> bool:
    return isinstance(node, Shard)


@dataclass(eq=False, repr=False)
class Context:
    run: Run
    epoch: int
    nodes: dict[int, Node]  # the user's plan by key, before the optimizer
    reader: Meter  # the meter of the stage that reads this one
    saved: Snapshot | None = None
    path: tuple[int, ...] = ()  # which inner dataset this is; empty at the top
    depth: int = 0  # of the plans that this inner dataset lies in
    inner_check: Callable[[Node], None] | None = None  # a later shard vets each inner dataset
    held_back: int = 0  # how many epochs a later split has taken off `epoch`

    handlers: tuple[Handler, ...] = ()  # the later ignore_errors stages, nearest first
    ignoring: tuple[str, ...] = ()  # what each of those takes, in a form that can be stored
    on_missing: tuple[Callable[[], None], ...] = ()  # of later caches: failures were ignored
    matchers: tuple[Node, ...] = ()  # the zips and shards on the way to them, nearest first
    reached: int = 0  # how many of those a GAP from here would reach
    gaps: bool = False  # the reader wants a GAP for each ignored failure

    tracking: bool = False  # the elements of a live source come in tickets here
    sources: tuple[Any, ...] = ()  # a live source's elements that this inner dataset came from
    outlasts_drain: bool = False  # a stream's elements cannot be delivered without these

    @property
    def entropy(self) -> dict[Any, int]:
        return self.run.entropy

    def but(self, **fields: Any) -> "Context":
        copy = object.__new__(Context)
        copy.__dict__.update(self.__dict__, **fields)
        return copy

    def state(self, node: Node) -> State:
        """The node's own saved state; empty on a fresh start."""
        return {} if self.saved is None else self.saved.states.get(node.key, {})

    def resuming(self, plain: State | None) -> "Context":
        return self.but(saved=None if plain is None else Snapshot(plain))

    def aside(self, **fields: Any) -> "Context":
        """For stages that a stage runs for itself, and whose outputs it does not pass on."""
        apart = {"handlers": (), "on_missing": (), "matchers": (), "gaps": False}
        return self.but(saved=None, reader=Meter(None), outlasts_drain=True, **apart | fields)

    # Ignored failures.

    def counting_failures(self, matcher: Node | None = None, *, always: bool = False) -> "Context":
        """For the inputs of a stage that goes by position: an ignored failure uses one up.

        `matcher` is its node, if its positions must agree with another dataset's or worker's.
        With `always`, that also holds for the failures that are ignored before it.
        """
        own = () if matcher is None else (matcher,)
        return self.but(
            gaps=always or bool(self.handlers),
            matchers=own + self.matchers,
            reached=len(own) + (self.reached if self.gaps else 0),
        )

    def handled_by(self, handler: Handler, takes: str) -> "Context":
        """For the input of `ignore_errors`."""
        # Other workers may not fail, so the element keeps its position as far as a shard.
        reached = len([*takewhile(_is_shard, self.matchers[: self.reached])])
        return self.but(
            handlers=(handler, *self.handlers),
            ignoring=(takes, *self.ignoring),
            matchers=tuple(filter(_is_shard, self.matchers)),
            reached=reached,
            gaps=self.gaps and reached > 0,
        )

    @property
    def treatment_of_failures(self) -> str:
        """A cached pass that met failures stands only for passes that would treat them alike."""
        return repr((self.ignoring, self.gaps))

    # Draining.

    @property
    def drained(self) -> bool:
        """Whether the sources here, other than live ones, should end."""
        return self.run.draining and not self.outlasts_drain

    def in_step(self, inputs: Sequence[Node]) -> list["Context"]:
        """For inputs that are read together. A drain stops the one that cannot be read again."""
        ranks = [2 if find(n, Trait.LIVE) else 1 if find(n, Trait.STREAMS) else 0 for n in inputs]
        return [self if rank == max(ranks) else self.but(outlasts_drain=True) for rank in ranks]

    def nested_in(self, node: Node) -> "Context":
        """For its inner datasets. A drain lets those of a stream's elements finish."""
        outlasts = self.outlasts_drain or find(node, Trait.STREAMS) is not None
        return self.but(tracking=False, outlasts_drain=outlasts)
