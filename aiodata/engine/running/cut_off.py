"""Counts the work that a drain's timeout cuts off."""

from aiodata.engine.core.buffered import BufferedStage
from aiodata.engine.core.holding import HoldingStage
from aiodata.engine.core.stage import Stage
from aiodata.engine.stages.nested.interleave import InterleaveStage
from aiodata.plan.nodes.calls import Calls


def count_cut_off(stage: Stage) -> None:
    """For a stage whose tasks are about to be cancelled, and the stages that run in them."""
    if not stage.finished and (count := _in_work(stage)) > 0:
        stage.meter.count("cut_off", count)
    for above in stage.inputs:
        if not isinstance(above, BufferedStage):
            count_cut_off(above)


def _in_work(stage: Stage) -> int:
    if isinstance(stage.node, Calls) and stage.inputs:
        meter = stage.meter
        return stage.upstream.meter.elements - meter.elements - sum(meter.part_dropped)
    if isinstance(stage, InterleaveStage):
        return len(stage.inners())
    return sum(1 for _ in stage.holdings()) if isinstance(stage, HoldingStage) else 0
