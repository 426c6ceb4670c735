"""Turns the user's plan into the one that runs."""

from dataclasses import dataclass

from aiodata.engine.opening.builtin_stages import load_stages
from aiodata.engine.positions.placing import first_unordered, marked, with_marks
from aiodata.errors import CheckpointError
from aiodata.log import advise
from aiodata.options import Options
from aiodata.plan.node import Node, State, Trait
from aiodata.plan.nodes.passing import WithOptions
from aiodata.plan.nodes.shard import Shard
from aiodata.plan.nodes.virtual import VirtualShards
from aiodata.plan.numbering import numbered
from aiodata.plan.optimizer import inject_prefetch, shard_pushdown
from aiodata.plan.optimizer.rule import Rule, counts_failures
from aiodata.plan.optimizer.rules import optimize, rules_for
from aiodata.plan.sharding.policies import AutoShard, Sharder
from aiodata.plan.sharding.requests import requests
from aiodata.plan.tree import find, rewrite, walk

_MOST_SHAPES = 256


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
            has_virtual_shards = any(isinstance(node, VirtualShards) for node in walk(self.plan))
            return has_virtual_shards and first_unordered(self.plan) is None
        if chosen == "positions" and (node := first_unordered(self.plan)):
            raise CheckpointError(
                f'Options(checkpoint="positions") needs the same order in every run, but '
                f"{node.place} {node.varies()}"
            )
        return chosen == "positions"

    def warn(self) -> None:
        for message in self.advice:
            advise(message)


def place(plan: Node, placement: State | None = None, base: Options | None = None) -> Placed:
    """`placement` is a checkpoint's: the pass that it was taken in ends as it began."""
    options = options_of(plan, base)
    plan = rewrite(plan, lambda node: node.configured(options))
    workers = {(node.workers, node.index) for node in requests(plan)}
    saved_policies = placement["policies"] if placement else None
    sharder = Sharder(options.distribute.auto_shard_policy, saved_policies)
    plan = shard_pushdown.shard_positions(sharder.apply(plan))
    pushes = placement["pushdown"] if placement else shard_pushdown.RULE.is_on(options.optimization)
    if pushes:
        plan = shard_pushdown.RULE.apply(plan)
    sharder.check_placed(plan)
    plan, nodes = numbered(plan)
    load_stages(plan)
    placement = {"policies": sharder.chosen, "pushdown": pushes}
    # Requests that disagree do not describe one worker, and cannot be dealt anew.
    worker = min(workers) if len(workers) == 1 else (1, 0)
    if len(workers) > 1:
        placement["fixed"] = sorted(workers)
    return Placed(plan, nodes, options, placement, worker, sharder.advice)


class Preparer:
    """Optimizes a pipeline, and then each inner dataset that its functions return."""

    def __init__(self, placed: Placed) -> None:
        self._options = placed.options
        self._in_step = counts_failures(placed.plan)
        # A checkpoint records this for the pipeline, and so for its inner datasets too.
        ignores = find(placed.plan, Trait.IGNORES_ERRORS) is not None
        self._pushes: bool = placed.placement["pushdown"] and not ignores
        self._last: tuple[Node, tuple[Node, dict[int, Node]]] | None = None
        self._useful: dict[tuple[object, ...], list[Rule]] = {}
        injects = not inject_prefetch.is_declined(placed.plan)
        rules = rules_for(placed.options.optimization, in_step=self._in_step, injects=injects)
        self.plan, _ = optimize(placed.plan, rules)
        resumes = not any(node.cannot_resume() for node in placed.nodes.values())
        self._marks = placed.by_position and resumes
        if self._marks:
            self.plan = with_marks(self.plan)

    def inner(self, plan: Node) -> tuple[Node, dict[int, Node]]:
        if self._last is None or self._last[0] is not plan:
            prepared, nodes = self._prepare(plan)
            self._last = plan, (marked(prepared) if self._marks else prepared, nodes)
        return self._last[1]

    def _prepare(self, plan: Node) -> tuple[Node, dict[int, Node]]:
        nodes = list(walk(plan))
        options = self._options
        has_options = any(isinstance(node, WithOptions) for node in nodes)
        if has_options or any(isinstance(node, Shard | AutoShard) for node in nodes):
            pushes = self._pushes and shard_pushdown.RULE.is_on(options_of(plan).optimization)
            placed = place(plan, {"policies": None, "pushdown": pushes}, options)
            placed.warn()
            plan, keyed, options = placed.plan, placed.nodes, placed.options
        else:
            plan, keyed = numbered(rewrite(plan, lambda node: node.configured(options)))
            load_stages(plan)
        if not self._in_step and counts_failures(plan):
            self._in_step = True  # from now on, since this dataset may have inner ones of its own
            self._useful.clear()

        # Datasets that the same lines have made need the same rules. Rules change only speed,
        # so passing over the others is safe even where the arguments differ.
        shape = tuple([(type(node), node.origin) for node in nodes])
        if not has_options and (useful := self._useful.get(shape)) is not None:
            return optimize(plan, useful)[0], keyed
        rules = rules_for(options.optimization, in_step=self._in_step, injects=False)
        plan, fired = optimize(plan, rules)
        if not has_options and len(self._useful) < _MOST_SHAPES:
            self._useful[shape] = fired
        return plan, keyed
