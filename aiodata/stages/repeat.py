"""repeat, alone or fused with the shuffle before it."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any

from aiodata.plan.node import INFINITE, Node, Trait, plan_node
from aiodata.plan.tree import find
from aiodata.runtime.context import Context
from aiodata.runtime.redeal import Dealer, Passes
from aiodata.runtime.signal import Signal
from aiodata.runtime.snapshot import Snapshot
from aiodata.runtime.stage import Chunks, Stage
from aiodata.stages.passing import PassStage
from aiodata.stages.shuffle import ShuffleStage
from aiodata.stages.slicing import NOOP

_EPOCHS_OF_FOREVER = 2**20


@plan_node
class Repeat(Node):
    kind = "repeat"
    declares = Trait.SELECTS | Trait.KEEPS_GAPS | Trait.SELF_CONTAINED
    count: int | None

    def traits(self) -> Trait:
        return NOOP if self.count == 1 else self.declares

    def cardinality(self) -> int:
        size = self.input.cardinality()
        if 0 in (size, self.count):
            return 0
        if self.count is None:
            return INFINITE
        return size if size < 0 else size * self.count

    def arguments(self) -> Mapping[str, Any]:
        return {"count": self.count}

    def epochs(self) -> int:
        return self.input.epochs() * (_EPOCHS_OF_FOREVER if self.count is None else self.count or 1)

    def start(self, context: Context) -> Stage:
        if self.count == 1:
            return PassStage(self, context)
        return (_ShuffleAndRepeatStage if self.fused_with_input else _RepeatStage)(self, context)

    def redeal(self, dealer: Dealer) -> None:
        old: list[tuple[float, Passes]] = [
            (math.inf, {}) if state is None else (state.get("pass", 0), state.get("passes", {}))
            for state in dealer.states(self)
        ]
        if all(current == math.inf for current, _ in old):
            dealer.new.ended.append(self.key)
            return
        if self.count is not None and any(current == math.inf for current, _ in old):
            old = [(at, {self.count - 1: {}} if at == math.inf else own) for at, own in old]
        passes = dealer.passes(lambda _: self.input, old)
        dealer.new.states[self.key] = {"pass": min(passes), "passes": passes, "lasts": max(passes)}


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
        self._epochs_a_pass = node.input.epochs()
        self.inputs = [self.open_pass(self.number)]
        self.tracked = self.upstream.tracked

    def open_pass(self, number: int) -> Stage:
        context = self.input_context().resuming(self.later.pop(number, None))
        epoch = context.epoch + number * self._epochs_a_pass
        return context.but(epoch=epoch).build(self.node.input)

    def has_pass(self, number: int) -> bool:
        if self.run.draining and (self.drained or find(self.node, Trait.LIVE)):
            return False
        return self.node.count is None or number < self.node.count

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
            empty = self.number > self.lasts
            if (empty and self.node.count is None) or not self.has_pass(self.number + 1):
                return
            self.inputs = [await self.next_pass()]
            self.number += 1

    def save(self, snapshot: Snapshot) -> None:
        passes = dict(self.later)
        for number, stage in enumerate(self.children(), self.number):
            passes[number] = snapshot.nested(stage)
        snapshot.states[self.node.key] = {
            "pass": self.number,
            "passes": passes,
            "lasts": self.lasts,
        }


class _ShuffleAndRepeatStage(_RepeatStage):
    """While one epoch's buffer drains, a task puts the next epoch's elements in the freed room."""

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
                    ahead.buffer += chunk
                else:
                    break
        self._filling = False
        self._filled.notify()

    async def next_pass(self) -> Stage:
        await self._filled.wait(lambda: not self._filling)
        ahead, self.ahead = self.ahead, None
        return ahead or await super().next_pass()
