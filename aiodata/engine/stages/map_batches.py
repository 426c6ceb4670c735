"""map_batches: calls a function on lists, and gives each element its own result or failure."""

import math
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain, dropwhile, filterfalse
from typing import Any

import anyio

from aiodata import arguments
from aiodata.elements.copies import own_copy
from aiodata.elements.keys import as_key
from aiodata.engine.calls.calling import Caller
from aiodata.engine.calls.parallel import LanesStage
from aiodata.engine.calls.slot import DONE, FAILED, PENDING, Slot
from aiodata.engine.core.buffered import HoldingStage
from aiodata.engine.core.context import Context
from aiodata.engine.core.snapshot import Snapshot
from aiodata.engine.core.stage import LARGEST_CHUNK, runs
from aiodata.engine.tasks.signal import Signal
from aiodata.options import Options
from aiodata.plan.attempts import RateLimit
from aiodata.plan.functions import Function
from aiodata.plan.node import Node, Trait, find
from aiodata.plan.nodes.calls import Map
from aiodata.plan.nodes.operator import is_endless

_LIVE_WAIT_SECONDS = 0.1  # a stream may never fill a batch
_BATCHES_PER_CALL = 16  # may wait behind one that is slow, or is being halved
_PROBES = 4  # when so many lone elements fail in a row, the service is at fault
_MOST_BATCHES_UNPROBED = 16


class MapBatches(Node):
    kind = "map_batches"
    call: Map  # of one list
    size: int
    max_wait: float | None
    cost_of: Function | None

    def traits(self) -> Trait:
        traits = Trait.ONE_TO_ONE | Trait.CONCURRENT
        if self.call.deterministic is not False:
            traits |= Trait.KEEPS_GAPS
        return traits | Trait.STATELESS if self.call.fn.stateless else traits

    def configured(self, options: Options) -> Node:
        return self.changed(call=self.call.configured(options))

    def varies(self) -> str | None:
        return self.call.varies()

    def subject(self) -> str | None:
        return self.call.subject()

    def in_step(self) -> Node:
        return self.changed(call=self.call.in_step(), max_wait=0.0)

    def tuning(self) -> Mapping[str, Any]:
        return {**self.call.tuning(), "batch_size": self.size, "max_wait": self.max_wait}


class _LimitOnLists(RateLimit):
    """Spends from the given limit: one for a call, or else the costs of all its elements."""

    def __init__(self, limit: RateLimit) -> None:
        self.__dict__ = vars(limit)

    def _cost_of(self, element: Any) -> float:
        if self.cost is None:
            return 1
        if (cost := sum(map(super()._cost_of, element))) > self.count:
            raise ValueError(f"a batch costs {cost:g}, which is more than {self} ever allows")
        return cost


@dataclass(eq=False)
class _Batch:
    items: list[Any] = field(default_factory=list)
    keys: set[Any] = field(default_factory=set)
    cost: float = 0
    is_settled: bool = False


