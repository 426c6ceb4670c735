"""The stages that pass elements on unchanged: ignore_errors, progress and rate_limit."""

import copy
from collections.abc import Mapping
from dataclasses import field
from typing import Any

import anyio

from aiodata.arguments import NO_EFFECT
from aiodata.engine.core.context import Context
from aiodata.engine.core.resharding import Resharder, reshards
from aiodata.engine.core.snapshot import Snapshot
from aiodata.engine.core.stage import Chunk, Chunks, PassStage, Stage, runs
from aiodata.engine.failures import Failure, blame
from aiodata.engine.tasks.backend import shared_clock
from aiodata.errors import CheckpointError, ShardingError, add_note
from aiodata.log import logger
from aiodata.plan.attempts import Claim, RateLimit, room_in
from aiodata.plan.functions import Function
from aiodata.plan.node import Node, State, Trait
from aiodata.plan.nodes.passing import PASSES_THROUGH

_ALWAYS_FATAL = (ShardingError, CheckpointError)


class IgnoreErrors(Node):
    kind = "ignore_errors"
    declares = Trait.IGNORES_ERRORS | Trait.SELECTS | Trait.PASSES_COLUMNS
    types: tuple[type[Exception], ...]
    on_error: Function | None = field(metadata=NO_EFFECT)
    limit: int | None = field(metadata=NO_EFFECT)

    def tuning(self) -> Mapping[str, Any]:
        return {"types": "|".join(t.__name__ for t in self.types) or None, "limit": self.limit}


@runs(IgnoreErrors)
class _IgnoreErrorsStage(PassStage):
    node: IgnoreErrors

    def setup(self, node: IgnoreErrors, saved: State) -> None:
        self.ignored: int = saved.get("ignored", 0)

    def input_context(self) -> Context:
        takes = sorted(f"{kind.__module__}.{kind.__qualname__}" for kind in self.node.types)
        context = self.context.but(reader=self.meter)
        return context.handled_by(self._ignores, f"{takes} up to {self.node.limit}")

    async def _ignores(self, failure: Failure) -> bool:
        node, error = self.node, failure.error
        if isinstance(error, _ALWAYS_FATAL) or not isinstance(error, node.types or Exception):
            return False
        await self.run.unpaused()
        if node.limit is not None and self.ignored >= node.limit:
            add_note(error, f"{node.place} has reached its limit of {node.limit}")
            return False
        self.ignored += 1
        if node.on_error is not None:
            try:
                await self.call(node.on_error.given, failure)
            except Exception as own_error:
                self.ignored -= 1
                raise blame(own_error, node)  # noqa: B904
        self.meter.count("ignored")
        origin = f" from {failure.origin}" if failure.origin else ""
        logger.warning("stage %r: skipped an element%s after %r", failure.stage, origin, error)
        return True

    def state(self, snapshot: Snapshot) -> State:
        return {"ignored": self.ignored}


@reshards(IgnoreErrors)
def _reshard_ignore_errors(node: IgnoreErrors, resharder: Resharder) -> None:
    ignored = sum(state.get("ignored", 0) for state in resharder.states(node) if state)
    resharder.new.states[node.key] = {
        "ignored": len(range(resharder.index, ignored, resharder.workers))
    }
    resharder.visit(node.input)


class Progress(Node):
    kind = "progress"
    declares = PASSES_THROUGH
    description: str | None


@runs(Progress)
class _ProgressStage(Stage):
    node: Progress

    async def generate(self) -> Chunks:
        from tqdm.auto import tqdm

        class Bar(tqdm):  # type: ignore[type-arg]
            monitor_interval = 0  # tqdm's monitor thread would outlive the pipeline

        count = self.node.cardinality()
        total = count if count >= 0 and self.context.saved is None else None
        with Bar(desc=self.node.description, total=total, miniters=1) as bar:
            while chunk := await self.pull(self.want):
                bar.update(len(chunk))
                yield chunk


class Throttle(Node):
    kind = "rate_limit"
    declares = PASSES_THROUGH | Trait.PACED
    limit: RateLimit
    shared: bool  # it is the user's own object; else each opening starts with an unspent copy

    def tuning(self) -> Mapping[str, Any]:
        return {"count": self.limit.count, "per": self.limit.per}


async def spend(claim: Claim) -> None:
    try:
        await claim.spend_at_home()
        while seconds := claim.try_to_spend(shared_clock()):  # noqa: ASYNC110
            await anyio.sleep(seconds)
    finally:
        claim.withdraw()


@runs(Throttle)
class _ThrottleStage(Stage):
    def setup(self, node: Throttle, saved: State) -> None:
        self.limit = node.limit
        if not node.shared:  # one allowance for all passes
            self.limit = self.run.shared.setdefault(self.meter, copy.copy(node.limit))
        self.held: Chunk = []

    async def generate(self) -> Chunks:
        limit, clock = self.limit, shared_clock()
        while True:
            self.held = await self.pull(min(self.want, room_in(limit, clock) or 1))
            if not self.held:
                return
            await spend(Claim([limit], self.real_values(self.held)))
            chunk, self.held = self.held, []
            yield chunk

    def state(self, snapshot: Snapshot) -> None:
        snapshot.hold(self.upstream, self.held)
