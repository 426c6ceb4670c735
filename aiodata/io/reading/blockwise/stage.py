"""The stage that does the work of a reader, its block_shuffle and its shard of blocks."""

from collections.abc import Sequence
from itertools import pairwise
from time import perf_counter
from typing import Any, cast

from aiodata.elements.columns.block import as_rows
from aiodata.engine.core.context import Context
from aiodata.engine.core.resharding import REFUSAL, Resharder, reshards
from aiodata.engine.core.snapshot import Snapshot
from aiodata.engine.core.stage import Chunk, Chunks, Stage, build, runs
from aiodata.engine.failures import blame
from aiodata.engine.tasks.signal import Signal
from aiodata.errors import CheckpointError
from aiodata.io.reading.blockwise.layout import Layout
from aiodata.io.reading.blockwise.node import BlockShuffle
from aiodata.io.reading.blockwise.pieces import PIECE_BYTES
from aiodata.io.reading.blockwise.progress import Progress, dealt
from aiodata.io.reading.blockwise.windows import Reader, Window, Windows
from aiodata.io.reading.names import as_path
from aiodata.plan.node import Node, Trait
from aiodata.plan.nodes.shard import BlockShard, shard_identity
from aiodata.urls import redacted

_ROWS_AT_ONCE = 64  # Taking one row out of columns costs nearly as much as taking so many.


@runs(BlockShard)
@runs(BlockShuffle)
class _BlocksStage(Stage):
    """Gives the rows of one window while a task makes the next. It saves only where it is."""

    def __init__(self, node: BlockShard | BlockShuffle, context: Context) -> None:
        super().__init__(node, context, inputs=())
        self._meters, self._words, self._lanes = [self.meter], None, 1
        reader: Node = node
        while not reader.has(Trait.READS_FILES):
            if isinstance(reader, BlockShuffle):
                self._seed = reader.seed_words(context)
                self._words, self._lanes = [*self._seed, *shard_identity(reader)], reader.blocks
            reader = reader.input
            self._meters.append(self._meters[-1].input(reader, inner=bool(context.path)))
        self._reader = reader
        # The names are all read again on a resume.
        self.inputs = [
            build(reader.input, context.but(reader=self._meters[-1], saved=None, gaps=False))
        ]
        state = context.state(node)
        share = (node.count, node.index) if isinstance(node, BlockShard) else (1, 0)
        self._progress = Progress.of(state, *share)
        self._checksum: int | None = state.get("blocks")
        self._offset: int | None = None  # in the window that is being given
        self._windows: Windows | None = None
        self._layout: Layout | None = None
        self._made: list[Window | Exception | None] = []  # what the task has made
        self._is_making = False
        self._changed = Signal()
        self._buffer = object()

    async def generate(self) -> Chunks:
        paths: list[str] = []
        while chunk := await self.pull(self.largest_chunk):
            paths += map(as_path, chunk)
        reader = cast("Reader", self._reader)
        self._windows = Windows(self, reader, paths, self._lanes, self._words)
        self.run.budget.buffers.add(self._buffer)
        while window := await self._next_window():
            rows, cursor = window.rows, window.begun.cursors[0]
            self._progress, self._offset, step = window.begun, cursor.offset, cursor.step
            while self._offset < len(rows) and not self.drained:
                # Making more than a piece's rows at once would hold up the loop.
                most = max(min(self.want, len(rows) // self._lanes), _ROWS_AT_ONCE)
                ready: Sequence[Any] = rows[self._offset : self._offset + most * step : step]
                ready, given = ready if self.node.columnar else as_rows(ready), 0
                while chunk := cast("Chunk", ready[given : given + self.want]):
                    given += len(chunk)
                    self._offset += len(chunk) * step
                    for meter in self._meters[1:]:
                        meter.elements += len(chunk)
                    yield chunk
            if self.drained:
                return
            for path, error, lost_one in window.damages[self._offset - len(rows) :: step]:
                chunk = await self.skipped(redacted(path), error, self._reader, had_place=lost_one)
                self._offset += step
                if chunk:
                    yield chunk
            self._progress, self._offset = window.after, None
            window = rows = ready = chunk = []  # type: ignore[assignment]

    async def _next_window(self) -> Window | None:
        if self.drained:
            return None
        if not self._is_making:
            self._start_making(self._progress)
        started = perf_counter()
        await self._changed.wait(lambda: bool(self._made) or self.drained)
        waited = perf_counter() - started
        for later, earlier in pairwise(self._meters):
            later.starved += waited
            earlier.seconds += waited
        if self.drained:
            return None
        window, self._is_making = self._made.pop(), False
        if isinstance(window, Exception):
            raise blame(window, self._reader)
        if window and self.run.budget.elements(1) >= self._lanes * PIECE_BYTES:
            self._start_making(window.after)
        return window

    def _start_making(self, progress: Progress) -> None:
        async def make() -> None:
            assert self._windows is not None
            try:
                self._layout = self._layout or self._checked(await self._windows.layout())
                self._made.append(await self._windows.make(self._layout, progress))
            except Exception as error:
                self._made.append(error)
            self._changed.notify()

        self._is_making = True
        self.spawn(make)

    def _checked(self, layout: Layout) -> Layout:
        if self._checksum not in (None, layout.checksum):
            raise CheckpointError(
                f"the files of {self._reader.place} have changed since the checkpoint was taken"
            )
        self._checksum = layout.checksum
        return layout

    def drain(self) -> None:
        self._changed.notify()

    async def release(self) -> None:
        self.run.budget.buffers.discard(self._buffer)
        self._made.clear()
        if self._windows is not None:
            await self._windows.close()

    def save(self, snapshot: Snapshot) -> None:
        progress = self._progress if self._offset is None else self._progress.at(self._offset)
        seed = self._words and self._seed
        snapshot.states[self.node.key] = {"blocks": self._checksum, "seed": seed} | progress.state()


@reshards(BlockShard)
def _reshard(node: BlockShard, resharder: Resharder) -> None:
    states = resharder.states(node)
    old = [Progress.of(s, len(states), index) for index, s in enumerate(states) if s is not None]
    checksum = next((state["blocks"] for state in states if state and state["blocks"]), None)
    own = dealt(old, resharder.workers, resharder.index)
    resharder.new.states[node.key] = {"blocks": checksum} | own.state()
    resharder.new.hold_at(node.key, resharder.share(resharder.pooled))


@reshards(BlockShuffle)
def _refuse_to_reshard(node: BlockShuffle, resharder: Resharder) -> None:
    raise CheckpointError(
        f"{REFUSAL}: {node.place} is not sharded by blocks. Put auto_shard after it, with the "
        "AUTO or BLOCK policy, or keep the worker count"
    )
