"""Chooses how the calls of a map or a filter run."""

from collections.abc import Sequence

from aiodata.engine.core.context import Context
from aiodata.engine.core.stage import Stage, runs, start
from aiodata.engine.executors.slot import Step
from aiodata.engine.stages.calls.adaptive import AdaptiveStage
from aiodata.engine.stages.calls.calling import steps_of
from aiodata.engine.stages.calls.inline import InlineStage
from aiodata.engine.stages.calls.parallel import ParallelStage
from aiodata.engine.stages.passing import PassStage
from aiodata.plan.nodes.calls import Calls, Fused, Map


class _SequentialStage(InlineStage):
    node: Calls

    def make_steps(self) -> Sequence[Step]:
        return steps_of(self.node, self.meter)


@runs(Calls)
def _start_calls(node: Calls, context: Context) -> Stage:
    if node.is_adaptive and context.run.budget.tuning:
        return AdaptiveStage(node, context)
    if node.is_parallel and (not node.is_adaptive or not node.starts_inline):
        return ParallelStage(node, context)
    return _SequentialStage(node, context)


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
