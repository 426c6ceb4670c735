"""Where the BLOCK policy puts its shards."""

from aiodata.errors import ShardingError
from aiodata.plan.node import Node, Trait
from aiodata.plan.nodes.blocks import BlockShard, PermutesBlocks, why_no_blocks
from aiodata.plan.sharding.by_file import FilePlacement
from aiodata.plan.tree import find, first_varying


class BlockPlacement(FilePlacement):
    """Shards each reader by blocks. Files that a function opens can only be dealt out whole."""

    def place(self, node: Node) -> Node:
        if not isinstance(node, PermutesBlocks) and not node.has(Trait.READS_FILES):
            if not find(node, Trait.READS_FILES | Trait.LISTS_FILES):
                raise ShardingError(
                    f"the BLOCK policy needs files in every branch, but {node.place} reads none. "
                    "Use the AUTO or DATA policy"
                )
            return super().place(node)
        reader = node.input if isinstance(node, PermutesBlocks) else node
        if reason := why_no_blocks(reader) or first_varying(node):
            raise ShardingError(f"cannot deal out the blocks of {reader.place}: {reason}")
        return BlockShard(**vars(self.shard)).over(node)
