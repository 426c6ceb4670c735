"""The plan that one DataLoader worker of one rank runs."""

from collections.abc import Iterator

from aiodata.errors import AiodataError, ShardingError
from aiodata.integrations.torch.device import ToDevice
from aiodata.plan.node import INFINITE, Node, Trait
from aiodata.plan.origin import warn
from aiodata.plan.sharding.policies import AutoShard
from aiodata.plan.tree import find, rewrite, walk

Share = tuple[int, int]  # how many there are, and which this is


def requested_ranks(plan: Node) -> Share | None:
    """The ranks of the plan's own auto_shard. It says one wherever it found no launcher."""
    requests = {(node.workers, node.index) for node in walk(plan) if isinstance(node, AutoShard)}
    if len(requests) > 1:
        raise ShardingError(
            f"TorchDataset needs every auto_shard to name the same worker, got {sorted(requests)}"
        )
    return next((request for request in requests if request[0] > 1), None)


def worker_plan(plan: Node, ranks: Share, workers: Share | None, origin: str) -> Node:
    """`workers` is None outside a DataLoader worker."""
    if workers is not None:
        _check_runs_in_worker(plan)
    per_rank, worker = workers or (1, 0)
    # Numbered so, a rank has the same positions however many workers it has.
    count, index = ranks[0] * per_rank, worker * ranks[0] + ranks[1]
    if not _has_request(plan):
        return AutoShard(inputs=(plan,), workers=count, index=index, origin=origin)
    if count > 1:
        _check_after_shard(plan, per_rank)
    return rewrite(
        plan,
        lambda n: n.changed(workers=count, index=index) if isinstance(n, AutoShard) else None,
    )


def _has_request(plan: Node) -> bool:
    return any(isinstance(node, AutoShard) for node in walk(plan))


def _after_shard(node: Node) -> Iterator[Node]:
    if not isinstance(node, AutoShard) and _has_request(node):
        yield node
        for each in node.inputs:
            yield from _after_shard(each)


def _check_after_shard(plan: Node, per_rank: int) -> None:
    for node in _after_shard(plan):
        for branch in node.inputs:
            if not _has_request(branch) and branch.cardinality() != INFINITE:
                raise ShardingError(
                    f"every worker would repeat the elements of {branch.place}, as only another "
                    f"input of {node.place} has auto_shard. Put auto_shard after it"
                )
        if per_rank > 1 and node.has(Trait.POSITIONAL):
            warn(
                f"{node.place} comes after auto_shard, so it applies to each of the DataLoader's "
                f"{per_rank} workers, not to the rank as a whole"
            )


def _check_runs_in_worker(plan: Node) -> None:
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
