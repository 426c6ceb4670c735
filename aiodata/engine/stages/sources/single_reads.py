"""The short way from a one-shot stream, through maps and filters, to a reader of single elements.

Such a stream must not be read ahead, so chunks cannot spread the cost of passing through each
stage's generator. The relay makes the calls itself instead, while those generators rest.
"""

from time import perf_counter
from typing import Any

from aiodata.engine.core.buffered import RelayStage
from aiodata.engine.core.context import Context
from aiodata.engine.core.stage import Chunk, Stage, runs
from aiodata.engine.executors.slot import Slot
from aiodata.engine.stages.calls.inline import InlineStage
from aiodata.engine.stages.sources.stream_stage import StreamStage
from aiodata.engine.stages.sources.streams import OneShot
from aiodata.engine.tasks.backend import task_waiter
from aiodata.plan.node import Trait
from aiodata.plan.nodes.calls import Calls
from aiodata.plan.nodes.passing import Relay

_LONG_CALL_SECONDS = 0.001


@runs(Relay)
def _start_relay(node: Relay, context: Context) -> Stage:
    above = node.input
    while isinstance(above, Calls) and not (above.is_parallel or above.has(Trait.NOOP)):
        above = above.input
    is_plain = isinstance(above, OneShot) and not (node.size or context.handlers)
    return (_SingleReadsRelay if is_plain else RelayStage)(node, context)


class _SingleReadsRelay(RelayStage):
    """It has no state to keep right: a one-shot stream has no checkpoints and no tickets."""

    def __init__(self, node: Relay, context: Context) -> None:
        super().__init__(node, context)
        source, *stages = self.upstream.tree()
        calling = [stage for stage in stages if isinstance(stage, InlineStage)]
        self._source = source
        self.refill = self.channel.fetch  # type: ignore[method-assign]
        self._steps = [
            (fn, is_filter, stage, number, stage.meter if number == len(stage.steps) - 1 else None)
            for stage in calling
            for number, (fn, is_filter) in enumerate(stage.steps)
        ]
        # Only then does no stage above hold an element between two reads.
        self._read_singly = calling == stages

    async def pull(self, want: int, stage: Stage | None = None) -> Chunk:
        self._read_singly &= want == 1
        return await super().pull(want, stage)

    async def rest(self) -> None:
        if self._read_singly:
            await self._serve()
        await super().rest()

    async def _serve(self) -> None:
        """Returns at the first request that needs more than the calls, such as a wait."""
        assert isinstance(self._source, StreamStage)
        run, channel, source, own = self.run, self.channel, self._source.channel, self.meter
        waiter, resting = task_waiter(), channel.room.waiters
        while True:
            if channel.wanted <= channel.written:
                sleep = waiter.sleep_again()
                resting.append(waiter)
                if channel.wanted > channel.written:  # a reader on another thread has just asked
                    waiter.wake(False)
                await sleep
            if channel.wanted != channel.written + 1 or run.draining or run.stopping:
                return
            if not source.fetch():
                return
            element: Any = source.items.popleft()
            started = perf_counter()
            for fn, is_filter, stage, number, finished in self._steps:
                try:
                    output = fn(element)
                    if awaits := hasattr(type(output), "__await__"):
                        output = await output
                    is_dropped = is_filter and not output
                except BaseException as error:
                    (slot := Slot(element, step=number)).raised(error)
                    await stage.settle_failure(slot)
                    raise
                meter = stage.meter
                seconds = -started + (started := perf_counter())
                meter.seconds += seconds
                if seconds > _LONG_CALL_SECONDS and not awaits:
                    meter.longest_block = max(meter.longest_block, seconds)
                if is_dropped:
                    meter.part_dropped[number] += 1
                    break
                if finished is not None:
                    finished.elements += 1
                if not is_filter:
                    element = output
            else:
                own.elements += 1
                channel.written += 1
                channel.items.append(element)
                if channel.readable.waiters:
                    channel.readable.notify()
            element = output = None  # a delivered element must not be kept alive while this waits
            if started > run.next_turn:
                return
