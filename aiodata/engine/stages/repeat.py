"""repeat, alone or fused with the shuffle before it."""

import contextlib
import math

from aiodata.engine.core.context import Context
from aiodata.engine.core.resharding import Passes, Resharder, reshards
from aiodata.engine.core.snapshot import Snapshot
from aiodata.engine.core.stage import Chunk, Chunks, PassStage, Stage, build, runs
from aiodata.engine.stages.shuffle import ShuffleStage
from aiodata.engine.stages.sources import all_at_once
from aiodata.engine.tasks.signal import Signal
from aiodata.plan.node import Node, Trait, find, rewrite, walk
from aiodata.plan.nodes.passing import Repeat
from aiodata.plan.nodes.shard import Shard, shard_identity

_MOST_EMPTY_PASSES = 32


def _unsharded(node: Node) -> Node | None:
    deals = isinstance(node, Shard) and node.automatic and node.count > 1
    return node.changed(count=1, index=0) if deals and not find(node, Trait.LIVE) else None


class _RepeatStage(Stage):
    node: Repeat

    def __init__(self, node: Repeat, context: Context) -> None:
        super().__init__(node, context, inputs=())
        state = context.state(node)
        self.number: int = state.get("pass", 0)
        self.later: Passes = dict(state.get("passes", {}))  # saved states of passes not yet open
        # An empty pass ends an endless repeat, but not up to this one: it gave elements, or is
        # only a worker's share of what others had left.
        self.lasts: int = state.get("lasts", -1)
        self.borrows: bool = state.get("borrows", False)  # its share is empty, so it reads all
        self._pass_length = node.input.cardinality()
        self._epochs_a_pass = node.input.epochs()
        self.inputs = [self.open_pass(self.number)]

    def open_pass(self, number: int) -> Stage:
        context = self.input_context().resuming(self.later.pop(number, None))
        epoch = context.epoch + number * self._epochs_a_pass
        plan = self.node.input
        if self.borrows:  # in an order of its own, since others may borrow too
            epoch += hash(shard_identity(plan)) % 2**32 << 32
            plan = rewrite(plan, _unsharded)
        return build(plan, context.but(epoch=epoch))

    def _goes_on_after_empty_pass(self) -> bool:
        """An endless repeat ends only if there is nothing for any worker, in any epoch."""
        plan = self.node.input
        may_differ = find(plan, Trait.PER_EPOCH) and not find(plan, Trait.STREAMS)
        if may_differ and plan.cardinality() and self.number < self.lasts + _MOST_EMPTY_PASSES:
            return True
        if self.borrows or not any(map(_unsharded, walk(plan))):
            return False
        self.borrows, self.lasts = True, self.number
        return True

    def has_pass(self, number: int) -> bool:
        return not self.cut_short and (self.node.count is None or number < self.node.count)

    async def next_pass(self) -> Stage:
        return self.open_pass(self.number + 1)

    def after_chunk(self) -> None:
        pass

    async def generate(self) -> Chunks:
        while self.node.count != 0:
            while chunk := await self.pull(self.want):
                if self.number > self.lasts:
                    self.lasts = self.number
                self.after_chunk()
                yield chunk
            if not self.has_pass(self.number + 1):
                return
            is_empty = self.node.count is None and self.number > self.lasts
            if is_empty and not self._goes_on_after_empty_pass():
                return
            if chunk := self._short_passes():
                yield chunk
                continue
            self.inputs = [await self.next_pass()]
            self.number += 1

    def _short_passes(self) -> Chunk:
        """As many whole passes as are wanted, if they need no stage."""
        chunk: Chunk = []
        room = min(self.want, self.early_inputs())
        while not self.later and len(chunk) + self._pass_length <= room:
            if not self.has_pass(self.number + 1) or not (elements := all_at_once(self.node.input)):
                break
            chunk += elements
            self.lasts = self.number = self.number + 1
        self.upstream.meter.elements += len(chunk)
        return chunk

    def save(self, snapshot: Snapshot) -> None:
        passes = dict(self.later)
        for number, stage in enumerate(self.children(), self.number):
            passes[number] = snapshot.nested(stage)
        snapshot.states[self.node.key] = {
            "pass": self.number,
            "passes": passes,
            "lasts": self.lasts,
            "borrows": self.borrows,
        }


class _ShuffleAndRepeatStage(_RepeatStage):
    """While one epoch's buffer empties, a task puts the next epoch's elements in the freed room."""

    def __init__(self, node: Repeat, context: Context) -> None:
        self.ahead: Stage | None = None
        self._filling = False
        self._filled = Signal()
        super().__init__(node, context)

    def children(self) -> list[Stage]:
        return self.inputs if self.ahead is None else [*self.inputs, self.ahead]

    def after_chunk(self) -> None:
        current = self.upstream
        if self.ahead or not isinstance(current, ShuffleStage) or not current.upstream.finished:
            return
        if self.has_pass(self.number + 1):
            self.ahead = ahead = self.open_pass(self.number + 1)
            if isinstance(ahead, ShuffleStage):
                self._filling = True
                self.spawn(lambda: self._fill(current, ahead))

    async def _fill(self, current: ShuffleStage, ahead: ShuffleStage) -> None:
        def room() -> int:
            return ahead.room() - len(current.buffer)

        with contextlib.suppress(Exception):  # the input raises it again when its epoch has come
            while current.buffer:
                if room() <= 0:
                    await current.emptied.wait(lambda: room() > 0 or not current.buffer)
                elif chunk := await ahead.upstream.take(room()):
                    ahead.fill(chunk)
                else:
                    break
        self._filling = False
        self._filled.notify()

    async def next_pass(self) -> Stage:
        await self._filled.wait(lambda: not self._filling)
        ahead, self.ahead = self.ahead, None
        return ahead or await super().next_pass()


@runs(Repeat)
def _start_repeat(node: Repeat, context: Context) -> Stage:
    if node.count == 1:
        return PassStage(node, context)
    return (_ShuffleAndRepeatStage if node.fused_with_input else _RepeatStage)(node, context)


@reshards(Repeat)
def _reshard_repeat(node: Repeat, resharder: Resharder) -> None:
    states = resharder.states(node)
    if all(state is None or state.get("borrows") for state in states) and any(states):
        number = 1 + max(state["pass"] for state in states if state)
        resharder.new.states[node.key] = {"pass": number, "lasts": number - 1}
        return
    old: list[tuple[float, Passes]] = [
        (math.inf, {})  # what a worker has borrowed is in the shares of the others
        if state is None or state.get("borrows")
        else (state.get("pass", 0), state.get("passes", {}))
        for state in states
    ]
    if all(current == math.inf for current, _ in old):
        resharder.new.ended.append(node.key)
        return
    if node.count is not None and any(current == math.inf for current, _ in old):
        old = [(at, {node.count - 1: {}} if at == math.inf else own) for at, own in old]
    passes = resharder.passes(lambda _: node.input, old)
    resharder.new.states[node.key] = {
        "pass": min(passes),
        "passes": passes,
        "lasts": max(passes),
    }
