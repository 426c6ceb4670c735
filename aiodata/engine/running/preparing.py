"""Optimizes a placed plan for running, and explains it."""

from aiodata.engine.checkpoint.resuming import refuse_positions_on_other_workers
from aiodata.engine.core.resharding import REFUSAL, reshard_epochs
from aiodata.engine.stages.positions import marked, with_marks
from aiodata.errors import CheckpointError
from aiodata.plan.node import Node, Trait
from aiodata.plan.nodes.passing import WithOptions
from aiodata.plan.nodes.shard import Shard
from aiodata.plan.numbering import numbered
from aiodata.plan.optimizer.rule import counts_failures
from aiodata.plan.optimizer.rules import is_declined, optimize, rules_for
from aiodata.plan.optimizer.shard_pushdown import SHARD_PUSHDOWN
from aiodata.plan.placing import Placed, options_of, place
from aiodata.plan.sharding.policies import AutoShard
from aiodata.plan.text import plan_text, printable
from aiodata.plan.tree import find, refuse_unresumable, rewrite, walk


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
