"""The files of saved datasets and caches. docs/stored-formats.md describes the bytes."""

import hashlib
import os
import struct
import zlib
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import accumulate, count
from typing import Any

import numpy as np

from aiodata.codec import values
from aiodata.codec.envelope import seal, unseal
from aiodata.codec.registry import UnsupportedValue
from aiodata.codec.wire import joined
from aiodata.errors import AiodataError, DataLossError
from aiodata.formats.base.compression import Compressor
from aiodata.formats.base.encoder import Encoder, Sink
from aiodata.formats.base.format import read_at
from aiodata.storage.files import File, open_stream

SUFFIX = ".aiodata"
BLOCK_BYTES = 256 << 10

VERSION = 2
_HEADER = seal(b"dataset", VERSION, b"")
_TRAILER = struct.Struct("<Q16s")  # The index's length, and the digest of the whole set.
ENTRY = np.dtype([("start", "<u4"), ("checksum", "<u4")])  # of an element, in its block's table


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
        table = np.empty(len(packed), ENTRY)
        table["start"] = list(accumulate(map(len, packed[:-1]), initial=table.nbytes))
        table["checksum"] = list(map(zlib.crc32, packed, count(self._count)))
        self._digest.update(entries := table.tobytes())
        if self._compression:
            payload = Compressor(self._compression).compress(joined(packed), last=True)
            block = seal(b"block", VERSION, payload)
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
            index = seal(b"index", VERSION, values.encode(content))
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
    has_tables: bool = False  # If not, a block is sealed, and can only be decoded whole.

    @property
    def count(self) -> int:
        return self.firsts[-1]


def shard_index(file: File, path: str) -> dict[str, Any]:
    offset = 0
    try:
        unseal(b"dataset", VERSION, read_at(file, 0, len(_HEADER)))
        offset = end = file.seek(0, os.SEEK_END)
        length, digest = _TRAILER.unpack(read_at(file, end - _TRAILER.size, _TRAILER.size))
        if length > end - _TRAILER.size - len(_HEADER):
            raise ValueError("it is cut short, or its end is damaged")
        offset = end - _TRAILER.size - length
        data = read_at(file, offset, length)
        content: dict[str, Any] = values.decode(unseal(b"index", VERSION, data)[1])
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
        content = shard_index(file, path)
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
