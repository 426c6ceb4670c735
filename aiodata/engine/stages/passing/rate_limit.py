"""rate_limit: holds elements back until a limit has room for them."""

import copy
from collections.abc import Mapping
from typing import Any

import anyio

from aiodata.engine.checkpoint.snapshot import Snapshot
from aiodata.engine.core.context import Context
from aiodata.engine.core.stage import Chunk, Chunks, Stage, runs
from aiodata.engine.failures import GAP
from aiodata.engine.tasks.clock import shared_clock
from aiodata.plan.calls.rate_limit import Claim, RateLimit, room_in
from aiodata.plan.node import Node, Trait, plan_node
from aiodata.plan.nodes.passing import PASSES_THROUGH


@plan_node
class Throttle(Node):
    kind = "rate_limit"
    declares = PASSES_THROUGH | Trait.PACED
    limit: RateLimit
    shared: bool  # it is the user's own object; else each opening starts with an unspent copy

    def tuning(self) -> Mapping[str, Any]:
        return {"count": self.limit.count, "per": self.limit.per}


@runs(Throttle)
class _ThrottleStage(Stage):
    def __init__(self, node: Throttle, context: Context) -> None:
        super().__init__(node, context)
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
            elements = self.values(self.held)
            claim = Claim([limit], [] if limit.cost and elements[0] is GAP else elements)
            try:
                while seconds := claim.try_to_spend(clock):  # noqa: ASYNC110
                    await anyio.sleep(seconds)
            finally:
                claim.withdraw()
            chunk, self.held = self.held, []
            del elements
            yield chunk

    def state(self, snapshot: Snapshot) -> None:
        snapshot.hold(self.upstream, self.held)
