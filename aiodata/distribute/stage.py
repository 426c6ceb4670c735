"""The source whose elements come from actors: its node, its generator and its state."""

from collections import deque
from collections.abc import Mapping
from dataclasses import field
from functools import partial
from typing import Any

import anyio

from aiodata.distribute.feed import Feed
from aiodata.distribute.serving import Checkpoint, is_pickled
from aiodata.distribute.shares import is_replayable, share_of, why_no_checkpoint
from aiodata.engine.calls.pool.payload import Payload, pickled
from aiodata.engine.calls.pool.ray import Actor, RayExecutor, connected_ray
from aiodata.engine.core.context import Context
from aiodata.engine.core.snapshot import Snapshot, needs_pickle
from aiodata.engine.core.stage import Chunk, Chunks, Stage, runs
from aiodata.engine.tasks.backend import GRACE_SECONDS
from aiodata.engine.tasks.signal import Signal
from aiodata.engine.tasks.threads import in_thread, settled
from aiodata.errors import WorkerError
from aiodata.fields import NO_EFFECT
from aiodata.log import warn
from aiodata.options import Options
from aiodata.plan.node import Node, State, Trait, plan_node, total_cardinality
from aiodata.plan.nodes.calls import Map
from aiodata.plan.nodes.passing import WithOptions
from aiodata.plan.nodes.shard import element_shards
from aiodata.plan.placing import Placed, place
from aiodata.plan.sharding.policies import AutoShard
from aiodata.plan.sharding.requests import requests, with_requests
from aiodata.plan.text import signature
from aiodata.plan.tree import find, first_varying, walk


@plan_node
class Distributed(Node):
    """`plan` is no input: the actors shard and optimize it, and the consumer's rules leave it."""

    kind = "distribute"
    plan: Node
    workers: int
    deterministic: bool | None = field(metadata=NO_EFFECT)
    executor: RayExecutor = field(metadata=NO_EFFECT)

    def placed(self, index: int) -> Placed:
        return place(share_of(self.plan, self.workers, index))

    def configured(self, options: Options) -> Node:
        # The launcher is asked here, since the actors are not its workers.
        asked = with_requests(self.plan, lambda request: request.configured(options))
        plan = WithOptions(inputs=(asked,), options=options)
        wish = options.deterministic if self.deterministic is None else self.deterministic
        node = self.changed(plan=plan, deterministic=wish is not False)
        for part in walk(node.placed(0).plan):
            for note in part.notes:
                node = node.noting(note)
        return node

    def traits(self) -> Trait:
        return Trait.PER_EPOCH if find(self.plan, Trait.PER_EPOCH) else Trait.NONE

    def cardinality(self) -> int:
        return total_cardinality(self.placed(index).plan for index in range(self.workers))

    def epochs(self) -> int:
        return self.plan.epochs()

    def files(self) -> tuple[tuple[str, ...], Mapping[str, Any] | None]:
        """Checked here before any element. The actors also check those with other options."""
        listed = [files for node in walk(self.plan) if (files := node.files())[0]]
        options = listed[0][1] if listed else None
        return tuple(path for paths, own in listed if own == options for path in paths), options

    def _ranks(self) -> list[str]:
        return [
            f"{each.index} of {each.workers}" for each in requests(self.plan) if each.workers > 1
        ]

    @property
    def is_elastic(self) -> bool:
        """Whether it can resume on another number of actors."""
        is_virtual = all(request.virtual_shards for request in requests(self.plan))
        return is_virtual and not self._ranks() and self.placed(0).by_position

    def arguments(self) -> Mapping[str, Any]:
        stages = [
            node
            for node in walk(self.plan)
            if not (node.has(Trait.TRANSPARENT) or isinstance(node, AutoShard))
        ]
        return {
            "pipeline": f"[{', '.join(map(signature, reversed(stages)))}]",
            "num_workers": None if self.is_elastic else self.workers,
            "shard": ", ".join(self._ranks()) or None,
        }

    def tuning(self) -> Mapping[str, Any]:
        unordered = False if self.deterministic is False else None
        return {"num_workers": self.workers, "deterministic": unordered, "executor": self.executor}

    def varies(self) -> str | None:
        if self._ranks():
            return "gives only this worker's share already; keep one auto_shard"
        if self.deterministic is False:
            return "is not ordered, so it differs between workers; put auto_shard before it"
        reason = first_varying(self.placed(0).plan)
        return reason and f"runs a pipeline in which {reason}"

    def cannot_resume(self) -> str | None:
        return why_no_checkpoint(self.plan)


def _warn_of_repeated_maps(placed: Placed) -> None:
    """auto_shard speaks only of parallel maps. Here any map is what the cluster was wanted for."""
    for shard in element_shards(placed.plan):
        maps = [node for node in walk(shard) if isinstance(node, Map) and not node.internal]
        if maps and not any(node.is_parallel for node in maps):
            warn(
                f"every actor runs {maps[0].place} on all elements, as it comes before the "
                "shard. Put auto_shard() before it, or mark its function with aiodata.stateless"
            )


