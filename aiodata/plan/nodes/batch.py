"""The nodes of batch, padded_batch and rebatch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import field
from typing import Any

from aiodata.elements.batches import restack
from aiodata.elements.columns.block import Columns
from aiodata.elements.stacking import stack
from aiodata.fields import NO_EFFECT
from aiodata.plan.functions import Function
from aiodata.plan.node import INFINITE, UNKNOWN, Node, plan_node

BY_TIME = "batches by time, which differs between workers; batch after the shard"


class ColumnCollate:
    """The base of a collate function that also takes a block of columns in place of a list."""


@plan_node
class Batch(Node):
    kind = "batch"
    sizes: tuple[int, ...]  # used in turn
    drop_remainder: bool = False
    timeout: float | None = None
    collate: Function | None = None
    stacker: Callable[[list[Any]], Any] = field(default_factory=lambda: stack)
    # Large batches are copied on a thread.
    off_loop: bool = field(default=False, metadata=NO_EFFECT)

    def takes_columns(self) -> bool:
        if self.timeout is not None:
            return False
        if self.collate is not None:
            return isinstance(self.collate.given, ColumnCollate)
        return self.stacker is stack

    def stacked(self, elements: Sequence[Any]) -> Any:
        return elements.stacked() if isinstance(elements, Columns) else self.stacker(list(elements))

    def cardinality(self) -> int:
        size = self.input.cardinality()
        if size in (0, INFINITE):
            return size
        if size == UNKNOWN or self.timeout is not None or len(self.sizes) > 1:
            return UNKNOWN
        return size // self.sizes[0] if self.drop_remainder else -(-size // self.sizes[0])

    def rows(self) -> int | None:
        fixed = self.drop_remainder and len(self.sizes) == 1 and self.collate is None
        return self.sizes[0] if fixed else None

    def arguments(self) -> Mapping[str, Any]:
        sizes = self.sizes[0] if len(self.sizes) == 1 else list(self.sizes)
        return {"batch_size": sizes, "drop_remainder": self.drop_remainder or None}

    def tuning(self) -> Mapping[str, Any]:
        return {"timeout": self.timeout}

    def varies(self) -> str | None:
        return None if self.timeout is None else BY_TIME


class PaddedBatch(Batch):
    kind = "padded_batch"


class Rebatch(Batch):
    kind = "rebatch"

    def stacked(self, elements: Sequence[Any]) -> Any:
        return elements.stacked() if isinstance(elements, Columns) else restack(list(elements))
