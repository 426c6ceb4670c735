"""Adjacent maps with the same settings become one stage, and one trip to a worker."""

from aiodata.plan.optimizer.fusion import fuse
from aiodata.plan.optimizer.rule import Rule

RULE = Rule("map_fusion", False, lambda node: fuse(node, lambda filters: filters == {False}))
