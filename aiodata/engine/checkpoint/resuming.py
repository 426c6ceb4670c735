"""Turns the checkpoints of the old workers into this worker's starting state."""

import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from aiodata.engine.checkpoint.file_records import Identify, digest_of_names
from aiodata.engine.checkpoint.manifest import Manifest, listed_urls, read_checkpoint
from aiodata.engine.core.resharding import NEEDS_VIRTUAL_SHARDS, Passes, reshard_epochs
from aiodata.engine.stages.shuffle import Shuffle
from aiodata.engine.stages.signing import with_moved_paths
from aiodata.errors import CheckpointError, ShardingError
from aiodata.migrations.checkpoints import upgrade_long_lists
from aiodata.plan.node import INFINITE, Node, State, Trait, find, refuse_unresumable, rewrite, walk
from aiodata.plan.nodes.mix import Mix
from aiodata.plan.nodes.passing import Repeat
from aiodata.plan.nodes.shard import Shard, VirtualShards
from aiodata.plan.placing import Placed, numbered, place

_QUICK_TO_DECODE_BYTES = 1 << 20
_THE_END = 2**62  # of a mixture


@dataclass(frozen=True)
class Begun:
    """The epochs that a checkpoint's workers had begun. They end as they began."""

    passes: Passes = field(default_factory=dict)
    placements: dict[int, State] = field(default_factory=dict)
    deal: tuple[str, int] | None = None  # names the last change of workers, and its last epoch

    def after(self, epoch: int) -> "Begun":
        later = [number for number in self.passes if number > epoch]
        passes, placements = ({n: own[n] for n in later} for own in (self.passes, self.placements))
        return Begun(passes, placements, self.deal if later else None)


def read_states(resume: Any, allow_pickle: bool) -> list[State]:
    given = resume if isinstance(resume, list | tuple) else [resume]
    if not given:
        raise CheckpointError("resume is an empty list; it needs the state of every old worker")
    if missing := [number for number, data in enumerate(given) if data is None]:
        raise CheckpointError(f"a worker's state is missing: resume[{missing[0]}] is None")
    states = [read_checkpoint(data, allow_pickle) for data in given]
    for state, data in zip(states, given, strict=True):
        state["checksum"] = f"{zlib.crc32(data):08x}"
    return sorted(states, key=lambda state: state["index"])


def large_states(resume: Any) -> list[bytes] | None:
    """The checkpoints, if decoding them would hold an event loop for too long."""
    given = resume if isinstance(resume, list | tuple) else [resume]
    if not all(isinstance(data, bytes | bytearray | memoryview) for data in given):
        return None
    return list(map(bytes, given)) if sum(map(len, given)) > _QUICK_TO_DECODE_BYTES else None


def placed_as(plan: Node, placement: State | None) -> Placed:
    """Places the shards, and records or restores the size of each shuffle buffer that feeds one.

    Workers stop at different points of the sequence that they share. If another size changed it
    from those points on, they would no longer agree on it. Nor would a resume by position, which
    makes a stretch of it again.
    """
    placed = place(plan, placement)
    shards = [node for node in walk(placed.plan) if isinstance(node, Shard) and node.count > 1]
    repeatable = [placed.plan] if placed.by_position else shards
    sizes = {n.key: n.size for top in repeatable for n in walk(top) if isinstance(n, Shuffle)}
    if saved := placement and placement["buffers"]:

        def resize(node: Node) -> Node:
            is_saved = isinstance(node, Shuffle) and node.key in saved
            return node.changed(size=saved[node.key]) if is_saved else node

        plan, nodes = numbered(rewrite(placed.plan, resize))
        placed, sizes = replace(placed, plan=plan, nodes=nodes), {**sizes, **saved}
    placed.placement["buffers"] = sizes
    return placed


