"""map_batches: calls a function on lists, and gives each element its own result or failure."""

import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import anyio

from aiodata import arguments
from aiodata.elements.copies import own_copy
from aiodata.elements.keys import as_key
from aiodata.engine.calls.calling import Caller
from aiodata.engine.calls.concurrency import TunedLimit, lanes_for
from aiodata.engine.calls.lanes import Lanes, TaskLanes, ThreadLanes, Work
from aiodata.engine.calls.slot import FAILED, PENDING, Slot
from aiodata.engine.core.buffered import BufferedStage
from aiodata.engine.core.context import Context
from aiodata.engine.core.holding import HoldingStage
from aiodata.engine.core.snapshot import Redo, Snapshot
from aiodata.engine.core.stage import LARGEST_CHUNK, runs
from aiodata.engine.failures import GAP, blame
from aiodata.engine.tasks.channel import pop_many
from aiodata.engine.tasks.signal import Signal
from aiodata.options import Options
from aiodata.plan.calls.functions import Function
from aiodata.plan.calls.rate_limit import RateLimit
from aiodata.plan.node import Node, Trait, plan_node
from aiodata.plan.nodes.calls import Map
from aiodata.plan.nodes.operator import is_endless
from aiodata.plan.tree import find

_LIVE_WAIT_SECONDS = 0.1  # a stream may never fill a batch
_BATCHES_PER_CALL = 16  # may wait behind one that is slow, or is being halved
_PROBES = 4  # when so many lone elements fail in a row, the service is at fault
_MOST_BATCHES_UNPROBED = 16
_UNSETTLED = object()


@plan_node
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
    results: list[Any] = field(default_factory=list)
    errors: dict[int, Exception] = field(default_factory=dict)  # the latest, where no result is
    keys: set[Any] = field(default_factory=set)
    cost: float = 0
    is_settled: bool = False
    delivered: int = 0


