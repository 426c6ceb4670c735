"""Stages that collect elements, and must be able to give up waiting for more."""

from collections.abc import Iterable
from functools import cached_property
from time import perf_counter
from typing import Any

import anyio
import anyio.lowlevel

from aiodata.engine.core.buffered import BufferedStage
from aiodata.engine.core.context import Context
from aiodata.engine.core.stage import Chunk, Stage
from aiodata.engine.failures import Suspended
from aiodata.plan.node import Node, Trait
from aiodata.plan.nodes.passing import relayed
from aiodata.plan.tree import find


class HoldingStage(Stage):
    """Flushes on a deadline, or when a source at `max_unacked` waits for what it holds."""

    def __init__(
        self, node: Node, context: Context, *, timed: bool = False, can_flush: bool = True
    ) -> None:
        holds_tickets = context.tracking and find(node, Trait.ACKNOWLEDGES) is not None
        gives_up = timed or (holds_tickets and can_flush)
        super().__init__(node, context, [relayed(node.input)] if gives_up else None)
        self._holds_tickets, self._can_flush = holds_tickets, can_flush
        self._relay: BufferedStage | None = None
        if gives_up and isinstance(self.upstream, BufferedStage):
            self._relay = self.upstream
            if holds_tickets:
                self.run.acks.stall_listeners.add(self._relay.channel.readable)

    def holdings(self) -> Iterable[Any]:
        raise NotImplementedError

    def in_work(self) -> int:
        return sum(1 for _ in self.holdings())

    async def more(self, want: int, deadline: float | None = None) -> Chunk | None:
        """Like `pull`, but None if the stage should flush instead."""
        if self._holds_tickets and not self._can_flush:
            with self.run.acks.exceeding_limit(self.holdings):
                return await self.pull(want) if await self._arrives(want, deadline) else None
        if self._relay is None or await self._arrives(want, deadline):
            return await self.pull(want)
        return None

    async def _arrives(self, want: int, deadline: float | None) -> bool:
        if self._relay is None:
            return True
        self._relay.begin()
        channel, gives_way = self._relay.channel, self._holds_tickets and self._can_flush
        if not channel.is_ready():
            started = perf_counter()
            channel.request(want)
            wait = channel.readable.wait(
                lambda: (
                    channel.is_ready()
                    or (gives_way and self.run.acks.source_waits_for(self.holdings))
                )
            )
            if deadline is None:
                await wait
            else:
                with anyio.CancelScope(deadline=deadline):
                    await wait
            self.meter.starved += perf_counter() - started
        if deadline is not None and self._can_flush and isinstance(channel.error, Suspended):
            return bool(channel.items) or not any(True for _ in self.holdings())
        return channel.is_ready()

    async def more_if_ready(self, want: int) -> Chunk | None:
        """Like `more`, but None unless the stages above can answer without waiting."""
        assert self._relay is not None
        channel = self._relay.channel
        channel.request(want)
        for _ in range(self._turns_to_answer):
            if channel.is_ready():
                break
            await anyio.lowlevel.checkpoint()
        if channel.items:  # a flush goes before an error
            return await self.pull(want)
        channel.wanted = channel.written  # or the relay would go on to fill a whole batch
        return None

    @cached_property
    def _turns_to_answer(self) -> int:
        """A request goes up through each task above, and the elements come down through it."""
        return 2 + 2 * sum(isinstance(stage, BufferedStage) for stage in self.tree())

    async def release(self) -> None:
        await super().release()
        if self._relay is not None:
            self.run.acks.stall_listeners.discard(self._relay.channel.readable)
