"""Batches by count, key, cost or time, and the slices that undo a batch."""

import math
from collections import OrderedDict, deque
from collections.abc import Awaitable, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from time import perf_counter
from typing import Any, cast

import anyio

from aiodata.elements.allocator import keep_freed_memory
from aiodata.elements.batches import slicer
from aiodata.elements.columns import Columns, RowBuffer, as_rows
from aiodata.elements.keys import as_key
from aiodata.elements.structure import is_arrow_batch
from aiodata.engine.core.buffered import HoldingStage
from aiodata.engine.core.context import Context
from aiodata.engine.core.snapshot import Snapshot
from aiodata.engine.core.stage import LARGEST_CHUNK, Chunk, Chunks, Stage, runs
from aiodata.engine.tasks.threads import in_thread
from aiodata.errors import AiodataError
from aiodata.plan.functions import is_awaitable, then
from aiodata.plan.node import Node, State, Trait, find
from aiodata.plan.nodes.batch import Batch, Batching, GroupedBatch, checked_cost

_LARGE_BATCH_BYTES = 2**20  # copying more takes longer than handing it to a thread
_LARGE_COLUMNS_BYTES = 4 * 2**20  # a column is one quick copy
_KEPT_BYTES = 32 << 20


class BatchingStage(HoldingStage):
    """Makes a batch of the elements that a subclass has collected."""

    node: Batching

    def __init__(self, node: Batching, context: Context) -> None:
        timed = node.timeout is not None
        super().__init__(node, context, timed=timed, can_flush=not node.drop_remainder)

    async def make(self, parts: Chunk) -> Chunk:
        """Empty if that failed, and the failure is ignored."""
        node, elements = self.node, self.values(parts)
        try:
            if node.collate is not None:
                batch = await self.call(node.collate.given, elements[:])
            elif node.off_loop and self._is_large(parts):
                batch = await in_thread(node.stacked, elements)
                self.run.had_turn()  # so the next copy starts before the consumer takes the loop
            else:
                batch = node.stacked(elements)
        except Exception as error:
            return await self.report(as_rows(elements), error, items=parts)
        return self.combined([batch], [parts])

    def _is_large(self, parts: Chunk) -> bool:
        as_rows_bytes = self.upstream.meter.element_bytes * len(parts)
        if isinstance(parts, list):
            return as_rows_bytes > _LARGE_BATCH_BYTES
        # Rows weigh many times what their columns do, so go by earlier batches.
        return (self.meter.element_bytes or as_rows_bytes) > _LARGE_COLUMNS_BYTES


@runs(Batch)
class _BatchStage(BatchingStage):
    node: Batch

    def setup(self, node: Batch, saved: State) -> None:
        self.held = cast("Chunk", RowBuffer()) if node.input.columnar else []
        self.turn: int = saved.get("turn", 0)
        is_plain = node.collate is None and len(node.sizes) == 1
        self._cuts_blocks = node.input.columnar and is_plain
        # A live source may wait for elements that the input keeps until there is a whole batch.
        self._is_fused = node.fused_with_input and not find(node, Trait.LIVE)
        if self._is_fused and node.timeout is None:
            self.upstream.offer = self._accept

    def _accept(self, item: Any) -> bool:
        if has_room := len(self.held) + 1 < self.node.sizes[self.turn]:
            self.held.append(item)
        return has_room

    def holdings(self) -> Chunk:
        return self.held

    async def generate(self) -> Chunks:
        node = self.node
        ended = False
        while True:
            size = node.sizes[self.turn]
            if len(self.held) < size and not ended:
                ended = await self._collect(size)
            if not self.held or (len(self.held) < size and node.drop_remainder):
                if self.held:
                    self.meter.count("dropped", len(self.held))
                return
            if self._cuts_blocks and self.want > 1 and (chunk := self._make_several(size)):
                yield chunk
                continue
            chunk = await self.make(self.held[:size])
            del self.held[:size]
            self.turn = (self.turn + 1) % len(node.sizes)
            if chunk:
                yield chunk

    def _make_several(self, size: int) -> Chunk:
        """Small batches from one block. Handing each on alone takes twice as long, at 16 rows."""
        block = cast("RowBuffer", self.held).first_part()
        affordable = _LARGE_BATCH_BYTES // (self.meter.element_bytes or _LARGE_BATCH_BYTES)
        count = min(self.want, len(block) // size, affordable)
        batches: Chunk = []
        if count > 1 and isinstance(block, Columns):
            with suppress(Exception):  # `make` reports it, after the batches before it
                for start in range(0, count * size, size):
                    batches.append(block[start : start + size].stacked())
            del self.held[: len(batches) * size]
        return batches

    async def _collect(self, size: int) -> bool:
        """Reads until there is a batch to emit. True at the end of the input."""
        timeout, deadline = self.node.timeout, None
        while len(self.held) < size:
            wanted = size
            if timeout is None and len(self.node.sizes) == 1:
                wanted *= self.want  # asking for several batches at once saves many short reads
                if self._is_fused:
                    self.upstream.feeds_batches(size, size - len(self.held))
            elif timeout is not None and self.held:
                deadline = deadline or anyio.current_time() + timeout
                if anyio.current_time() >= deadline:
                    break
            chunk = await self.more(wanted - len(self.held), deadline)
            if not chunk:
                return chunk is not None
            self.held += chunk
        return False

    def state(self, snapshot: Snapshot) -> State:
        snapshot.hold(self.upstream, self.held)
        return {"turn": self.turn}


class SlicingStage(Stage):
    """Gives slices of each batch, as blocks of columns.

    It asks for a batch only when the last is copied. Even a read-only array from pyarrow may be a
    view of a buffer that its maker fills again.
    """

    def setup(self, node: Node, saved: State) -> None:
        self._failed: Chunk = []  # until `ignore_errors` has taken it
        # It reads singly anyway, and the check for refills would keep the first batches alive.
        if self.upstream.gives_users_objects:
            self.upstream.meter.refills.is_watching = False
        self._clear()
        keep_freed_memory(_KEPT_BYTES)

    def _clear(self) -> None:
        self._batch: Any = None
        self._count, self._slice = slicer([], keep_arrow=False)
        self._delivered = 0

    async def generate(self) -> Chunks:
        while chunk := await self.pull(1):
            self._batch = chunk[0]
            try:
                self._count, self._slice = slicer(self._batch, keep_arrow=self.node.internal)
            except Exception as error:
                self._failed = chunk
                await self.report(self._batch, error)
                self._failed = []
            while (start := self._delivered) < self._count:
                self._delivered = min(start + self.want, self._count)
                yield cast("Chunk", self._slice(start, self._delivered))
            self._clear()
            del chunk

    def state(self, snapshot: Snapshot) -> None:
        snapshot.check(self)
        unread: Sequence[Any] = self._failed
        if self._delivered < self._count and is_arrow_batch(type(self._batch)):
            unread = [self._batch.slice(self._delivered)]  # As rows, it would lose its types.
        elif self._delivered < self._count:
            snapshot.hold_at(self.node.key, self._slice(self._delivered, self._count))
        snapshot.hold_at(self.node.input.key, unread)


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

    def setup(self, node: GroupedBatch, saved: State) -> None:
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
            item = self._unread[0]
            await self.report(self.value(item), error, items=[item])
            self._unread.popleft()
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
