"""Reading ahead: the ranges of remote files are fetched as tasks, and read in order by decoders.

A `Fetcher` holds the limits that all downloads of a pipeline share. Its tasks run on the storage
loop, and decoders read on any thread, so one lock guards it and its downloads.
"""

import asyncio
import os
import sys
import threading
from bisect import bisect_right, insort
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from time import perf_counter
from typing import TYPE_CHECKING

from aiodata.engine.calls.concurrency import CallTuner
from aiodata.engine.tasks.signal import Signal
from aiodata.formats.base.format import Span
from aiodata.storage.calls import storage_loop
from aiodata.storage.remote.access import Remote

if TYPE_CHECKING:  # It needs fsspec.
    from aiodata.storage.remote.stores.base import Reader

_FIRST_REQUESTS = 16
_MOST_REQUESTS = 128
_SMALLEST_PIECE = 64 << 10
_FIRST_PIECE = 1 << 20
LARGEST_PIECE = 4 << 20
_NO_END = sys.maxsize
_JOINED_GAP = 64 << 10  # Fetching this much costs less than another request.

_start_of = attrgetter("start")


@dataclass(eq=False, repr=False)
class Piece:
    """One request, and what has arrived for it."""

    start: int
    end: int
    chunks: list[bytes] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)  # the offset after each chunk
    served: int = 0
    done: bool = False
    dropped: bool = False
    error: Exception | None = None
    task: asyncio.Task[None] | None = None

    @property
    def reached(self) -> int:
        return self.ends[-1] if self.ends else self.start

    def slice(self, offset: int, size: int) -> list[memoryview]:
        views, stop = [], min(offset + size, self.reached)
        for index in range(bisect_right(self.ends, offset), len(self.ends)):
            if offset >= stop:
                break
            first = self.ends[index] - len(self.chunks[index])
            views.append(memoryview(self.chunks[index])[offset - first : stop - first])
            offset += len(views[-1])
        return views


