"""The running figures of one stage. All passes and inner datasets of a stage share a meter."""

from time import perf_counter
from typing import Any

import numpy as np

from aiodata.codec.values import foreign_type
from aiodata.elements.structure import nbytes
from aiodata.engine.acks.tickets import Ticket
from aiodata.plan.node import Node

_SAMPLE_EVERY_SECONDS = 0.002
_BUFFERS = (np.ndarray, list, dict, set, bytearray)


class Meter:
    def __init__(self, node: Node | None, *, inner: bool = False) -> None:
        self.node = node
        self.inner = inner  # belongs to the datasets that a function returns
        self.inputs: dict[tuple[int, str, bool], Meter] = {}
        self.elements = 0
        self.seconds = 0.0  # spent inside the stage, waiting for input included
        self.starved = 0.0
        self.blocked = 0.0
        self.working: float | None = None  # kept by concurrent stages; else seconds - starved
        self.longest_block = 0.0  # the longest time for which an inline function held the loop
        self.fill_total = 0.0
        self.fill_samples = 0
        self.settings: dict[str, Any] = {}
        self.counts: dict[str, int] = {}
        parts = len(node.parts()) if node else 1
        self.part_seconds = [0.0] * parts  # sampled: only their proportions count
        self.part_dropped = [0] * parts
        self.element_bytes = 0
        self.foreign_type: str | None = None  # a type seen here that needs pickle
        self.next_sample = 0.0
        self.reuses_output: bool | None = None  # None until two outputs have been seen
        self._first_buffers: list[Any] | None = None

    def input(self, node: Node, *, inner: bool) -> "Meter":
        key = (node.key, node.kind, inner)
        if (meter := self.inputs.get(key)) is None:
            meter = self.inputs[key] = Meter(node, inner=inner)
        return meter

    def sample(self, element: Any, now: float) -> None:
        """Looks at an output now and then: doing so for each would cost more than a cheap map."""
        started = perf_counter()
        if type(element) is Ticket:
            element = element.value
        self.element_bytes = max(nbytes(element), self.element_bytes * 15 // 16, 1)
        self.foreign_type = self.foreign_type or foreign_type(element)
        self.next_sample = now + max(
            _SAMPLE_EVERY_SECONDS, 200 * min(perf_counter() - started, 1e-4)
        )

    def look_for_reuse(self, element: Any) -> None:
        """A function that refills one buffer is only read rightly one element at a time."""
        if self.reuses_output is not None:
            return
        fields = (
            element.values() if type(element) is dict else element if type(element) is tuple else ()
        )
        buffers = [value for value in (element, *fields) if isinstance(value, _BUFFERS)]
        if self._first_buffers is None and buffers:
            self._first_buffers = buffers
            return
        first, self._first_buffers = self._first_buffers or [], None
        self.reuses_output = not set(map(id, first)).isdisjoint(map(id, buffers))

    def count(self, event: str, number: int = 1) -> None:
        self.counts[event] = self.counts.get(event, 0) + number

    def work(self, seconds: float) -> None:
        self.working = (self.working or 0.0) + seconds
