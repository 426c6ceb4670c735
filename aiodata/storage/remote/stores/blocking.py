"""A file system of fsspec's that has no async calls, or a chain of them, on threads."""

import asyncio
import errno
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any

from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

from aiodata.errors import not_found
from aiodata.storage.calls import DaemonThread
from aiodata.storage.remote.stores.base import Reader, Store, version_of
from aiodata.storage.shard_names import set_aside


class BlockingStore(Store):
    """Such a file system may have one connection, so fsspec gives each thread its own."""

    scales = False
    puts_atomically = False

    async def _path_of(self, url: str) -> str:
        return str((await self.thread.call(self.locate, url))[1])

    async def call(self, method: str, url: str, *args: Any, **arguments: Any) -> Any:
        def call() -> Any:
            fs, path = self.locate(url)
            fs.invalidate_cache()
            return getattr(fs, method)(path, *args, **arguments)

        return await self.thread.call(call)

    async def copy_or_move(self, url: str, new: str) -> None:
        if type(self.fs).mv is AbstractFileSystem.mv:
            await super().copy_or_move(url, new)
            return
        try:  # FTP, SFTP and SMB cannot copy.
            await self.call("mv", url, await self._path_of(new))
        except Exception as error:
            if isinstance(error, OSError) and error.errno == errno.EEXIST:
                await self._move_over(url, new)
            elif await self._exists(url):
                raise
            elif not await self._exists(new):  # Else only the reply was lost.
                raise not_found(url) from error
        with suppress(Exception):  # Most often there is none, and servers say so in many ways.
            await super().remove(set_aside(new))

    async def _move_over(self, url: str, new: str) -> None:
        """SMB does not replace a file. The old one stays within reach until the new is in place."""
        await self.remove(aside := set_aside(new))
        await self.call("mv", new, await self._path_of(aside))
        await self.call("mv", url, await self._path_of(new))

    async def remove(self, url: str) -> None:
        try:
            await super().remove(url)
        except Exception:  # Not all of them have an error of its own for a missing file.
            if await self._exists(url):
                raise

    async def _exists(self, url: str) -> bool:
        try:  # fsspec's own test takes every fault for a missing file.
            await self.kind(url)
        except FileNotFoundError:
            return False
        return True

    def reader(self, url: str) -> Reader:
        return _BlockingReader(url, self)


class _BlockingReader(Reader):
    parallel = False

    def __init__(self, url: str, store: Store) -> None:
        super().__init__(url, store)
        self._thread = DaemonThread()
        self._file: Any = None

    async def read(self, start: int, end: int) -> AsyncGenerator[bytes, None]:
        if data := await asyncio.wrap_future(self._thread.submit(self._read, start, end)):
            yield data

    def _read(self, start: int, end: int) -> bytes:
        try:
            fs, path = self.store.locate(self.url)
            if is_first := self._file is None:
                fs.invalidate_cache(path)
                self._file = fs.open(path, "rb", cache_type="none")
                self._file.seek(0, 2)
                self.saw(self._file.tell(), None)
            self._file.seek(start)
            data = bytes(self._file.read(end - start))
            if isinstance(self._file, AbstractBufferedFile):  # It asks for each range by name.
                if is_first:
                    self.saw(None, version_of(self._file.details))
                if len(data) != self.size:
                    fs.invalidate_cache()
                    self.saw((details := fs.info(path))["size"], version_of(details))
        except Exception:
            self._close()
            raise
        return data

    def _close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with suppress(Exception):  # A broken connection has nothing more to tell.
                file.close()

    def close(self) -> None:
        self._thread.submit(self._close)
        self._thread.shutdown()
