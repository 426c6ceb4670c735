"""Adjacent filters become one, which stops at the first that says no."""

from aiodata.plan.optimizer.fusion import fuse
from aiodata.plan.optimizer.rule import Rule

RULE = Rule("filter_fusion", False, lambda node: fuse(node, lambda filters: filters == {True}))
