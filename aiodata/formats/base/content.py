"""The bytes of one file, after decompression, as the formats read them."""

import os
from collections.abc import Iterator, Sequence
from typing import Protocol, runtime_checkable

from aiodata.errors import DataLossError
from aiodata.formats.base.blocks import BLOCK_BYTES, END, Block

# File systems refuse to seek past the largest file that they can hold.
_SURELY_SEEKABLE = 1 << 32


#: The first offset of a range of bytes, and the one after its last.
Span = tuple[int, int]


class Stream(Protocol):
    """The part of a binary file that reading needs. `read` may return less than was asked for."""

    def read(self, size: int, /) -> bytes: ...
    def seekable(self) -> bool: ...
    def seek(self, offset: int, whence: int = 0, /) -> int: ...


@runtime_checkable
class Fetching(Protocol):
    """A stream for which each jump is a request, unless it is told what will be read."""

    def expect(self, spans: Sequence[Span]) -> None: ...


class Content:
    """A stream with look-ahead.

    A stream that raises `DataLossError` just ends early, with the error kept in `damage`, so that
    a format first hands out the whole records that it has.
    """

    def __init__(
        self, stream: Stream, path: str, *, live: bool = False, block_bytes: int = BLOCK_BYTES
    ) -> None:
        self.stream = stream
        self.path = path
        #: Whether a read may wait for a writer, as on a pipe.
        self.live = live
        self.block_bytes = block_bytes
        self.offset = 0
        self.damage: DataLossError | None = None
        self._ahead = b""
        self._used = 0
        self._ended = False

    def read(self, size: int | None = None) -> bytes:
        """Return the next piece, without waiting for more than one read; nothing at the end."""
        size = size or self.block_bytes
        if self._used < len(self._ahead):
            piece = self._ahead[self._used : self._used + size]
            self._used += len(piece)
        else:
            self._ahead, self._used = b"", 0
            piece = self._fetch(size)
        self.offset += len(piece)
        return piece

    def extend(self, data: bytes, size: int) -> bytes:
        """Return `data` and what follows it: at least `size` bytes, unless the content ends."""
        pieces = [data] if data else []
        have = len(data)
        while have < size and (piece := self.read()):
            pieces.append(piece)
            have += len(piece)
        return b"".join(pieces)

    def take(self, size: int) -> bytes:
        """Return exactly `size` bytes, unless the content ends."""
        pieces = []
        while size and (self.buffered or self._fill()):
            pieces.append(self.read(size))
            size -= len(pieces[-1])
        return b"".join(pieces)

    @property
    def buffered(self) -> int:
        """How many bytes can be had without touching the stream."""
        return len(self._ahead) - self._used

    def buffer(self) -> tuple[bytes, int]:
        """Bytes that end with those that are `buffered`, and the index of the first such byte."""
        return self._ahead, self._used

    def peek(self, size: int, signatures: tuple[bytes, ...] = ()) -> bytes:
        """Return the next `size` bytes and leave them unread.

        On live content this waits for more only while what it has is the start of a signature.
        """
        while self.buffered < size:
            head = self._ahead[self._used :]
            if self.live and head and not any(s != head and s.startswith(head) for s in signatures):
                break
            if not self._fill():
                break
        return self._ahead[self._used : self._used + size]

    def skip_to(self, offset: int) -> bool:
        """Move forward to `offset`; False if the content ends before it."""
        if offset > self.offset + self.buffered and self.stream.seekable():
            if offset > _SURELY_SEEKABLE and offset > self.stream.seek(0, os.SEEK_END):
                return False
            self.stream.seek(offset - 1)  # Reading the byte before proves that it exists.
            self.offset, self._ahead, self._used, self._ended = offset - 1, b"", 0, False
        while self.offset < offset:
            if not self.read(min(offset - self.offset, BLOCK_BYTES)):
                return False
        return True

    def resume_at(self, offset: int) -> None:
        if not self.skip_to(offset):
            raise self.damage or self.error("the file ends before the saved position", offset)

    def error(
        self, problem: str, offset: int, kind: type[DataLossError] = DataLossError
    ) -> DataLossError:
        return kind(f"{self.path}, offset {offset}: {problem}", self.path, offset)

    def cut(self, problem: str, offset: int) -> Block:
        """The last block of content that ended too early."""
        return Block([], END, self.damage or self.error(problem, offset))

    def _fill(self) -> bool:
        piece = self._fetch(self.block_bytes)
        self._ahead, self._used = self._ahead[self._used :] + piece, 0
        return bool(piece)

    def _fetch(self, size: int) -> bytes:
        if self._ended:
            return b""
        try:
            piece = self.stream.read(size)
        except DataLossError as error:
            self.damage, piece = error.with_traceback(None), b""
        self._ended = not piece
        return piece


def read_at(stream: Stream, offset: int, size: int) -> bytes:
    """Exactly `size` bytes, unless the stream ends."""
    stream.seek(offset)
    pieces = []
    while size and (piece := stream.read(size)):
        pieces.append(piece)
        size -= len(piece)
    return b"".join(pieces)


class Derived:
    """A stream of pieces that are computed from other content. None of them may be empty."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = pieces
        self._piece = b""
        self._used = 0

    def read(self, size: int, /) -> bytes:
        if self._used >= len(self._piece):
            self._piece, self._used = next(self._pieces, b""), 0
        self._used += size
        return self._piece[self._used - size : self._used]

    def seekable(self) -> bool:
        return False

    def seek(self, offset: int, whence: int = 0, /) -> int:
        raise OSError("this stream cannot seek")
