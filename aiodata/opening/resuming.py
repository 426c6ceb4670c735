"""Turns the checkpoints of the old workers into this worker's starting state."""

from collections import Counter
from typing import Any

from aiodata.errors import CheckpointError
from aiodata.opening.manifest import Manifest, with_moved_paths
from aiodata.opening.preparing import Placed
from aiodata.plan.node import State
from aiodata.plan.origin import warn
from aiodata.runtime.checkpoint import read_checkpoint, refuse_unresumable
from aiodata.runtime.redeal import Passes, redeal_epochs
from aiodata.stages.shard import Shard


def read_states(resume: Any, allow_pickle: bool) -> list[State]:
    given = resume if isinstance(resume, list | tuple) else [resume]
    if not given:
        raise CheckpointError("resume is an empty list; it needs the state of every old worker")
    states = [read_checkpoint(data, allow_pickle) for data in given]
    return sorted(states, key=lambda state: state["index"])


def own_passes(
    states: list[State], placed: Placed, manifest: Manifest
) -> tuple[Passes, State | None]:
    """What is left for this worker by epoch, and its own old state if it simply goes on."""
    refuse_unresumable(placed.nodes)
    for state in states:
        manifest.check_pipeline(state)
        if moves := manifest.moves(state):
            state["epochs"] = with_moved_paths(state["epochs"], moves)
    workers, index = placed.worker
    if len(states) == 1 and (states[0]["workers"], states[0]["index"]) == placed.worker:
        return states[0]["epochs"], states[0]
    _check_complete(states, placed)
    if len(states) == workers:
        return states[index]["epochs"], states[index]
    if any(state["placement"] != states[0]["placement"] for state in states):
        raise CheckpointError(
            "the old workers had placed their shards in different ways, so their states cannot "
            "be dealt out. Resume on the old number of workers"
        )

    def warn_if_even() -> None:
        if any(isinstance(node, Shard) and node.even for node in placed.nodes.values()):
            warn(
                "elements that were held after the shard are dealt out as they are, so for the "
                "rest of this pass the workers' counts may differ by a few despite even="
            )

    old = [(state["epoch"], state["epochs"]) for state in states]
    return redeal_epochs(placed.plan, old, workers, index, warn_if_even), None


def _check_complete(states: list[State], placed: Placed) -> None:
    counts = sorted({state["workers"] for state in states})
    if len(counts) > 1:
        raise CheckpointError(f"the states come from different runs, with {counts} workers")
    found = Counter(state["index"] for state in states)
    if repeated := [index for index, times in found.items() if times > 1]:
        raise CheckpointError(f"the state of worker {repeated[0]} is repeated in resume")
    if missing := [index for index in range(counts[0]) if index not in found]:
        raise CheckpointError(
            f"the state of worker {', '.join(map(str, missing))} of {counts[0]} is missing. Worker "
            f"{placed.worker[1]} of {placed.worker[0]} resumes from its own state, or from the "
            "list of all old workers' states"
        )
