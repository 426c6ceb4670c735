"""Keeps the inputs of calls that a resume may have to make again, as they were before the call.

A function may edit its row, or use up a list. Called again with what it left, it would give
another result.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from aiodata.elements.copies import Original, are_immutable
from aiodata.engine.core.context import Context
from aiodata.errors import CheckpointError
from aiodata.plan.node import Node

_TRIAL_CALLS = 16


class Originals:
    """Decides which inputs to copy. Where copies cost much beside the calls, the first calls
    decide: they go on only if `needed` was set."""

    def __init__(
        self, context: Context, most_bytes: int, *, needed: bool = False, steps: int = 1
    ) -> None:
        self._is_fused = steps > 1  # a later step may change what an earlier one has made
        self._nodes = context.nodes
        self._most_bytes = most_bytes
        self._calls = 0
        self.needed = needed

    @cached_property
    def _resumable(self) -> bool:
        return not any(node.cannot_resume() for node in self._nodes.values())

    def of(self, inputs: Sequence[Any]) -> list[Original] | None:
        if not self._resumable or (self._calls >= _TRIAL_CALLS and not self.needed):
            return None
        self._calls += len(inputs)
        if not self._is_fused and are_immutable(map(type, inputs)):
            return None
        return [Original(each, self._most_bytes) for each in inputs]

    def of_one(self, element: Any) -> Original | None:
        kept = self.of([element])
        return kept[0] if kept else None


def changed_input(node: Node) -> CheckpointError:
    return CheckpointError(
        f"the function of {node.place} has not finished, and may have changed an input of which "
        "there is no copy, so a resume could not call it again. Let it leave its input as it is"
    )
