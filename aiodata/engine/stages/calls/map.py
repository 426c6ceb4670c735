"""Chooses how the calls of a map or a filter run."""

from aiodata.engine.core.context import Context
from aiodata.engine.core.stage import PassStage, Stage, runs, start
from aiodata.engine.stages.calls.inline import SequentialStage
from aiodata.plan.nodes.calls import Calls, Fused, Map
from aiodata.plan.nodes.virtual import copies_of


@runs(Calls)
def _start_calls(node: Calls, context: Context) -> Stage:
    if node.is_parallel and copies_of(node, context.nodes) > 1:
        from aiodata.engine.stages.calls.shared import SharingStage

        return (SequentialStage if node.starts_inline else SharingStage)(node, context)
    if node.is_adaptive and context.run.budget.tuning:
        from aiodata.engine.stages.calls.adaptive import AdaptiveStage

        return AdaptiveStage(node, context)
    if node.is_parallel and (not node.is_adaptive or not node.starts_inline):
        from aiodata.engine.stages.calls.parallel import ParallelStage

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
