"""Stages that collect elements, and must be able to give up waiting for more."""

from collections.abc import Iterable
from time import perf_counter
from typing import Any

import anyio

from aiodata.plan.node import Node, Trait
from aiodata.plan.tree import find
from aiodata.runtime.buffered import BufferedStage, relayed
from aiodata.runtime.context import Context
from aiodata.runtime.ledger import Ledger
from aiodata.runtime.stage import Chunk, Stage


class HoldingStage(Stage):
    """Flushes on a deadline, or when a source at `max_unacked` waits for what it holds."""

    can_flush = True  # else the source may pass its limit until the stage is full

    def __init__(self, node: Node, context: Context, *, timed: bool = False) -> None:
        pressed = context.run.tracking and find(node, Trait.ACKNOWLEDGES) is not None
        super().__init__(node, context, [relayed(node.input)] if timed or pressed else None)
        self._relay: BufferedStage | None = None
        if (timed or pressed) and isinstance(self.upstream, BufferedStage):
            self._relay = self.upstream
            if pressed:
                self.run.stall_listeners.add(self._relay.channel.readable)

    def holdings(self) -> Iterable[Any]:
        raise NotImplementedError

    def _waiting_source(self) -> Ledger | None:
        return next((each for each in self.run.ledgers if each.waits_for(self.holdings())), None)

    async def more(self, want: int, deadline: float | None = None) -> Chunk | None:
        """Like `pull`, but None if the stage should flush instead."""
        if self._relay is None:
            return await self.pull(want)
        self._relay.begin()
        channel = self._relay.channel
        while not channel.is_ready():
            started = perf_counter()
            channel.request(want)
            wait = channel.readable.wait(
                lambda: channel.is_ready() or self._waiting_source() is not None
            )
            if deadline is None:
                await wait
            else:
                with anyio.CancelScope(deadline=deadline):
                    await wait
            self.meter.starved += perf_counter() - started
            if channel.is_ready():
                break
            if not self.can_flush and (ledger := self._waiting_source()) is not None:
                ledger.overdraw(want)
            elif self.can_flush:
                return None
        return await self.pull(want)

    async def release(self) -> None:
        if self._relay is not None:
            self.run.stall_listeners.discard(self._relay.channel.readable)
