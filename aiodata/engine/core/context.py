"""What a stage is told about its place in a running pipeline."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from aiodata.engine.acks.tickets import Ticket
from aiodata.engine.checkpoint.snapshot import Snapshot
from aiodata.engine.core.run import Run
from aiodata.engine.failures import Handler
from aiodata.engine.stats.meter import Meter
from aiodata.plan.node import Node, State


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
