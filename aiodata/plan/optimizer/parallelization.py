"""Making a stateless stage parallel, which two rules do."""

from aiodata.arguments import AUTOTUNE
from aiodata.plan.node import Node, Trait
from aiodata.plan.nodes.calls import Calls


def parallelize(node: Node, *, filters: bool) -> Node | None:
    if not isinstance(node, Calls) or node.is_parallel or node.has(Trait.NOOP):
        return None
    if not node.has(Trait.STATELESS) or any(call.is_filter for call in node.members()) != filters:
        return None
    if node.has_key_or_resource:  # the resource might not be safe to share
        return None
    if node.has_attempts and not node.is_async:  # each call would need a thread of its own
        return None
    return node.changed(calls=AUTOTUNE, deterministic=True, starts_inline=True)
