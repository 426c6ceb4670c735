"""Delivers the elements that a checkpoint found waiting at a stage's output."""

from collections import deque
from time import perf_counter
from typing import Any

from aiodata.elements.keys import fingerprint
from aiodata.engine.calls.parallel import ParallelStage
from aiodata.engine.core.context import Context
from aiodata.engine.core.snapshot import Redo, Rewind, Snapshot, Unfinished
from aiodata.engine.core.stage import Chunks, Restored, Stage, build, runs, start
from aiodata.engine.stages.signing import SigningStage
from aiodata.errors import CheckpointError
from aiodata.plan.node import Node

_WORK = (Redo, Unfinished)  # these wait among the elements, and are not elements yet


@runs(Restored)
class ReplayStage(Stage):
    """The waiting elements, then the `rest`: the stage itself, unless it had ended."""

    counts_own_output = True  # it shares the meter of the stage that it stands in for

    def __init__(self, restored: Restored, context: Context) -> None:
        node, saved = restored.input, context.saved
        assert saved is not None
        self.rewind = rewind = saved.rewinds.get(node.key)
        self.to_skip = 0 if rewind is None else rewind.skip
        self.rest: Stage | None = None
        if rewind is not None:
            self.rest = build(node, context.resuming(rewind.snapshot))
        elif node.key not in saved.ended:
            self.rest = (SigningStage if node.key in saved.unsigned else start)(node, context)
        super().__init__(node, context, inputs=())
        self.is_source = False
        self.waiting = deque(restored.waiting)
        if node.is_parallel:
            self._hand_over_calls()
        self.redoing: Stage | None = None
        if self.waiting and type(self.waiting[0]) not in _WORK:
            self.meter.sample(self.value(self.waiting[0]), perf_counter())

    def _hand_over_calls(self) -> None:
        """Made here, the calls that were running would wait for each other's results."""
        kinds = [*map(type, self.waiting)]
        if Redo not in kinds or Unfinished in kinds or self.to_skip:
            return
        if isinstance(self.rest, ParallelStage):
            waiting, first = list(self.waiting), kinds.index(Redo)
            if self.rest.adopt(waiting[first:]):
                self.waiting = deque(waiting[:first])

    def children(self) -> list[Stage]:
        return [stage for stage in (self.redoing, self.rest) if stage is not None]

    def feeds_batches(self, size: int, missing: int) -> None:
        if self.rest is not None and not self.waiting and self.redoing is None:
            self.rest.feeds_batches(size, missing)

    async def generate(self) -> Chunks:
        waiting = self.waiting
        while waiting:
            chunk: list[Any] = []
            while waiting and len(chunk) < self.want and type(waiting[0]) not in _WORK:
                chunk.append(waiting.popleft())
            if chunk:
                self.meter.elements += len(chunk)
                yield chunk
                continue
            context = self.context.resuming(self._next_work().snapshot)
            self.redoing = build(self._written, context)
            while chunk := await self.redoing.take(self.want):
                yield chunk
            self.redoing = None
        while self.to_skip:
            await self._skip()
        while self.rest is not None and (chunk := await self.rest.take(self.want)):
            yield chunk

    async def _skip(self) -> None:
        assert self.rest is not None and self.rewind is not None
        affordable = self.run.budget.elements(self.rest.meter.element_bytes)
        if not (chunk := await self.rest.take(min(self.to_skip, affordable))):
            raise CheckpointError(
                f"{self._written.place} ended {self.to_skip} elements before the place of the "
                "checkpoint, so its functions did not give the same again"
            )
        self.to_skip -= len(chunk)
        if not self.to_skip and self.rewind.fingerprint not in (None, fingerprint(chunk[-1])):
            raise CheckpointError(
                f"{self._written.place} did not give the same element as before the checkpoint, "
                "so elements might be lost or repeated. Draw random numbers with random_map, or "
                'take checkpoints with Options(checkpoint="values")'
            )

    @property
    def _written(self) -> Node:
        return self.context.nodes[self.node.key]

    def _next_work(self) -> Unfinished:
        waiting = self.waiting
        if isinstance(first := waiting.popleft(), Unfinished):
            return first
        snapshot = Snapshot()
        snapshot.ended.append(first.after)
        snapshot.hold_at(first.after, [first.value])
        while waiting and type(waiting[0]) is Redo and waiting[0].after == first.after:
            snapshot.hold_at(first.after, [waiting.popleft().value])
        return Unfinished(snapshot.plain)

    def save(self, snapshot: Snapshot) -> None:
        key = self.node.key
        if self.redoing is not None:
            # A copy would miss what a mark fills in later.
            snapshot.hold_shared(key, [Unfinished(snapshot.nested(self.redoing))])
        snapshot.hold_at(key, self.waiting)
        if self.rest is None:
            snapshot.ended.append(key)
        elif self.rewind is not None and self.to_skip:
            rest = snapshot.nested(self.rest)
            snapshot.rewind(key, Rewind(rest, self.to_skip, self.rewind.fingerprint))
        else:
            snapshot.add(self.rest)
