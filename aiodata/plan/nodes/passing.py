"""Nodes that pass every element on unchanged."""

from collections.abc import Mapping
from typing import Any

from aiodata.arguments import shown
from aiodata.options import Options
from aiodata.plan.node import INFINITE, UNKNOWN, Node, Trait, argument, find

_EPOCHS_OF_FOREVER = 2**20

PASSES_THROUGH = Trait.TRANSPARENT | Trait.ONE_TO_ONE | Trait.SELECTS | Trait.KEEPS_GAPS
NOOP = PASSES_THROUGH | Trait.STATELESS | Trait.NOOP
CHOOSES_ROWS = Trait.SELECTS | Trait.SELF_CONTAINED | Trait.PASSES_COLUMNS


class Relay(Node):
    """Runs its input in a task, `size` elements ahead; with size 0, only as far as was asked.

    A wait for a relay's channel can be given up without harming the stages above it.
    """

    kind = "relay"
    declares = PASSES_THROUGH | Trait.STATELESS | Trait.PASSES_COLUMNS
    size: int = 0


def relayed(node: Node, size: int = 0) -> Relay:
    return Relay(inputs=(node,), size=size, key=node.key, origin=node.origin, internal=True)


class WithOptions(Node):
    kind = "with_options"
    declares = PASSES_THROUGH | Trait.STATELESS
    options: Options

    def configured(self, options: Options) -> Node:
        return self.input


class Prefetch(Relay):
    kind = "prefetch"

    def traits(self) -> Trait:
        return self.declares | (Trait.CONCURRENT if self.size else Trait.NOOP)

    def tuning(self) -> Mapping[str, Any]:
        return {"buffer_size": shown(self.size)}


class DeclaredLength(Node):
    """Says how many elements its input has."""

    declares = Trait.POSITIONAL | Trait.SELECTS | Trait.KEEPS_GAPS | Trait.PASSES_COLUMNS
    count: int = argument("expected_cardinality")

    def cardinality(self) -> int:
        return self.count


class Repeat(Node):
    kind = "repeat"
    declares = CHOOSES_ROWS | Trait.KEEPS_GAPS
    count: int | None = argument()

    def traits(self) -> Trait:
        return NOOP if self.count == 1 else self.declares

    def cardinality(self) -> int:
        size = self.input.cardinality()
        if size == 0 and self.count is None and find(self, Trait.WORKER_SHARD):
            return UNKNOWN  # a worker whose share is empty reads the others'
        if 0 in (size, self.count):
            return 0
        if self.count is None:
            return INFINITE
        return size if size < 0 else size * self.count

    def epochs(self) -> int:
        return self.input.epochs() * (_EPOCHS_OF_FOREVER if self.count is None else self.count or 1)
