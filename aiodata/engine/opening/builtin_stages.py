"""Importing these modules registers the stages of operators and of the nodes in `plan.nodes`."""

from aiodata.engine.driver import operator_stage
from aiodata.engine.stages import batch, mix, repeat, replay, shard, virtual
from aiodata.engine.stages.calls import map as map_stages
from aiodata.engine.stages.nested import flat_map, interleave
from aiodata.engine.stages.sources import single_reads, stream_stage

__all__ = [
    "batch",
    "flat_map",
    "interleave",
    "map_stages",
    "mix",
    "operator_stage",
    "repeat",
    "replay",
    "shard",
    "single_reads",
    "stream_stage",
    "virtual",
]