class Resumption:
    """Checks the states against the pipeline, and finds what is left for this worker."""

    def __init__(self, plan: Node, states: list[State], identify: Identify) -> None:
        self._plan = plan
        self._states = states
        self._identify = identify
        self._manifests: list[Manifest] = []
        first = self._manifest(states[0]["placements"][states[0]["epoch"]])
        placed = first.placed
        refuse_unresumable(placed.nodes)
        lists = {key: node.files()[0] for key, node in placed.nodes.items()}
        upgrade_long_lists(states, lists, digest_of_names)
        known_moves: dict[Any, dict[str, str]] = {}
        for state in states:
            self._manifest(state["placements"][state["epoch"]]).check_pipeline(state)
            if moves := first.moved_files(state, known_moves):
                state["epochs"] = with_moved_paths(state["epochs"], moves)
        signed = [state for state in states if state.get("stand_ins")]
        urls = listed_urls(placed.nodes) if signed else {}
        for state in signed:
            state["epochs"] = with_moved_paths(state["epochs"], urls)
        own = next((s for s in states if (s["workers"], s["index"]) == placed.worker), None)
        if own is None or len(states) > 1:
            _check_complete(states, placed)
        _carry_over_weights(placed.plan, states)
        self.begun = self._dealt_anew(*placed.worker) if own is None else self._continued(own)
        self.entropy: dict[Any, int] = {} if own is None else own["entropy"]
        self.epoch = min(self.begun.passes)
        self.manifest = self._manifest(self.begun.placements[self.epoch])

    def _manifest(self, placement: State) -> Manifest:
        for manifest in self._manifests:
            if manifest.placed.placement == placement:
                return manifest
        try:
            self._manifests.append(Manifest(placed_as(self._plan, placement), self._identify))
        except ShardingError as error:
            message = f"cannot shard as the checkpoint's pipeline did: {error}"
            raise CheckpointError(message) from error
        return self._manifests[-1]

    def _placements(self, first: int) -> dict[int, State]:
        """For each epoch that some worker has begun. One that is ahead has passed those between."""
        known = {e: each for state in self._states for e, each in state["placements"].items()}
        return {e: known[min(n for n in known if n >= e)] for e in range(first, max(known) + 1)}

    def _continued(self, own: State) -> Begun:
        placements = self._placements(own["epoch"]) | own["placements"]
        return Begun({epoch: {} for epoch in placements} | own["epochs"], placements, own["deal"])

    def _dealt_anew(self, workers: int, index: int) -> Begun:
        states, plan = self._states, self._manifests[0].placed.plan
        if any(state["by_position"] for state in states):
            refuse_positions_on_other_workers(plan)
        placements = self._placements(min(state["epoch"] for state in states))
        if any(placements[e] != own for s in states for e, own in s["placements"].items()):
            raise CheckpointError(
                "the old workers had placed their shards in different ways, so their states "
                "cannot be dealt out. Resume on the old number of workers"
            )
        placed = {epoch: self._manifest(each).placed for epoch, each in placements.items()}
        old = [(state["epoch"], state["epochs"]) for state in states]
        passes = reshard_epochs(lambda epoch: placed[epoch].plan, old, workers, index)
        placements = {epoch: each.placement for epoch, each in placed.items()}
        name = zlib.crc32("".join(state["checksum"] for state in states).encode())
        return Begun(passes, placements, (f"{name:08x}", max(passes)))


def refuse_positions_on_other_workers(plan: Node) -> None:
    if not find(plan, Trait.VIRTUAL_SHARDS):
        raise CheckpointError(NEEDS_VIRTUAL_SHARDS)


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
    for deal, index in {state["deal"]: state["index"] for state in states if state["deal"]}.items():
        for other in states:
            if other["epoch"] <= deal[1] and other["deal"] != deal:
                raise CheckpointError(
                    f"the states of workers {index} and {other['index']} come from different "
                    "runs: they did not resume from the same list of states"
                )


def _carry_over_weights(plan: Node, checkpoints: list[State]) -> None:
    """New weights for a mix whose elements a later shard deals out.

    Every shard makes the whole mixture and keeps its part, and each has stopped at another point.
    So all must keep the old weights up to the furthest of those, and change them there together.
    If one has read the mixture to its end, they hold for the rest of the pass.
    """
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
    later = [n for n in walk(plan) if isinstance(n, Repeat | VirtualShards) and mix in walk(n)]
    virtual = (node.count for node in later if isinstance(node, VirtualShards))
    weights = states[0]["weights"]
    earlier = {until: each for state in states for until, each in state.get("earlier", ())}
    has_ended = len(states) < next(virtual, checkpoints[0]["workers"]) or _THE_END in earlier
    furthest = _THE_END if has_ended else max(state["count"] for state in states)
    if furthest > max(earlier, default=0):  # also for the same weights: new workers forget it
        earlier[furthest] = weights

    repeats = any(isinstance(node, Repeat) for node in later)
    in_one_pass = not repeats and len({each["epoch"] for each in checkpoints}) == 1
    has_every_worker = len(checkpoints) == checkpoints[0]["workers"]
    is_scheduled = callable(mix.weights)
    lost_a_dataset = any(each.keys() - {*mix.names} for each in (weights, *earlier.values()))
    # Old weights that hold to the end would never reach a new dataset, or never give way.
    is_too_late = has_ended and (len(weights) < len(mix.names) or _may_be_endless(mix))
    if in_one_pass and has_every_worker and not (is_scheduled or lost_a_dataset or is_too_late):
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
            shards = (shard.get("snapshot") for shard in state.get("shards", {}).values())
            yield from _states_of(key, [*state.get("passes", {}).values(), *shards])
