"""Files that grow under hidden names, and a set of them that appears whole or not at all."""

import errno
import os
import re
from collections import defaultdict, deque
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from aiodata import arguments
from aiodata.formats.base.compression import Compressor, check_compression, codec_of_name
from aiodata.formats.base.encoder import Encoder, Sink
from aiodata.storage.calls import DaemonThread, run_blocking
from aiodata.storage.files import folder_of
from aiodata.storage.shard_names import parse_shard_name, sharded_filename
from aiodata.urls import is_url, redacted

_ALL_BUFFERS_BYTES = 32 << 20


@dataclass(frozen=True)
class Target:
    """The files to write: the arguments that all writers share."""

    basename: str | os.PathLike[str]
    num_shards: int | None = None
    suffix: str = ""
    compression: str | None = None
    overwrite: bool = False
    storage_options: Mapping[str, Any] | None = None
    #: Whether, without `compression`, a suffix such as ".gz" chooses the codec.
    infers: bool = True

    def codec_for(self, path: str) -> str | None:
        codec, named = check_compression(self.compression or None), codec_of_name(path)
        if codec in (None, "infer"):
            return named if self.infers else None
        if named not in (None, codec):
            raise ValueError(
                f"compression must agree with the name {redacted(path)!r}, got {self.compression!r}"
            )
        return codec


class GrowingFile:
    """An encoder writes to it on a thread. Its compressed pieces are then appended to storage."""

    def __init__(self, name: str, codec: str | None, buffer_bytes: int) -> None:
        self.name = name
        self.started = False
        self.size = 0  # before compression
        self.pieces: deque[bytes] = deque()
        self._compressor = Compressor(codec) if codec else None
        self._buffer = bytearray()
        self._buffer_bytes = buffer_bytes

    def write(self, data: bytes) -> None:
        self._buffer += data
        self.size += len(data)
        if len(self._buffer) >= self._buffer_bytes:
            self.flush(last=False)

    def flush(self, *, last: bool) -> None:
        data, self._buffer = bytes(self._buffer), bytearray()
        if self._compressor:
            data = self._compressor.compress(data, last=last)
        self.pieces.append(data)


class FileSet:
    """Records are encoded on a thread. The renames and the clean-up also run there, in turn, so
    that a cancellation stops neither of them half way."""

    def __init__(self, target: Target, encoder: Encoder) -> None:
        self._encoder = encoder
        basename, suffix = arguments.path("basename", target.basename), target.suffix
        if not isinstance(suffix, str):
            raise TypeError(f"suffix must be a string, got {suffix!r}")
        if re.search(r"[/\\]", suffix) or suffix[:1].isdigit():
            raise ValueError(f"suffix must not hold a slash or start with a digit, got {suffix!r}")
        if not is_url(basename):
            basename = os.path.expanduser(basename)
        if os.path.basename(basename) in ("", ".", ".."):
            given = redacted(basename)
            raise ValueError(f"basename must end in a name, as 'data/train' does, got {given!r}")
        self._basename, self._suffix = basename, suffix
        self._overwrite = arguments.flag("overwrite", target.overwrite)
        self._thread = DaemonThread()
        self._folder, self._stem = folder_of(basename, target.storage_options, self._thread)
        self._growing: list[GrowingFile] = []  # not yet committed

    async def _encode(self, encode: Callable[..., None], *args: Any) -> None:
        """Calls `encode(*args, sinks)`, and appends what that has made ready."""
        await self._thread.call(encode, *args, [file.write for file in self._growing])
        for file in self._growing:
            while file.pieces:
                first, file.started = not file.started, True
                await self._folder.append(file.name, file.pieces.popleft(), first=first)

    async def seal(self) -> None:
        """Makes the growing files whole and durable, if there are any. They stay hidden."""

        def finish(sinks: Sequence[Sink]) -> None:
            self._encoder.finish(sinks)
            for file in self._growing:
                file.flush(last=True)

        if self._growing:
            await self._encode(finish)
            await self._folder.store([file.name for file in self._growing])

    async def _to_the_end(self, work: Callable[..., Coroutine[Any, Any, None]], *args: Any) -> None:
        """Runs `work` after the thread's other calls. If this is cancelled, the thread goes on."""
        await self._thread.call(lambda: run_blocking(work(*args)))

    async def close(self) -> None:
        """Removes whatever was not committed."""
        try:
            await self._to_the_end(self._clean_up)
        finally:
            self._thread.shutdown()

    async def _clean_up(self) -> None:
        with suppress(Exception):  # The fault that brought us here matters more.
            for file in self._growing:
                if file.started:
                    await self._folder.remove(file.name)
        await self._folder.close()


