"""The nodes of batch, padded_batch and rebatch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import field
from typing import Any, ClassVar

from aiodata import arguments
from aiodata.arguments import NO_EFFECT
from aiodata.elements.batches import restack
from aiodata.elements.columns import Columns
from aiodata.elements.stacking import stack
from aiodata.plan.functions import Function
from aiodata.plan.node import INFINITE, UNKNOWN, Node, Trait, regrouped_cardinality, tuning

MAX_KEYS = 10_000


def checked_cost(cost: Any, budget: float) -> float:
    if type(cost) is not int or cost < 0:
        cost = arguments.real("an element's cost", cost, allow_zero=True)
    if cost > budget:
        raise ValueError(
            f"one element costs {cost:g}, which is more than batch_size={budget}. "
            "To give it a batch of its own, let cost return min(its cost, batch_size)"
        )
    return cost  # type: ignore[no-any-return]


class ColumnCollate:
    """The base of a collate function that also takes a block of columns in place of a list."""


class Batching(Node):
    """What the two kinds of batch have in common."""

    kind = "batch"

    drop_remainder: bool = False
    timeout: float | None = tuning(default=None)
    collate: Function | None = None
    stacker: Callable[[list[Any]], Any] = field(default_factory=lambda: stack)
    # Large batches are copied on a thread.
    off_loop: bool = field(default=False, metadata=NO_EFFECT)

    def stacked(self, elements: Sequence[Any]) -> Any:
        return elements.stacked() if isinstance(elements, Columns) else self.stacker(list(elements))

    def varies(self) -> str | None:
        if self.timeout is None:
            return None
        return "batches by time, which differs between workers; batch after the shard"


class Batch(Batching):
    sizes: tuple[int, ...]  # used in turn

    def takes_columns(self) -> bool:
        if self.timeout is not None:
            return False
        if self.collate is not None:
            return isinstance(self.collate.given, ColumnCollate)
        return self.stacker is stack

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


class PaddedBatch(Batch):
    kind = "padded_batch"


class Rebatch(Batch):
    kind = "rebatch"

    def stacked(self, elements: Sequence[Any]) -> Any:
        return elements.stacked() if isinstance(elements, Columns) else restack(list(elements))


class GroupedBatch(Batching):
    """One for each key, bounded by cost, or of whatever is ready."""

    pads: ClassVar[bool] = False  # every row costs as much as the largest

    size: float
    key_of: Function | None = None
    cost_of: Function | None = None
    max_keys: int = MAX_KEYS

    def traits(self) -> Trait:
        traits = Trait.READS_VALUES if self.key_of or self.cost_of else Trait.NONE
        if self.key_of:
            traits |= Trait.GROUPS_BY_KEY
        # Made ahead of their reader, these batches would be small however slow that is.
        return traits | Trait.PACED if self.timeout == 0 else traits

    def cardinality(self) -> int:
        return regrouped_cardinality(self.input)

    def rows(self) -> int | None:
        return int(self.size) if self.drop_remainder and self.collate is None else None

    def arguments(self) -> Mapping[str, Any]:
        return {
            "batch_size": self.size,
            "drop_remainder": self.drop_remainder or None,
            "by": "+".join(["key"] * bool(self.key_of) + ["cost"] * bool(self.cost_of)) or None,
            "max_keys": None if self.max_keys == MAX_KEYS else self.max_keys,
        }


class GroupedPaddedBatch(GroupedBatch):
    kind = "padded_batch"
    pads = True
