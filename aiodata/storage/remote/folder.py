"""A folder behind a URL. Its files are uploaded in parts as they grow."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar

from aiodata.storage.calls import DaemonThread, on_storage_loop
from aiodata.storage.remote.access import Remote, RemoteFile
from aiodata.storage.remote.chains import split_chain
from aiodata.storage.remote.spool import Spool
from aiodata.storage.remote.stores.base import Upload, WritableStore
from aiodata.storage.shard_names import temporary_name
from aiodata.urls import StorageOptions, is_http, redacted

P = ParamSpec("P")
T = TypeVar("T")

_UPLOADS_AT_ONCE = 8
_RANGE_BYTES = 64 << 20


def _on_storage_loop(
    method: Callable[P, Coroutine[Any, Any, T]],
) -> Callable[P, Coroutine[Any, Any, T]]:
    @wraps(method)
    async def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return await on_storage_loop(partial(method, *args, **kwargs))

    return call


class RemoteFolder:
    """The folder that `url` is in. A file that is smaller than a part takes one request."""

    def __init__(self, url: str, storage_options: StorageOptions) -> None:
        head, path, self._tail = split_chain(url)
        folder, slash, self.given_name = path.rpartition("/")
        self._folder = head + folder + slash
        self._url = self._folder + self._tail
        self._remote = Remote(storage_options)
        self._spool = Spool()
        self._thread = DaemonThread()  # for the spool
        self._uploads: dict[str, Upload[Any]] = {}
        self._left_over: set[str] = set()  # the names of uploads that the server still holds
        self._sending: dict[asyncio.Task[None], str] = {}

    @_on_storage_loop
    async def open(self, lock_name: str) -> None:
        """There is no lock, but this shows now, not after all the work, that writing works."""
        await self._ask(self._url, lambda store, url: store.make_folder(url))
        trial = f"{lock_name}-trial"
        await self._ask(self._at(trial), lambda store, url: store.put(url, b"aiodata"))
        try:
            await self.rename(trial, lock_name)
        except NotImplementedError:
            await self.remove(trial)
            problem = "its file system can neither rename nor copy a file"
            raise ValueError(f"cannot write to {redacted(self._url)}: {problem}") from None
        await self.remove(lock_name)

    @_on_storage_loop
    async def names(self) -> set[str]:
        self._left_over = await self._ask(self._url, lambda store, url: store.unfinished(url))
        with suppress(FileNotFoundError):  # Object stores have no empty folders.
            entries = await self._ask(self._url, lambda store, url: store.list(url))
            return self._left_over | {entry.name for entry in entries}
        return set(self._left_over)

    @_on_storage_loop
    async def append(self, name: str, data: bytes, *, first: bool) -> None:
        if name not in self._uploads:
            self._uploads[name] = (await self._store()).upload(self._at(name), self._remote.options)
        upload, view = self._uploads[name], memoryview(data)
        while view:
            room = upload.part_bytes - self._spool.sizes[name]
            await self._thread.call(self._spool.append, name, view[:room])
            if len(view) >= room:
                await self._send(name, upload.send)
            view = view[room:]

    async def _send(self, name: str, send: Callable[[bytes], Coroutine[Any, Any, None]]) -> None:
        await self._until_sending(_UPLOADS_AT_ONCE - 1)
        part = await self._thread.call(self._spool.pop, name)
        self._sending[asyncio.create_task(send(part))] = name

    async def _until_sending(self, most: int) -> None:
        """Raises the error of any part that has failed."""
        while True:
            for task in [task for task in self._sending if task.done()]:
                del self._sending[task]
                task.result()
            if len(self._sending) <= most:
                return
            await asyncio.wait(self._sending, return_when=asyncio.FIRST_COMPLETED)

    @_on_storage_loop
    async def store(self, names: Sequence[str]) -> None:
        await self._until_sending(0)
        for name in names:
            await self._send(name, self._uploads[name].finish)
        await self._until_sending(0)
        for name in names:
            del self._uploads[name]

    @_on_storage_loop
    async def rename(self, old: str, new: str) -> None:
        await self._ask(self._at(old), lambda store, url: store.copy_or_move(url, self._at(new)))
        await self.remove(old)

    @_on_storage_loop
    async def remove(self, name: str) -> None:
        await self._stop(name)
        with suppress(FileNotFoundError):
            await self._ask(self._at(name), lambda store, url: store.remove(url))

    async def _cancel(self, tasks: list[asyncio.Task[None]]) -> None:
        for task in tasks:
            del self._sending[task]
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _stop(self, name: str) -> None:
        await self._cancel([task for task, owner in self._sending.items() if owner == name])
        upload = self._uploads.pop(name, None)
        if upload is not None:
            await self._thread.call(self._spool.pop, name)
            await upload.abandon()
        if name in self._left_over or (upload is not None and upload.parts):
            await self._ask(self._at(name), lambda store, url: store.abort(url))
            self._left_over.discard(name)

    async def sync(self) -> None:
        """A request that was answered is durable."""

    @_on_storage_loop
    async def put(self, name: str, data: bytes) -> None:
        await self._ask(self._url, lambda store, url: store.make_folder(url))
        target = name if (await self._store()).puts_atomically else temporary_name(name)
        try:
            await self.append(target, data, first=True)
            await self.store([target])
            if target != name:
                await self.rename(target, name)
        except Exception:
            with suppress(Exception):  # The fault that brought us here matters more.
                await (self._stop(name) if target == name else self.remove(target))
            raise

    @_on_storage_loop
    async def get(self, name: str) -> bytes | None:
        file = RemoteFile(self._at(name), self._remote)
        chunks: list[bytes] = []
        try:
            while (start := sum(map(len, chunks))) != file.size:
                await file.fetch(start, start + _RANGE_BYTES, chunks.append)
        except FileNotFoundError as error:
            if chunks or "NoSuchBucket" in str(error.__cause__):
                raise
            return None
        finally:
            file.close()
        return b"".join(chunks)

    @_on_storage_loop
    async def close(self) -> None:
        await self._cancel(list(self._sending))
        self._thread.soon(self._spool.close)
        self._thread.shutdown()
        self._remote.close()

    async def _store(self) -> WritableStore:
        store = None if is_http(self._url) else await self._remote.connected(self._url)
        if not isinstance(store, WritableStore):
            raise ValueError(f"cannot write to {redacted(self._url)}: HTTP is for reading only")
        return store

    async def _ask(self, url: str, request: Callable[[WritableStore, str], Awaitable[T]]) -> T:
        store = await self._store()
        return await self._remote.ask(url, lambda _: request(store, url))

    def _at(self, name: str) -> str:
        return self._folder + name + self._tail
