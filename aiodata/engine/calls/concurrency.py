"""Which lanes make the calls of a parallel stage, and how many of them AUTOTUNE allows."""

import os
from time import perf_counter

from aiodata.arguments import AUTOTUNE
from aiodata.engine.calls.calling import Caller
from aiodata.engine.calls.lanes import Lanes, TaskLanes, ThreadLanes, Work
from aiodata.engine.calls.pool.sources import WorkerSource
from aiodata.engine.core.budget import Budget
from aiodata.engine.stats.meter import Meter
from aiodata.engine.tasks.threads import in_thread
from aiodata.plan.node import Node
from aiodata.plan.nodes.calls import Calls

_WORTH_DOUBLING = 1.15  # twice the calls must give this much more throughput
_SAFE_HALVING = 0.92  # half the calls must keep this much
_LONGEST_REST = 256  # rounds between probes
_MOST_TUNED_TASKS = 256
_FIRST_TUNED_TASKS = 8
_UNTUNED_TASKS = 16


class CallTuner:
    """Probes by doubling and halving, and keeps a change only if it paid.

    With every call busy, throughput is calls / latency. So a round of measurements at each
    level tells waiting calls (latency stays) from a saturated resource (latency grows instead).
    """

    def __init__(self, calls: int, *, try_fewer: bool = False) -> None:
        self.calls = calls
        self._before: tuple[int, float] | None = None  # calls and throughput before a probe
        self._rest = 0
        self._next_rest = 4
        self._try_fewer = try_fewer
        self._begin_round()

    @property
    def is_resting(self) -> bool:
        return self._rest > 0

    def _begin_round(self) -> None:
        self._since = perf_counter()
        self._count = 0
        self._seconds = 0.0
        self._wanted = False

    def record(self, started: float, seconds: float) -> None:
        if started >= self._since:
            self._count += 1
            self._seconds += seconds

    def adjust(self, *, most: int, wanted: bool) -> None:
        """`wanted`: the reader has had to wait while there was more work than calls."""
        self._wanted = self._wanted or wanted
        self.calls = min(self.calls, most)
        elapsed = perf_counter() - self._since
        if self._count < max(self.calls, 16 if elapsed < 0.1 else 2) or elapsed < 0.002:
            return
        throughput = self.calls * self._count / max(self._seconds, 1e-9)
        if self._before is not None:
            self._judge(*self._before, throughput)
        if self._rest:
            self._rest -= 1
        else:
            self._probe(throughput, most)
        self._begin_round()

    def _judge(self, calls: int, throughput_before: float, throughput: float) -> None:
        self._before = None
        grew = self.calls > calls
        if throughput >= throughput_before * (_WORTH_DOUBLING if grew else _SAFE_HALVING):
            self._try_fewer = not grew
            if grew:
                self._next_rest = 4
        else:
            self.calls = calls
            self._try_fewer = grew
            self._pause()

    def _probe(self, throughput: float, most: int) -> None:
        if self._try_fewer and self.calls > 1:
            self._before, self.calls = (self.calls, throughput), self.calls // 2
        elif self._wanted and self.calls < most and not self._try_fewer:
            self._before, self.calls = (self.calls, throughput), min(2 * self.calls, most)
        else:
            self._try_fewer = not self._try_fewer and self.calls >= most
            self._pause()

    def _pause(self) -> None:
        self._rest = self._next_rest * (8 if self._try_fewer else 1)
        self._next_rest = min(2 * self._next_rest, _LONGEST_REST)


async def lanes_for(node: Calls, work: Work, caller: Caller, nodes: dict[int, Node]) -> Lanes:
    """`nodes` are those of the whole pipeline."""
    if isinstance(node.executor, WorkerSource):
        from aiodata.engine.calls.pool.lanes import PoolLanes

        pool = PoolLanes(work, node, caller.attempts, _other_workers(node, nodes))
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
            # Threads that fight for the GIL are slower than one, so that is ruled out first.
            self.tuner = CallTuner(lanes.limit, try_fewer=lanes.uses_cores)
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
