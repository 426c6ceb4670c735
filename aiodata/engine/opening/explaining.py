"""The text of `Dataset.explain()`."""

from aiodata.engine.checkpoint.resharding import REFUSAL, reshard_epochs
from aiodata.engine.checkpoint.stored import refuse_unresumable
from aiodata.engine.opening.preparing import Placed, Preparer, place
from aiodata.engine.opening.resuming import refuse_positions_on_other_workers
from aiodata.errors import CheckpointError
from aiodata.plan.node import Node
from aiodata.plan.text import plan_text, printable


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
