"""block_shuffle: one stage does the work of a reader, of the shuffle and of the shard."""

import os
import stat
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from functools import partial
from itertools import pairwise
from time import perf_counter
from typing import Any, NamedTuple, TypeVar, cast

import anyio

from aiodata.elements.columns import Columns, as_rows, joined, taken
from aiodata.engine.core.context import Context
from aiodata.engine.core.resharding import REFUSAL, Resharder, reshards
from aiodata.engine.core.snapshot import Snapshot
from aiodata.engine.core.stage import Chunk, Chunks, Stage, build, runs
from aiodata.engine.failures import blame
from aiodata.engine.tasks.signal import Signal
from aiodata.engine.tasks.threads import result_of, settled, start_call
from aiodata.errors import CheckpointError
from aiodata.formats.tables.format import TableFormat
from aiodata.io.reading.blockwise.layout import (
    PIECE_BYTES,
    Damage,
    Lane,
    LaneReader,
    Layout,
    Piece,
    Progress,
    dealt,
    permutation,
)
from aiodata.io.reading.blockwise.splitting import FileBlocks, split
from aiodata.io.reading.names import as_path
from aiodata.io.reading.open_file import Reading, ReadNode, shared_fetcher
from aiodata.plan.node import Node, Trait
from aiodata.plan.nodes.passing import WithOptions
from aiodata.plan.nodes.shard import BlockShard, PermutesBlocks, shard_identity, why_no_blocks
from aiodata.plan.seeds import Seeded
from aiodata.storage.files import File, open_stream
from aiodata.urls import is_url, redacted


class BlockShuffle(Seeded, PermutesBlocks):
    kind = "block_shuffle"
    declares = Trait.SHUFFLES | Trait.SELECTS | Trait.SELF_CONTAINED | Trait.PASSES_COLUMNS
    blocks: int

    def arguments(self) -> Mapping[str, Any]:
        return {**super().arguments(), "blocks": self.blocks}


def block_shuffle(
    plan: Node, seed: int | None, blocks: int, reshuffle: bool, name: str | None
) -> Node:
    if isinstance(plan, WithOptions):
        return plan.over(block_shuffle(plan.input, seed, blocks, reshuffle, name))
    if not plan.has(Trait.READS_FILES):
        raise ValueError(
            "block_shuffle must come straight after a reader, such as read_parquet, but it follows "
            f"{plan.place}. Move it up, or use shuffle(buffer_size)"
        )
    if reason := why_no_blocks(plan):
        raise ValueError(f"block_shuffle cannot list the blocks of {plan.place}: {reason}")
    return BlockShuffle(inputs=(plan,), seed=seed, blocks=blocks, reshuffle=reshuffle, name=name)


T = TypeVar("T")

_MOST_LOCAL_THREADS = 4
_REMOTE_THREADS = 32  # They mostly wait.
_LONG_ROW_BYTES = 512
_FILE_OR_FOLDER = (stat.S_IFREG, stat.S_IFDIR)
_PATIENCE_SECONDS = 0.5  # A thread that takes longer to end is left behind.
_ROWS_AT_ONCE = 64  # Taking one row out of columns costs nearly as much as taking so many.


class Window(NamedTuple):
    """Its items are the rows, and then the damages that were found among them."""

    rows: Sequence[Any]
    damages: list[Damage]
    begun: Progress
    after: Progress


