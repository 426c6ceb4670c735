"""The plan that one DataLoader worker of one rank runs.

The ranks divide the data first, and then each rank's workers divide its share. So that share does
not depend on how many workers this rank, or any other, has.
"""

from collections.abc import Callable, Sequence
from functools import partial

from aiodata.errors import AiodataError, ShardingError
from aiodata.integrations.torch.tensors import ToDevice
from aiodata.log import advise
from aiodata.options import AutoShardPolicy
from aiodata.plan.launcher import ALONE, Share
from aiodata.plan.node import INFINITE, Node, Trait, find, first_varying, rewrite, walk
from aiodata.plan.nodes.calls import Map
from aiodata.plan.nodes.shard import BlockShard, Shard, element_shards
from aiodata.plan.placing import options_of, place
from aiodata.plan.sharding import AutoShard, requests, with_requests

_AMONG_WORKERS = "shard among the DataLoader's workers"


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


def auto_sharded(plan: Node, share: Share, origin: str) -> Node:
    """With that share at the plan's own auto_shard, or at a new one at its end."""
    if not requests(plan):
        plan = AutoShard(inputs=(plan,), workers=1, index=0, origin=origin)
    return with_requests(plan, lambda node: node.changed(workers=share[0], index=share[1]))


def rank_plan(plan: Node, ranks: Share, origin: str) -> Node:
    if requests(plan) or not _own_shards(plan, ranks):
        plan = auto_sharded(plan, ranks, origin)
    if ranks != ALONE:
        _check_branches(plan, requests(plan) or _own_shards(plan, ranks))
    return plan


def without_own_shards(plan: Node, ranks: Share) -> Node:
    """For a loader that shares the elements among the ranks by itself."""
    own = [] if requests(plan) or ranks == ALONE else _own_shards(plan, ranks)
    if folded := next((node for node in own if not isinstance(node, Shard)), None):
        raise ShardingError(
            f"accelerate shares this TorchDataset among the ranks, so leave out the shard before "
            f"{folded.place}"
        )
    return rewrite(plan, lambda n: n.input if _share_of(n) == ranks else None) if own else plan


def _share_of(node: Node) -> Share | None:
    if isinstance(node, Shard):
        return (node.count, node.index) if node.count > 1 else None
    # global_shuffle folds the shard before it into the range that it permutes.
    numbers = vars(node).get("numbers") if node.kind == "global_shuffle" else None
    return (numbers.step, numbers.start % numbers.step) if numbers and numbers.step > 1 else None


def _own_shards(plan: Node, ranks: Share) -> list[Node]:
    """The user's shards that already leave this rank its share."""
    shards = {node: share for node in walk(plan) if (share := _share_of(node))}
    if ranks == ALONE:
        return [node for node in shards if isinstance(node, Shard)]
    if own := [node for node, share in shards.items() if share == ranks]:
        return own
    for node, (count, index) in shards.items():
        if ranks[0] % count == 0:
            raise ShardingError(
                f"cannot tell whether {node.place} is the share of rank {ranks[1]} of {ranks[0]}. "
                f"If so, give TorchDataset num_ranks={count} and rank={index}. If every rank has "
                "that same part, put auto_shard() after it"
            )
    return []


def _check_branches(node: Node, shards: Sequence[Node]) -> None:
    for branch in () if node in shards else node.inputs:
        if any(each in shards for each in walk(branch)):
            _check_branches(branch, shards)
        elif branch.cardinality() != INFINITE:
            raise ShardingError(
                f"every rank would repeat the elements of {branch.place}, as only another input "
                f"of {node.place} is sharded. Shard after it"
            )