@runs(MapBatches)
class _MapBatchesStage(HoldingStage, LanesStage):
    """One task gathers batches, and one for each sees its elements' slots through the calls."""

    node: MapBatches

    def __init__(self, node: MapBatches, context: Context) -> None:
        self._max_wait = node.max_wait
        if node.max_wait is None and (find(node, Trait.LIVE) or is_endless(node)):
            self._max_wait = _LIVE_WAIT_SECONDS
        super().__init__(node, context, timed=self._max_wait is not None)
        limits = tuple(map(_LimitOnLists, node.call.limits))
        call = node.call.changed(name=node.label, key=node.key, key_of=None, limits=limits)
        self.set_calls(call, Caller(self, call))
        self._unread: deque[Any] = deque()
        self._open = _Batch()
        self._batches: list[_Batch] = []  # begun, and unsettled or behind one that is
        self._calls: dict[Slot, Signal] = {}
        self._changed = self.channel.room
        self._lone_failures = 0  # since a call last succeeded
        self._failed_batches = 0  # since the service was found to be down

    # Gathering.

    def holdings(self) -> Iterable[Any]:
        return self._open.items

    def _room(self) -> int:
        """How many more elements may be read."""
        node, ready, calls = self.node, len(self.channel.items), self.lanes.limit
        if (most := node.call.window) is not None:
            return most - self.inside() - len(self._open.items)
        unsettled = sum(not batch.is_settled for batch in self._batches)
        size = max(self.meter.element_bytes, self.upstream.meter.element_bytes)
        is_full = (
            unsettled >= calls + (self._max_wait != 0)
            or len(self._batches) >= calls * _BATCHES_PER_CALL
            or ready >= min(calls * node.size, LARGEST_CHUNK)
            or ((unsettled >= calls or ready) and self.inside() >= self.run.budget.elements(size))
            or (self.slots and self.slots[0].collected)  # `produce` has yet to deliver it
        )
        return 0 if is_full else LARGEST_CHUNK

    async def feed(self) -> None:
        size, wait, deadline = self.node.size, self._max_wait, math.inf
        self._probing = anyio.Lock()
        while True:
            await self.blocked(self._changed.wait(lambda: self._room() > 0))
            items, cost = self._open.items, self._open.cost
            if self._unread:
                await self.run.before_calls()
                if not items:
                    deadline = anyio.current_time() + (wait or 0)
                self._fill()
                continue
            usual = cost / len(items) if cost else size if self.node.cost_of else 1
            wanted = max(1, min(int((size - cost) / usual), self._room()))
            if not items or wait is None:
                chunk = await self.more(wanted)
            else:
                chunk = await (self.more(wanted, deadline) if wait else self.more_if_ready(wanted))
            if chunk is None:
                self._begin()
            elif not chunk:
                return
            self._unread += chunk or ()

    def _fill(self) -> None:
        """Moves unread elements into the open batch, and begins it when it is full."""
        node, unread, batch = self.node, self._unread, self._open
        is_judged = node.cost_of or node.call.key_of
        while unread and batch.cost < node.size and len(batch.items) != node.call.window:
            elements, cost = self.real_values([unread[0]]) if is_judged else (), 1.0
            try:
                if elements and node.cost_of:
                    cost = arguments.real("a cost", node.cost_of.call(*elements), allow_zero=True)
                if batch.items and batch.cost + cost > node.size:
                    break
                if elements and node.call.key_of:
                    batch.keys.add(as_key(node.call.key_of.call(*elements)))
            except Exception as error:
                self._begin()
                self.admit(failed := self.slots_for([unread.popleft()]))
                failed[0].fail(error)
                self.settle(failed)
                self.work.changed.notify()
                return
            batch.items.append(unread.popleft())
            batch.cost += cost
        if unread or batch.cost >= node.size or len(batch.items) == node.call.window:
            self._begin()

    def _begin(self) -> None:
        if (batch := self._open).items:
            self.admit(slots := self.slots_for(batch.items))
            self._open, batch.items = _Batch(), []
            before = [each for each in self._batches if not batch.keys.isdisjoint(each.keys)]
            self._batches.append(batch)
            self.spawn(lambda: self._see_through(batch, slots, before))

    after_input = _begin

    # Calling. An element's slot stays PENDING, with its latest error, while it may be sent again.

    async def _see_through(self, batch: _Batch, slots: list[Slot], before: list[_Batch]) -> None:
        await self._changed.wait(lambda: all(each.is_settled for each in before))
        whole = [slot for slot in slots if slot.outcome == PENDING]
        if whole and not await self._try(whole):
            if len(whole) > 1:
                async with self._probing:
                    untried = await self._probe(whole, in_order=bool(batch.keys))
                await self._halve(untried)
            for slot in whole:
                slot.outcome = DONE if slot.outcome == DONE else FAILED
        self.settle(slots)
        batch.is_settled = True
        keep = dropwhile if self.ordered else filterfalse
        self._batches = list(keep(lambda each: each.is_settled, self._batches))
        self._changed.notify()
        self.work.changed.notify()

    async def _probe(self, whole: list[Slot], *, in_order: bool) -> list[Slot]:
        """Sends lone elements until one succeeds, and gives the rest. In an outage, gives none."""
        count, probes = len(whole), _PROBES
        if self._lone_failures >= _PROBES:
            self._failed_batches = failed = self._failed_batches + 1
            probes = int(failed & (failed + 1) == 0 or failed % _MOST_BATCHES_UNPROBED == 0)
        # Bad elements often come in a row, but those with one key must keep their order.
        spread = [] if in_order else [count // 2, count - 1, 0, (count - 1) // 2]
        untried = list(dict.fromkeys([*spread, *range(count)]))
        while untried and probes:
            if await self._try([whole[untried.pop(0)]]):
                return [whole[at] for at in sorted(untried)]
            self._lone_failures += 1
            probes -= 1
        return []

    async def _halve(self, part: list[Slot]) -> None:
        for half in (part[: len(part) // 2], part[len(part) // 2 :]):
            if half and not await self._try(half) and len(half) > 1:
                await self._halve(half)

    async def _try(self, part: list[Slot]) -> bool:
        """The function gets copies: it may change them, and they may have to be sent again."""
        call = Slot([own_copy(slot.value) for slot in part])
        ended = self._calls[call] = Signal()
        self.work.todo.append(call)
        self.lanes.dispatch()
        await ended.wait(lambda: call.collected)
        del self._calls[call]
        self.run.call_ended.notify()
        if part[0].detail is not None:
            self.meter.count("split")
        try:
            if call.outcome == FAILED:
                raise call.detail
            results = _one_each(call.value, len(part))
        except Exception as error:
            for slot in part:
                slot.detail = error
            return False
        for slot, result in zip(part, results, strict=True):
            slot.value, slot.outcome = result, DONE
        self._lone_failures = self._failed_batches = 0
        return True

    def collect(self, calls: list[Slot]) -> None:
        for call in calls:
            self.meter.work(call.seconds / self.lanes.limit)
            call.collected = True
            self._calls[call].notify()

    def tune(self) -> None:
        if self.settings.calls == arguments.AUTOTUNE:
            wanted = len(self._calls) >= self.lanes.limit > len(self.channel.items)
            self.tuned.adjust(self.lanes, wanted=wanted)

    # State.

    in_work = LanesStage.in_work  # also those that are in calls

    def is_calling(self) -> bool:
        has_result = any(call.outcome != PENDING for call in self._calls)
        return (has_result and not self.work.halted) or super().is_calling()

    def state(self, snapshot: Snapshot) -> None:
        super().state(snapshot)
        snapshot.hold(self.upstream, chain(self._open.items, self._unread))


def _one_each(results: Any, count: int) -> list[Any]:
    if isinstance(results, str | bytes | Mapping) or not isinstance(results, Iterable):
        raise TypeError(f"fn must return a list of results, got a {type(results).__name__}")
    if len(listed := list(results)) != count:
        raise ValueError(f"fn must return a result for each of {count} elements, got {len(listed)}")
    return listed
