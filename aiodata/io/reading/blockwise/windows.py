"""Lists the blocks and makes the windows, on threads."""

import os
import stat
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import anyio

from aiodata.elements.columns.block import Columns, joined, taken
from aiodata.engine.core.stage import Stage
from aiodata.engine.tasks.threads import result_of, settled, start_call
from aiodata.formats.base.format import Format
from aiodata.formats.tables.format import TableFormat
from aiodata.io.reading.blockwise.layout import Lane, Layout, permutation
from aiodata.io.reading.blockwise.pieces import Damage, LaneReader, Piece
from aiodata.io.reading.blockwise.progress import Progress
from aiodata.io.reading.blockwise.splitting import FileBlocks, WholeFile, split
from aiodata.io.reading.names import Partitioning, files_in
from aiodata.io.reading.open_file import Reading
from aiodata.storage.files import File, open_stream
from aiodata.storage.remote.download import Download
from aiodata.urls import StorageOptions, is_url

T = TypeVar("T")

_MOST_LOCAL_THREADS = 4
_REMOTE_THREADS = 32  # They mostly wait.
_LONG_ROW_BYTES = 512
_FILE_OR_FOLDER = (stat.S_IFREG, stat.S_IFDIR)
_PATIENCE_SECONDS = 0.5  # A thread that takes longer to end is left behind.


class Reader(Protocol):
    """The node of a reader."""

    key: int
    file_format: Format
    compression: str | None
    reads: int | None
    storage_options: StorageOptions
    partitioning: Partitioning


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
    def __init__(
        self, stage: Stage, reader: Reader, paths: list[str], lanes: int, words: list[int] | None
    ) -> None:
        self._reader, self._paths, self._lanes, self._words = reader, paths, lanes, words
        self._reading = Reading(
            stage, reader.file_format, reader.compression, reader.storage_options
        )
        self._is_remote = any(map(is_url, paths))
        self._fetcher = self._reading.fetcher if self._is_remote else None
        cores = stage.run.options.autotune.cpu_budget or os.cpu_count() or 1
        threads = min(cores, _MOST_LOCAL_THREADS)
        threads = _REMOTE_THREADS if self._is_remote else threads
        shared = _Shared(reader.reads if reader.reads and reader.reads > 0 else threads)
        is_inner = bool(stage.context.path)
        self._shared: _Shared = (
            shared if is_inner else stage.run.shared.setdefault((_Shared, reader.key), shared)
        )
        table = reader.file_format
        is_numpy = isinstance(table, TableFormat) and table.values == "numpy"
        self._makes_arrays = is_numpy and not stage.node.columnar
        self._open: dict[tuple[int, int], LaneReader] = {}
        self._calls: set[Future[Any]] = set()
        self._closed = False

    async def layout(self) -> Layout:
        shared, wanted = self._shared, (self._paths, self._words)
        await self._reading.reconcile(self._reader)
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
            read = self._reader
            members = files_in(path, read.file_format, read.storage_options, read.partitioning)
            if not members:
                raise
            return list(map(self._split, members))

    def _split(self, path: str) -> FileBlocks:
        if not is_url(path) and stat.S_IFMT(os.stat(path).st_mode) not in _FILE_OR_FOLDER:
            raise ValueError(f"{path} is a pipe or a device, which has no blocks; use shuffle()")
        with closing(self._stream(path)) as stream:
            return split(path, stream, self._reading.file_format, self._reader.compression)

    def _stream(self, path: str, *, whole: bool = False) -> File:
        if self._fetcher is None or not is_url(path):
            return open_stream(path)
        jumps = self._reader.file_format.random_access
        remote = self._reading.remote
        return Download(path, remote, self._fetcher, whole=whole and not jumps, tail=jumps)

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
            whole = isinstance(file, WholeFile) and lane.start is None
            opener = partial(self._stream, file.path, whole=whole)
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
