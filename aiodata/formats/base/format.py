"""What a file format must do to be read: it takes a file's content, and gives blocks of records."""

from __future__ import annotations

import copy
import io
import os
import re
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, Self, runtime_checkable

from aiodata.errors import DataLossError

BLOCK_BYTES = 1 << 20
MAX_RECORD_BYTES = 256 << 20

#: The position after damage that nothing can be read beyond.
END = "end"

#: What tools put beside the data: descriptions, a README, Hadoop's checksums.
DESCRIPTIONS = re.compile(r"(?i:.*\.(json|md|ya?ml|crc))|(README|LICENSE)(\.txt)?")

# File systems refuse to seek past the largest file that they can hold.
_SURELY_SEEKABLE = 1 << 32


#: The first offset of a range of bytes, and the one after its last.
Span = tuple[int, int]


class RecordError(DataLossError, ValueError):
    """A record is malformed, ambiguous or too large. Only the user can tell which, so it is both
    damage and a bad value."""


@dataclass(slots=True)
class Block:
    """Consecutive records of a file, and the fault that came right after them, if any."""

    #: A list, or from a `columnar` format a block of columns.
    records: Sequence[Any]
    #: The position after the records and the damage, as builtin data.
    end: Any
    damage: Exception | None = None
    #: Whether the damage cost exactly one record.
    lost_one: bool = False
    #: Keys of the records that `block_shuffle` must not weigh: it would change a seed's order.
    unweighed: Collection[str] = ()
    #: How many rows a filter let it leave unread. A resumed position may lie among them.
    pruned: int = 0


#: Decodes bytes that are already read. Each must be run to its end, in turn, on any one thread.
Deferred = Iterator[Block]


def blocks_of(step: Block | Deferred) -> Iterator[Block]:
    return iter((step,)) if isinstance(step, Block) else step


def all_blocks(steps: Iterator[Block | Deferred]) -> Iterator[Block]:
    for step in steps:
        yield from blocks_of(step)


def too_large(limit: int) -> str:
    return (
        f"the record is larger than {limit:,} bytes; if it is meant to be, raise max_record_bytes="
    )


def brief(value: object) -> str:
    """A repr short enough for an error message."""
    shortener = reprlib.Repr()
    shortener.maxstring = shortener.maxother = 60
    return shortener.repr(value)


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
    """The bytes of one file, after decompression: a stream with look-ahead.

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


class Prefix(io.RawIOBase):
    """The first `size` bytes of a stream that can seek, or all. Closing it leaves that open."""

    def __init__(self, stream: Stream, size: int | None = None) -> None:
        self.stream = stream
        self.size = stream.seek(0, os.SEEK_END) if size is None else size
        self.offset = 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self.offset = offset + (0, self.offset, self.size)[whence]
        return self.offset

    def read(self, size: int = -1, /) -> bytes:
        left = self.size - self.offset
        if left <= 0 or self.offset < 0:
            return b""
        data = read_at(self.stream, self.offset, left if size < 0 else min(size, left))
        self.offset += len(data)
        return data


class Derived(io.RawIOBase):
    """A stream of pieces that are computed from other content. None of them may be empty."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = pieces
        self._piece = b""
        self._used = 0

    def read(self, size: int = BLOCK_BYTES, /) -> bytes:
        if self._used >= len(self._piece):
            self._piece, self._used = next(self._pieces, b""), 0
        self._used += size
        return self._piece[self._used - size : self._used]


class Format(ABC):
    """A reader's arguments, as a frozen dataclass, and the decoding that they ask for."""

    name: ClassVar[str]
    max_record_bytes: int
    #: Whether it reads an index at the end, and then jumps. Else it reads straight through.
    random_access: ClassVar[bool] = False
    #: Whether the `records` of its blocks may be `ArrowColumns`, as well as lists.
    columnar: ClassVar[bool] = False
    #: The names of the files in a folder that are not its data.
    others: ClassVar[re.Pattern[str] | None] = None
    #: The key whose value names a record, and so tells its file even after a `map` has copied it.
    record_key: ClassVar[str | None] = None

    @abstractmethod
    def decode(self, content: Content, start: Any) -> Iterator[Block | Deferred]:
        """Yield the blocks after `start`, which is None or an earlier block's `end`.

        The sequence of records and damages must not depend on how `content` is cut into pieces.

        A `Deferred` leaves decoding to the thread that will use the records. That pays for records
        of many small objects: making them holds the GIL on any thread, and using them on another
        core than made them costs more than making them did.
        """

    def recognizes(self, head: bytes) -> bool:
        """Whether a file that starts so is surely in this format as it is, not compressed."""
        return False

    def has_lines(self) -> bool:
        """Whether line ends close its records, so that a file can be read while it grows."""
        return False

    def may_end_record(self, last: bytes) -> bool:
        """Whether a last line that stops with these bytes may be whole without its line end."""
        return False

    def knowing(self, **facts: Any) -> Self:
        """A copy with these attributes. They are no fields, since they are no reader's argument."""
        told = copy.copy(self)
        vars(told).update(facts)
        return told
