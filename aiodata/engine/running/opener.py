"""Optimizes a plan and opens it, and counts the epochs of the dataset that it belongs to."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from aiodata import arguments
from aiodata.arguments import AUTOTUNE
from aiodata.engine.acks.receipts import AckMode
from aiodata.engine.acks.tracker import needs_tracking
from aiodata.engine.checkpoint.checkpointer import Checkpointer
from aiodata.engine.checkpoint.file_records import Identify
from aiodata.engine.checkpoint.manifest import Manifest
from aiodata.engine.checkpoint.resuming import (
    Begun,
    Resumption,
    large_states,
    placed_as,
    read_states,
    refuse_positions_on_other_workers,
)
from aiodata.engine.core.buffered import BufferedStage
from aiodata.engine.core.context import Context, Run
from aiodata.engine.core.resharding import REFUSAL, reshard_epochs
from aiodata.engine.core.stage import build
from aiodata.engine.running.host import Host
from aiodata.engine.running.iterator import DatasetIterator
from aiodata.engine.running.pipeline import OpenPipeline
from aiodata.engine.stages.positions import marked, with_marks
from aiodata.engine.stages.read_twice import check_live_sources
from aiodata.engine.stages.shard import GUESSED_EPOCH, out_of_step
from aiodata.engine.stats.meter import Meter
from aiodata.errors import CheckpointError
from aiodata.plan.node import Node, State, Trait, find, refuse_unresumable, rewrite, walk
from aiodata.plan.nodes.calls import Calls
from aiodata.plan.nodes.passing import WithOptions, relayed
from aiodata.plan.nodes.shard import Shard, shard_identity
from aiodata.plan.optimizer import (
    COLUMNAR_BATCHING,
    SHARD_PUSHDOWN,
    counts_failures,
    giving_columns,
    is_declined,
    optimize,
    rules_for,
)
from aiodata.plan.placing import Placed, numbered, options_of, place
from aiodata.plan.seeds import Seeded, fresh_entropy
from aiodata.plan.sharding import AutoShard
from aiodata.plan.text import plan_text, printable


class Preparer:
    """Optimizes a pipeline, and then each inner dataset that its functions return."""

    def __init__(self, placed: Placed) -> None:
        self._options = placed.options
        self._in_step = counts_failures(placed.plan)
        # A checkpoint records this for the pipeline, and so for its inner datasets too.
        ignores = find(placed.plan, Trait.IGNORES_ERRORS) is not None
        self._pushes: bool = placed.placement["pushdown"] and not ignores
        self._last: tuple[Node, tuple[Node, dict[int, Node]]] | None = None
        injects = not is_declined(placed.plan)
        rules = rules_for(placed.options.optimization, in_step=self._in_step, injects=injects)
        self.plan = optimize(placed.plan, rules)
        resumes = not any(node.cannot_resume() for node in placed.nodes.values())
        self.marks = placed.by_position and resumes
        if self.marks:
            self.plan = with_marks(self.plan)

    def inner(self, plan: Node) -> tuple[Node, dict[int, Node]]:
        if self._last is None or self._last[0] is not plan:
            prepared, nodes = self._prepare(plan)
            self._last = plan, (marked(prepared) if self.marks else prepared, nodes)
        return self._last[1]

    def _prepare(self, plan: Node) -> tuple[Node, dict[int, Node]]:
        options = self._options
        if any(isinstance(node, WithOptions | Shard | AutoShard) for node in walk(plan)):
            pushes = self._pushes and SHARD_PUSHDOWN.is_on(options_of(plan).optimization)
            placed = place(plan, {"policies": None, "pushdown": pushes}, options)
            placed.warn()
            plan, keyed, options = placed.plan, placed.nodes, placed.options
        else:
            plan, keyed = numbered(rewrite(plan, lambda node: node.configured(options)))
        # From now on, since this dataset may have inner ones of its own.
        self._in_step = self._in_step or counts_failures(plan)
        rules = rules_for(options.optimization, in_step=self._in_step, injects=False)
        return optimize(plan, rules), keyed


def explain(plan: Node) -> str:
    placed = place(plan)
    placed.warn()
    text = plan_text(Preparer(placed).plan)
    has_auto_shard = bool(placed.placement["policies"])
    return f"{text}\n{printable(_worker_count_verdict(placed))}" if has_auto_shard else text


def _worker_count_verdict(placed: Placed) -> str:
    """Rehearses a change of the worker count, so that the answer is the one a resume would give."""
    if "fixed" in placed.placement:
        return f"{REFUSAL}: its auto_shard calls disagree on the number of workers or the index"
    try:
        refuse_unresumable(placed.nodes)
    except CheckpointError as error:
        return f"{REFUSAL}: {error}"
    try:
        if placed.by_position:
            refuse_positions_on_other_workers(placed.plan)
        reshard_epochs(lambda _: placed.plan, [(0, {})], 1, 0)
    except CheckpointError as error:
        return str(error)
    return "can resume on another number of workers"


@dataclass(eq=False, repr=False)
class Opener:
    """The one thing about a dataset that changes: how often it has been opened."""

    next_epoch: int = 0
    unfinished: bool = False  # the last counted opening did not reach its end
    entropy: dict[Any, int] = field(default_factory=dict)
    begun: Begun = field(default_factory=Begun)

    def iterator(self, plan: Node, identify: Identify, **settings: Any) -> DatasetIterator[Any]:
        """Opens the plan on an event loop. A large checkpoint is restored on a thread."""
        _check_settings(**settings)
        reopen = partial(self.open, plan, identify, **settings)
        given = large_states(settings["resume"])
        iterator = DatasetIterator[Any](partial(reopen, resume=given) if given else reopen())
        iterator._reopen = reopen
        return iterator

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
        columns: bool = False,
    ) -> OpenPipeline:
        """`columns`: the consumer reads whole chunks on this loop, and takes blocks of columns."""
        _check_settings(ack=ack, background=background, allow_pickle=allow_pickle)
        epoch = arguments.optional_integer("epoch", epoch, 0)
        counted = epoch is None or resume is not None
        guessed = epoch is None and resume is None and self.unfinished
        first_check = None
        if resume is None:
            epoch = self.next_epoch if epoch is None else epoch
            begun = self.begun if epoch in self.begun.passes else Begun()
            manifest = Manifest(placed_as(plan, begun.placements.get(epoch)), identify)
            entropy = self.entropy
        else:
            states = read_states(resume, allow_pickle)
            left = Resumption(plan, states, identify)
            if epoch not in (None, left.epoch):
                raise CheckpointError(f"the checkpoint is of epoch {left.epoch}, but epoch={epoch}")
            epoch, manifest, begun, entropy = left.epoch, left.manifest, left.begun, left.entropy
            if any(state["files"] for state in states):
                first_check = partial(self._check_files, manifest, states, replace(self))
        placed = manifest.placed
        if guessed and (reshuffle := _reshuffle_feeding_a_shard(placed.plan)):
            raise out_of_step(reshuffle, epoch)
        placed.warn()

        entropy.setdefault("all", fresh_entropy())
        preparer = Preparer(placed)
        tracking = needs_tracking(placed.plan)
        run = Run(placed.options, preparer.inner, entropy, by_position=preparer.marks)
        if find(plan, Trait.LIVE):
            check_live_sources(plan, run)
        run.shared.update({GUESSED_EPOCH: epoch} if guessed else {})
        meter = Meter(None)
        context = Context(run, epoch, placed.nodes, meter, tracking=tracking)
        context = context.resuming(begun.passes.get(epoch))
        last = _with_channel(preparer.plan, context)
        if columns and COLUMNAR_BATCHING.is_on(placed.options.optimization):
            last = giving_columns(last) or last
        root = build(last, context)
        assert isinstance(root, BufferedStage)

        later = begun.after(epoch)
        self.entropy = entropy
        self.begun = later if begun.passes else self.begun.after(epoch)
        if counted:
            self.next_epoch, self.unfinished = epoch + 1, True
        placements = {epoch: placed.placement, **later.placements}
        header = partial(manifest.header, placements=placements, entropy=entropy, deal=begun.deal)
        return OpenPipeline(
            Host(run, root, first_check),
            meter,
            Checkpointer(placed.nodes, epoch, later.passes, header),
            background=background,
            ack=ack,
            on_complete=partial(self._completed, epoch if counted else None),
        )

    def _completed(self, epoch: int | None) -> None:
        # A pass with epoch= was counted on no worker, so it cannot bring them back in step.
        if epoch == self.next_epoch - 1:
            self.unfinished = False

    def _check_files(self, manifest: Manifest, states: list[State], before: "Opener") -> None:
        try:
            manifest.check_files(states)
        except Exception:
            self.__dict__.update(before.__dict__)  # a fresh start must not go on from the state
            raise


def _check_settings(**settings: Any) -> None:
    arguments.choice("ack", settings["ack"], ("auto", "manual"))
    for name in ("background", "allow_pickle"):
        arguments.flag(name, settings[name])


def _reshuffle_feeding_a_shard(plan: Node) -> Node | None:
    """A stage whose draws for the epoch decide what a shard gets."""
    for node in walk(plan):
        if isinstance(node, Shard) and node.count > 1:
            if reshuffle := find(node, Trait.PER_EPOCH) or _random_values_that_select(node):
                return reshuffle
        elif node.has(Trait.PER_EPOCH) and node.has(Trait.LOOKUP) and shard_identity(node):
            return node  # a permutation of positions comes after its shard
    return None


def _random_values_that_select(plan: Node) -> Node | None:
    """A random_map whose values may decide which elements there are, or in what order."""
    for node in walk(plan):
        if node.has(Trait.READS_VALUES):
            for above in walk(node):
                if isinstance(above, Seeded) and above.reshuffle:
                    return above
    return None


def _with_channel(plan: Node, context: Context) -> Node:
    """The iterator only reads a channel: the last stage's own, where it has one."""
    if not plan.has(Trait.CONCURRENT):
        return relayed(plan)
    if not (context.saved and context.saved.mentions(plan.key)) or plan.has(Trait.TRANSPARENT):
        return plan
    # Restored elements come before the stage's own channel. One hand-off each would be slow.
    return relayed(plan, 0 if isinstance(plan, Calls) and plan.window else AUTOTUNE)
