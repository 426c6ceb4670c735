"""Local files, through aiofiles on a daemon thread."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import IO, Any

import sniffio
from aiofiles.threadpool import wrap

from aiodata.storage.calls import DaemonThread, is_blocking


class LocalFile:
    """An open file. aiofiles needs asyncio, so on trio the same thread is called directly:
    a call on one of anyio's files cannot be cancelled, and one that hung would block closing."""

    read: Callable[..., Awaitable[bytes]]
    write: Callable[[bytes], Awaitable[int]]

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._buffer = memoryview(b"")

    async def open(self, path: str, mode: str, thread: DaemonThread) -> None:
        file = await thread.call(self._open, path, mode)
        if not is_blocking() and sniffio.current_async_library() == "asyncio":
            aiofile: Any = wrap(file, loop=asyncio.get_running_loop(), executor=thread)
            self.read, self.write = aiofile.read, aiofile.write
        else:
            self.read = partial(thread.call, file.read)
            self.write = partial(thread.call, file.write)

    def _open(self, path: str, mode: str) -> IO[bytes]:
        self._file = open(path, mode)  # noqa: SIM115
        if "+" in mode:
            self._file.seek(0, os.SEEK_END)
        return self._file

    async def read_at(self, offset: int, size: int) -> bytes:
        """Up to `size` bytes; none at the end. Those in the page cache take no trip to the thread,
        which also leaves them in the cache of the core that will use them."""
        assert self._file is not None
        if sys.platform == "linux" and hasattr(os, "RWF_NOWAIT"):
            if len(self._buffer) != size:
                self._buffer = memoryview(bytearray(size))
            with suppress(OSError):  # They are not there, or the file system cannot tell.
                if count := os.preadv(self._file.fileno(), [self._buffer], offset, os.RWF_NOWAIT):
                    return bytes(self._buffer[:count])
        self._file.seek(offset)
        return await self.read(size)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def abandon(self) -> None:
        with suppress(OSError):  # Closing flushes, which fails again on a full disk.
            self.close()


@asynccontextmanager
async def open_local(path: str, mode: str, thread: DaemonThread) -> AsyncIterator[LocalFile]:
    """The mode "r+b" appends to a file that must exist. After an error, it closes unawaited."""
    file = LocalFile()
    try:
        await file.open(path, mode, thread)
        yield file
        await thread.call(file.close)
    except BaseException as error:
        thread.soon(file.abandon)
        if isinstance(error, OSError):
            error.filename = error.filename or path
        raise
