"""The files of saved datasets and caches. docs/stored-formats.md describes the bytes."""

import hashlib
import mmap
import os
import struct
import threading
import zlib
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import accumulate, chain, count, pairwise, takewhile
from typing import IO, Any, cast

import numpy as np
from numpy.typing import NDArray

from aiodata.codec import values
from aiodata.codec.envelope import seal, unseal
from aiodata.codec.registry import UnsupportedValue
from aiodata.codec.wire import joined
from aiodata.errors import AiodataError, DataLossError
from aiodata.formats.base.compression import Compressor, codec_module
from aiodata.formats.base.encoder import Encoder, Sink
from aiodata.formats.base.format import read_at
from aiodata.storage.files import File, open_stream
from aiodata.urls import is_url, redacted

SUFFIX = ".aiodata"
BLOCK_BYTES = 256 << 10

_VERSION = 2
_HEADER = seal(b"dataset", _VERSION, b"")
_TRAILER = struct.Struct("<Q16s")  # The index's length, and the digest of the whole set.
_ENTRY = np.dtype([("start", "<u4"), ("checksum", "<u4")])  # of an element, in its block's table

_UNIT = np.dtype("V64")  # Mapped files are copied in these. Their last bytes are never a block's.
_BYTES_A_READ = 1 << 20
_BYTES_A_PIECE, _FEWEST_A_PIECE = 40 << 10, 4
_SPARSE = 8  # Elements are read singly if fewer than one in so many of a block is wanted.
_MOST_OPEN_FILES = 32
_MOST_MAPS = 128  # Each keeps its file open.

Numbers = NDArray[np.int64]
Fetched = tuple[bytes, Numbers, Numbers]  # some bytes, and where each span starts and ends in them
Fetch = Callable[[Numbers, Numbers, Numbers], Fetched]  # for spans: their blocks, starts and ends


class BlockEncoder(Encoder):
    """Cuts elements into blocks, which go to the shards in turn."""

    def __init__(self, compression: str | None, allow_pickle: bool) -> None:
        self._compression = compression
        self._allow_pickle = allow_pickle
        self.plan: Any = None  # what a cache was made from
        self._pending: list[bytes] = []
        self._pending_bytes = 0
        self._count = 0
        self._blocks: list[tuple[int, int]] = []  # Elements and bytes.
        self._digest = hashlib.blake2b(digest_size=16)

    def pack(self, records: list[Any]) -> list[bytes]:
        try:
            return values.encode_each(records, allow_pickle=self._allow_pickle)
        except UnsupportedValue as error:
            if self._allow_pickle:
                raise
            raise TypeError(
                f"cannot store values of type {error.type_name}. Use builtins, NumPy values, "
                "tensors, dataclasses or named tuples, or pass allow_pickle=True for both writing "
                "and reading"
            ) from error

    def write(self, records: list[Any], sinks: Sequence[Sink]) -> None:
        self.write_packed(self.pack(records), sinks)

    def write_packed(self, packed: list[bytes], sinks: Sequence[Sink]) -> None:
        ends = list(accumulate(map(len, packed), initial=self._pending_bytes))
        taken, written = 0, 0
        while (full := bisect_left(ends, written + BLOCK_BYTES, taken + 1)) < len(ends):
            self._pending += packed[taken:full]
            self._flush(sinks)
            taken, written = full, ends[full]
        self._pending += packed[taken:]
        self._pending_bytes = ends[-1] - written

    def _flush(self, sinks: Sequence[Sink]) -> None:
        packed, self._pending = self._pending, []
        if not packed:
            return
        table = np.empty(len(packed), _ENTRY)
        table["start"] = list(accumulate(map(len, packed[:-1]), initial=table.nbytes))
        table["checksum"] = list(map(zlib.crc32, packed, count(self._count)))
        self._digest.update(entries := table.tobytes())
        if self._compression:
            payload = Compressor(self._compression).compress(joined(packed), last=True)
            block = seal(b"block", _VERSION, payload)
        else:
            block = b"".join((entries, *packed))
        sink = sinks[len(self._blocks) % len(sinks)]
        if len(self._blocks) < len(sinks):
            sink(_HEADER)
        sink(block)
        self._blocks.append((len(packed), len(block)))
        self._count += len(packed)

    def finish(self, sinks: Sequence[Sink]) -> None:
        self._flush(sinks)
        self._digest.update(f"{len(sinks)} {self._compression}".encode())
        digest = self._digest.digest()
        for shard, sink in enumerate(sinks):
            if shard >= len(self._blocks):
                sink(_HEADER)
            content: dict[str, Any] = {"shard": shard, "shards": len(sinks), "digest": digest}
            if shard == 0:
                content["compression"] = self._compression
                content["has_tables"] = not self._compression
                content["counts"] = [elements for elements, _ in self._blocks]
                content["sizes"] = [size for _, size in self._blocks]
                content["plan"] = self.plan
            index = seal(b"index", _VERSION, values.encode(content))
            sink(index + _TRAILER.pack(len(index), digest))


