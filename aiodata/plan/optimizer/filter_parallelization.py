"""A stateless filter becomes an ordered AUTOTUNE one."""

from functools import partial

from aiodata.plan.optimizer.parallelization import parallelize
from aiodata.plan.optimizer.rule import Rule

RULE = Rule("filter_parallelization", False, partial(parallelize, filters=True), reads_ahead=True)
