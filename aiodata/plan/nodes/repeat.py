"""The node of repeat."""

from aiodata.plan.node import INFINITE, UNKNOWN, Node, Trait, argument, plan_node
from aiodata.plan.nodes.passing import NOOP
from aiodata.plan.tree import find

_EPOCHS_OF_FOREVER = 2**20


@plan_node
class Repeat(Node):
    kind = "repeat"
    declares = Trait.SELECTS | Trait.KEEPS_GAPS | Trait.SELF_CONTAINED | Trait.PASSES_COLUMNS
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