@dataclass(frozen=True)
class Index:
    """What the first shard says of the whole set."""

    shards: int
    digest: bytes
    compression: str | None
    plan: Any
    firsts: list[int]  # The position of each block's first element, then the number of elements.
    offsets: list[int]  # Of each block within its shard.
    sizes: list[int]
    # If not, a block is sealed, and decoded whole. The default keeps it out of older digests.
    has_tables: bool = False

    @property
    def count(self) -> int:
        return self.firsts[-1]


def _shard_index(file: File, path: str) -> dict[str, Any]:
    offset = 0
    try:
        unseal(b"dataset", _VERSION, read_at(file, 0, len(_HEADER)))
        offset = end = file.seek(0, os.SEEK_END)
        length, digest = _TRAILER.unpack(read_at(file, end - _TRAILER.size, _TRAILER.size))
        if length > end - _TRAILER.size - len(_HEADER):
            raise ValueError("it is cut short, or its end is damaged")
        offset = end - _TRAILER.size - length
        data = read_at(file, offset, length)
        content: dict[str, Any] = values.decode(unseal(b"index", _VERSION, data)[1])
        if content["digest"] != digest:
            raise ValueError("its end is damaged")
    except ValueError as error:
        if offset == 0 and "damaged" not in str(error) and "cut short" not in str(error):
            raise AiodataError(f"cannot read {path}: {error}") from None
        raise DataLossError(f"cannot read {path}: {error}", path, offset) from None
    return content


def read_index(path: str) -> Index:
    """Damage is a `DataLossError`; a newer version or another kind of file an `AiodataError`."""
    with closing(open_stream(path)) as file:
        content = _shard_index(file, path)
    if content["shard"] != 0:
        raise DataLossError(f"{path} is not the first shard of its set", path, 0)
    ends = [len(_HEADER)] * content["shards"]
    offsets = []
    for block, size in enumerate(content["sizes"]):
        offsets.append(ends[block % len(ends)])
        ends[block % len(ends)] += size
    return Index(
        shards=content["shards"],
        digest=content["digest"],
        compression=content["compression"],
        plan=content["plan"],
        firsts=[0, *accumulate(content["counts"])],
        offsets=offsets,
        sizes=content["sizes"],
        has_tables=content.get("has_tables", False),
    )


