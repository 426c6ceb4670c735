"""The one stage that drives any `Source`."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from time import perf_counter
from typing import Any

import anyio

from aiodata.contract import Source, defines
from aiodata.elements.structure import detach
from aiodata.engine.acks.orders import checked_order
from aiodata.engine.core.buffered import OnDemandStage
from aiodata.engine.core.context import Context
from aiodata.engine.core.resharding import REFUSAL, Resharder, reshards
from aiodata.engine.core.snapshot import Snapshot
from aiodata.engine.core.stage import PassStage, Stage, runs
from aiodata.engine.failures import blame
from aiodata.engine.stages.acknowledge import Acknowledge, Commit
from aiodata.engine.tasks.backend import GRACE_SECONDS
from aiodata.engine.tasks.group import HostedTaskGroup
from aiodata.engine.tasks.signal import Signal
from aiodata.errors import CheckpointError
from aiodata.plan.node import Node, State, Trait
from aiodata.plan.nodes.operator import FromSource
from aiodata.plan.nodes.shard import SourceShard


def from_source(make: Callable[[], Source[Any]], name: str | None) -> Node:
    if not isinstance(source := make() if callable(make) else None, Source):
        raise TypeError(
            f"make_source must be a Source class, or a function that makes a Source, got {make!r}"
        )
    checked_order(source.ack_order)
    node = FromSource(
        make=make,
        source_type=type(source),
        identity=source.identity(),
        endless=source.endless,
        name=name,
    )
    if not node.has(Trait.LIVE):
        return node
    kind = Commit if defines(type(source), "get_state") else Acknowledge
    return kind(inputs=(node,), internal=True)


@runs(SourceShard)
def _start_shard(node: SourceShard, context: Context) -> Stage:
    return PassStage(node, context, [node.input.changed(share=(node.count, node.index))])


@reshards(SourceShard)
def _reshard(node: SourceShard, resharder: Resharder) -> None:
    raise CheckpointError(
        f"{REFUSAL}: each worker's state belongs to the partitions that {node.input.place} "
        f"read for it. Keep the number of workers, or start a new job"
    )


@runs(FromSource)
class SourceStage(OnDemandStage):
    """Reads when its reader has asked. One task opens and closes the source, and another reads."""

    def setup(self, node: FromSource, saved: State) -> None:
        super().setup(node, saved)
        self.source = source = node.make()
        source._events = self.meter.counts
        self.meter.lag = lambda: source.lag
        if node.share is not None:
            source.shard(*node.share)
        if saved:
            source.set_state(saved["source"])
        self._is_live = node.has(Trait.LIVE)
        self._has_position = defines(type(source), "get_state")
        # As of the last finished read, so that a checkpoint need not wait for a running one.
        self._position = self._present_position()
        self.has_moved = False  # since the last checkpoint
        self.on_elements: Callable[[], None] | None = None
        self._is_open = self._is_reading = False
        # An acknowledging source outlives its stage, until the last ack is sent. Its task is
        # cancelled only once, to close it, so nothing interrupts `aclose`.
        self._connection = HostedTaskGroup(self.run, node.place)
        self._changed = Signal()

    def _present_position(self) -> Any:
        return detach(self.source.get_state()) if self._has_position else None

    def unread(self) -> list[Any] | None:
        """What the source has given and no stage has taken. None until it is open."""
        return list(self.channel.items) if self._is_open else None

    async def produce(self) -> None:
        (self._connection.spawn if self._is_live else self.spawn)(self._keep_open)
        await self._changed.wait(lambda: self._is_open)
        channel = self.channel
        while not self._is_cancelled:  # a read may catch that, to return what it has taken
            await self.blocked(channel.room.wait(lambda: not channel.items and self.asked() > 0))
            if (elements := await self._read()) is None:
                return
            if elements:
                if self.on_elements is not None:
                    self.on_elements()
                self.put(elements)
            if not elements or perf_counter() > self.run.next_turn:
                await self.run.give_turn()
            del elements

    async def _read(self) -> Sequence[Any] | None:
        self.meter.waiting_since = started = perf_counter()
        self._is_reading = True
        try:
            elements = await self.source.read()
        finally:
            self._is_reading, self.meter.waiting_since = False, None
            self._changed.notify()
            if self._is_live or self.source.endless:
                self.meter.starved += perf_counter() - started
            else:
                self.meter.work(perf_counter() - started)
        if elements is not None and not isinstance(elements, list | tuple):
            raise TypeError(
                f"{type(self.source).__name__}.read() must return a list of elements, or None "
                f"at the end, but it returned a {type(elements).__name__}"
            )
        before, self._position = self._position, self._present_position()
        with suppress(ValueError):  # arrays in it cannot be compared
            self.has_moved = self.has_moved or bool(elements) or before != self._position
        return elements

    async def _keep_open(self) -> None:
        # Entered first: a scope opened later would lie inside any that the source holds.
        with anyio.CancelScope() as scope:
            try:
                await self.source.open()
            except Exception as error:
                self.channel.close(blame(error, self.node))
                return
            try:
                self._is_open = True
                self._changed.notify()
                await anyio.sleep_forever()
            finally:
                scope.shield, scope.deadline = True, anyio.current_time() + GRACE_SECONDS
                await self._close_source()

    async def _close_source(self) -> None:
        await self._changed.wait(lambda: not self._is_reading)  # a cancelled read ends first
        try:
            await self.source.aclose()
        except Exception as error:
            raise blame(error, self.node)  # noqa: B904

    def end_acks(self) -> None:
        self._connection.cancel()

    def state(self, snapshot: Snapshot) -> State:
        super().state(snapshot)
        self.has_moved = False
        return {"source": self._position}
