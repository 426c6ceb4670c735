"""interleave, in turn or with a task for each open inner dataset, and flat_map."""

from collections import deque
from itertools import chain
from time import perf_counter
from types import GeneratorType
from typing import Any

from aiodata.arguments import AUTOTUNE
from aiodata.elements.copies import Original
from aiodata.elements.structure import IMMUTABLE
from aiodata.engine.core.budget import TunedCapacity
from aiodata.engine.core.context import Context
from aiodata.engine.core.originals import Originals
from aiodata.engine.core.resharding import Resharder, reshards
from aiodata.engine.core.snapshot import Snapshot
from aiodata.engine.core.stage import Chunk, Chunks, Stage, runs
from aiodata.engine.stages.inner import ROUND_SECONDS, Inner, Iteration, NestingStage, begin
from aiodata.engine.stages.signing import may_hold_signatures, save_unless_signed, save_unsigned
from aiodata.engine.tasks.signal import Signal
from aiodata.plan.node import State, Trait, find
from aiodata.plan.nodes.calls import FlatMap, Interleave
from aiodata.plan.nodes.shard import copies_of

_MOST_COPIED_BYTES = 4 << 20  # for each part of an input
_FREE_READ = 256  # elements at a time from an inner dataset that may be read ahead


class InterleaveStage(NestingStage):
    """Visits the places of the cycle in turn. An empty place takes the next inner dataset."""

    def setup(self, node: Interleave, saved: State) -> None:
        context = self.context
        self.inner_context = self.input_context().nested_in(node)
        self.originals = Originals(context, _MOST_COPIED_BYTES)
        self.cycle: list[Inner | None] = [None] * node.cycle_length
        for place, each in enumerate(saved.get("cycle", ())):
            self.cycle[place] = each and Inner.restored(self, each)
        self.queued = deque(Inner.restored(self, each) for each in saved.get("queued", ()))
        self.place: int = saved.get("place", 0)
        self.taken: int = saved.get("taken", 0)  # from the present block
        self.opened: int = saved.get("opened", 0)
        self.input_ended = False
        self._is_at_start = not saved
        self.reads_files = context.saved is not None and node.key in context.saved.unsigned

    def inners(self) -> list[Inner]:
        return [inner for inner in (*self.cycle, *self.queued) if inner is not None]

    def children(self) -> list[Stage]:
        return self.inputs + [inner.stage for inner in self.inners() if inner.stage is not None]

    def in_work(self) -> int:
        return len(self.inners())

    async def pull_inputs(self, want: int) -> Chunk:
        if not self.must_wait():
            return await self.pull(want)
        # The open inner datasets cannot finish before the next one comes.
        return await self.pull_holding(want, lambda: (inner.item for inner in self.inners()))

    async def next_input(self) -> Chunk:
        return await self.pull_inputs(1)

    def queue(self, item: Any) -> None:
        self.queued.append(Inner(self, item, self.opened))
        self.opened += 1

    async def queue_next(self) -> None:
        if chunk := await self.next_input():
            self.queue(chunk[0])
        else:
            self.input_ended = True

    async def generate(self) -> Chunks:
        while True:
            if chunk := self.gather():
                self._is_at_start = False
                yield chunk
                continue
            inner = self.cycle[self.place]
            if inner is not None and inner.channel.error is not None:
                raise inner.channel.error
            if self.input_ended and not self.queued and not any(self.cycle):
                return
            await self.make_progress(inner)

    async def make_progress(self, inner: Inner | None) -> None:
        if inner is None:
            await self.queue_next()
        elif inner.is_free:
            affordable = self.run.budget.elements(self.meter.element_bytes) // len(self.cycle)
            await inner.fill(max(1, min(max(self.want, _FREE_READ), affordable)))
        else:
            await inner.fill(min(self.want, self.node.block_length - self.taken))

    def gather(self) -> Chunk:
        """Goes round the cycle for as long as nothing has to be waited for."""
        chunk = self._whole_rounds()
        cycle, block, idle = self.cycle, self.node.block_length, 0
        while (room := self.want - len(chunk)) and idle < len(cycle):
            inner = cycle[self.place]
            if inner is None and self.queued:
                inner = cycle[self.place] = self.queued.popleft()
            idle += 1
            if inner is None:
                if not self.input_ended and self.must_wait():
                    break
            elif inner.channel.items:
                part = inner.channel.pop(min(room, block - self.taken))
                chunk += part
                self.taken += len(part)
                idle = 0
                if self.taken < block:
                    continue
            elif inner.channel.error is not None:
                break
            elif inner.channel.closed:
                self.leave(inner)
                idle = 0
            elif self.must_wait():
                break
            self.place, self.taken = (self.place + 1) % len(cycle), 0
        return chunk

    def _whole_rounds(self) -> Chunk:
        """The rounds in which each open place gives one element, all at once: 4x as fast."""
        cycle = self.cycle
        if self.node.block_length > 1 or self.want < 2 * len(cycle):
            return []
        if None in cycle and (self.queued or not self.input_ended):
            return []
        channels = [each.channel for each in cycle[self.place :] + cycle[: self.place] if each]
        rounds = min((len(channel.items) for channel in channels), default=0)
        if (rounds := min(rounds, self.want // len(cycle))) < 2:
            return []
        return list(chain.from_iterable(zip(*(each.pop(rounds) for each in channels), strict=True)))

    def must_wait(self) -> bool:
        return True

    def leave(self, inner: Inner) -> None:
        self.cycle[self.place] = None
        self.discard([inner.item])

    def save(self, snapshot: Snapshot) -> None:
        if self.reads_files:
            save_unsigned(self, super().save, snapshot)
        elif self._is_at_start and may_hold_signatures(self):
            save_unless_signed(super().save, snapshot)
        else:
            super().save(snapshot)

    def state(self, snapshot: Snapshot) -> State:
        snapshot.check(self)
        return {
            "cycle": [inner and inner.state(snapshot) for inner in self.cycle],
            "queued": [inner.state(snapshot) for inner in self.queued],
            "place": self.place,
            "taken": self.taken,
            "opened": self.opened,
        }

    async def release(self) -> None:
        for inner in self.inners():
            inner.close()


class _Permits:
    """How many more inner datasets may be read at once."""

    def __init__(self, count: int) -> None:
        self.free = count
        self.freed = Signal()


class _ParallelStage(InterleaveStage):
    """Each open inner dataset has a task that reads it ahead; at most `calls` read at once."""

    def setup(self, node: Interleave, saved: State) -> None:
        super().setup(node, saved)
        count = node.cycle_length if node.calls == AUTOTUNE else node.calls or 1
        is_shared = node.calls != AUTOTUNE and copies_of(node, self.context.nodes) > 1
        self._permits = _Permits(count)
        if is_shared:  # by the virtual shards of this worker
            self._permits = self.run.shared.setdefault((self.meter, _Permits), self._permits)
        self._limited = is_shared or count < node.cycle_length
        self._capacity = TunedCapacity(self.run.budget, self.meter)
        self._started: set[Inner] = set()
        self._input_error: Exception | None = None
        self._news = 0
        self._progress = Signal()
        self._vacancy = Signal()
        self.meter.work(0.0)
        if node.calls == AUTOTUNE:
            self.meter.settings["num_parallel_calls"] = count

    def must_wait(self) -> bool:
        return self.node.deterministic is not False

    async def pull_inner(self, stage: Stage, want: int) -> Chunk:
        return await stage.take(want)

    def leave(self, inner: Inner) -> None:
        super().leave(inner)
        self._started.discard(inner)
        self._vacancy.notify()

    def _tell(self) -> None:
        self._news += 1
        self._progress.notify()

    async def make_progress(self, inner: Inner | None) -> None:
        if self.tasks is None:
            self.spawn(self._open_ahead)
        needs_input = inner is None if self.must_wait() else not any(self.cycle)
        if self._input_error is not None and needs_input and not self.queued:
            raise self._input_error
        for each in self.cycle:
            if each is not None and (each is inner or not self.must_wait()):
                each.channel.request(1)
        news, started = self._news, perf_counter()
        await self._progress.wait(lambda: self._news != news)
        self.meter.starved += perf_counter() - started

    async def _open_ahead(self) -> None:
        length = len(self.cycle)
        while True:
            for inner in self.inners()[:length]:
                if inner not in self._started:
                    self._started.add(inner)
                    self.spawn(lambda inner=inner: self._read_ahead(inner))  # type: ignore[misc]
            if len(self.inners()) < length and not self.input_ended and self._input_error is None:
                try:
                    await self.queue_next()
                except Exception as error:
                    self._input_error = error
                self._tell()
            else:
                count = len(self._started)
                await self._vacancy.wait(lambda: len(self._started) < count)  # noqa: B023

    def _room(self, inner: Inner) -> int:
        share = -(-self._capacity() // len(self.cycle))
        return share - len(inner.channel.items)

    async def _read_ahead(self, inner: Inner) -> None:
        channel, permits = inner.channel, self._permits
        while not channel.closed:
            if self._room(inner) <= 0:
                misses = channel.misses
                await channel.room.wait(lambda: self._room(inner) > 0)
                if channel.misses > misses:
                    self._capacity.grow()
            if self._limited:
                await permits.freed.wait(lambda: permits.free > 0)
            permits.free -= 1
            started = perf_counter()
            try:
                # A source goes on until it has all that was asked for, also without a permit.
                await inner.fill(
                    1 if self._limited and not inner.is_free else max(self._room(inner), 1)
                )
            finally:
                permits.free += 1
            self.meter.work(self._own_share(inner, perf_counter() - started))
            self._tell()
            if permits.freed.waiters:
                permits.freed.notify(1)
                await self.run.give_turn()

    def _own_share(self, inner: Inner, seconds: float) -> float:
        """An inner dataset's stages report their own time."""
        return (
            seconds / len(self.cycle) if inner.channel.written == 0 or inner.stage is None else 0.0
        )

    async def release(self) -> None:
        self._capacity.release()
        self._permits.freed.notify()  # for another shard, which may wait for those of this one
        await super().release()


@runs(Interleave)
def _start_interleave(node: Interleave, context: Context) -> Stage:
    return (InterleaveStage if node.calls is None else _ParallelStage)(node, context)


@reshards(Interleave)
def _reshard_interleave(node: Interleave, resharder: Resharder) -> None:
    inners = resharder.share_held(node, lambda old: filter(None, [*old["cycle"], *old["queued"]]))
    opened = max((state["opened"] for state in resharder.states(node) if state), default=0)
    resharder.new.states[node.key] = {"cycle": [], "queued": inners, "opened": opened}
    resharder.visit(node.input)


@runs(FlatMap)
class _FlatMapStage(InterleaveStage):
    """While the function gives lists or short generators, many calls share one `Inner`."""

    def setup(self, node: Interleave, saved: State) -> None:
        super().setup(node, saved)
        # An element of a live source is finished only with its own outputs.
        self._joins_results = not (find(node, Trait.LIVE) or node.fn.is_async)
        self._unread: deque[Any] = deque()
        self._longest = 0

    def _inputs_needed(self) -> int:
        """How many it would take to satisfy the reader, were all lists as long as the longest."""
        if not self._joins_results:
            return 1
        return min(self.want // (self._longest or self.want) or 1, self.early_inputs())

    async def next_input(self) -> Chunk:
        if not self._unread:
            self._unread += await self.pull_inputs(self._inputs_needed())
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
