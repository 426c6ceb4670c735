"""What sets of shards and of parts have in common: their names, and files that grow."""

import os
import re
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any

from aiodata.formats.base.compression import Compressor, check_compression, codec_of_name
from aiodata.storage.calls import DaemonThread, is_blocking, outcome, run_blocking
from aiodata.storage.folders import Folder
from aiodata.urls import is_url, redacted

Work = Callable[[], Coroutine[Any, Any, None]]


def checked_basename(basename: str | os.PathLike[str], suffix: str) -> str:
    if not isinstance(basename, str | os.PathLike):
        raise TypeError(f"basename must be a string or a path, got {basename!r}")
    if not isinstance(suffix, str):
        raise TypeError(f"suffix must be a string, got {suffix!r}")
    if re.search(r"[/\\]", suffix) or suffix[:1].isdigit():
        raise ValueError(f"suffix must not hold a slash or start with a digit, got {suffix!r}")
    basename = os.fsdecode(basename)
    if not is_url(basename):
        basename = os.path.expanduser(basename)
    if os.path.basename(basename) in ("", ".", ".."):
        given = redacted(basename)
        raise ValueError(f"basename must end in a name, as 'data/train' does, got {given!r}")
    return basename


def codec_for(compression: str | None, path: str) -> str | None:
    codec, named = check_compression(compression), codec_of_name(path)
    if codec == "infer":
        return named
    if codec and named and codec != named:
        raise ValueError(
            f"compression must agree with the name {redacted(path)!r}, got {compression!r}"
        )
    return codec


def to_the_end(work: Work) -> None:
    """For a call on a thread, where no cancellation can stop `work` half way."""
    run_blocking(work())


async def last_on(thread: DaemonThread, work: Work) -> None:
    """Runs `work` after the thread's other calls. If this is cancelled, the thread goes on."""
    if is_blocking():
        await work()
        return
    working = thread.submit(to_the_end, work)
    thread.shutdown()
    await outcome(working)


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

    async def append_to(self, folder: Folder) -> None:
        while self.pieces:
            first, self.started = not self.started, True
            await folder.append(self.name, self.pieces.popleft(), first=first)
