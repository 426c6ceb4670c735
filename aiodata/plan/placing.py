"""Gives the user's plan its options, its shards and its keys."""

from dataclasses import dataclass

from aiodata.errors import CheckpointError
from aiodata.log import advise
from aiodata.options import Options
from aiodata.plan.node import Node, State, Trait
from aiodata.plan.nodes.passing import WithOptions
from aiodata.plan.numbering import numbered
from aiodata.plan.optimizer.shard_pushdown import SHARD_PUSHDOWN, lower_shards
from aiodata.plan.sharding.policies import Sharder
from aiodata.plan.tree import find, rewrite, walk


def first_unordered(plan: Node) -> Node | None:
    return next((node for node in walk(plan) if node.unordered()), None)


def options_of(plan: Node, base: Options | None = None) -> Options:
    options = base or Options()
    for node in plan.inputs:
        options = options_of(node, options)
    return options.merge(plan.options) if isinstance(plan, WithOptions) else options


@dataclass(frozen=True, eq=False, repr=False)
class Placed:
    """The plan with its shards in place and its keys given, but not yet optimized."""

    plan: Node
    nodes: dict[int, Node]
    options: Options
    placement: State  # what decided where the shards went
    worker: tuple[int, int]  # how many workers auto_shard was told of, and which this is
    advice: list[str]

    @property
    def by_position(self) -> bool:
        """Whether its checkpoints hold positions, and not what was read ahead."""
        chosen: str | None = self.options._chosen("checkpoint")
        if chosen is None:
            return bool(find(self.plan, Trait.VIRTUAL_SHARDS)) and not first_unordered(self.plan)
        if chosen == "positions" and (node := first_unordered(self.plan)):
            raise CheckpointError(
                f'Options(checkpoint="positions") needs the same order in every run, but '
                f"{node.place} {node.unordered()}"
            )
        return chosen == "positions"

    def warn(self) -> None:
        for message in self.advice:
            advise(message)


def place(plan: Node, placement: State | None = None, base: Options | None = None) -> Placed:
    """`placement` is a checkpoint's: the pass that it was taken in ends as it began."""
    options = options_of(plan, base)
    plan = rewrite(plan, lambda node: node.configured(options))
    workers = {share for node in walk(plan) for share in node.worker_shares()}
    saved_policies = placement["policies"] if placement else None
    sharder = Sharder(options.distribute.auto_shard_policy, saved_policies)
    plan = lower_shards(sharder.apply(plan), only_lookups=True)  # whatever the options say
    pushes = placement["pushdown"] if placement else SHARD_PUSHDOWN.is_on(options.optimization)
    if pushes:
        plan = SHARD_PUSHDOWN.apply(plan)
    sharder.check_placed(plan)
    plan, nodes = numbered(plan)
    placement = {"policies": sharder.chosen, "pushdown": pushes}
    # Requests that disagree do not describe one worker, and cannot be dealt anew.
    worker = min(workers) if len(workers) == 1 else (1, 0)
    if len(workers) > 1:
        placement["fixed"] = sorted(workers)
    return Placed(plan, nodes, options, placement, worker, sharder.advice)
