"""The nodes that choose among the blocks of a reader's files."""

from aiodata.plan.node import INFINITE, UNKNOWN, Node, Trait
from aiodata.plan.nodes.shard import Shard
from aiodata.plan.tree import find


class PermutesBlocks(Node):
    """Its input is a reader, whose work it does itself."""


class BlockShard(Shard):
    """Its input is a reader or the `PermutesBlocks` after one, whose work it does itself."""

    passes_over_rows = is_slice = False

    def cardinality(self) -> int:
        return self.input.cardinality() if self.count == 1 else UNKNOWN


def why_no_blocks(reader: Node) -> str | None:
    """Blocks are listed beforehand, and again on a resume."""
    names = reader.input
    if stream := find(names, Trait.LIVE | Trait.ONE_SHOT | Trait.STREAMS):
        return f"the file names come from {stream.place}; give the reader a list of them"
    if names.cardinality() == INFINITE:
        return "the file names have no end; repeat the rows, not the names"
    return None
