"""New weights for a mix whose elements a later shard deals out.

Every shard makes the whole mixture and keeps its part, and each has stopped at another point. So
all must keep the old weights up to the furthest of those, and change them there together. If
one has read the mixture to its end, they hold for the rest of the pass.
"""

from collections.abc import Iterator
from typing import Any

from aiodata.errors import CheckpointError
from aiodata.plan.node import INFINITE, Node, State
from aiodata.plan.nodes.mix import Mix
from aiodata.plan.nodes.passing import Repeat
from aiodata.plan.nodes.shard import Shard, VirtualShards
from aiodata.plan.tree import walk

_THE_END = 2**62


def carry_over_weights(plan: Node, checkpoints: list[State]) -> None:
    # After a change of workers, even a single one passes over what the old ones had delivered.
    was_shared = any(each["workers"] > 1 or each["deal"] for each in checkpoints)
    for shard in walk(plan):
        if isinstance(shard, Shard) and (shard.count > 1 or (shard.automatic and was_shared)):
            for mix in walk(shard):
                if isinstance(mix, Mix):
                    _carry_over(plan, mix, checkpoints)


def _carry_over(plan: Node, mix: Mix, checkpoints: list[State]) -> None:
    states = [s for each in checkpoints for s in _states_of(mix.key, each["epochs"].values())]
    if not states or any("weights" not in state for state in states):  # version 2 has none
        return
    is_same = all(state["weights"] == mix.weights_at(state["delivered"]) for state in states)
    repeats = any(isinstance(n, Repeat) and mix in walk(n) for n in walk(plan))
    in_one_pass = not repeats and len({each["epoch"] for each in checkpoints}) == 1
    virtual = (n.count for n in walk(plan) if isinstance(n, VirtualShards) and mix in walk(n))
    weights = states[0]["weights"]
    earlier = {until: each for state in states for until, each in state.get("earlier", ())}
    has_ended = len(states) < next(virtual, checkpoints[0]["workers"]) or _THE_END in earlier
    furthest = _THE_END if has_ended else max(state["count"] for state in states)
    if furthest > max(earlier, default=0):  # also for the same weights: new workers forget it
        earlier[furthest] = weights
    if (
        in_one_pass
        and len(checkpoints) == checkpoints[0]["workers"]
        and not callable(mix.weights)
        and all(each.keys() <= {*mix.names} for each in (weights, *earlier.values()))
        and not (has_ended and (len(weights) < len(mix.names) or _may_be_endless(mix)))
    ):
        for state in states:
            state["earlier"] = sorted(map(list, earlier.items()))
    elif not is_same:
        raise CheckpointError(
            f"{mix.place} has other weights or datasets than the checkpoint, and comes before the "
            "shard, so the workers would disagree about the mixture. Resume from the list of all "
            "workers' states, and give a dataset weight 0 to leave it out; or put auto_shard on "
            "each dataset of the mix"
        )


def _may_be_endless(mix: Mix) -> bool:
    return any(node.cardinality() == INFINITE for node in walk(mix))


def _states_of(key: int, snapshots: Any) -> Iterator[State]:
    """The node's states in these snapshots, and in those of their passes and virtual shards."""
    for snapshot in filter(None, snapshots):
        for own_key, state in snapshot["states"].items():
            if own_key == key:
                yield state
            yield from _states_of(key, state.get("passes", {}).values())
            yield from _states_of(
                key, [s.get("snapshot") for s in state.get("shards", {}).values()]
            )