@runs(Distributed)
class _DistributedStage(Stage):
    node: Distributed

    def __init__(self, node: Distributed, context: Context) -> None:
        super().__init__(node, context)
        placed = node.placed(0)
        placed.warn()
        _warn_of_repeated_maps(placed)
        self._feed = partial(
            Feed,
            changed=(changed := Signal()),
            replayable=is_replayable(placed.plan),
            by_position=placed.by_position,
        )
        self._changed = changed
        self._given: int = context.state(node).get("given", 0)
        self._take_over(context.state(node))

    def _take_over(self, saved: State) -> None:
        states = saved.get("feeds") or [{}] * self.node.workers
        self._feeds = [self._feed(index, state) for index, state in enumerate(states)]
        self._turns = deque(self._feeds[i] for i in saved.get("turns", range(len(states))))

    async def _change_workers(self, plan: Payload) -> None:
        """Each old actor's share is brought to the consumer's place, and then dealt out anew."""
        node, old = self.node, self._feeds
        checkpoints: list[Checkpoint] = []
        for feed in old:
            opening = (plan, len(old), feed.index, self.context.epoch)
            checkpoints.append(await feed.catch_up(node.executor, opening))
        self._take_over({"feeds": [{"checkpoint": checkpoints}] * node.workers})
        self._turns.rotate(-self._given)  # the old actors may have stopped within a round

    async def generate(self) -> Chunks:
        if self.drained:
            return
        await self._start_feeds()
        turns, ordered = self._turns, self.node.deterministic is not False

        def has_news() -> bool:
            feeds = (turns[0],) if ordered else turns
            return self.drained or any(feed.elements or feed.is_over for feed in feeds)

        while turns:
            await self._changed.wait(has_news)
            if chunk := self._take_in_turn(skips=not ordered):
                yield chunk
            del chunk

    async def _start_feeds(self) -> None:
        node = self.node
        await in_thread(connected_ray)
        try:
            plan = await in_thread(pickled, node.plan)
        except Exception as error:
            raise WorkerError(
                f"the pipeline cannot be sent to the cluster: {error}. Have its functions make "
                "what they need on first use"
            ) from error
        if len(self._feeds) != node.workers:
            await self._change_workers(plan)
        budget = self.run.budget
        budget.buffers.add(self)

        def most_bytes() -> int:
            return budget.elements(2 * node.workers)  # two replies from each worker fit

        restarted = partial(self.meter.count, "restarted")
        for feed in self._feeds:
            opening = (plan, node.workers, feed.index, self.context.epoch)
            self.spawn(partial(feed.fill, node.executor, opening, most_bytes, restarted))

    def _take_in_turn(self, *, skips: bool) -> Chunk:
        """One element from each feed in turn. Under DATA, that is the pipeline's own order."""
        turns, want, drained = self._turns, self.want, self.drained
        chunk: Chunk = []
        skipped = 0
        while len(chunk) < want and skipped < len(turns):
            feed = turns[0]
            if feed.elements:
                chunk.append(feed.elements.popleft())
                if len(feed.elements) == feed.refill_at:
                    feed.room.notify()
                turns.rotate(-1)
                skipped = 0
            elif feed.error is not None:
                if chunk:
                    break
                raise feed.error
            elif feed.ended or drained:
                turns.popleft()
            elif skips:
                turns.rotate(-1)
                skipped += 1
            else:
                break
        self._given += len(chunk)
        return chunk

    def drain(self) -> None:
        if self.drained:
            self.cancel()
            self._changed.notify()

    def state(self, snapshot: Snapshot) -> State:
        snapshot.check(self)
        feeds = [feed.state() for feed in self._feeds]
        pickled = any(is_pickled(feed.get("checkpoint")) for feed in feeds)
        if pickled and not snapshot.allow_pickle:
            raise needs_pickle(self.node, "unknown here, inside its actors")
        turns = [feed.index for feed in self._turns]
        return {"feeds": feeds, "turns": turns, "given": self._given}

    async def release(self) -> None:
        self.run.budget.buffers.discard(self)
        actors = [feed.actor for feed in self._feeds if feed.actor is not None]
        try:
            # Killing alone would skip the `finally` of the user's generators.
            with anyio.move_on_after(GRACE_SECONDS, shield=True):
                for closing in await in_thread(_ask_to_close, actors):
                    await settled(closing)
        finally:
            with anyio.move_on_after(GRACE_SECONDS, shield=True):
                await in_thread(_kill, actors)
        for feed in self._feeds:
            feed.actor = None
            feed.elements.clear()


def _ask_to_close(actors: list[Actor]) -> list[Any]:
    return [actor.call("close") for actor in actors if actor.is_running]


def _kill(actors: list[Actor]) -> None:
    for actor in actors:
        actor.kill()
