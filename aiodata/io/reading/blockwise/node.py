"""The node of block_shuffle."""

from collections.abc import Mapping
from typing import Any

from aiodata.plan.node import Node, Trait, plan_node
from aiodata.plan.nodes.passing import WithOptions
from aiodata.plan.nodes.shard import PermutesBlocks, why_no_blocks
from aiodata.plan.seeds import Seeded


@plan_node
class BlockShuffle(Seeded, PermutesBlocks):
    kind = "block_shuffle"
    declares = Trait.SHUFFLES | Trait.SELECTS | Trait.SELF_CONTAINED | Trait.PASSES_COLUMNS
    blocks: int

    def arguments(self) -> Mapping[str, Any]:
        return {**super().arguments(), "blocks": self.blocks}


def block_shuffle(
    plan: Node, seed: int | None, blocks: int, reshuffle: bool, name: str | None
) -> Node:
    if isinstance(plan, WithOptions):
        return plan.over(block_shuffle(plan.input, seed, blocks, reshuffle, name))
    if not plan.has(Trait.READS_FILES):
        raise ValueError(
            "block_shuffle must come straight after a reader, such as read_parquet, but it follows "
            f"{plan.place}. Move it up, or use shuffle(buffer_size)"
        )
    if reason := why_no_blocks(plan):
        raise ValueError(f"block_shuffle cannot list the blocks of {plan.place}: {reason}")
    return BlockShuffle(inputs=(plan,), seed=seed, blocks=blocks, reshuffle=reshuffle, name=name)