_SMALLEST_BUFFER, _LARGEST_BUFFER = 16 << 10, 1 << 20


class ShardSet(FileSet):
    """Await `open`, `write` any number of times and `commit`; then `close`, whatever happened.

    The commit moves any earlier set aside, first shard first, then renames the new one into place,
    first shard last. Readers refuse a set with a member missing, so at no moment can a part of
    one, or a mixture of two, pass for a whole.
    """

    def __init__(self, target: Target, encoder: Encoder) -> None:
        super().__init__(target, encoder)
        basename, suffix, num_shards = self._basename, self._suffix, target.num_shards
        self.paths = [basename + suffix]
        if num_shards is not None:
            shards = range(arguments.integer("num_shards", num_shards, 1))
            self.paths = [sharded_filename(basename, i, num_shards) + suffix for i in shards]
        self._codec = target.codec_for(self.paths[0])
        self._sharded = num_shards is not None
        self._names = [os.path.basename(path) for path in self.paths]
        self._hidden = f".{self._stem}{'@' if self._sharded else ''}{suffix}.aiodata-"
        self._token = os.urandom(4).hex()

    async def open(self) -> None:
        await self._folder.open(f"{self._hidden}lock")
        names = await self._folder.names()
        await self._sweep(names, "tmp")
        try:
            earlier = self._earlier_files(names)
        except FileExistsError:
            await self._sweep(names, "old")
            raise
        await self._folder.keep_permissions(earlier)
        size = min(max(_ALL_BUFFERS_BYTES // len(self._names), _SMALLEST_BUFFER), _LARGEST_BUFFER)
        self._growing = [
            GrowingFile(self._temporary(index, "tmp"), self._codec, size)
            for index in range(len(self._names))
        ]

    async def write(self, records: list[Any]) -> None:
        await self._encode(self._encoder.write, records)

    async def commit(self) -> None:
        await self.seal()
        await self._to_the_end(self._publish)

    async def _publish(self) -> None:
        names = await self._folder.names()
        earlier = self._earlier_files(names)
        into_place = [(s.name, name) for s, name in zip(self._growing, self._names, strict=True)]
        aside = []
        if earlier == self._names[:1] == self._names:
            await self._folder.rename(*into_place[0])  # One rename replaces one file.
            await self._folder.sync()
        else:
            aside = [(name, self._temporary(i, "old")) for i, name in enumerate(earlier)]
            await self._rename_all([aside, into_place[1:], into_place[:1]])
        self._growing = []
        with suppress(Exception):  # The set is whole; the next writer will try again.
            await self._sweep(names | {name for _, name in aside}, "old")

    def _temporary(self, index: int, kind: str) -> str:
        return f"{self._hidden}{self._token}-{index}.{kind}"

    async def _sweep(self, names: set[str], kind: str) -> None:
        """Remove hidden files, a killed writer's too. An "old" one may be the only copy of its
        data, so those stay until a whole set is in place."""
        pattern = re.compile(rf"{re.escape(self._hidden)}\w{{8}}-\d+\.{kind}")
        for name in filter(pattern.fullmatch, names):
            await self._folder.remove(name)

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
                raise FileExistsError(errno.EEXIST, message, redacted(path))
        return sets[len(self._names)]

    async def _rename_all(self, steps: list[list[tuple[str, str]]]) -> None:
        begun: list[tuple[str, str]] = []  # On a server, one that failed may yet have been made.
        try:
            for renames in filter(None, steps):
                for old, new in renames:
                    begun.append((old, new))
                    await self._folder.rename(old, new)
                await self._folder.sync()
        except BaseException:
            with suppress(Exception):  # Stopping at a fault keeps the set visibly incomplete.
                with suppress(FileNotFoundError):
                    await self._folder.rename(*reversed(begun.pop()))
                for old, new in reversed(begun):
                    await self._folder.rename(new, old)
            raise
