"""What sets of shards and of parts have in common: files that grow under hidden names."""

import os
import re
from collections import deque
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from aiodata import arguments
from aiodata.formats.base.compression import Compressor, check_compression, codec_of_name
from aiodata.formats.base.encoder import Encoder, Sink
from aiodata.storage.calls import DaemonThread, run_blocking
from aiodata.storage.files import folder_of
from aiodata.urls import is_url, redacted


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
