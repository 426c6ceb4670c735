"""Reading ahead: the ranges of remote files are fetched as tasks, and read in order by decoders.

A `Fetcher` holds the limits that all transfers of a pipeline share. Its tasks run on the storage
loop, and decoders read on any thread, so one lock guards it and its transfers.
"""

import asyncio
import sys
import threading
from bisect import bisect_right, insort
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from operator import attrgetter
from time import perf_counter

from aiodata.engine.calls.concurrency import CallTuner
from aiodata.engine.tasks.signal import Signal
from aiodata.formats.base.format import Span
from aiodata.storage.calls import storage_loop
from aiodata.storage.remote.access import Remote, RemoteFile

_FIRST_REQUESTS = 16
_MOST_REQUESTS = 128
SMALLEST_PIECE = 64 << 10
_FIRST_PIECE = 1 << 20
LARGEST_PIECE = 4 << 20
NO_END = sys.maxsize

start_of = attrgetter("start")


class Piece:
    """One request, and what has arrived for it."""

    def __init__(self, start: int, end: int) -> None:
        self.start = start
        self.end = end
        self.chunks: list[bytes] = []
        self.ends: list[int] = []  # the offset after each chunk
        self.served = 0
        self.done = False
        self.dropped = False
        self.error: Exception | None = None
        self.task: asyncio.Task[None] | None = None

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
    """Starts the requests of transfers, within a number of bytes and a tuned number at once.

    A range that a decoder is waiting for is always requested, and so is the start of each file.
    """

    def __init__(self, budget: Callable[[], int], *, tuning: bool = True) -> None:
        self.lock = threading.RLock()
        self.held = 0  # bytes that are requested and not yet read
        self.transfers: set[Transfer] = set()
        self.starved = False
        self._budget = budget
        self._tuning = tuning
        self._tuner = CallTuner(_FIRST_REQUESTS)
        self._eager: dict[Transfer, None] = {}  # those with ranges to request, oldest first
        self._changed: deque[tuple[Transfer, Piece | None]] = deque()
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
        share = self._budget() // (2 * max(len(self.transfers), files, 4))
        return max(min(most, share), SMALLEST_PIECE // 4)

    def tell(self, transfer: "Transfer", piece: Piece | None = None) -> None:
        """Has the storage loop look at a transfer, or at a piece that is new or was dropped."""
        self._changed.append((transfer, piece))
        if not self._is_due:
            self._is_due = True
            storage_loop().call_soon_threadsafe(self._catch_up)

    def _catch_up(self) -> None:
        with self.lock:
            self._is_due = False
            while self._changed:
                transfer, piece = self._changed.popleft()
                if piece is None:
                    if transfer.closed:
                        transfer.file.close()
                        transfer.return_permit()
                    elif transfer.pending:
                        self._eager[transfer] = None
                elif piece.task is not None and piece.dropped:
                    piece.task.cancel()
                elif piece.task is None and not piece.dropped:
                    self._start(transfer, piece)
            self._read_ahead()

    def _read_ahead(self) -> None:
        for transfer in [each for each in self._eager if not each.pending]:
            del self._eager[transfer]
        while len(self._tasks) < self.requests:
            if not (ready := [each for each in self._eager if each.may_request()]):
                return
            transfer = min(ready, key=Transfer.held)
            start, end = transfer.next_span()
            if self.held + end - start > self.reach:
                return
            self._start(transfer, transfer.add_piece(start, end))

    def _start(self, transfer: "Transfer", piece: Piece) -> None:
        piece.task = asyncio.get_running_loop().create_task(self._fetch(transfer, piece))
        self._tasks.add(piece.task)
        piece.task.add_done_callback(partial(self._ended, transfer, piece))

    async def _fetch(self, transfer: "Transfer", piece: Piece) -> None:
        def deliver(data: bytes) -> None:
            with self.lock:
                piece.chunks.append(data)
                piece.ends.append(piece.reached + len(data))
                if transfer.note_size() and transfer.pending:
                    self._eager[transfer] = None
                    self._read_ahead()
            if piece.reached < piece.end:  # Else it is about to be done.
                transfer.announce()

        await transfer.take_permit(piece)
        started = perf_counter()
        try:
            await transfer.file.fetch(piece.start, piece.end, deliver)
        except Exception as error:
            piece.error = error
        with self.lock:
            piece.done = True
            transfer.note_size()
            if transfer.pending:
                self._eager[transfer] = None
            self._tuner.record(started, perf_counter() - started)
            if self._tuning:
                self._tuner.adjust(most=_MOST_REQUESTS, wanted=self.starved)
            self.starved = False
        if transfer.is_in_memory():
            transfer.return_permit()
        transfer.announce()

    def _ended(self, transfer: "Transfer", piece: Piece, task: asyncio.Task[None]) -> None:
        with self.lock:
            if is_cut_off := not piece.done:  # which must not pass for the end of the file
                piece.error, piece.done = ConnectionError("the request was cancelled"), True
            self._tasks.discard(task)
            if self._eager:
                self._read_ahead()
        if is_cut_off:
            transfer.announce()


class Transfer:
    """One file: the ranges that it wants next, and the pieces that have been requested."""

    def __init__(
        self,
        url: str,
        remote: Remote,
        fetcher: Fetcher,
        *,
        whole: bool = False,
        tail: bool = False,
        after: "Transfer | None" = None,
        siblings: int = 0,
        permits: asyncio.Semaphore | None = None,
    ) -> None:
        """`tail`: its end is needed first. `after`: a file whose ranges come before this one's.
        `siblings`: how many files are about to be opened with it. `permits`: it holds one from its
        first request until it is in memory or closed."""
        sys.audit("aiodata.open_url", url, remote.options)  # A cache notes what it was made from.
        self.file = RemoteFile(url, remote)
        self.size: int | None = None
        self.arrived = Signal()
        self.watcher: Signal | None = None  # is told as well as `arrived`
        self.closed = False
        self.pending: list[Span] = [(0, NO_END)] if whole else []  # still to be requested
        self._fetcher = fetcher
        self._permits = permits
        self._has_permit = False
        self._after = after
        self._tail = tail
        self._pieces: list[Piece] = []
        self._is_planned = False
        with fetcher.lock:
            fetcher.transfers.add(self)
            first = fetcher.piece_bytes(_FIRST_PIECE if whole else SMALLEST_PIECE, siblings)
            self._first = self.add_piece(0, first)
            fetcher.tell(self, self._first)

    # For the stage that owns it.

    @property
    def scales(self) -> bool:
        """Whether its server takes many files at once."""
        return self.file.store is not None and self.file.store.scales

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
                self._fetcher.transfers.discard(self)
                self._fetcher.tell(self)
        self.arrived.notify()

    # For the fetcher, on the storage loop.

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
        return self.file.parallel or (len(self._pieces) < 3 and all(p.done for p in self._pieces))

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
        insort(self._pieces, piece, key=start_of)
        self._fetcher.held += end - start
        self._requested(start, end)
        return piece

    def note_size(self) -> bool:
        """Whether the size has just become known."""
        if self.size is not None or (size := self.file.size) is None or self.closed:
            return False
        self.size = size
        self._requested(size, NO_END)
        for piece in self._pieces:
            end = max(min(piece.end, size), piece.start)
            self._fetcher.held -= piece.end - end
            piece.end = end
        if self._tail and self.file.parallel and size > self._first.end:
            last = self.add_piece(max(size - SMALLEST_PIECE, self._first.end), size)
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
