"""The files of saved datasets and caches. docs/stored-formats.md describes the bytes."""

import hashlib
import os
import struct
import threading
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from aiodata.codec import values
from aiodata.codec.envelope import seal, unseal
from aiodata.codec.registry import UnsupportedValue
from aiodata.elements.sizes import nbytes
from aiodata.errors import AiodataError, DataLossError
from aiodata.formats.base.compression import Compressor, codec_module
from aiodata.formats.base.content import read_at
from aiodata.formats.base.encoder import Encoder, Sink
from aiodata.storage.files import File, open_stream
from aiodata.urls import redacted

SUFFIX = ".aiodata"
BLOCK_BYTES = 256 << 10

_VERSION = 1
_HEADER = seal(b"dataset", _VERSION, b"")
_TRAILER = struct.Struct("<Q16s")  # The index's length, and the digest of the whole set.
_BYTES_A_READ = 4 << 20
_MOST_OPEN_FILES = 32


class BlockEncoder(Encoder):
    """Cuts elements into blocks, which go to the shards in turn."""

    def __init__(self, compression: str | None, allow_pickle: bool, plan: Any = None) -> None:
        self._compression = compression
        self._allow_pickle = allow_pickle
        self.plan = plan
        self._pending: list[Any] = []
        self._pending_bytes = 0
        self._blocks: list[tuple[int, int]] = []  # Elements and bytes.
        self._digest = hashlib.blake2b(digest_size=16)

    def write(self, records: list[Any], sinks: Sequence[Sink]) -> None:
        for record in records:
            self._pending.append(record)
            self._pending_bytes += nbytes(record)
            if self._pending_bytes >= BLOCK_BYTES:
                self._flush(sinks)
        if self._allow_pickle and any(map(values.foreign_type, records)):
            self._flush(sinks)  # Such objects were not copied, and may change from here on.

    def _flush(self, sinks: Sequence[Sink]) -> None:
        if not self._pending:
            return
        try:
            payload = values.encode(self._pending, allow_pickle=self._allow_pickle)
        except UnsupportedValue as error:
            if self._allow_pickle:
                raise
            raise needs_pickle(error.type_name) from error
        self._digest.update(payload)
        if self._compression:
            payload = Compressor(self._compression).compress(payload, last=True)
        block = seal(b"block", _VERSION, payload)
        sink = sinks[len(self._blocks) % len(sinks)]
        if len(self._blocks) < len(sinks):
            sink(_HEADER)
        sink(block)
        self._blocks.append((len(self._pending), len(block)))
        self._pending, self._pending_bytes = [], 0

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
                content["counts"] = [count for count, _ in self._blocks]
                content["sizes"] = [size for _, size in self._blocks]
                content["plan"] = self.plan
            index = seal(b"index", _VERSION, values.encode(content))
            sink(index + _TRAILER.pack(len(index), digest))


def needs_pickle(type_name: str) -> TypeError:
    return TypeError(
        f"cannot store values of type {type_name}. Use builtins, NumPy values, tensors, "
        "dataclasses or named tuples, or pass allow_pickle=True for both writing and reading"
    )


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
    )


class BlockReader:
    """Reads elements by position. `read` blocks; `close` never does, and may come during it."""

    def __init__(self, paths: Sequence[str], index: Index, allow_pickle: bool) -> None:
        self._paths = paths
        self._index = index
        self._allow_pickle = allow_pickle
        self._files: dict[int, File] = {}
        self._damage: dict[int, DataLossError] = {}
        self._reading = threading.Lock()
        self._closed = False

    def read(self, positions: Iterable[int]) -> dict[int, Any]:
        """The first position's element, as many further ones as is worth one trip to a thread,
        and the rest of the last block. A fault is raised only when its position comes first."""
        try:
            with self._reading:
                return self._read(positions)
        finally:
            if self._closed:
                self.close()

    def close(self) -> None:
        self._closed = True
        if self._reading.acquire(blocking=False):
            try:
                while self._files:
                    self._files.popitem()[1].close()
            finally:
                self._reading.release()

    def _read(self, positions: Iterable[int]) -> dict[int, Any]:
        index = self._index
        found: dict[int, Any] = {}
        block: dict[int, Any] = {}
        spent = 0
        for position in positions:
            if position not in block:
                if spent >= _BYTES_A_READ or position in found:
                    break
                number = bisect_right(index.firsts, position) - 1
                try:
                    elements = self._block(number)
                except Exception:
                    if not found:
                        raise
                    break
                block = dict(enumerate(elements, index.firsts[number]))
                spent += max(index.sizes[number], nbytes(elements))
            found[position] = block.pop(position)
        return block | found

    def _block(self, number: int) -> list[Any]:
        if number in self._damage:
            raise self._damage[number].with_traceback(None)
        index = self._index
        shard = number % index.shards
        path, offset = self._paths[shard], index.offsets[number]
        data = read_at(self._open(shard), offset, index.sizes[number])
        try:
            _, payload = unseal(b"block", _VERSION, data)
        except ValueError as error:
            damage = DataLossError(f"{path} is damaged at offset {offset}: {error}", path, offset)
            self._damage[number] = damage
            raise damage from None
        try:
            if index.compression is not None:
                payload = codec_module(index.compression).decompress(payload)
            elements: list[Any] = values.decode(payload, allow_pickle=self._allow_pickle)
        except ValueError as error:
            raise ValueError(f"cannot read {redacted(path)}: {error}") from error
        return elements

    def _open(self, shard: int) -> File:
        if shard in self._files:
            return self._files[shard]
        if len(self._files) >= _MOST_OPEN_FILES:
            self._files.popitem()[1].close()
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
        self._files[shard] = file
        return file
