"""The auto_shard requests of a plan, for adapters that divide a worker's share further."""

from collections.abc import Callable, Iterator

from aiodata.plan.node import Node
from aiodata.plan.sharding.policies import AutoShard
from aiodata.plan.tree import rewrite, walk


def requests(plan: Node) -> list[AutoShard]:
    return [node for node in walk(plan) if isinstance(node, AutoShard)]


def with_requests(plan: Node, change: Callable[[AutoShard], Node]) -> Node:
    """The plan with each request changed, and no longer up to the launcher."""
    return rewrite(
        plan,
        lambda node: (
            change(node).changed(asks_launcher=False) if isinstance(node, AutoShard) else None
        ),
    )


def after_requests(node: Node) -> Iterator[Node]:
    """The nodes that come after a request, each before its inputs."""
    if not isinstance(node, AutoShard) and requests(node):
        yield node
        for each in node.inputs:
            yield from after_requests(each)


def unsharded_inputs(node: Node) -> list[Node]:
    return [branch for branch in node.inputs if not requests(branch)]
