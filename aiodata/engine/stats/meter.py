"""The running figures of one stage. All passes and inner datasets of a stage share a meter."""

from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING, Any

from aiodata.codec.values import foreign_type
from aiodata.elements.structure import nbytes
from aiodata.plan.node import Node
from aiodata.plan.refills import Refills, keeper_of_inputs

if TYPE_CHECKING:
    from aiodata.engine.stats.report import StageStats

_SAMPLING_SHARE = 0.002  # of a stage's time; a sampled element is late by that look
_SHORTEST_PAUSE_SECONDS = 0.002
_LONGEST_PAUSE_SECONDS = 0.02


class Meter:
    def __init__(self, node: Node | None, *, inner: bool = False) -> None:
        self.node = node
        self.inner = inner  # belongs to the datasets that a function returns
        self.inputs: dict[tuple[int, str, bool], Meter] = {}
        self.elements = 0
        self.seconds = 0.0  # spent inside the stage, waiting for input included
        self.starved = 0.0
        self.blocked = 0.0
        self.waiting_since: float | None = None  # while a source waits for its next element
        self.working: float | None = None  # kept by concurrent stages; else seconds - starved
        self.longest_block = 0.0  # the longest time for which an inline function held the loop
        self.fill_total = 0.0
        self.fill_samples = 0
        self.settings: dict[str, Any] = {}
        self.counts: dict[str, int] = {}
        self.lag: Callable[[], int | None] | None = None
        # For `distribute`: the rows of each copy, and how many processes run them.
        self.copies: Callable[[], tuple[list[tuple[StageStats, ...]], int]] | None = None
        parts = len(node.parts()) if node else 1
        self.part_seconds = [0.0] * parts  # sampled: only their proportions count
        self.part_dropped = [0] * parts
        self.element_bytes = 0
        self.foreign_type: str | None = None  # a type seen here that needs pickle
        self.next_sample = 0.0
        self.refills = Refills(None)

    def input(self, node: Node, *, inner: bool) -> "Meter":
        key = (node.key, node.kind, inner)
        if (meter := self.inputs.get(key)) is None:
            meter = self.inputs[key] = Meter(node, inner=inner)
            meter.refills.keeper = self.node and keeper_of_inputs(self.node, self.refills.keeper)
        return meter

    def sample(self, element: Any, now: float) -> None:
        """Looks at an output now and then: doing so for each would cost more than a cheap map."""
        started = perf_counter()
        self.element_bytes = max(nbytes(element), self.element_bytes * 15 // 16, 1)
        self.foreign_type = self.foreign_type or foreign_type(element)
        pause = (perf_counter() - started) / _SAMPLING_SHARE
        self.next_sample = now + min(max(pause, _SHORTEST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)

    def count(self, event: str, number: int = 1) -> None:
        self.counts[event] = self.counts.get(event, 0) + number

    def work(self, seconds: float) -> None:
        self.working = (self.working or 0.0) + seconds
