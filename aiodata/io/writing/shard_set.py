"""Writes a set of files so that it appears whole or not at all.

Shards grow under hidden names. The commit moves any earlier set aside, first shard first, then
renames the new one into place, first shard last. Readers refuse a set with a member missing, so at
no moment can a part of one, or a mixture of two, pass for a whole.
"""

import errno
import os
import re
import threading
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from aiodata import arguments
from aiodata.formats.base.blocks import Encoder
from aiodata.formats.base.compression import Compressor, check_compression, codec_of_name
from aiodata.storage.files import is_url
from aiodata.storage.folders import Folder, folder_of
from aiodata.storage.shard_names import parse_shard_name, sharded_filename

_ALL_BUFFERS_BYTES = 32 << 20
_BUFFER_BYTES = range(16 << 10, 1 << 20)


class ShardSet:
    """Call `open`, `write` any number of times and `commit`; then `close`, whatever happened.

    The methods block. `close` may come from another thread while one of them still runs.
    """

    def __init__(
        self,
        basename: str | os.PathLike[str],
        num_shards: int | None,
        encoder: Encoder,
        *,
        suffix: str = "",
        compression: str | None = "infer",
        overwrite: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(basename, str | os.PathLike):
            raise TypeError(f"basename must be a string or a path, got {basename!r}")
        if not isinstance(suffix, str):
            raise TypeError(f"suffix must be a string, got {suffix!r}")
        if re.search(r"[/\\]", suffix) or suffix[:1].isdigit():
            raise ValueError(f"suffix must not hold a slash or start with a digit, got {suffix!r}")
        arguments.flag("overwrite", overwrite)
        basename = os.fsdecode(basename)
        if not is_url(basename):
            basename = os.path.expanduser(basename)
        if os.path.basename(basename) in ("", ".", ".."):
            raise ValueError(f"basename must end in a name, as 'data/train' does, got {basename!r}")
        self.paths = [basename + suffix]
        if num_shards is not None:
            shards = range(arguments.integer("num_shards", num_shards, 1))
            self.paths = [sharded_filename(basename, i, num_shards) + suffix for i in shards]
        self._codec = _codec(compression, self.paths[0])
        self._folder, self._stem = folder_of(basename, storage_options)
        self._sharded = num_shards is not None
        self._suffix = suffix
        self._encoder = encoder
        self._overwrite = overwrite
        self._names = [os.path.basename(path) for path in self.paths]
        self._hidden = f".{self._stem}{'@' if self._sharded else ''}{suffix}.aiodata-"
        self._token = os.urandom(4).hex()
        self._shards: list[_Shard] = []
        self._lock = threading.Lock()
        self._closing = False

    def open(self) -> None:
        with self._lock:
            self._check_not_closing()
            self._folder.open(f"{self._hidden}lock")
            names = self._folder.names()
            self._sweep(names, "tmp")
            try:
                self._earlier_files(names)
            except FileExistsError:
                self._sweep(names, "old")
                raise
            size = _ALL_BUFFERS_BYTES // len(self._names)
            size = min(max(size, _BUFFER_BYTES.start), _BUFFER_BYTES.stop)
            self._shards = [
                _Shard(self._folder, self._temporary(index, "tmp"), self._codec, size)
                for index in range(len(self._names))
            ]
            self._sinks = [shard.write for shard in self._shards]

    def write(self, records: list[Any]) -> None:
        with self._lock:
            self._check_not_closing()
            self._encoder.write(records, self._sinks)

    def commit(self) -> None:
        with self._lock:
            self._check_not_closing()
            self._encoder.finish(self._sinks)
            for shard in self._shards:
                shard.flush(last=True)
                self._folder.store(shard.name)
                self._check_not_closing()
            names = self._folder.names()
            earlier = self._earlier_files(names)
            if earlier == self._names[:1] == self._names:
                earlier = []  # One rename replaces one file.
            aside = [(name, self._temporary(i, "old")) for i, name in enumerate(earlier)]
            into_place = [(s.name, name) for s, name in zip(self._shards, self._names, strict=True)]
            self._rename_all([aside, into_place[1:], into_place[:1]])
            self._shards = []
            with suppress(OSError):  # The set is whole; the next writer will try again.
                self._sweep(names | {name for _, name in aside}, "old")

    def close(self) -> None:
        """Remove whatever was not committed."""
        self._closing = True
        with self._lock:
            shards, self._shards = self._shards, []
            with suppress(Exception):  # The fault that brought us here matters more.
                for shard in shards:
                    if shard.started:
                        self._folder.remove(shard.name)
            self._folder.close()

    def _check_not_closing(self) -> None:
        if self._closing:
            raise ValueError("the writer is closed")

    def _temporary(self, index: int, kind: str) -> str:
        return f"{self._hidden}{self._token}-{index}.{kind}"

    def _sweep(self, names: set[str], kind: str) -> None:
        """Remove hidden files, a killed writer's too. An "old" one may be the only copy of its
        data, so those stay until a whole set is in place."""
        pattern = re.compile(rf"{re.escape(self._hidden)}\w{{8}}-\d+\.{kind}")
        for name in filter(pattern.fullmatch, names):
            self._folder.remove(name)

    def _earlier_files(self, names: set[str]) -> list[str]:
        """Return the files that this set replaces, or raise if it may not."""
        sets: dict[int, list[str]] = defaultdict(list)
        for name in sorted(names):
            if not self._sharded:
                if name == self._names[0]:
                    sets[1].append(name)
            elif (parts := parse_shard_name(name)) and parts[::3] == (self._stem, self._suffix):
                sets[parts.num_shards].append(name)
        if self._overwrite:
            return [name for members in sets.values() for name in members]
        for count, members in sets.items():
            if len(members) >= count:
                path = self.paths[0].removesuffix(self._names[0]) + members[0]
                message = "A finished set is in the way; pass overwrite=True to replace it"
                raise FileExistsError(errno.EEXIST, message, path)
        return sets[len(self._names)]

    def _rename_all(self, steps: list[list[tuple[str, str]]]) -> None:
        done: list[tuple[str, str]] = []
        try:
            for renames in filter(None, steps):
                for old, new in renames:
                    self._folder.rename(old, new)
                    done.append((old, new))
                self._folder.sync()
        except BaseException:
            with suppress(Exception):  # Stopping at a fault keeps the set visibly incomplete.
                for old, new in reversed(done):
                    self._folder.rename(new, old)
            raise


def _codec(compression: str | None, path: str) -> str | None:
    codec, named = check_compression(compression), codec_of_name(path)
    if codec == "infer":
        return named
    if codec and named and codec != named:
        raise ValueError(f"compression must agree with the name {path!r}, got {compression!r}")
    return codec


class _Shard:
    def __init__(self, folder: Folder, name: str, codec: str | None, buffer_bytes: int) -> None:
        self.name = name
        self.started = False
        self._folder = folder
        self._compressor = Compressor(codec) if codec else None
        self._buffer = bytearray()
        self._buffer_bytes = buffer_bytes

    def write(self, data: bytes) -> None:
        self._buffer += data
        if len(self._buffer) >= self._buffer_bytes:
            self.flush(last=False)

    def flush(self, *, last: bool) -> None:
        data, self._buffer = bytes(self._buffer), bytearray()
        if self._compressor:
            data = self._compressor.compress(data, last=last)
        first, self.started = not self.started, True
        self._folder.append(self.name, data, first=first)