class Fetcher:
    """Starts the requests of downloads, within a number of bytes and a tuned number at once.

    A range that a decoder is waiting for is always requested, and so is the start of each file.
    """

    def __init__(self, budget: Callable[[], int], *, tuning: bool = True) -> None:
        self.lock = threading.RLock()
        self.held = 0  # bytes that are requested and not yet read
        self.downloads: set[Download] = set()
        self.starved = False
        self._budget = budget
        self._tuning = tuning
        self._tuner = CallTuner(_FIRST_REQUESTS)
        self._eager: dict[Download, None] = {}  # those with ranges to request, oldest first
        self._changed: deque[tuple[Download, Piece | None]] = deque()
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_due = False

    @property
    def requests(self) -> int:
        return self._tuner.calls

    @property
    def reach(self) -> int:
        """How many bytes may be fetched ahead."""
        return min(self._budget(), 2 * self.requests * LARGEST_PIECE)

    def piece_bytes(self, most: int, files: int = 0) -> int:
        share = self._budget() // (2 * max(len(self.downloads), files, 4))
        return max(min(most, share), _SMALLEST_PIECE // 4)

    def tell(self, download: "Download", piece: Piece | None = None) -> None:
        """Has the storage loop look at a download, or at a piece that is new or was dropped."""
        self._changed.append((download, piece))
        if not self._is_due:
            self._is_due = True
            storage_loop().call_soon_threadsafe(self._catch_up)

    def _catch_up(self) -> None:
        with self.lock:
            self._is_due = False
            while self._changed:
                download, piece = self._changed.popleft()
                if piece is None:
                    if download.closed:
                        download.release()
                    elif download.pending:
                        self._eager[download] = None
                elif piece.task is not None and piece.dropped:
                    piece.task.cancel()
                elif piece.task is None and not piece.dropped:
                    self._start(download, piece)
            self._read_ahead()

    def _read_ahead(self) -> None:
        for download in [each for each in self._eager if not each.pending]:
            del self._eager[download]
        while len(self._tasks) < self.requests:
            if not (ready := [each for each in self._eager if each.may_request()]):
                return
            download = min(ready, key=Download.held)
            start, end = download.next_span()
            if self.held + end - start > self.reach:
                return
            self._start(download, download.add_piece(start, end))

    def _start(self, download: "Download", piece: Piece) -> None:
        piece.task = asyncio.get_running_loop().create_task(self._fetch(download, piece))
        self._tasks.add(piece.task)
        piece.task.add_done_callback(partial(self._ended, download, piece))

    async def _fetch(self, download: "Download", piece: Piece) -> None:
        def deliver(data: bytes) -> None:
            with self.lock:
                piece.chunks.append(data)
                piece.ends.append(piece.reached + len(data))
                if download.note_size() and download.pending:
                    self._eager[download] = None
                    self._read_ahead()
            if piece.reached < piece.end:  # Else it is about to be done.
                download.announce()

        await download.take_permit(piece)
        started = perf_counter()
        try:
            await (await download.connect()).fetch(piece.start, piece.end, deliver)
        except Exception as error:
            piece.error = error
        with self.lock:
            piece.done = True
            download.note_size()
            if download.pending:
                self._eager[download] = None
            self._tuner.record(started, perf_counter() - started)
            if self._tuning:
                self._tuner.adjust(most=_MOST_REQUESTS, wanted=self.starved)
            self.starved = False
        if download.is_in_memory():
            download.return_permit()
        download.announce()

    def _ended(self, download: "Download", piece: Piece, task: asyncio.Task[None]) -> None:
        with self.lock:
            if is_cut_off := not piece.done:  # which must not pass for the end of the file
                piece.error, piece.done = ConnectionError("the request was cancelled"), True
            self._tasks.discard(task)
            if self._eager:
                self._read_ahead()
        if is_cut_off:
            download.announce()


class Download:
    """A remote file as a seekable stream, whose `read` blocks until its bytes have arrived.

    It fetches ahead what `expect` names. Until then it fetches all that follows, once reading has
    gone straight on for a while, or from the start if it is to be read `whole`.
    """

    def __init__(
        self,
        url: str,
        remote: Remote,
        fetcher: Fetcher,
        *,
        whole: bool = False,
        tail: bool = False,
        after: "Download | None" = None,
        siblings: int = 0,
        permits: asyncio.Semaphore | None = None,
    ) -> None:
        """`tail`: its end is needed first. `after`: a file whose ranges come before this one's.
        `siblings`: how many files are about to be opened with it. `permits`: it holds one from its
        first request until it is in memory or closed."""
        sys.audit("aiodata.open_url", url, remote.options)  # A cache notes what it was made from.
        self._url, self._remote = url, remote
        self.reader: Reader | None = None
        self.size: int | None = None
        self.arrived = Signal()
        self.watcher: Signal | None = None  # is told as well as `arrived`
        self.closed = False
        self.pending: list[Span] = [(0, _NO_END)] if whole else []  # still to be requested
        self._fetcher = fetcher
        self._permits = permits
        self._has_permit = False
        self._after = after
        self._tail = tail
        self._pieces: list[Piece] = []
        self._is_planned = False
        self._offset = 0
        self._read_to = 0  # where the last read ended
        self._straight_misses = 0  # reads in a row that went on from there, and found nothing
        with fetcher.lock:
            fetcher.downloads.add(self)
            first = fetcher.piece_bytes(_FIRST_PIECE if whole else _SMALLEST_PIECE, siblings)
            self._first = self.add_piece(0, first)
            fetcher.tell(self, self._first)

    # For the stage that owns it.

    @property
    def scales(self) -> bool:
        """Whether its server takes many files at once."""
        return self.reader is not None and self.reader.store.scales

    def note_wait(self) -> None:
        self._fetcher.starved = True

    def has_begun(self) -> bool:
        return bool(self._first.chunks) or self._first.done

    def has_first_piece(self) -> bool:
        return self._first.done

    def is_in_memory(self) -> bool:
        """Whether the first request brought the whole file, so that no read will wait."""
        return self._first.done and self._first.reached == self.size

    def close(self) -> None:
        """Safe from any thread. A `read` that is waiting raises."""
        with self._fetcher.lock:
            if not self.closed:
                self.closed, self.pending, self._after = True, [], None
                self._drop(self._pieces)
                self._fetcher.downloads.discard(self)
                self._fetcher.tell(self)
        self.arrived.notify()

    # For the fetcher, on the storage loop.

    async def connect(self) -> "Reader":
        store = await self._remote.store(self._url)
        self.reader = self.reader or store.reader(self._url)
        return self.reader

    def release(self) -> None:
        if self.reader is not None:
            self.reader.close()
        self.return_permit()

    async def take_permit(self, piece: Piece) -> None:
        if self._permits is not None and piece is self._first:
            await self._permits.acquire()
            self._has_permit = True

    def return_permit(self) -> None:
        if self._permits is not None and self._has_permit:
            self._has_permit = False
            self._permits.release()

    def announce(self) -> None:
        self.arrived.notify()
        if (watcher := self.watcher) is not None:
            watcher.notify()

    def held(self) -> int:
        return sum(piece.end - piece.start for piece in self._pieces)

    def may_request(self) -> bool:
        if not self.pending or (self.size is None and not self._first.done):
            return False
        while self._after is not None:
            if self._after._needs_more():
                return False
            self._after = self._after._after
        if any(piece.error for piece in self._pieces):
            return False
        if self.reader is not None and self.reader.parallel and self.size is not None:
            return True
        return len(self._pieces) < 3 and all(piece.done for piece in self._pieces)

    def _needs_more(self) -> bool:
        is_to_be_planned = self._tail and not (self._is_planned or self.is_in_memory())
        return bool(self.pending) or (is_to_be_planned and not self.closed)

    def next_span(self) -> Span:
        start, end = self.pending[0]
        return start, min(end, start + self._piece_bytes(start))

    def _piece_bytes(self, offset: int) -> int:
        # Small at first, so that little is wasted on a reader that wants only the first records.
        return self._fetcher.piece_bytes(min(max(offset // 8, _FIRST_PIECE), LARGEST_PIECE))

    def add_piece(self, start: int, end: int) -> Piece:
        piece = Piece(start, end)
        insort(self._pieces, piece, key=_start_of)
        self._fetcher.held += end - start
        self._requested(start, end)
        return piece

    def note_size(self) -> bool:
        """Whether the size has just become known."""
        if self.size is not None or self.closed or self.reader is None or self.reader.size is None:
            return False
        size = self.size = self.reader.size
        self._requested(size, _NO_END)
        for piece in self._pieces:
            end = max(min(piece.end, size), piece.start)
            self._fetcher.held -= piece.end - end
            piece.end = end
        if self._tail and self.reader.parallel and size > self._first.end:
            last = self.add_piece(max(size - _SMALLEST_PIECE, self._first.end), size)
            self._fetcher.tell(self, last)
        return True

    def _requested(self, first: int, last: int) -> None:
        self.pending = [
            (start, end)
            for low, high in self.pending
            for start, end in ((low, min(high, first)), (max(low, last), high))
            if start < end
        ]

    def _drop(self, pieces: Iterable[Piece]) -> None:
        for piece in list(pieces):
            self._pieces.remove(piece)
            self._fetcher.held -= piece.end - piece.start
            piece.dropped = True
            if not piece.done and piece.reached < piece.end:
                self._fetcher.tell(self, piece)

    # For its decoder, on any thread.

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        if whence == os.SEEK_END:
            while self.size is None and self.read(LARGEST_PIECE):  # Not every server says.
                pass
            offset += self.size or 0
        elif whence == os.SEEK_CUR:
            offset += self._offset
        self._offset = offset
        return offset

    def expect(self, spans: Sequence[Span]) -> None:
        """Names all that will be read next, in any order. Anything else that it holds is freed."""
        wanted = _joined(spans)
        with self._fetcher.lock:
            if self.closed or self.is_in_memory():
                return
            self._is_planned, self.pending = True, wanted
            self._drop(
                piece
                for piece in self._pieces
                if not any(start < piece.end and piece.start < end for start, end in wanted)
            )
            for piece in self._pieces:
                self._requested(piece.start, piece.end)
            self._requested(_NO_END if self.size is None else self.size, _NO_END)
            self._fetcher.tell(self)

    def read(self, size: int, /) -> bytes:
        offset, fetcher = self._offset, self._fetcher
        while True:
            with fetcher.lock:
                if self.closed:
                    raise ValueError("the file is closed")
                if self.size is not None and offset >= self.size:
                    return b""
                piece = self._piece_at(offset, size)
                if piece.reached > offset:
                    views = piece.slice(offset, size)
                    self._served(piece, sum(map(len, views)))
                    break
                if piece.error is not None:
                    self._drop([piece])
                    raise piece.error
                if piece.done:
                    return b""
                fetcher.starved = True
            self.arrived.wait_blocking(lambda: piece.reached > offset or piece.done or self.closed)  # noqa: B023
        return b"".join(views)

    def _served(self, piece: Piece, size: int) -> None:
        piece.served += size
        self._read_to = self._offset = self._offset + size
        if self.is_in_memory() or (self._tail and not self._is_planned and not self.pending):
            return
        spent = piece.served if self._is_planned else self._offset - piece.start
        if spent >= piece.end - piece.start:
            self._drop([piece])
            self._fetcher.tell(self)

    def _piece_at(self, offset: int, size: int) -> Piece:
        pieces = self._pieces
        index = bisect_right(pieces, offset, key=_start_of) - 1
        if index >= 0 and offset < pieces[index].end:
            piece = pieces[index]
            if index and not self._is_planned and (self.pending or not self._tail):
                self._drop(pieces[:index])
            return piece
        is_pending = any(start <= offset < end for start, end in self.pending)
        if not self._is_planned and not (is_pending and offset == self._read_to):
            self._straight_misses = self._straight_misses + 1 if offset == self._read_to else 0
            self._drop(pieces)
            self.pending = []
            if self._straight_misses >= 2:
                self.pending = [(offset, _NO_END if self.size is None else self.size)]
                self._fetcher.tell(self)
        end = offset + max(size, _SMALLEST_PIECE)
        for start, stop in self.pending:
            if start <= offset < stop:
                end = min(stop, offset + self._piece_bytes(offset))
        later = [piece.start for piece in self._pieces if piece.start > offset]
        piece = self.add_piece(offset, min(end, *later, self.size or _NO_END))
        self._fetcher.tell(self, piece)
        return piece


def _joined(spans: Sequence[Span]) -> list[Span]:
    """The spans in order, with neighbours made one."""
    result: list[Span] = []
    for start, end in sorted(spans):
        if result and start - result[-1][1] <= _JOINED_GAP:
            result[-1] = (result[-1][0], max(result[-1][1], end))
        elif start < end:
            result.append((start, end))
    return result
