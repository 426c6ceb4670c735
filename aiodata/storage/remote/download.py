"""A remote file as a stream, for a decoder on any thread."""

import os
from bisect import bisect_right
from collections.abc import Sequence

from aiodata.formats.base.format import Span
from aiodata.storage.remote.fetcher import (
    LARGEST_PIECE,
    NO_END,
    SMALLEST_PIECE,
    Piece,
    Transfer,
    start_of,
)

_JOINED_GAP = 64 << 10  # Fetching this much costs less than another request.


def _joined(spans: Sequence[Span]) -> list[Span]:
    """The spans in order, with neighbours made one."""
    result: list[Span] = []
    for start, end in sorted(spans):
        if result and start - result[-1][1] <= _JOINED_GAP:
            result[-1] = (result[-1][0], max(result[-1][1], end))
        elif start < end:
            result.append((start, end))
    return result


class Download(Transfer):
    """A remote file as a seekable stream, whose `read` blocks until its bytes have arrived.

    It fetches ahead what `expect` names. Until then it fetches all that follows, once reading has
    gone straight on for a while, or from the start if it is to be read `whole`.
    """

    _offset = 0
    _read_to = 0  # where the last read ended
    _straight_misses = 0  # reads in a row that went on from there, and found nothing fetched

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
            self._requested(NO_END if self.size is None else self.size, NO_END)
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
        index = bisect_right(pieces, offset, key=start_of) - 1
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
                self.pending = [(offset, NO_END if self.size is None else self.size)]
                self._fetcher.tell(self)
        end = offset + max(size, SMALLEST_PIECE)
        for start, stop in self.pending:
            if start <= offset < stop:
                end = min(stop, offset + self._piece_bytes(offset))
        later = [piece.start for piece in self._pieces if piece.start > offset]
        piece = self.add_piece(offset, min(end, *later, self.size or NO_END))
        self._fetcher.tell(self, piece)
        return piece
