"""Keeps the workers of one pass running: gives each its copies, and replaces one that is lost."""

from collections.abc import Callable
from concurrent.futures import BrokenExecutor
from functools import partial

from aiodata.arguments import AUTOTUNE
from aiodata.distribute import protocol
from aiodata.distribute.copies import Copies, allows_replays, shifting
from aiodata.distribute.division import Division
from aiodata.distribute.feed import Feed
from aiodata.distribute.protocol import Claimed, Reply
from aiodata.distribute.serving import Job, serve
from aiodata.engine.calls.pool.ray import RayExecutor, connected_ray
from aiodata.engine.calls.pool.sources import Link, release_all
from aiodata.engine.core.resharding import REFUSAL
from aiodata.engine.core.stage import Stage
from aiodata.engine.stages.passing import spend
from aiodata.engine.tasks.backend import GRACE_SECONDS
from aiodata.engine.tasks.threads import in_thread
from aiodata.errors import CheckpointError, WorkerError
from aiodata.log import logger
from aiodata.options import AutotuneOptions, OptimizationOptions, Options
from aiodata.plan.attempts import Claim
from aiodata.plan.node import Node, State, Trait
from aiodata.plan.nodes.mix import Mix
from aiodata.plan.nodes.passing import WithOptions
from aiodata.plan.placing import first_unordered
from aiodata.plan.seeds import mix
from aiodata.workers.shipment import Shipment

_MOST_DEATHS = 3  # in a row, without a new element between them
# The work in one reply. The consumer spends about a hundredth of that on it.
_REPLY_SECONDS = 0.02
_RAY_REPLY_SECONDS = 0.1

_Share = tuple[Division, int, int]  # and the index of a copy, and the seed of its pass


class Crew:
    def __init__(
        self,
        stage: Stage,
        node: Copies,
        own: State,
        old_ranks: list[State],
        on_change: Callable[..., None],
    ) -> None:
        """Blocks. The job has this rank's copies, then those of the old ranks that it follows."""
        self._stage, self._node, self._on_change = stage, node, on_change
        self._links: set[Link] = set()
        count, budget = len(own["feeds"]), stage.run.budget
        if on_ray := isinstance(node.executor, RayExecutor):
            connected_ray()
        tuned = node.workers == AUTOTUNE
        most = (node.executor.most_workers() or budget.cores()) if tuned else node.workers
        self.workers = min(most, count)
        self._threads = budget.cores() // self.workers or 1
        limits = AutotuneOptions(
            ram_budget=budget.bytes // (2 * count) or 1,  # the other half is for the replies
            cpu_budget=node.options.autotune.cpu_budget if on_ray else self._threads,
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
        job = self._describe(partial(_share, shares, options), on_ray)
        try:
            self._job = Shipment(job)
        except Exception as error:
            raise WorkerError(
                f"the pipeline cannot be sent to its workers: {error}. Have its functions make "
                "what they need on first use, or with resource="
            ) from error

    def _describe(self, share: Callable[[int], tuple[Node, int]], on_ray: bool) -> Job:
        node, context = self._node, self._stage.context
        placed = node.placed(0)
        shifts = shifting(placed.plan)
        keeps_places = not (shifts or context.handlers)
        # A cluster loses workers too often to rely on functions giving the same again.
        must_be_exact = (on_ray and not placed.by_position) or bool(first_unordered(placed.plan))
        return Job(
            share=share,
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

    def start(self, feeds: list[Feed], *, only_catches_up: bool = False) -> None:
        """`only_catches_up`: each copy just gives the checkpoint of where its feed is."""
        for first in range(min(self.workers, len(feeds))):
            self._stage.spawn(partial(self._keep, feeds[first :: self.workers], only_catches_up))

    async def _keep(self, feeds: list[Feed], only_catches_up: bool) -> None:
        deaths, most_received = 0, 0
        while feeds := [feed for feed in feeds if not feed.is_over]:
            self._links.add(link := self._node.executor.server(serve, self._job, self._threads))
            try:
                try:
                    await self._serve(link, feeds, only_catches_up)
                except BrokenExecutor as loss:
                    received = sum(feed.received for feed in feeds)
                    deaths = 1 if received > most_received else deaths + 1
                    most_received = max(received, most_received)
                    self._after_loss(feeds, loss, deaths)
            except Exception as error:
                for feed in feeds:
                    if not feed.is_over:
                        feed.fail(error)
                self._on_change()
            for feed in feeds:
                feed.post = None
            await in_thread(link.stop)
            self._links.discard(link)

    async def _serve(self, link: Link, feeds: list[Feed], only_catches_up: bool) -> None:
        await in_thread(link.start)
        running = {feed.number: feed for feed in feeds}
        for feed in feeds:
            await link.send((protocol.OPEN, feed.number, feed.opening()))
        for feed in feeds:
            feed.post = link.post
            if only_catches_up:
                link.post((protocol.MARK, feed.number, None))
        self._on_change()
        while not all(feed.is_over for feed in feeds):
            message: Reply | Claimed = await link.receive()
            if isinstance(message, Claimed):
                self._stage.spawn(partial(self._grant, link, message))
            elif not (feed := running[message.number]).is_over:
                if only_catches_up:
                    marks = [mark for mark in message.marks if not mark[0]]
                    message = message._replace(rows=[], marks=marks, ended=not message.error)
                self._on_change(feed, message)
            del message

    async def _grant(self, link: Link, claimed: Claimed) -> None:
        await spend(Claim.on_behalf(claimed.costs))
        if link in self._links:
            link.post((protocol.GRANT, claimed.number, None))

    def _after_loss(self, feeds: list[Feed], loss: BrokenExecutor, deaths: int) -> None:
        if deaths == _MOST_DEATHS:
            raise WorkerError(
                f"{deaths} workers of distribute in a row were lost before they gave another "
                f"element. The last: {loss}"
            ) from loss
        try:
            for feed in feeds:
                feed.rewind(self._node.cannot_resume())
        except CheckpointError as error:
            raise WorkerError(f"a worker of distribute was lost, and {error}") from loss
        self._stage.meter.count("restarted")
        logger.warning("a worker of distribute was lost, and a new one goes on: %s", loss)

    async def stop(self) -> None:
        links, self._links = self._links, set()
        await release_all([link.stop for link in links], 2 * GRACE_SECONDS)
        self._job.close()


def _shares(node: Copies, state: State) -> list[_Share]:
    """A pass ends with the copies that it began with. Redealt ones shard as their states say."""
    count, division = len(state["feeds"]), node.division
    if state.get("redealt"):
        division = Division(node.plan, count, draws_apart=division.draws_apart)
    elif count != division.count:
        division = node.divided(count)
    return [(division, index, state.get("seed", 0)) for index in range(count)]


def _share(shares: list[_Share], options: Options, number: int) -> tuple[Node, int]:
    division, index, seed = shares[number]
    return WithOptions(inputs=(division.share(index, seed),), options=options), mix(seed + index)
