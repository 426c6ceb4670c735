"""Works out what the workers of one pass are sent, and how many there are."""

from collections.abc import Callable
from functools import partial

from aiodata.arguments import AUTOTUNE
from aiodata.distribute.copies import Copies
from aiodata.distribute.division import Division
from aiodata.distribute.links import Link, ProcessLink, RayLink
from aiodata.distribute.serving import Job
from aiodata.engine.calls.pool.ray import RayExecutor, connected_ray
from aiodata.engine.core.context import Context
from aiodata.engine.core.resharding import REFUSAL
from aiodata.errors import CheckpointError, WorkerError
from aiodata.options import AutotuneOptions, OptimizationOptions, Options
from aiodata.plan.node import UNKNOWN, Node, State, Trait
from aiodata.plan.nodes.mix import Mix
from aiodata.plan.nodes.numbers import Range
from aiodata.plan.nodes.passing import WithOptions
from aiodata.plan.placing import first_unordered
from aiodata.plan.seeds import mix
from aiodata.plan.sharding.policies import requests
from aiodata.plan.tree import walk
from aiodata.workers.shipment import Shipment

# The work in one reply. The consumer spends about a hundredth of that on it.
_REPLY_SECONDS = 0.02
_RAY_REPLY_SECONDS = 0.1


def launch(
    node: Copies, context: Context, own: State, old_ranks: list[State]
) -> tuple[Shipment, int, Callable[[], Link]]:
    """The job, the number of workers, and what makes one. Blocks.

    The job has this rank's copies, and then those of the old ranks that it takes over from.
    """
    count, executor, budget = len(own["feeds"]), node.executor, context.run.budget
    if on_ray := isinstance(executor, RayExecutor):
        connected_ray()
    tuned = node.workers == AUTOTUNE
    workers = min((executor.most_workers() or budget.cores()) if tuned else node.workers, count)
    threads = budget.cores() // workers or 1
    limits = AutotuneOptions(
        ram_budget=budget.bytes // (2 * count) or 1,  # the other half is for the replies
        cpu_budget=node.options.autotune.cpu_budget if on_ray else threads,
    )
    rules = OptimizationOptions(parallel_batch=False, inject_prefetch=False)
    options = node.options.merge(Options(autotune=limits, optimization=rules))
    shares = _shares(node, own)
    for rank, old in enumerate(old_ranks):
        shares += _shares(node.on_rank(len(old_ranks), rank), old)
        if shares[-1][0].by_blocks:
            raise CheckpointError(
                f"{REFUSAL}: each rank cut its own files for {node.place}. Use "
                "auto_shard(virtual_shards=...), or the BLOCK policy"
            )
    placed = node.placed(0)
    shifts = shifting(placed.plan)
    keeps_places = not (shifts or context.handlers)
    # A cluster loses workers too often to rely on functions giving the same again.
    must_be_exact = (on_ray and not placed.by_position) or bool(first_unordered(placed.plan))
    job = Job(
        share=partial(_share, shares, options),
        epoch=context.epoch,
        reply_seconds=_RAY_REPLY_SECONDS if on_ray else _REPLY_SECONDS,
        keeps_places=keeps_places,
        replays=keeps_places and allows_replays(node),
        only_failures_shift=all(each.has(Trait.IGNORES_ERRORS) for each in shifts),
        marks_every_reply=must_be_exact and not keeps_places,
        # A replay would be wrong under the other weights that a resume may bring.
        marks_every_row=placed.by_position and any(isinstance(each, Mix) for each in shifts),
        can_resume=node.cannot_resume() is None,
        checks_files=node.copies_check_files,
        ignoring=context.ignoring,
        in_columns=node.columnar,
    )
    try:
        shipment = Shipment(job)
    except Exception as error:
        raise WorkerError(
            f"the pipeline cannot be sent to its workers: {error}. Have its functions make "
            "what they need on first use, or with resource="
        ) from error
    if isinstance(executor, RayExecutor):
        return shipment, workers, partial(RayLink, shipment, executor)
    return shipment, workers, partial(ProcessLink, shipment, threads)


def _shares(node: Copies, state: State) -> list[tuple[Division, int, int]]:
    """A pass ends with the copies that it began with. Redealt ones shard as their states say."""
    count, division = len(state["feeds"]), node.division
    if state.get("redealt"):
        division = Division(node.plan, count, draws_apart=division.draws_apart)
    elif count != division.count:
        division = node.divided(count)
    return [(division, index, state.get("seed", 0)) for index in range(count)]


def _share(
    shares: list[tuple[Division, int, int]], options: Options, number: int
) -> tuple[Node, int]:
    division, index, seed = shares[number]
    return WithOptions(inputs=(division.share(index, seed),), options=options), mix(seed + index)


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
