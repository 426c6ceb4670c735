"""The plan that one DataLoader worker of one rank runs."""

from aiodata.engine.opening.preparing import place
from aiodata.errors import AiodataError, ShardingError
from aiodata.integrations.torch.device import ToDevice
from aiodata.log import advise, warn
from aiodata.options import AutoShardPolicy
from aiodata.plan.node import INFINITE, Node, Trait
from aiodata.plan.nodes.calls import Map
from aiodata.plan.nodes.shard import element_shards
from aiodata.plan.sharding.launcher import ALONE, Share
from aiodata.plan.sharding.policies import AutoShard
from aiodata.plan.sharding.requests import after_requests, requests, unsharded_inputs, with_requests
from aiodata.plan.tree import find, walk


def requested_ranks(plan: Node) -> tuple[Share | None, Share]:
    """The ranks that the plan's own auto_shard was given, and those that it found by itself."""
    found = requests(plan)
    shares = {(node.workers, node.index) for node in found}
    if len(shares) > 1:
        raise ShardingError(
            f"TorchDataset needs every auto_shard to name the same worker, got {sorted(shares)}"
        )
    share = next(iter(shares), ALONE)
    was_given = share != ALONE and not all(node.asks_launcher for node in found)
    return (share, ALONE) if was_given else (None, share)


def worker_plan(plan: Node, ranks: Share, workers: Share, origin: str) -> Node:
    # Numbered so, a rank has the same positions however many workers it has.
    count, index = ranks[0] * workers[0], workers[1] * ranks[0] + ranks[1]
    if any(node.virtual_shards for node in requests(plan)):
        # A loader's workers take turns, so each turn must cover the same shards on any ranks.
        index = ranks[1] * workers[0] + workers[1]
    if not requests(plan):
        return AutoShard(inputs=(plan,), workers=count, index=index, origin=origin)
    return with_requests(plan, lambda node: node.changed(workers=count, index=index))


def check_after_shard(plan: Node, per_rank: int) -> None:
    for node in after_requests(plan):
        for branch in unsharded_inputs(node):
            if branch.cardinality() != INFINITE:
                raise ShardingError(
                    f"every worker would repeat the elements of {branch.place}, as only another "
                    f"input of {node.place} has auto_shard. Put auto_shard after it"
                )
        if per_rank > 1 and node.has(Trait.POSITIONAL):
            warn(
                f"{node.place} comes after auto_shard, so it applies to each of the DataLoader's "
                f"{per_rank} workers, not to the rank as a whole"
            )


def last_map(plan: Node) -> Map | None:
    """The last of the user's maps that does any work."""
    maps = (node for node in walk(plan) if isinstance(node, Map) and node.kind == Map.kind)
    return next((node for node in maps if not node.is_identity), None)


def check_repeated_work(plan: Node) -> None:
    """Opening warns only of parallel maps, but here the user may not know where the shard is."""
    placed = place(plan)
    if placed.warnings or AutoShardPolicy.DATA not in placed.placement["policies"]:
        return
    for shard in element_shards(placed.plan):
        if node := last_map(shard):
            advise(
                f"each of {shard.count} workers runs {node.place} on all elements, and keeps "
                f"one in {shard.count}. Put auto_shard() before it, or mark its function "
                "with aiodata.stateless"
            )


def check_runs_in_worker(plan: Node) -> None:
    if source := find(plan, Trait.LIVE):
        raise AiodataError(
            f"a DataLoader worker has only a copy of {source.place}, and would receive nothing. "
            "Use num_workers=0"
        )
    for node in walk(plan):
        if isinstance(node, ToDevice) and node.device.type != "cpu":
            raise AiodataError(
                f"{node.place} cannot deliver to {node.device} from a DataLoader worker. "
                "Use to_torch() with the DataLoader's pin_memory=True, or num_workers=0"
            )
