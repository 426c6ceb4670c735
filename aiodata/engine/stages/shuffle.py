"""shuffle: a buffer from which each output is drawn at random."""

from collections.abc import Sequence
from typing import Any, cast

from aiodata.elements.columns import COLUMN_BYTES, RowPool, as_rows
from aiodata.engine.core.buffered import HoldingStage
from aiodata.engine.core.context import Context
from aiodata.engine.core.snapshot import Rewind, Snapshot
from aiodata.engine.core.stage import Chunk, Chunks, runs
from aiodata.engine.tasks.signal import Signal
from aiodata.plan.history import Journal
from aiodata.plan.node import State, Trait, tuning, walk
from aiodata.plan.nodes.passing import CHOOSES_ROWS
from aiodata.plan.nodes.shard import Shard
from aiodata.plan.seeds import Draws, Seeded

_MOST_SAVED_NAMES = 64
_STEP_ROWS = 2048
_STEP_BYTES = 2 << 20


class Shuffle(Seeded):
    kind = "shuffle"
    declares = CHOOSES_ROWS | Trait.SHUFFLES
    size: int = tuning("buffer_size")


class ShuffleStage(HoldingStage):
    """Between steps the buffer is short of full. So it is saved as unread input, in its order:
    filling it again from that draws nothing, and gives the same buffer."""

    def setup(self, node: Shuffle, saved: State) -> None:
        context = self.context
        self.buffer: Chunk = []
        self.draws = Draws(node, context)
        self.emptied = Signal()
        self._journal: Journal | None = None  # of each step, once there are marks
        # A buffer of file names would make the state grow with their list. It is drawn again.
        self._redraws = (
            node.input.has(Trait.LISTS_FILES)
            and all(n.has(Trait.SELF_CONTAINED) and not isinstance(n, Shard) for n in walk(node))
            and not self.draws.count
            and not (context.saved and context.saved.mentions(node.input.key))
            and not (context.saved and node.input.input.key in context.saved.states)
        )
        self.size: int = saved.get("size", node.size)

    def holdings(self) -> Chunk:
        return self.buffer

    def fill(self, chunk: Chunk) -> None:
        """Adds inputs for which there is `room`."""
        self.buffer += chunk

    def room(self) -> int:
        return self.size - 1 - len(self.buffer)

    async def generate(self) -> Chunks:
        while True:
            chunk = await self.more(self.room() + self.want)
            if chunk:
                if chunk := self._exchange(chunk):
                    yield chunk
                continue
            while self.buffer:
                yield self._draw_rest()
            if chunk is not None:
                return

    def _exchange(self, chunk: Chunk) -> Chunk:
        buffer, size, room = self.buffer, self.size, self.room()
        buffer += (chunk := as_rows(chunk))[:room]
        outputs = chunk[room:]
        for i, number in enumerate(numbers := self.draws.take(len(outputs))):
            if (place := number % size) < size - 1:  # the last place is the newcomer's own
                buffer[place], outputs[i] = outputs[i], buffer[place]
        chunk.clear()  # the stage above may still refer to the list
        if self._journal is not None:
            self._journal.add((numbers, outputs.copy(), None))
        return outputs

    def _draw_rest(self) -> Chunk:
        buffer = self.buffer
        outputs = []
        for number in (numbers := self.draws.take(min(self.want, len(buffer)))):
            place = number % len(buffer)
            buffer[place], buffer[-1] = buffer[-1], buffer[place]
            outputs.append(buffer.pop())
        if self._journal is not None:
            self._journal.add((numbers, outputs.copy(), len(buffer)))
        self.emptied.notify()
        return outputs

    def save(self, snapshot: Snapshot) -> None:
        if not self._redraws or len(self.buffer) < _MOST_SAVED_NAMES:
            super().save(snapshot)
            return
        start = Snapshot()
        start.states[self.node.key] = {"seed": self.draws.words, "size": self.size}
        snapshot.rewind(self.node.key, Rewind(start.plain, self.draws.count))

    def state(self, snapshot: Snapshot) -> State:
        snapshot.check(self.upstream)
        key, buffer, length, size = self.upstream.node.key, self.buffer, len(self.buffer), self.size
        if snapshot.deferred is None or self.node.columnar:
            snapshot.hold_shared(key, self.holdings())
        elif buffer:
            self._journal = self._journal or Journal()
            steps, at = self._journal.from_now(), len(snapshot.waiting.setdefault(key, []))

            def hold(mark: Snapshot) -> None:
                mark.waiting[key][at:at] = _undone(buffer.copy(), size, steps())[:length]

            snapshot.defer(hold)
        return self.draws.state()

    async def release(self) -> None:
        self.buffer = []
        await super().release()


def _undone(buffer: Chunk, size: int, steps: list[tuple[list[int], Chunk, int | None]]) -> Chunk:
    """The buffer before these steps, with what has only been added since.

    A step is its draws, its outputs and, if it had no inputs, how many elements it left.
    """
    for numbers, outputs, left in reversed(steps):
        if left is not None:
            del buffer[left:]
        for number, output in zip(reversed(numbers), reversed(outputs), strict=True):
            if left is not None:
                place = number % (len(buffer) + 1)
                buffer.append(output)
                buffer[place], buffer[-1] = output, buffer[place]
            elif (place := number % size) < size - 1:
                buffer[place] = output
    return buffer


class _ColumnShuffleStage(ShuffleStage):
    """Shuffles the numbers of rows that stay in a pool of columns.

    Taking rows from the pool has a high fixed cost, so it takes as many as its input has ready, up
    to a step, even for a reader that wants a few.
    """

    def setup(self, node: Shuffle, saved: State) -> None:
        super().setup(node, saved)
        self._pool = RowPool()
        self._ready: Sequence[Any] = []

    def holdings(self) -> Chunk:
        return as_rows(self._pool.get(self.buffer, remove=False))

    def fill(self, chunk: Chunk) -> None:
        self.buffer += self._pool.add(chunk)

    def _exchange(self, chunk: Chunk) -> Chunk:
        return super()._exchange(as_rows(self._pool.add(chunk)))

    async def generate(self) -> Chunks:
        steps = super().generate()
        try:
            while True:
                want, row_bytes = self.want, self.upstream.meter.element_bytes or _STEP_BYTES
                wide = min(self.size, self._pool.width * COLUMN_BYTES // row_bytes)
                self.want = max(want, min(_STEP_ROWS, max(wide, _STEP_BYTES // row_bytes)))
                if not (numbers := await anext(steps, None)):
                    return
                self.want, self._ready = want, self._pool.get(numbers, remove=True)
                while self._ready:
                    chunk, self._ready = self._ready[: self.want], self._ready[self.want :]
                    yield cast("Chunk", chunk)
        finally:
            await steps.aclose()

    def state(self, snapshot: Snapshot) -> State:
        snapshot.hold_at(self.node.key, self._ready)
        return super().state(snapshot)

    async def release(self) -> None:
        self._pool, self._ready = RowPool(), []
        await super().release()


@runs(Shuffle)
def _start_shuffle(node: Shuffle, context: Context) -> ShuffleStage:
    return (_ColumnShuffleStage if node.columnar else ShuffleStage)(node, context)
