"""Which lanes make the calls of a parallel stage, and how many of them AUTOTUNE allows."""

import os

from aiodata.arguments import AUTOTUNE
from aiodata.engine.executors.lanes import Lanes, TaskLanes, ThreadLanes, Work
from aiodata.engine.executors.pool.sources import WorkerSource
from aiodata.engine.stages.calls.calling import Caller
from aiodata.engine.stats.meter import Meter
from aiodata.engine.tasks.threads import in_thread
from aiodata.engine.tuning.budget import Budget
from aiodata.engine.tuning.tuner import CallTuner
from aiodata.plan.node import Node
from aiodata.plan.nodes.calls import Calls

_MOST_TUNED_TASKS = 256
_FIRST_TUNED_TASKS = 8
_UNTUNED_TASKS = 16


async def lanes_for(node: Calls, work: Work, caller: Caller, nodes: dict[int, Node]) -> Lanes:
    """`nodes` are those of the whole pipeline."""
    if isinstance(node.executor, WorkerSource):
        from aiodata.engine.executors.pool.lanes import PoolLanes

        pool = PoolLanes(work, node.executor, caller.attempts, stacks=node.stacks)
        pool.other_workers = _other_workers(node, nodes)
        await pool.prepare()
        return pool
    if node.runs_as_tasks:
        return TaskLanes(work, uses_cores=not node.is_async, is_async=True)
    return ThreadLanes(work, keeps_coroutines=node.executor is not None)


def _other_workers(node: Calls, nodes: dict[int, Node]) -> int:
    """How many workers the pipeline's other stages ask of the same executor."""
    own = {part.key for part in node.parts()}
    return sum(
        os.cpu_count() or 1 if other.calls == AUTOTUNE else other.calls or 1
        for key, other in nodes.items()
        if key not in own and isinstance(other, Calls) and other.executor == node.executor
    )


class TunedLimit:
    """Sets the limit of a stage's lanes, for `num_parallel_calls=AUTOTUNE`."""

    def __init__(self, budget: Budget, meter: Meter) -> None:
        self.tuner: CallTuner | None = None
        self._budget = budget
        self._settings = meter.settings
        self._most: int | None = None  # None: its share of this machine's cores

    async def begin(self, lanes: Lanes, executor: object) -> None:
        budget = self._budget
        budget.core_users.discard(self)
        if isinstance(executor, WorkerSource):
            self._most = await in_thread(executor.most_workers)
        if not lanes.uses_cores:
            self._most = _MOST_TUNED_TASKS
            lanes.limit = _FIRST_TUNED_TASKS if budget.tuning else _UNTUNED_TASKS
        elif self._most is None:
            budget.core_users.add(self)
            lanes.limit = await in_thread(budget.cores)  # the first look at the limits reads files
        else:
            lanes.limit = self._most
        # Starting a process to see whether it helps would cost more than it could save.
        if budget.tuning and not isinstance(executor, WorkerSource):
            self.tuner = CallTuner(lanes.limit)
        self._settings["num_parallel_calls"] = lanes.limit

    def adjust(self, lanes: Lanes, *, wanted: bool) -> None:
        """`wanted`: the reader has had to wait while there was more work than lanes."""
        most = self._most or self._budget.cores()
        if self.tuner is not None:
            self.tuner.adjust(most=most, wanted=wanted)
            lanes.limit = self.tuner.calls
        elif lanes.uses_cores:
            lanes.limit = most
        self._settings["num_parallel_calls"] = lanes.limit
