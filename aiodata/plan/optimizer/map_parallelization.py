"""A stateless sequential map becomes an ordered AUTOTUNE one."""

from functools import partial

from aiodata.plan.optimizer.parallelization import parallelize
from aiodata.plan.optimizer.rule import Rule

RULE = Rule("map_parallelization", True, partial(parallelize, filters=False), reads_ahead=True)
