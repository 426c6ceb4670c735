"""Stages that hand their output over through a channel, and those that wait on one."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import cached_property
from time import perf_counter
from typing import Any

import anyio
import anyio.lowlevel

from aiodata.arguments import AUTOTUNE
from aiodata.engine.core.budget import MOST_ELEMENTS, TunedCapacity
from aiodata.engine.core.context import Context, Suspended
from aiodata.engine.core.snapshot import Snapshot
from aiodata.engine.core.stage import LARGEST_CHUNK, Chunk, Chunks, Stage, runs
from aiodata.engine.failures import blame
from aiodata.engine.tasks.channel import Channel, ColumnChannel
from aiodata.plan.node import Node, State, Trait, find
from aiodata.plan.nodes.passing import Relay, relayed

_CPU_CACHE_BYTES = 1 << 20
_WORTH_HALVING = 8  # a shorter queue would switch tasks too often


def _came_from_clean_up(error: BaseException | None) -> bool:
    """Such an error is raised by closing. One of an element that was only read ahead is not."""
    while error is not None:
        if isinstance(error, anyio.get_cancelled_exc_class() | GeneratorExit):
            return True
        error = error.__context__
    return False


class BufferedStage(Stage):
    """Its generator only reads the channel, so its reader may also read the channel directly."""

    counts_own_output = True

    def __init__(self, node: Node, context: Context, inputs: Sequence[Node] | None = None) -> None:
        self.channel = Channel()
        self._begun = False
        super().__init__(node, context, inputs)
        self.is_source = False  # what its channel has must still go on
        self.meter.work(0.0)

    async def produce(self) -> None:
        """Fills the channel. Returning ends the stream, and raising fails it."""
        raise NotImplementedError

    def capacity(self) -> int:
        return 0

    def begin(self) -> None:
        if not self._begun:
            self._begun = True
            self.spawn(self._produce)

    async def _produce(self) -> None:
        try:
            await self.produce()
        except Exception as error:
            if self.tasks is not None and self.tasks.cancelled and _came_from_clean_up(error):
                raise blame(error, self.node)  # noqa: B904
            self.channel.close(blame(error, self.node))
        else:
            if self.tasks is not None and not self.tasks.cancelled:
                self.channel.close()

    def put(self, chunk: Sequence[Any]) -> None:
        meter = self.meter
        meter.elements += len(chunk)
        if (now := perf_counter()) > meter.next_sample:
            meter.sample(self.value(chunk[0]), now)
            if capacity := self.capacity():
                meter.fill_total += min(1.0, (len(self.channel.items) + len(chunk)) / capacity)
                meter.fill_samples += 1
        self.channel.put(chunk)

    async def blocked(self, wait: Awaitable[None]) -> None:
        started = perf_counter()
        await wait
        self.meter.blocked += perf_counter() - started

    async def end_early(self) -> None:
        """After `cancel`: ends the stream with what the channel has, once the tasks are gone."""
        if self.tasks is not None:
            await self.tasks.stop()
        await self.release()
        self.channel.close()

    async def generate(self) -> Chunks:
        self.begin()
        channel = self.channel
        while True:
            if channel.items:
                yield channel.pop(self.want)
            elif not channel.is_spent():
                channel.request(self.want)
                await channel.readable.wait(channel.is_ready)
            elif channel.error is not None:
                raise channel.error
            else:
                return

    def state(self, snapshot: Snapshot) -> State | None:
        snapshot.hold(self, self.channel.items.copy())
        return None


class OnDemandStage(BufferedStage):
    """A source that reads as many elements as its reader has asked for. A drain cancels that."""

    _is_cancelled = False

    def setup(self, node: Any, saved: State) -> None:
        self.channel.on_demand = True

    def cancel(self) -> None:
        self._is_cancelled = True
        super().cancel()

    def _must_end(self) -> bool:
        return self.run.draining and self.drained and not self.inputs

    def asked(self) -> int:
        return 0 if self._must_end() else self.channel.wanted - self.channel.written

    def begin(self) -> None:
        if not self._begun and self._must_end():
            self.channel.close()
        else:
            super().begin()

    def drain(self) -> None:
        if self._must_end():
            self.cancel()
            self.run.group.start_soon(self.end_early)


@runs(Relay)
class RelayStage(BufferedStage):
    def setup(self, node: Relay, saved: State) -> None:
        self.tuned = TunedCapacity(self.run.budget, self.meter) if node.size == AUTOTUNE else None
        self._capacity: Callable[[], int] = self.tuned or node.size.__int__
        if node.columnar:
            self.channel = ColumnChannel()
            if self.tuned:  # Rows in columns are cheap to hold, and only many make a block.
                self._capacity = lambda: min(
                    2 * LARGEST_CHUNK, self.run.budget.elements(self.meter.element_bytes)
                )
        self._half = node.size // 2 if node.size >= _WORTH_HALVING else -1
        self.channel.on_demand = not node.size
        self.upstream.offer = self._accept

    def capacity(self) -> int:
        return self._capacity()

    def room(self) -> int:
        channel = self.channel
        capacity = self._capacity()
        return capacity - len(channel.items) if capacity else channel.wanted - channel.written

    async def produce(self) -> None:
        channel = self.channel
        misses = 0
        while not channel.closed:
            if (room := self.room()) <= 0:
                await self.blocked(channel.room.wait(lambda: self.room() > 0))
                if channel.closed:
                    return
                room = self.room()
            full_at = channel.written + room
            if not (chunk := await self.pull(max(room, 1))):
                return
            if self.tuned and channel.written + len(chunk) >= full_at:  # more room might have paid
                if channel.misses > misses and not self._outgrows_cpu_cache():
                    self.tuned.grow()
                misses = channel.misses
            is_awaited = bool(channel.readable.waiters)
            self.put(chunk)
            del chunk  # a delivered element must not be kept alive while this waits
            held = len(channel.items)
            if held == self._half or (is_awaited and room == MOST_ELEMENTS < 2 * held):
                # A waiting reader makes room now. Filling the last of it takes ever shorter reads.
                await anyio.lowlevel.checkpoint()

    def _outgrows_cpu_cache(self) -> bool:
        """Batches of columns are made as fast as memory is written, so a long queue of them leaves
        the processor's cache. That pays only if the reader is slow enough to let it fill."""
        meter = self.meter
        is_long = self._capacity() * meter.element_bytes > _CPU_CACHE_BYTES
        stacks_columns = any(above.columnar for above in self.node.input.inputs)
        return stacks_columns and is_long and 4 * meter.blocked < meter.starved

    def _accept(self, item: Any) -> bool:
        self.put((item,))
        return True

    async def release(self) -> None:
        if self.tuned:
            self.tuned.release()

    def state(self, snapshot: Snapshot) -> None:
        snapshot.hold(self.upstream, self.channel.items.copy())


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