@runs(MapBatches)
class _MapBatchesStage(HoldingStage, BufferedStage):
    """One task gathers batches, one sees each through its calls, and `produce` delivers them."""

    node: MapBatches

    def __init__(self, node: MapBatches, context: Context) -> None:
        self._max_wait = node.max_wait
        if node.max_wait is None and (find(node, Trait.LIVE) or is_endless(node)):
            self._max_wait = _LIVE_WAIT_SECONDS
        super().__init__(node, context, timed=self._max_wait is not None)
        limits = tuple(map(_LimitOnLists, node.call.limits))
        self._call = node.call.changed(name=node.label, key=node.key, key_of=None, limits=limits)
        self._caller = Caller(self, self._call)
        self._work = Work(self, self._caller.steps)
        self._lanes = [Lanes(self._work)]  # the last are in use
        self._tuned = TunedLimit(self.run.budget, self.meter)
        self._unread: deque[Any] = deque()
        self._open = _Batch()
        self._batches: deque[_Batch] = deque()  # begun and not yet delivered
        self._slots: dict[Slot, Signal] = {}
        self._input_ended = False
        self._input_error: Exception | None = None
        self._changed = self.channel.room
        self._lone_failures = 0  # since a call last succeeded
        self._failed_batches = 0  # since the service was found to be down

    # Gathering.

    def holdings(self) -> Iterable[Any]:
        return self._open.items

    def _room(self) -> int:
        """How many more elements may be read."""
        node, ready, calls = self.node, len(self.channel.items), self._lanes[-1].limit
        begun = ready + sum(len(batch.items) - batch.delivered for batch in self._batches)
        if (most := node.call.window) is None:
            unsettled = sum(not batch.is_settled for batch in self._batches)
            size = max(self.meter.element_bytes, self.upstream.meter.element_bytes)
            is_full = (
                unsettled >= calls + (self._max_wait != 0)
                or len(self._batches) >= calls * _BATCHES_PER_CALL
                or ready >= min(calls * node.size, LARGEST_CHUNK)
                or ((unsettled >= calls or ready) and begun >= self.run.budget.elements(size))
            )
            return 0 if is_full else LARGEST_CHUNK
        return most - begun - len(self._open.items)

    async def _gather(self) -> None:
        size, wait, deadline = self.node.size, self._max_wait, math.inf
        try:
            while True:
                await self.blocked(self._changed.wait(lambda: self._room() > 0))
                items, cost = self._open.items, self._open.cost
                if self._unread:
                    await self.run.before_calls()
                    was_empty = not items
                    self._fill()
                    if was_empty:
                        deadline = anyio.current_time() + (wait or 0)
                    continue
                usual = cost / len(items) if cost else size if self.node.cost_of else 1
                wanted = max(1, min(int((size - cost) / usual), self._room()))
                if not items or wait is None:
                    chunk = await self.more(wanted)
                elif wait:
                    chunk = await self.more(wanted, deadline)
                else:
                    chunk = await self.more_if_ready(wanted)
                if chunk is None:
                    self._begin()
                elif not chunk:
                    break
                self._unread += chunk or ()
        except Exception as error:
            self._input_error = error
        self._begin()
        self._input_ended = True
        self._work.changed.notify()

    def _fill(self) -> None:
        """Moves unread elements into the open batch, and begins it when it is full."""
        node, unread, batch = self.node, self._unread, self._open
        while unread and batch.cost < node.size and len(batch.items) != node.call.window:
            element, cost = self.value(unread[0]), 1.0
            try:
                if node.cost_of and element is not GAP:
                    cost = arguments.real("a cost", node.cost_of.call(element), allow_zero=True)
                if batch.items and batch.cost + cost > node.size:
                    break
                if node.call.key_of and element is not GAP:
                    batch.keys.add(as_key(node.call.key_of.call(element)))
            except Exception as error:
                self._begin()
                failed = _Batch([unread.popleft()], [_UNSETTLED], {0: error}, is_settled=True)
                self._batches.append(failed)
                self._work.changed.notify()
                return
            batch.items.append(unread.popleft())
            batch.cost += cost
        if unread or batch.cost >= node.size or len(batch.items) == node.call.window:
            self._begin()

    def _begin(self) -> None:
        if (batch := self._open).items:
            self._open = _Batch()
            batch.results = [GAP if x is GAP else _UNSETTLED for x in self.values(batch.items)]
            before = [each for each in self._batches if not batch.keys.isdisjoint(each.keys)]
            self._batches.append(batch)
            self.spawn(lambda: self._settle(batch, before))

    # Calling.

    async def _settle(self, batch: _Batch, before: list[_Batch]) -> None:
        await self._changed.wait(lambda: all(each.is_settled for each in before))
        whole = [at for at, result in enumerate(batch.results) if result is _UNSETTLED]
        if whole and not await self._try(batch, whole) and len(whole) > 1:
            async with self._probing:
                untried = await self._probe(batch, whole)
            await self._halve(batch, untried)
        batch.is_settled = True
        self._changed.notify()
        self._work.changed.notify()

    async def _probe(self, batch: _Batch, whole: list[int]) -> list[int]:
        """Sends lone elements until one succeeds, and gives the rest. In an outage, gives none."""
        count, probes = len(whole), _PROBES
        if self._lone_failures >= _PROBES:
            self._failed_batches = failed = self._failed_batches + 1
            probes = int(failed & (failed + 1) == 0 or failed % _MOST_BATCHES_UNPROBED == 0)
        # Bad elements often come in a row, but those with one key must keep their order.
        spread = [] if batch.keys else [count // 2, count - 1, 0, (count - 1) // 2]
        untried = [whole[at] for at in dict.fromkeys([*spread, *range(count)])]
        while untried and probes:
            if await self._try(batch, [untried.pop(0)]):
                return sorted(untried)
            self._lone_failures += 1
            probes -= 1
        return []

    async def _halve(self, batch: _Batch, part: Sequence[int]) -> None:
        for half in (part[: len(part) // 2], part[len(part) // 2 :]):
            if half and not await self._try(batch, half) and len(half) > 1:
                await self._halve(batch, half)

    async def _try(self, batch: _Batch, part: Sequence[int]) -> bool:
        """The function gets copies: it may change them, and they may have to be sent again."""
        slot = Slot([own_copy(self.value(batch.items[at])) for at in part])
        ended = self._slots[slot] = Signal()
        self._work.todo.append(slot)
        self._lanes[-1].dispatch()
        await ended.wait(lambda: slot.collected)
        del self._slots[slot]
        self.run.call_ended.notify()
        if batch.errors:
            self.meter.count("split")
        try:
            if slot.outcome == FAILED:
                raise slot.detail
            results = _one_each(slot.value, len(part))
        except Exception as error:
            batch.errors |= dict.fromkeys(part, error)
            return False
        for at, result in zip(part, results, strict=True):
            batch.results[at] = result
        self._lone_failures = self._failed_batches = 0
        return True

    async def _use(self, lanes: Lanes) -> None:
        self._lanes.append(lanes)
        lanes.limit = self._call.calls or 1
        if lanes.limit == arguments.AUTOTUNE:
            await self._tuned.begin(lanes, self._call.executor)
        lanes.dispatch()

    def _collect(self) -> None:
        lanes, work = self._lanes[-1], self._work
        for slot in pop_many(work.completed, len(work.completed)):
            self.meter.work(slot.seconds / lanes.limit)
            if self._tuned.tuner is not None:
                self._tuned.tuner.record(slot.started, slot.seconds)
            slot.collected = True
            self._slots[slot].notify()
        if self._call.calls == arguments.AUTOTUNE:
            self._tuned.adjust(
                lanes, wanted=len(self._slots) >= lanes.limit > len(self.channel.items)
            )

    # Delivering.

    def _deliverable(self) -> _Batch | None:
        for batch in self._batches:
            if batch.is_settled:
                return batch
            if self._call.deterministic is not False:
                break
        return None

    def _has_news(self) -> object:
        work, has_ended = self._work, self._input_ended and not self._batches
        return work.completed or work.returned or work.fault or has_ended or self._deliverable()

    async def produce(self) -> None:
        work, call = self._work, self._call
        self._probing = anyio.Lock()
        try:
            await self._caller.acquire(self)
            if call.is_parallel:
                await self._use(await lanes_for(call, work, self._caller, self.context.nodes))
            else:
                await self._use(TaskLanes(work))
            self.spawn(self._gather)
            while self._batches or not self._input_ended:
                await work.changed.wait(self._has_news)
                if work.fault is not None:
                    raise work.fault
                if work.returned:  # a thread's call gave a coroutine
                    work.returned = False
                    self.run.resumed.notify()
                    if isinstance(self._lanes[-1], ThreadLanes):
                        await self._use(TaskLanes(work))
                    self._lanes[-1].dispatch()
                self._collect()
                while batch := self._deliverable():
                    await self._deliver(batch)
        finally:
            work.halted = True
            self._lanes[-1].available.notify()
        if self._input_error is not None:
            raise self._input_error

    async def _deliver(self, batch: _Batch) -> None:
        has_places = self.node.has(Trait.KEEPS_GAPS)
        failed = sorted(at for at in batch.errors if batch.results[at] is _UNSETTLED)
        for at in [*failed, len(batch.items)]:
            if at > (start := batch.delivered):
                self.put(self.replaced(batch.items[start:at], batch.results[start:at]))
            batch.delivered = at
            if at < len(batch.items):
                item, error = batch.items[at], batch.errors[at]
                element = self.value(item)
                if chunk := await self.skipped(element, error, items=[item], had_place=has_places):
                    self.put(chunk)
                batch.delivered += 1
        self._batches.remove(batch)
        self._changed.notify()

    # State and clean-up.

    def is_calling(self) -> bool:
        if self.tasks is None or self.tasks.cancelled:
            return False
        if self._work.has_begun_call() or any(slot.outcome != PENDING for slot in self._slots):
            return not self._work.halted
        return sum(lanes.calling() for lanes in self._lanes) > self._caller.resting

    def state(self, snapshot: Snapshot) -> None:
        outputs: list[Any] = []
        for batch in self._batches:
            for item, result in zip(
                batch.items[batch.delivered :], batch.results[batch.delivered :], strict=True
            ):
                if result is _UNSETTLED:
                    outputs.append(Redo(self.node.input.key, item))
                else:
                    outputs.append(self.for_snapshot(item, result))
        if self._call.deterministic is False:
            outputs.sort(key=lambda output: type(output) is Redo)
        inputs: deque[Any] = deque()
        while outputs and type(outputs[-1]) is Redo:
            inputs.appendleft(outputs.pop().value)
        snapshot.hold(self, [*self.channel.items.copy(), *outputs])
        snapshot.hold(self.upstream, chain(inputs, self._open.items, self._unread))

    def cancel(self) -> None:
        self._work.halted = True
        super().cancel()
        self.run.call_ended.notify()

    async def release(self) -> None:
        await super().release()
        self.run.budget.core_users.discard(self._tuned)
        for lanes in self._lanes:
            try:
                await lanes.stop()
            except Exception as error:  # the other stages must still be closed
                self.run.abort(blame(error, self.node))
        for slot in self._slots:
            slot.abandon()
        await self._caller.release(self)


def _one_each(results: Any, count: int) -> list[Any]:
    if isinstance(results, str | bytes | Mapping) or not isinstance(results, Iterable):
        raise TypeError(f"fn must return a list of results, got a {type(results).__name__}")
    if len(listed := list(results)) != count:
        raise ValueError(f"fn must return a result for each of {count} elements, got {len(listed)}")
    return listed
