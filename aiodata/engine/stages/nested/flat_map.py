"""flat_map: an interleave of one dataset at a time, with a short way for lists."""

import inspect
from collections import deque
from time import perf_counter
from typing import Any

from aiodata.elements.structure import IMMUTABLE
from aiodata.engine.checkpoint.snapshot import Snapshot
from aiodata.engine.core.context import Context
from aiodata.engine.core.stage import Chunk, runs
from aiodata.engine.stages.nested.inner import Inner
from aiodata.engine.stages.nested.interleave import InterleaveStage
from aiodata.plan.node import State
from aiodata.plan.nodes.interleave import FlatMap

_ROUND_SECONDS = 0.001


@runs(FlatMap)
class _FlatMapStage(InterleaveStage):
    """While the function gives lists, those of many calls share one `Inner`."""

    def __init__(self, node: FlatMap, context: Context) -> None:
        super().__init__(node, context)
        self._gives_lists = not (self.tracked or node.fn.is_async)
        self._unread: deque[Any] = deque()
        self._longest = 0

    def _inputs_needed(self) -> int:
        """How many it would take to satisfy the reader, were all lists as long as the longest."""
        if not self._gives_lists:
            return 1
        return min(self.want // (self._longest or self.want) or 1, self.early_inputs())

    async def next_input(self) -> Chunk:
        if self.tracked:
            return await super().next_input()
        if not self._unread:
            self._unread += await self.pull(self._inputs_needed())
        elif perf_counter() > self.run.next_turn:
            await self.run.give_turn()
        if self._gives_lists and self.run.pauses:
            await self.run.unpaused()
        return [self._unread.popleft()] if self._unread else []

    def queue(self, item: Any) -> None:
        if not self._gives_lists:
            super().queue(item)
            return
        outputs: Chunk = []
        self.queued.append(lists := Inner(self, None, self.opened))
        self._call_while_lists(item, outputs)
        lists.channel.put(outputs)
        lists.channel.close()

    def _call_while_lists(self, element: Any, outputs: Chunk) -> None:
        fn, unread, want = self.node.fn.call, self._unread, self.want
        deadline = perf_counter() + _ROUND_SECONDS
        while True:
            try:
                result = fn(element)
            except Exception as error:
                super().queue(element)
                self.queued[-1].called = (None, error)
                return
            if type(result) is not list and type(result) is not tuple:
                super().queue(element)
                self.queued[-1].accept(result)
                self._gives_lists = False
                return
            self.opened += 1
            outputs += result
            if len(result) > self._longest:
                self._longest = len(result)
            if not unread or len(outputs) >= want or perf_counter() > deadline:
                return
            if not IMMUTABLE.issuperset(map(type, result)):  # the next call might refill them
                return
            element = unread.popleft()

    def state(self, snapshot: Snapshot) -> State:
        snapshot.hold_at(self.upstream.node.key, self._unread)
        return super().state(snapshot)

    async def release(self) -> None:
        self._unread.clear()
        for inner in self.inners():
            if inner.called is not None and inspect.iscoroutine(inner.called[0]):
                inner.called[0].close()