class BlockReader:
    """Reads elements by position. `read` blocks; `close` never does, and may come during it."""

    def __init__(self, paths: Sequence[str], index: Index, allow_pickle: bool) -> None:
        self._paths = paths
        self._index = index
        self._allow_pickle = allow_pickle
        self._firsts = np.array(index.firsts, np.int64)
        self._offsets = np.array(index.offsets, np.int64)
        self._sizes = np.array(index.sizes, np.int64)
        self._can_map = index.has_tables and not is_url(paths[0])
        self._files: dict[int, File] = {}
        self._maps: dict[int, mmap.mmap] = {}
        self._block: tuple[int, Any] = -1, None  # the last one: its bytes, or its unread elements
        self._damage: dict[int, DataLossError] = {}
        self._reading = threading.Lock()
        self._closed = False

    def read(self, positions: Sequence[int]) -> list[Any]:
        """The elements at the first positions: at least one, and as many as are worth one trip to
        a thread. A fault is raised only when its position comes first."""
        return list(chain.from_iterable(self.pieces(positions)))

    def pieces(self, positions: Sequence[int]) -> Iterable[list[Any]]:
        """`read`, where scattered elements are decoded a few at a time as the result is iterated.

        That holds the GIL on any thread, and so they stay in the cache of the core that uses them.
        """
        try:
            with self._reading:
                return self._read(np.array(positions, np.int64))
        finally:
            if self._closed:
                self.close()

    def close(self) -> None:
        self._closed = True
        if self._reading.acquire(blocking=False):
            try:
                self._maps.clear()
                while self._files:
                    self._files.popitem()[1].close()
            finally:
                self._reading.release()

    def _read(self, positions: Numbers) -> Iterable[list[Any]]:
        blocks = self._firsts.searchsorted(positions, "right") - 1
        counts = self._firsts[blocks + 1] - self._firsts[blocks]
        sizes = self._sizes[blocks] // counts
        most = 1 + sizes.cumsum().searchsorted(_BYTES_A_READ)
        positions, blocks = positions[:most], blocks[:most]
        starts = [0, *(np.flatnonzero(np.diff(blocks)) + 1).tolist()]  # of each run in one block
        sparse = _SPARSE * len(positions)
        if self._can_map and counts[starts].sum() > sparse and np.ptp(positions) > sparse:
            packed = self._packed(positions, blocks, self._gather)
            step = _BYTES_A_PIECE // (int(sizes[:most].max()) or 1)
            if not packed or step < _FEWEST_A_PIECE or self._allow_pickle:  # which may take long
                return [self._decode(packed, int(blocks[0]))]
            starts = list(range(0, len(packed), step))
            return (self._decoded(joined(packed[at : at + step])) for at in starts)

        found: list[Any] = []
        spent = 0
        for start, end in pairwise([*starts, len(positions)]):
            block = int(blocks[start])
            try:
                found += self._from_block(block, positions[start:end], blocks[start:end])
            except Exception:
                if not found:
                    raise
            spent += max(self._index.sizes[block], 0 if self._index.has_tables else BLOCK_BYTES)
            if len(found) < end or spent >= _BYTES_A_READ:
                break
        return [found]

    def _from_block(self, block: int, positions: Numbers, blocks: Numbers) -> list[Any]:
        if not self._index.has_tables:
            return self._from_sealed_block(block, positions.tolist())
        if self._block[0] != block:
            self._block = block, self._read_block(block)
        data = self._block[1]
        packed = self._packed(positions, blocks, lambda _, starts, ends: (data, starts, ends))
        return self._decode(packed, block)

    def _from_sealed_block(self, block: int, positions: list[int]) -> list[Any]:
        index = self._index
        if block in self._damage:
            raise self._damage[block].with_traceback(None)
        if self._block[0] != block or positions[0] not in self._block[1]:
            try:
                _, payload = unseal(b"block", _VERSION, self._read_block(block))
            except ValueError as error:
                raise self._damage.setdefault(block, self._damaged(block, str(error))) from None
            if index.compression is not None:
                payload = codec_module(index.compression).decompress(payload)
            self._block = block, dict(enumerate(self._decoded(payload), index.firsts[block]))
        unread = self._block[1]  # An element that is wanted twice must be made twice.
        return list(map(unread.pop, takewhile(unread.__contains__, positions)))

    def _read_block(self, block: int) -> bytes:
        index, shard = self._index, block % self._index.shards
        if shard not in self._files:
            if len(self._files) >= _MOST_OPEN_FILES:
                self._files.popitem()[1].close()
            self._files[shard] = self._verified(shard)
        data = read_at(self._files[shard], index.offsets[block], index.sizes[block])
        return data.ljust(index.sizes[block], b"\0")  # A checksum then shows what is missing.

    def _packed(self, positions: Numbers, blocks: Numbers, fetch: Fetch) -> list[bytes]:
        """The bytes of the elements, up to the first that is damaged."""
        sizes = self._sizes[blocks]
        at = (positions - self._firsts[blocks]) * _ENTRY.itemsize
        is_last = positions + 1 == self._firsts[blocks + 1]
        # An element ends where the next one starts. After the last entry, any four bytes will do.
        data, entries, _ = fetch(blocks, at, at + _ENTRY.itemsize + 4)
        table = np.frombuffer(data, np.uint8).take(entries[:, None] + np.arange(12), mode="clip")
        starts, checksums, ends = table.view("<u4").astype(np.int64).T
        ends = np.where(is_last, sizes, np.minimum(ends, sizes))
        starts = np.minimum(starts, ends)
        data, first, last = fetch(blocks, starts, ends)
        packed = [data[a:b] for a, b in zip(first.tolist(), last.tolist(), strict=True)]
        found = np.fromiter(map(zlib.crc32, packed, positions.tolist()), np.int64, len(packed))
        damaged = np.flatnonzero((found != checksums) | (starts == ends))
        return packed[: damaged[0]] if len(damaged) else packed

    def _gather(self, blocks: Numbers, starts: Numbers, ends: Numbers) -> Fetched:
        """NumPy copies from the mapped files without the GIL, also while it waits for the disk.

        A `read` for each element would have to wait for the GIL each time.
        """
        offsets, shards = self._offsets[blocks], blocks % self._index.shards
        first = (offsets + starts) // _UNIT.itemsize
        counts = (offsets + ends) // _UNIT.itemsize + 1 - first
        places = np.empty_like(first)
        parts, gathered = [], 0
        for shard in np.unique(shards).tolist():
            own = np.flatnonzero(shards == shard)
            before = counts[own].cumsum() - counts[own]
            units = np.repeat(first[own] - before, counts[own])
            parts.append(self._mapped(shard).take(units + np.arange(len(units)), mode="clip"))
            places[own] = gathered + before
            gathered += len(units)
        places = places * _UNIT.itemsize + (offsets + starts) % _UNIT.itemsize
        return b"".join(part.data for part in parts), places, places + ends - starts

    def _mapped(self, shard: int) -> NDArray[Any]:
        if shard not in self._maps:
            if len(self._maps) >= _MOST_MAPS:
                self._maps.popitem()
            with closing(self._verified(shard)) as file:
                number = cast("IO[bytes]", file).fileno()
                self._maps[shard] = mmap.mmap(number, 0, access=mmap.ACCESS_READ)
        mapped = self._maps[shard]
        if mapped.size() < len(mapped):  # To touch what is gone would kill the process.
            raise DataLossError(f"{self._paths[shard]} was cut short", self._paths[shard], 0)
        return np.frombuffer(mapped, _UNIT, len(mapped) // _UNIT.itemsize)

    def _decode(self, packed: list[bytes], first_block: int) -> list[Any]:
        if not packed:
            raise self._damaged(first_block, "an element does not match its checksum")
        return self._decoded(joined(packed))

    def _decoded(self, payload: bytes) -> list[Any]:
        try:
            elements: list[Any] = values.decode(payload, allow_pickle=self._allow_pickle)
        except ValueError as error:
            raise ValueError(f"cannot read {redacted(self._paths[0])}: {error}") from error
        return elements

    def _damaged(self, block: int, problem: str) -> DataLossError:
        path, offset = self._paths[block % self._index.shards], self._index.offsets[block]
        return DataLossError(f"{path} is damaged in the block at {offset}: {problem}", path, offset)

    def _verified(self, shard: int) -> File:
        path = self._paths[shard]
        file = open_stream(path)
        try:
            content = _shard_index(file, path)
            if (content["digest"], content["shard"]) != (self._index.digest, shard):
                raise AiodataError(
                    f"{path} is not the file that was opened: it was replaced since, or it "
                    "belongs to another set"
                )
        except BaseException:
            file.close()
            raise
        return file
