"""A run that has both maps and filters becomes one stage."""

from aiodata.plan.node import Node
from aiodata.plan.optimizer.fusion import fuse
from aiodata.plan.optimizer.rule import Rule


def _absorb(node: Node) -> Node | None:
    fused = None
    # Maps that come before the first filter join only once that filter has.
    while (larger := fuse(fused or node, lambda filters: filters == {False, True})) is not None:
        fused = larger
    return fused


RULE = Rule("map_and_filter_fusion", False, _absorb)
