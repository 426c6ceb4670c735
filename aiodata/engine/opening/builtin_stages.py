"""Where the stages of the nodes in `plan.nodes` are. Each is imported when a plan first needs it.

Any other node is defined beside its stage.
"""

import functools
from importlib import import_module

from aiodata.plan.node import Node
from aiodata.plan.nodes.batch import Batch, GroupedBatch
from aiodata.plan.nodes.calls import Calls
from aiodata.plan.nodes.interleave import Interleave
from aiodata.plan.nodes.mix import Mix
from aiodata.plan.nodes.repeat import Repeat
from aiodata.plan.nodes.shard import Shard
from aiodata.plan.nodes.virtual import VirtualShards
from aiodata.plan.tree import walk

_HOMES: dict[type[Node], str] = {
    Batch: "batches.batch",
    Calls: "calls.map",
    GroupedBatch: "batches.grouped",
    Interleave: "nested.flat_map",
    Mix: "joins.mix",
    Repeat: "ordering.repeat",
    Shard: "ordering.shard",
    VirtualShards: "ordering.virtual",
}


def load_stages(plan: Node) -> None:
    """Importing a stage registers it, and how its state is shared among new workers."""
    for node in walk(plan):
        _load(type(node))  # type: ignore[arg-type]


@functools.cache
def _load(kind: type) -> None:
    for base, home in _HOMES.items():
        if issubclass(kind, base):
            import_module(f"aiodata.engine.stages.{home}")
