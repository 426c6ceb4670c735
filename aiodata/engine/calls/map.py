"""Chooses how the calls of a map or a filter run.

Under AUTOTUNE a plain function runs inline while its calls are cheap, and on threads otherwise.
"""

import sys
from contextlib import aclosing

from aiodata.engine.calls.inline import SequentialStage
from aiodata.engine.calls.parallel import ParallelStage
from aiodata.engine.calls.shared import SharingStage
from aiodata.engine.core.context import Context
from aiodata.engine.core.snapshot import Snapshot
from aiodata.engine.core.stage import Chunk, Chunks, PassStage, Stage, runs, start
from aiodata.plan.node import State
from aiodata.plan.nodes.calls import Calls, Fused, Map
from aiodata.plan.nodes.shard import copies_of

# Above the first time for a call, threads may gain more than the hand-offs cost. Below the second,
# they are given up again.
_WITH_GIL = 150e-6, 30e-6
_WITHOUT_GIL = 20e-6, 8e-6
_ENOUGH_SECONDS = 0.004
_ENOUGH_CALLS = 32


def _slow_and_cheap() -> tuple[float, float]:
    """Asked each time, since importing an extension may switch the GIL on."""
    return _WITHOUT_GIL if sys.version_info >= (3, 13) and not sys._is_gil_enabled() else _WITH_GIL


class _Valve(Stage):
    """Lends an input to a parallel stage. Shutting it ends that stage, and not the input."""

    def __init__(self, source: Stage) -> None:
        super().__init__(source.node, source.context, inputs=())
        self.source = source
        self.shut = False

    async def take(self, want: int) -> Chunk:
        return [] if self.shut else await self.source.take(want)

    def save(self, snapshot: Snapshot) -> None:
        pass


class AdaptiveStage(SequentialStage):
    def setup(self, node: Calls, saved: State) -> None:
        super().setup(node, saved)
        # Asked for by the user, the first call may block for long. Chosen by a rule, it may not
        # be slower than the inline map that it replaces.
        self.leaving = not node.starts_inline
        self._parallel: ParallelStage | None = None
        self._count = 0
        self._seconds = 0.0

    def timed(self, count: int, seconds: float) -> None:
        self._count += count
        self._seconds += seconds
        if self.awaits or self._seconds > _ENOUGH_SECONDS:
            is_slow = self._seconds > self._count * _slow_and_cheap()[0]
            self.leaving = self.awaits or (is_slow and self._may_gain())
            self._count, self._seconds = 0, 0.0
        if self.meter.working is not None:
            self.meter.work(seconds)

    def _may_gain(self) -> bool:
        budget = self.run.budget
        return not budget.has_own_loop or budget.cores() > 1

    def feeds_batches(self, size: int, missing: int) -> None:
        if self._parallel is not None:
            self._parallel.feeds_batches(size, missing)

    def children(self) -> list[Stage]:
        return self.inputs if self._parallel is None else [*self.inputs, self._parallel]

    async def generate(self) -> Chunks:
        self.leaving &= self._may_gain()
        while not self.upstream.finished:
            self.meter.settings["num_parallel_calls"] = "inline"
            async with aclosing(super().generate()) as chunks:
                async for chunk in chunks:
                    yield chunk
            if self.upstream.finished:
                return
            valve = _Valve(self.upstream)
            self._parallel = parallel = ParallelStage(self.node, self.context, (), self.caller)
            parallel.inputs = [valve]
            self.counts_own_output = True
            while chunk := await parallel.take(self.want):
                cheap = parallel.mean_seconds < _slow_and_cheap()[1] and not parallel.work.awaits
                valve.shut = valve.shut or (cheap and parallel.collected >= _ENOUGH_CALLS)
                yield chunk
            self._parallel = None
            if not valve.shut:
                return
            self.leaving = self.awaits = self.counts_own_output = False

    def state(self, snapshot: Snapshot) -> None:
        if self._parallel is not None:
            self._parallel.state(snapshot)
        elif not self.node.starts_inline:
            snapshot.check(self)
            snapshot.check(self.upstream)
        super().state(snapshot)


@runs(Calls)
def _start_calls(node: Calls, context: Context) -> Stage:
    if node.is_parallel and copies_of(node, context.nodes) > 1:
        return (SequentialStage if node.starts_inline else SharingStage)(node, context)
    if node.is_adaptive and context.run.budget.tuning:
        return AdaptiveStage(node, context)
    if node.is_parallel and (not node.is_adaptive or not node.starts_inline):
        return ParallelStage(node, context)
    return SequentialStage(node, context)


@runs(Map)
def _start_map(node: Map, context: Context) -> Stage:
    return PassStage(node, context) if node.is_identity else _start_calls(node, context)


@runs(Fused)
def _start_fused(node: Fused, context: Context) -> Stage:
    saved = context.saved
    if saved is None or not any(saved.mentions(call.key) for call in node.fused[:-1]):
        return _start_calls(node, context)
    # Elements were saved between the members, so this pass runs them apart.
    plan = node.input
    for part in node.parts():
        plan = part.changed(inputs=(plan,), starts_inline=node.starts_inline)
    return start(plan, context)
