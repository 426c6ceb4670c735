"""The base of the nodes that select elements by position."""

from aiodata.plan.node import Node, Trait


class Slicing(Node):
    """A node that does to its input what a slice does to a list."""

    declares = (
        Trait.POSITIONAL
        | Trait.SELECTS
        | Trait.KEEPS_GAPS
        | Trait.SELF_CONTAINED
        | Trait.PASSES_COLUMNS
    )

    # Whether it reads inputs only to drop them. Its stage then makes rows of the others.
    passes_over_rows = True

    @property
    def is_slice(self) -> bool:
        return True

    def sliced(self, numbers: range) -> range:
        raise NotImplementedError
