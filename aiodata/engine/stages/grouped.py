"""Batches that are not a plain count: one for each key, bounded by cost, or whatever is ready."""

import math
from collections import OrderedDict, deque
from collections.abc import Awaitable, Hashable, Iterable
from dataclasses import dataclass, field
from itertools import chain
from time import perf_counter
from typing import Any

import anyio

from aiodata.elements.keys import as_key
from aiodata.engine.core.context import Context
from aiodata.engine.core.snapshot import Snapshot
from aiodata.engine.core.stage import LARGEST_CHUNK, Chunk, Chunks, runs
from aiodata.engine.stages.batch import BatchingStage
from aiodata.errors import AiodataError
from aiodata.plan.calls.functions import is_awaitable, then
from aiodata.plan.nodes.batch import GroupedBatch, checked_cost

Place = tuple[Hashable, float]  # an element's key and cost


@dataclass(slots=True)
class _Group:
    deadline: float
    items: Chunk = field(default_factory=list)
    cost: float = 0
    largest: float = 0


@runs(GroupedBatch)
class _GroupedBatchStage(BatchingStage):
    """Sorts one element after another, and stops as soon as a batch is due.

    So reading the open groups again, oldest first, and then the unread elements, brings back the
    same state. That is all that a checkpoint needs.
    """

    node: GroupedBatch

    def __init__(self, node: GroupedBatch, context: Context) -> None:
        super().__init__(node, context)
        self._groups: OrderedDict[Hashable, _Group] = OrderedDict()  # oldest first
        self._unread: deque[Any] = deque()
        self._next_place: Place | None = None  # of the first unread element, once it is known
        self._awaited: Awaitable[Place] | None = None
        self._ended = False
        self._overdue = 0  # this many of the oldest groups go out before any more is read
        self._deadline = math.inf  # for groups that the unread elements begin
        self._read_since_flush = 0
        self._usual_cost = 0.0 if node.cost_of else 1.0

    def holdings(self) -> Iterable[Any]:
        return chain.from_iterable(group.items for group in self._groups.values())

    async def generate(self) -> Chunks:
        groups = self._groups
        while True:
            if self._unread:
                due = await self._sort_unread()
            elif groups and (self._ended or self._overdue or self._has_timed_out()):
                due = [next(iter(groups))]
                self._overdue = max(0, self._overdue - 1)
            elif self._ended:
                return
            else:
                await self._read()
                continue
            if not due:
                continue
            if self.node.drop_remainder and (count := len(groups[due[0]].items)) < self.node.size:
                self.meter.count("dropped", count)
                del groups[due[0]]
                continue
            chunk = await self.make(groups[due[0]].items)
            del groups[due[0]]
            if chunk:
                yield chunk

    def _oldest(self) -> _Group:
        return next(iter(self._groups.values()))

    def _has_timed_out(self) -> bool:
        return bool(self.node.timeout) and self._oldest().deadline <= anyio.current_time()

    async def _read(self) -> None:
        node, groups = self.node, self._groups
        if not groups:
            self._read_since_flush = 0
        if not groups or node.timeout is None:
            chunk = await self.more(self._wanted())
        elif node.timeout:
            chunk = await self.more(self._wanted(), self._oldest().deadline)
        elif node.key_of and self._read_since_flush >= max(node.size, LARGEST_CHUNK):
            chunk = None  # under a backlog more is always ready, and a rare key would starve
        else:
            chunk = await self.more_if_ready(self._wanted())
        if chunk is None:
            self._overdue = len(groups) if node.timeout == 0 else 1
        elif chunk:
            self._unread += chunk
            self._read_since_flush += len(chunk)
            if node.timeout:
                self._deadline = anyio.current_time() + node.timeout
        else:
            self._ended = True

    def _wanted(self) -> int:
        """About as many as the next batch needs."""
        meter, groups = self.upstream.meter, self._groups
        if meter.foreign_type and self.node.timeout is None:
            return 1  # keeps objects that need pickle out of checkpoints
        room: float = self.node.size
        if len(groups) <= 16:
            room -= max((group.cost for group in groups.values()), default=0)
        wanted = int(room / self._usual_cost) if self._usual_cost else 1
        return max(1, min(wanted, LARGEST_CHUNK, self.run.budget.elements(meter.element_bytes)))

    async def _sort_unread(self) -> list[Hashable]:
        """Returns the key of a group that must go out before this can go on, if there is one."""
        if perf_counter() > self.run.next_turn or self.run.pauses:
            await self.run.before_calls()
        try:
            due = self._sort() if self.node.key_of or self.node.cost_of else self._fill()
            if (awaited := self._awaited) is not None:
                self._awaited = None
                self._next_place = await self.run.calling(awaited)
        except _TooManyKeys:
            raise
        except Exception as error:
            await self.skip_first(self._unread, error)
            return []
        return due

    def _fill(self) -> list[Hashable]:
        """Without a key or a cost, 6x as fast. No more was read than the batch has room for."""
        items = self._groups.setdefault(None, _Group(self._deadline)).items
        items += self._unread
        self._unread.clear()
        self._groups[None].cost = len(items)
        return [None] if len(items) >= self.node.size else []

    def _sort(self) -> list[Hashable]:
        unread, groups, size = self._unread, self._groups, self.node.size
        until, pads = self.run.next_turn, self.node.pads
        while unread:
            place: Any = self._next_place or self._place(self.value(unread[0]))
            if type(place) is not tuple:
                self._awaited = place
                break
            self._next_place = None
            key, cost = place
            if (group := groups.get(key)) is None:
                if len(groups) >= self.node.max_keys:
                    self._next_place = place
                    return [self._key_to_evict()]
                group = groups[key] = _Group(self._deadline)
            if pads:
                group.largest = max(group.largest, cost)
            total = group.largest * (len(group.items) + 1) if pads else group.cost + cost
            if total > size:
                self._next_place = place
                return [key]
            group.items.append(unread.popleft())
            group.cost = total
            if (group.largest * (len(group.items) + 1) > size) if pads else total >= size:
                return [key]
            if perf_counter() > until:
                break
        return []

    def _place(self, element: Any) -> Place | Awaitable[Place]:
        key_of, cost_of = self.node.key_of, self.node.cost_of
        key = key_of.call(element) if key_of else None
        if is_awaitable(key):
            return self._place_later(key, element)
        key = as_key(key)
        if cost_of is None:
            return key, 1
        place: Place = then(cost_of.call(element), lambda cost: (key, self._checked(cost)))
        return place

    async def _place_later(self, awaited: Any, element: Any) -> Place:
        key = as_key(await awaited)
        cost: Any = self.node.cost_of.call(element) if self.node.cost_of else 1
        return key, self._checked(await cost if is_awaitable(cost) else cost)

    def _checked(self, cost: Any) -> float:
        cost = checked_cost(cost, self.node.size)
        self._usual_cost += (cost - self._usual_cost) / 8 if self._usual_cost else cost
        return cost  # type: ignore[no-any-return]

    def _key_to_evict(self) -> Hashable:
        if self.node.drop_remainder:
            raise _TooManyKeys(
                f"more than max_keys={self.node.max_keys} keys have an unfinished batch, and "
                "drop_remainder=True forbids a short one. Raise max_keys"
            )
        self.meter.count("evicted")
        return next(iter(self._groups))

    def state(self, snapshot: Snapshot) -> None:
        snapshot.hold(self.upstream, chain(self.holdings(), self._unread))


class _TooManyKeys(AiodataError):
    """Not the fault of one element, so `ignore_errors` does not take it."""
