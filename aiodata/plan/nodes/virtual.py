"""The node that runs several virtual shards on one worker."""

from collections.abc import Mapping

from aiodata.plan.node import Node, Trait, argument, plan_node, total_cardinality, tuning
from aiodata.plan.tree import rewrite, walk


@plan_node
class VirtualShards(Node):
    """Its input is the plan of the worker's first shard. The others differ only in their index."""

    kind = "virtual_shards"
    declares = Trait.POSITIONAL
    count: int = argument("virtual_shards")
    workers: int = tuning("num_workers")
    index: int = tuning()

    @property
    def own(self) -> range:
        return range(self.index, self.count, self.workers)

    def cardinality(self) -> int:
        return total_cardinality(for_shard(self.input, shard) for shard in self.own)

    def rows(self) -> int | None:
        return self.input.rows()


def for_shard(plan: Node, index: int) -> Node:
    """The same plan for another virtual shard."""
    return rewrite(plan, lambda n: n.changed(index=index) if n.has(Trait.WORKER_SHARD) else None)


def copies_of(node: Node, nodes: Mapping[int, Node]) -> int:
    """How many virtual shards of this worker run the node, given all nodes of its plan."""
    for each in nodes.values():
        if isinstance(each, VirtualShards) and any(n.key == node.key for n in walk(each)):
            return len(each.own)
    return 1
