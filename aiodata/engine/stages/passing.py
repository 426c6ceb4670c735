"""Stages that pass every element on unchanged: options, prefetch, progress and rate_limit."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import anyio

from aiodata.engine.checkpoint.snapshot import Snapshot
from aiodata.engine.core.context import Context
from aiodata.engine.core.stage import Chunk, Chunks, Stage, runs
from aiodata.plan.node import Node, Trait, plan_node
from aiodata.plan.nodes.passing import PASSES_THROUGH


class PassStage(Stage):
    """Runs a node that changes nothing, where the optimizer has not dropped it."""

    async def generate(self) -> Chunks:
        while chunk := await self.pull(self.want):
            yield chunk


@plan_node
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


@plan_node
class RateLimit(Node):
    kind = "rate_limit"
    declares = PASSES_THROUGH | Trait.PACED
    count: int
    per: float

    def tuning(self) -> Mapping[str, Any]:
        return {"count": self.count, "per": self.per}


@runs(RateLimit)
class _RateLimitStage(Stage):
    """At most `count` elements in any span of `per` seconds."""

    def __init__(self, node: RateLimit, context: Context) -> None:
        super().__init__(node, context)
        self.count, self.per = node.count, node.per
        self.held: Chunk = []

    async def generate(self) -> Chunks:
        expiries = self.run.shared.setdefault(self.meter, deque())  # one allowance for all passes
        while True:
            self.held = self.held or await self.pull(min(self.want, self._allowance(expiries) or 1))
            if not self.held:
                return
            if not (allowed := min(self.want, self._allowance(expiries))):
                await anyio.sleep_until(expiries[0])
                continue
            chunk, self.held = self.held[:allowed], self.held[allowed:]
            expiries.extend([anyio.current_time() + self.per] * len(chunk))
            yield chunk

    def _allowance(self, expiries: deque[float]) -> int:
        now = anyio.current_time() + 1e-9
        while expiries and expiries[0] <= now:
            expiries.popleft()
        return self.count - len(expiries)

    def state(self, snapshot: Snapshot) -> None:
        snapshot.hold(self.upstream, self.held)
