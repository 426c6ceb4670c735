"""Opens a plan, and counts the epochs of the dataset that it belongs to."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from aiodata import arguments
from aiodata.arguments import AUTOTUNE
from aiodata.errors import AiodataError, CheckpointError, ShardingError
from aiodata.opening.manifest import Identify, Manifest
from aiodata.opening.preparing import Placed, Preparer, place
from aiodata.opening.resuming import own_passes, read_states
from aiodata.plan.node import Node, State, Trait
from aiodata.plan.tree import find, walk
from aiodata.runtime.buffered import BufferedStage, relayed
from aiodata.runtime.checkpoint import Checkpointer
from aiodata.runtime.context import Context
from aiodata.runtime.host import Host
from aiodata.runtime.meter import Meter
from aiodata.runtime.outlet import AckMode, Outlet
from aiodata.runtime.redeal import Passes
from aiodata.runtime.run import Run
from aiodata.stages.shard import Shard


@dataclass
class Opener:
    """The one thing about a dataset that changes: how often it has been opened."""

    next_epoch: int = 0
    unfinished: bool = False  # the last counted opening did not reach its end
    entropy: dict[Any, int] = field(default_factory=dict)
    begun: Passes = field(default_factory=dict)  # later epochs that old workers had begun
    begun_placement: State | None = None

    def open(
        self,
        plan: Node,
        identify: Identify,
        *,
        resume: Any = None,
        epoch: int | None = None,
        background: bool = False,
        ack: AckMode = "auto",
        allow_pickle: bool = False,
    ) -> Outlet:
        epoch = arguments.optional_integer("epoch", epoch, 0)
        arguments.flag("background", background)
        counted = epoch is None or resume is not None
        first_check = None
        if resume is None:
            placed = place(plan, self.begun_placement if self.begun else None)
            manifest = Manifest(placed, self.entropy, identify)
            epoch = self._next(placed) if epoch is None else epoch
        else:
            states = read_states(resume, arguments.flag("allow_pickle", allow_pickle))
            placed = _placed_as_saved(plan, states)
            self.entropy = {}
            manifest = Manifest(placed, self.entropy, identify)
            epoch = self._restore(states, placed, manifest, epoch)
            if any(state["files"] for state in states):
                first_check = partial(manifest.check_files, states)
        placed.warn()

        preparer = Preparer(placed)
        run = Run(placed.options, preparer.inner, self.entropy, tracking=_tracks(placed.plan))
        meter = Meter(None)
        context = Context(run, epoch, placed.nodes, meter).resuming(self.begun.pop(epoch, None))
        root = context.build(_with_channel(preparer.plan, context))
        assert isinstance(root, BufferedStage)
        self.begun = {number: saved for number, saved in self.begun.items() if number > epoch}
        if counted:
            self.next_epoch, self.unfinished = epoch + 1, True
        return Outlet(
            Host(run, root, first_check),
            meter,
            Checkpointer(placed.nodes, epoch, dict(self.begun), manifest.header),
            background=background,
            ack=ack,
            on_complete=partial(self._completed, epoch),
        )

    def _completed(self, epoch: int) -> None:
        if epoch + 1 == self.next_epoch:
            self.unfinished = False

    def _next(self, placed: Placed) -> int:
        shards = (node for node in walk(placed.plan) if isinstance(node, Shard) and node.count > 1)
        for shard in shards if self.unfinished else ():
            if (shuffle := _reshuffle_around(placed.plan, shard)) is not None:
                raise ShardingError(
                    f"the last pass over this dataset was not finished, and {shuffle.place} feeds "
                    "a shard: if the other workers did not open it as often, they now shuffle "
                    f"differently. Say which epoch this is: open(epoch={self.next_epoch})"
                )
        return self.next_epoch

    def _restore(
        self, states: list[State], placed: Placed, manifest: Manifest, epoch: int | None
    ) -> int:
        passes, own = own_passes(states, placed, manifest)
        if epoch is not None and epoch != min(passes):
            raise CheckpointError(f"the checkpoint is of epoch {min(passes)}, but epoch={epoch}")
        self.entropy.update(own["entropy"] if own else {})
        self.begun, self.begun_placement = passes, placed.placement
        return min(passes)


def _reshuffle_around(plan: Node, shard: Shard) -> Node | None:
    """The reshuffle that decides what `shard` gets. A permutation of positions comes after it."""
    for node in walk(plan):
        if node.has(Trait.PER_EPOCH) and node.has(Trait.LOOKUP) and shard in walk(node):
            return node
    return find(shard, Trait.PER_EPOCH)


def _placed_as_saved(plan: Node, states: list[State]) -> Placed:
    try:
        placed = place(plan, states[0]["placement"])
        own = [s for s in states if (s["workers"], s["index"]) == placed.worker]
        return place(plan, own[0]["placement"]) if own and own[0] is not states[0] else placed
    except ShardingError as error:
        raise CheckpointError(f"cannot shard as the checkpoint's pipeline did: {error}") from error


def _with_channel(plan: Node, context: Context) -> Node:
    """The iterator only reads a channel: the last stage's own, where it has one."""
    if not plan.has(Trait.CONCURRENT):
        return relayed(plan)
    if context.saved is None or plan.has(Trait.TRANSPARENT):
        return plan
    # Restored elements come before the stage's own channel. One hand-off each would be slow.
    return relayed(plan, 0 if getattr(plan, "window", None) else AUTOTUNE)


def _tracks(plan: Node) -> bool:
    """Whether elements carry tickets. Refuses a plan that would need them and cannot have them."""
    trackable = True
    for node in walk(plan):
        if node.has(Trait.UNTRACKABLE) and find(node, Trait.LIVE):
            trackable = False
            if source := find(node, Trait.ACKNOWLEDGES):
                raise AiodataError(
                    f"{node.place} cannot tell which elements its outputs were made from, so "
                    f"{source.place} could not acknowledge them. Use map, flat_map, scan or batch"
                )
    if not trackable and (source := find(plan, Trait.ACKNOWLEDGES)):
        raise AiodataError(f"{source.place} cannot be combined with an Inbox that is not tracked")
    return trackable and find(plan, Trait.LIVE) is not None
