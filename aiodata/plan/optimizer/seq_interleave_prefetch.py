"""An ordered parallel interleave becomes a sequential one over prefetched inputs."""

from aiodata.arguments import AUTOTUNE
from aiodata.plan.node import Node
from aiodata.plan.nodes.interleave import Interleave
from aiodata.plan.optimizer.rule import Rule


def _rewrite(node: Node) -> Node | None:
    if not isinstance(node, Interleave) or node.deterministic is False:
        return None
    # Every open input is read at once, so a lower limit on the calls would be broken.
    if node.calls not in (AUTOTUNE, node.cycle_length):
        return None
    return node.changed(calls=None, prefetches_inputs=True)


RULE = Rule("seq_interleave_prefetch", False, _rewrite)
