"""What a rule is, and what several rules check."""

from collections.abc import Callable
from dataclasses import dataclass

from aiodata.options import OptimizationOptions
from aiodata.plan.node import Node, Trait
from aiodata.plan.tree import find, rewrite, walk


@dataclass(frozen=True, eq=False, repr=False)
class Rule:
    """`name` is its option. It rewrites each node in turn, or the `whole` plan at once."""

    name: str
    each: Callable[[Node], Node | None] | None = None
    whole: Callable[[Node], Node] | None = None
    on_by_default: bool = True
    reads_ahead: bool = False

    def is_on(self, options: OptimizationOptions) -> bool:
        wish: bool | None = getattr(options, self.name)
        if wish is not None:
            return wish
        return self.on_by_default and options.apply_default_optimizations is not False

    def apply(self, plan: Node) -> Node:
        return self.whole(plan) if self.whole else rewrite(plan, self._noted)

    def _noted(self, node: Node) -> Node | None:
        changed = self.each(node) if self.each else None
        if changed is None or (self.reads_ahead and loses_read_ahead(node)):
            return None
        return changed.noting(self.name)


def loses_read_ahead(plan: Node) -> bool:
    """Whether reading ahead could lose elements on a `break`, or defeat a rate limit."""
    return find(plan, Trait.ONE_SHOT | Trait.PACED) is not None


def counts_failures(plan: Node) -> bool:
    """Whether the order in which stages fail decides the result, so none may run ahead."""
    return any(
        node.has(Trait.IGNORES_ERRORS) and node.tuning()["limit"] is not None for node in walk(plan)
    )