def worker_plan(plan: Node, workers: Share, origin: str) -> Node:
    """One worker's part of what `rank_plan` gave."""
    if workers == ALONE:
        return plan
    count, index = workers

    def by_element(node: Node) -> Node:
        if reason := first_varying(node):
            raise ShardingError(
                f"each DataLoader worker must run all up to {node.place}, and keep its part. But "
                f"{reason}. Or use num_workers=0"
            )
        return Shard(inputs=(node,), count=count, index=index, name=_AMONG_WORKERS, origin=origin)

    def widened(node: AutoShard, *, runs: bool = False) -> Node:
        # Workers take turns, so each turn must cover the same virtual shards on any ranks.
        adjacent = runs or node.virtual_shards
        own = node.index * count + index if adjacent else index * node.workers + node.index
        return node.changed(workers=node.workers * count, index=own)

    def divided(node: Node, at_request: Callable[[AutoShard], Node]) -> Node:
        """At the rank's shard, or after the last stage that needs the rank's whole share."""
        if isinstance(node, AutoShard):
            return at_request(node)
        if _share_of(node):
            if not isinstance(node, Shard):
                return by_element(node)
            return node.changed(count=node.count * count, index=index * node.count + node.index)
        if not any(isinstance(each, AutoShard) or _share_of(each) for each in walk(node)):
            return node if node.cardinality() == INFINITE else by_element(node)
        if node.kind == "take" and _is_endless(node.input):  # no worker runs short of its part
            whole = node.arguments()["count"]
            node = node if whole < 0 else node.changed(count=len(range(index, whole, count)))
        elif node.has(Trait.POSITIONAL):
            return by_element(node)
        return node.over(*(divided(each, at_request) for each in node.inputs))

    if options_of(plan).distribute.auto_shard_policy is AutoShardPolicy.OFF:
        return with_requests(plan, widened)
    if all(node.workers == 1 for node in requests(plan)):
        return divided(plan, widened)
    placed = place(plan)
    if placed.placement["policies"] != place(with_requests(plan, widened)).placement["policies"]:
        return divided(plan, by_element)  # there are files for all ranks, but not for their workers
    runs = _kinds_of_shard(placed.plan) == {BlockShard}  # a rank's blocks are one run
    return divided(plan, partial(widened, runs=runs))


def _is_endless(plan: Node) -> bool:
    whole = rewrite(plan, lambda node: node.input if isinstance(node, AutoShard) else None)
    return whole.cardinality() == INFINITE


def _kinds_of_shard(placed: Node) -> set[type]:
    return {type(node) for node in walk(placed) if node.has(Trait.WORKER_SHARD)}


def needs_equal_workers(plan: Node) -> str | None:
    """What makes the share of a rank depend on its number of workers after all."""
    for node in requests(plan):
        if node.virtual_shards or node.even:
            return f"{'virtual_shards' if node.virtual_shards else 'even'}= in {node.place}"
    mixed = len(_kinds_of_shard(place(plan).plan)) > 1
    return "sharding some sources by block and others not" if mixed else None


def varying_order(plan: Node) -> str | None:
    """Why two runs would give other elements at the same place. Their noise may differ."""
    for node in walk(plan):
        is_noise = node.kind == "random_map" and node.has(Trait.ONE_TO_ONE)
        if not is_noise and (reason := node.varies()):
            return f"{node.place} {reason}"
    return None


def last_map(plan: Node) -> Map | None:
    """The last of the user's maps that does any work."""
    maps = (node for node in walk(plan) if isinstance(node, Map) and node.kind == Map.kind)
    return next((node for node in maps if not node.is_identity), None)


def check_repeated_work(plan: Node) -> None:
    """Opening warns only of parallel maps, but here the user may not know where the shard is."""
    placed = place(plan)
    for shard in walk(placed.plan):
        if shard.name == _AMONG_WORKERS and (node := last_map(shard)):
            advise(
                f"each of the DataLoader's workers runs {node.place} on all of the rank's "
                f"elements, as they are divided only after {shard.input.place}. Put the map after "
                "that stage, and after auto_shard()"
            )
    if placed.advice or AutoShardPolicy.DATA not in placed.placement["policies"]:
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
