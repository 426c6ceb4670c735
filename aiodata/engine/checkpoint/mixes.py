"""New weights for a mix whose elements a later shard deals out.

Every shard makes the whole mixture and keeps its part, and each has stopped at another point. So
all must keep the old weights up to the furthest of those, and change them there together.
"""

from collections.abc import Iterator
from typing import Any

from aiodata.errors import CheckpointError
from aiodata.plan.node import Node, State
from aiodata.plan.nodes.mix import Mix
from aiodata.plan.nodes.repeat import Repeat
from aiodata.plan.nodes.shard import Shard
from aiodata.plan.tree import walk


def carry_over_weights(plan: Node, checkpoints: list[State]) -> None:
    for shard in walk(plan):
        if isinstance(shard, Shard) and shard.count > 1:
            for mix in walk(shard):
                if isinstance(mix, Mix):
                    _carry_over(plan, mix, checkpoints)


def _carry_over(plan: Node, mix: Mix, checkpoints: list[State]) -> None:
    states = [s for each in checkpoints for s in _states_of(mix.key, each["epochs"].values())]
    known = [state for state in states if "weights" in state]  # version 2 has none
    if all(state["weights"] == mix.weights_at(state["delivered"]) for state in known):
        return
    repeats = any(isinstance(n, Repeat) and mix in walk(n) for n in walk(plan))
    in_one_pass = not repeats and len({each["epoch"] for each in checkpoints}) == 1
    can_go_on = all(
        "until" not in state and state["weights"].keys() <= {*mix.names} for state in known
    )
    is_complete = len(checkpoints) == checkpoints[0]["workers"] <= len(states)
    if not (in_one_pass and can_go_on and is_complete) or callable(mix.weights):
        raise CheckpointError(
            f"{mix.place} has other weights or datasets than the checkpoint, and comes before the "
            "shard, so the workers would disagree about the mixture. Resume from the list of all "
            "workers' states, and give a dataset weight 0 to leave it out; or put auto_shard on "
            "each dataset of the mix"
        )
    until = max(state["count"] for state in states)
    for state in states:
        state.update(earlier=state["weights"], until=until)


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