class _Shared:
    """What all passes and virtual shards of one reader have in common."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.permits = anyio.Semaphore(threads)
        self.listing = anyio.Lock()
        self.files: dict[str, list[FileBlocks]] = {}
        self.layout: tuple[object, Layout] | None = None  # the latest


class Windows:
    """Lists the blocks and makes the windows, on threads."""

    def __init__(
        self, stage: Stage, reader: ReadNode, paths: list[str], lanes: int, words: list[int] | None
    ) -> None:
        self._paths, self._lanes, self._words = paths, lanes, words
        self._reading = Reading(stage.run, reader)
        if is_remote := any(map(is_url, paths)):
            shared_fetcher(stage.run)  # Threads must not race to make it.
        cores = stage.run.options.autotune.cpu_budget or os.cpu_count() or 1
        threads = _REMOTE_THREADS if is_remote else min(cores, _MOST_LOCAL_THREADS)
        shared = _Shared(reader.reads if reader.reads and reader.reads > 0 else threads)
        if not stage.context.path:
            shared = stage.run.shared.setdefault((_Shared, reader.key), shared)
        self._shared = shared
        table = reader.file_format
        is_numpy = isinstance(table, TableFormat) and table.values == "numpy"
        self._makes_arrays = is_numpy and not stage.node.columnar
        self._open: dict[tuple[int, int], LaneReader] = {}
        self._calls: set[Future[Any]] = set()
        self._closed = False

    async def layout(self) -> Layout:
        shared, wanted = self._shared, (self._paths, self._words)
        await self._reading.reconcile()
        async with shared.listing:
            if shared.layout is None or shared.layout[0] != wanted:
                new = [path for path in dict.fromkeys(self._paths) if path not in shared.files]
                found = await self._call_all([partial(self._list, path) for path in new])
                shared.files.update(zip(new, found, strict=True))
                files = [file for path in self._paths for file in shared.files[path]]
                shared.layout = wanted, await self._call(partial(Layout, files, self._words))
            return shared.layout[1]

    def _list(self, path: str) -> list[FileBlocks]:
        try:
            return [self._split(path)]
        except (FileNotFoundError, IsADirectoryError):  # A dataset of names may give a folder.
            if not (members := self._reading.files_in(path)):
                raise
            return list(map(self._split, members))

    def _split(self, path: str) -> FileBlocks:
        if not is_url(path) and stat.S_IFMT(os.stat(path).st_mode) not in _FILE_OR_FOLDER:
            raise ValueError(f"{path} is a pipe or a device, which has no blocks; use shuffle()")
        with closing(self._stream(path)) as stream:
            return split(path, stream, self._reading.file_format, self._reading.node.compression)

    def _stream(self, path: str, *, whole: bool = False) -> File:
        return self._reading.download(path, whole=whole) if is_url(path) else open_stream(path)

    async def make(self, layout: Layout, progress: Progress) -> Window | None:
        """The window that `progress` is in or before. None at the end."""
        begun = progress.refilled(layout, self._lanes)
        if not begun.cursors:
            return None
        lanes = begun.cursors[0].lanes
        # With fewer lanes than wanted, each gives several pieces.
        each, more = divmod(self._lanes, len(lanes))
        readers = [self._reader_of(layout, lane) for lane in lanes]
        pieces = await self._call_all(
            [partial(reader.read, each + (n < more)) for n, reader in enumerate(readers)]
        )
        for lane, piece in zip(lanes, pieces, strict=True):
            if piece.lane is None:
                self._open.pop((lane.place, lane.low)).close()
        rows = await self._call(partial(self._mixed, lanes, pieces))
        damages = [damage for piece in pieces for damage in piece.damages]
        return Window(rows, damages, begun, begun.after_window([p.lane for p in pieces if p.lane]))

    def _reader_of(self, layout: Layout, lane: Lane) -> LaneReader:
        if (reader := self._open.get((lane.place, lane.low))) is None:
            file, blocks = layout.blocks_of(lane)
            opener = partial(self._stream, file.path, whole=file.is_whole and lane.start is None)
            reader = LaneReader(lane, file, blocks, opener, self._prepared)
            self._open[lane.place, lane.low] = reader
        return reader

    def _mixed(self, lanes: Sequence[Lane], pieces: list[Piece]) -> Sequence[Any]:
        parts = [part for piece in pieces for part in piece.records if part]
        rows = joined(list(map(self._prepared, parts)) or [[]])
        if self._words is None:
            return rows
        salt = [number for lane in lanes for number in (lane.place, lane.low, lane.row)]
        return taken(rows, permutation([*self._words, *salt], len(rows)))

    def _prepared(self, part: Sequence[Any]) -> Sequence[Any]:
        """Rows of long NumPy arrays are cheaper to make than to gather from columns."""
        if self._makes_arrays and isinstance(part, Columns) and part.row_bytes() > _LONG_ROW_BYTES:
            return part.into_rows()
        return part

    async def _call(self, fn: Callable[[], T]) -> T:
        async with self._shared.permits:
            self._calls.add(future := start_call("blocks", fn))
            await settled(future)
        self._calls.discard(future)
        return result_of(future)

    async def _call_all(self, calls: Sequence[Callable[[], T]]) -> list[T]:
        """Several at once. It raises the error of the first in the list that fails."""
        results: dict[int, T] = {}
        errors: dict[int, Exception] = {}
        waiting = deque(enumerate(calls))

        def work() -> None:
            with suppress(IndexError):
                while not errors and not self._closed:
                    number, call = waiting.popleft()
                    try:
                        results[number] = call()
                    except Exception as error:
                        errors[number] = error

        async with anyio.create_task_group() as group:
            for _ in range(min(len(calls), self._shared.threads)):
                group.start_soon(self._call, work)
        if errors:
            raise errors[min(errors)]
        return [results[number] for number in range(len(calls))]

    async def close(self) -> None:
        self._closed = True
        while self._open:
            self._open.popitem()[1].close()
        with anyio.move_on_after(_PATIENCE_SECONDS):
            for future in list(self._calls):
                await settled(future)
        self._calls.clear()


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
        self._reader, self.is_source = reader, True
        # The names are all read again on a resume.
        names = context.but(reader=self._meters[-1], saved=None, gaps=False)
        self.inputs = [build(reader.input, names)]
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
        reader = cast("ReadNode", self._reader)
        self._windows = Windows(self, reader, paths, self._lanes, self._words)
        self.run.budget.buffers.add(self._buffer)
        while window := await self._next_window():
            rows, cursor = window.rows, window.begun.cursors[0]
            self._progress, self._offset, step = window.begun, cursor.offset, cursor.step
            while self._offset < len(rows):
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
            for path, error, lost_one in window.damages[self._offset - len(rows) :: step]:
                chunk = await self.report(redacted(path), error, self._reader, had_place=lost_one)
                self._offset += step
                if chunk:
                    yield chunk
            self._progress, self._offset = window.after, None
            window = rows = ready = chunk = []  # type: ignore[assignment]

    async def _next_window(self) -> Window | None:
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
