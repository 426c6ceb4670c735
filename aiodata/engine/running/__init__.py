"""From a plan to an open pipeline: its host task, and the iterators that read it."""

# The stages of the nodes in `plan/` and `operators/`. Any other node is defined beside its stage.
from aiodata.engine.calls import map  # noqa: A004, F401
from aiodata.engine.driver import operators  # noqa: F401
from aiodata.engine.stages import batch, interleave, mix, repeat, replay, shard, turns  # noqa: F401
