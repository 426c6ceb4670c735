"""What the plan knows of `distribute`: a source made of copies of another plan."""

from collections.abc import Mapping
from dataclasses import field
from functools import cached_property
from typing import Any

from aiodata.arguments import AUTOTUNE, NO_EFFECT, shown
from aiodata.distribute import division as divisions
from aiodata.distribute.division import Divider, Division, Sizes, virtual_share, with_drawn_seeds
from aiodata.engine.calls.pool.processes import Processes
from aiodata.engine.calls.pool.ray import RayExecutor
from aiodata.errors import ShardingError
from aiodata.options import Options
from aiodata.plan.node import (
    UNKNOWN,
    Node,
    Trait,
    find,
    first_varying,
    rewrite,
    total_cardinality,
    walk,
)
from aiodata.plan.nodes.calls import Call
from aiodata.plan.nodes.mix import Mix
from aiodata.plan.nodes.shard import Even
from aiodata.plan.placing import Placed, first_unordered, place
from aiodata.plan.random_access import Range
from aiodata.plan.sharding import AutoShard, Sharder, requests, with_requests
from aiodata.plan.text import signature


class Copies(Node):
    """`plan` is no input: the copies shard and optimize it, and the consumer's rules leave it."""

    kind = "distribute"
    plan: Node
    workers: int
    shards: int | None = None
    # False runs `auto_shard` at the end of a plan that has none, whatever the shares are like.
    balances: bool = False
    deterministic: bool | None = field(metadata=NO_EFFECT)
    executor: Processes | RayExecutor = field(metadata=NO_EFFECT)
    sizes: Sizes = field(default_factory=Sizes, metadata=NO_EFFECT)
    options: Options = field(default_factory=Options, metadata=NO_EFFECT)

    def configured(self, options: Options) -> Node:
        # The launcher is asked here, since the copies are not its workers.
        plan = rewrite(self.plan, lambda node: node.configured(options))
        wish = options.deterministic if self.deterministic is None else self.deterministic
        node = self.changed(plan=plan, options=options, deterministic=wish is not False)
        node.__dict__.pop("division", None)
        notes = [note for part in walk(node.placed(0).plan) for note in part.notes]
        for note in filter(None, [node.division.note, *notes]):
            node = node.noting(note)
        return node

    @cached_property
    def division(self) -> Division:
        """May look at the files, the first time for these ranks."""
        count, virtual = self.shards, virtual_share(self.plan)
        if count is None and self.workers != AUTOTUNE:
            fits = not self.balances or (virtual or 0) % self.workers == 0
            count = self.workers if fits else None
        if count is None and virtual:
            return Division(self.plan, virtual, f"{virtual} shards: this rank's virtual ones")
        return self.divided(count)

    def divided(self, count: int | None) -> Division:
        plan, policy = self.plan, self.options.distribute.auto_shard_policy
        if any(request.workers > 1 for request in requests(plan)):
            Sharder(policy).apply(plan)  # other ranks would not know the seeds that are drawn here
        if count and (not self.balances or any(each.virtual_shards for each in requests(plan))):
            return Division(divisions.at_the_end(plan), count)
        divider = Divider(with_drawn_seeds(plan, 0), policy, self.sizes)
        return divider.tuned() if count is None else divider.into(count)

    def placed(self, index: int) -> Placed:
        return place(self.division.share(index), base=self.options)

    def on_rank(self, ranks: int, rank: int) -> "Copies":
        plan = with_requests(self.plan, lambda each: each.changed(workers=ranks, index=rank))
        node = self.changed(plan=plan)
        node.__dict__.pop("division", None)
        return node

    def worker_shares(self) -> set[tuple[int, int]]:
        return {(each.workers, each.index) for each in requests(self.plan)}

    @property
    def even(self) -> Even:
        return next((each.even for each in requests(self.plan)), None)

    def traits(self) -> Trait:
        traits = Trait.CONCURRENT | Trait.MAKES_COLUMNS | Trait.REDEALT
        if virtual_share(self.plan):
            traits |= Trait.VIRTUAL_SHARDS
        return traits | Trait.PER_EPOCH if find(self.plan, Trait.PER_EPOCH) else traits

    def cardinality(self) -> int:
        return total_cardinality(self.placed(index).plan for index in range(self.division.count))

    def epochs(self) -> int:
        return self.plan.epochs()

    def _fixed_stages(self) -> list[Node]:
        """A resume may change the datasets of a mix, so only the copies compare those."""
        mixes = [node for node in walk(self.plan) if isinstance(node, Mix) and self.balances]
        free = {id(node) for mix in mixes for each in mix.inputs for node in walk(each)}
        return [node for node in walk(self.plan) if id(node) not in free]

    @property
    def copies_check_files(self) -> bool:
        listed = sum(len(node.files()[0]) for node in walk(self.plan))
        return not self.balances or len(self.files()[0]) < listed

    def files(self) -> tuple[tuple[str, ...], Mapping[str, Any] | None]:
        """Checked here before any element, as far as they have the same storage options."""
        nodes = (node for node in self._fixed_stages() if node.checks_contents)
        listed = [files for node in nodes if (files := node.files())[0]]
        options = listed[0][1] if listed else None
        return tuple(path for paths, own in listed if own == options for path in paths), options

    def arguments(self) -> Mapping[str, Any]:
        stages = [
            node
            for node in self._fixed_stages()
            if not (node.has(Trait.TRANSPARENT) or isinstance(node, AutoShard))
        ]
        return {"pipeline": f"[{', '.join(map(signature, reversed(stages)))}]"}

    def tuning(self) -> Mapping[str, Any]:
        ranks = [f"{index} of {count}" for count, index in self.worker_shares() if count > 1]
        return {
            "num_workers": shown(self.workers),
            "shards": self.division.count if "division" in vars(self) else self.shards,
            "rank": ", ".join(ranks) or None,
            "deterministic": False if self.deterministic is False else None,
            "executor": self.executor,
        }

    def varies(self) -> str | None:
        if any(count > 1 for count, _ in self.worker_shares()):
            return "gives only this worker's share already; keep one auto_shard"
        reason = first_varying(self.plan)
        return self.unordered() or (reason and f"runs a pipeline in which {reason}")

    def unordered(self) -> str | None:
        if self.deterministic is False:
            return "is not ordered, so it differs between workers; put auto_shard before it"
        node = first_unordered(self.plan)
        return f"runs a pipeline in which {node.place} {node.unordered()}" if node else None

    def cannot_resume(self) -> str | None:
        for node in walk(self.plan):
            if reason := node.cannot_resume():
                return f"{node.place} has no checkpoint: {reason}"
        return None


def refuse_keys(node: Copies) -> None:
    keyed = (each for each in walk(node.plan) if isinstance(each, Call) and each.key_of)
    if node.division.count > 1 and (call := next(keyed, None)):
        raise ShardingError(
            f"{call.place} runs the calls of one key in order, which copies of the pipeline "
            "cannot. Put it after distribute"
        )


def allows_replays(node: Copies) -> bool:
    """Other ranks that deal out what a copy held must all find it in the same state."""
    return not requests(node.plan) or node.has(Trait.VIRTUAL_SHARDS)


def shifting(plan: Node) -> list[Node]:
    """The stages because of which a second run might put other inputs in the same places."""
    countable = Range(numbers=range(1024))

    def shifts(node: Node) -> bool:
        if node.has(Trait.IGNORES_ERRORS) or node.unordered() or isinstance(node, Mix):
            return True
        if not node.inputs or node.has(Trait.READS_FILES | Trait.WORKER_SHARD):
            return node.cannot_resume() is not None
        # A stage that can count its outputs beforehand does not look at its inputs to choose them.
        return node.over(*(countable for _ in node.inputs)).cardinality() == UNKNOWN

    return list(filter(shifts, walk(plan)))
