"""flat_map: an interleave of one dataset at a time, with a short way for short results."""

from collections import deque
from time import perf_counter
from types import GeneratorType
from typing import Any

from aiodata.elements.copies import Original
from aiodata.elements.structure import IMMUTABLE
from aiodata.engine.core.context import Context
from aiodata.engine.core.snapshot import Snapshot
from aiodata.engine.core.stage import Chunk, runs
from aiodata.engine.stages.inner import ROUND_SECONDS, Inner, Iteration, begin
from aiodata.engine.stages.interleave import InterleaveStage
from aiodata.plan.node import State
from aiodata.plan.nodes.interleave import FlatMap


@runs(FlatMap)
class _FlatMapStage(InterleaveStage):
    """While the function gives lists or short generators, many calls share one `Inner`."""

    def __init__(self, node: FlatMap, context: Context) -> None:
        super().__init__(node, context)
        self._joins_results = not (self.tracked or node.fn.is_async)
        self._unread: deque[Any] = deque()
        self._longest = 0

    def _inputs_needed(self) -> int:
        """How many it would take to satisfy the reader, were all lists as long as the longest."""
        if not self._joins_results:
            return 1
        return min(self.want // (self._longest or self.want) or 1, self.early_inputs())

    async def next_input(self) -> Chunk:
        if self.tracked:
            return await super().next_input()
        if not self._unread:
            self._unread += await self.pull(self._inputs_needed())
        elif perf_counter() > self.run.next_turn:
            await self.run.give_turn()
        if self._joins_results and self.run.pauses:
            await self.run.unpaused()
        return [self._unread.popleft()] if self._unread else []

    def queue(self, item: Any) -> None:
        if not self._joins_results:
            super().queue(item)
            return
        outputs: Chunk = []
        number, place = self.opened, len(self.queued)
        self._call_while_short(item, outputs)
        if outputs:
            self.queued.insert(place, joined := Inner(self, None, number))
            joined.channel.put(outputs)
            joined.channel.close()

    def _call_while_short(self, element: Any, outputs: Chunk) -> None:
        """Stops at a result that is neither a list nor a generator that has already ended."""
        fn, unread, want, refills = self.node.fn.call, self._unread, self.want, self.meter.refills
        deadline, are_immutable = perf_counter() + ROUND_SECONDS, IMMUTABLE.issuperset
        while True:
            original = None if type(element) in IMMUTABLE else self.originals.of_one(element)
            try:
                result = fn(element)
            except Exception as error:
                self._queue_called(element, original).called = (None, error)
                return
            if type(result) is not list and (elements := self.as_list(result)) is not result:
                count, may_refill = len(elements), False
                outputs += elements
            elif type(result) is list or type(result) is tuple:
                count, may_refill = len(result), not are_immutable(map(type, result))
                outputs += refills.passed(result) if may_refill and refills.is_watching else result
            elif type(result) is not GeneratorType or self.node.prefetches_inputs:
                self._queue_called(element, original).accept(result)
                self._joins_results = False
                return
            else:
                self.originals.needed = True
                before = len(outputs)
                if may_refill := refills.is_watching:
                    rest: Iteration | None = Iteration(self, result)
                else:
                    rest = begin(self, result, outputs, deadline)
                if rest is not None:
                    self._queue_called(element, original).iteration = rest
                    return
                count = len(outputs) - before
            self.opened += 1
            if count > self._longest:
                self._longest = count
            if may_refill or not unread or (want := want - count) <= 0 or perf_counter() > deadline:
                return
            element = unread.popleft()

    def _queue_called(self, element: Any, original: Original | None) -> Inner:
        super().queue(element)
        self.queued[-1].original, self.queued[-1].was_called = original, True
        return self.queued[-1]

    def state(self, snapshot: Snapshot) -> State:
        snapshot.hold_at(self.upstream.node.key, self._unread)
        return super().state(snapshot)

    async def release(self) -> None:
        self._unread.clear()
        await super().release()
