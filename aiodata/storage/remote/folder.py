"""A folder behind a URL. Its files are uploaded in parts as they grow."""

import asyncio
import os
import tempfile
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from functools import cached_property, partial, wraps
from typing import IO, Any, ParamSpec, TypeVar
from weakref import WeakValueDictionary

from aiodata.storage.calls import DaemonThread, on_storage_loop
from aiodata.storage.remote.access import Remote, RemoteFile
from aiodata.storage.remote.lock import RemoteLock
from aiodata.storage.remote.stores.base import Upload, WritableStore, set_aside
from aiodata.storage.shard_names import temporary_name
from aiodata.urls import StorageOptions, is_http, redacted, split_chain

P = ParamSpec("P")
T = TypeVar("T")

_UPLOADS_AT_ONCE = 8
_RANGE_BYTES = 64 << 20
_PAGE_BYTES = 64 << 10
_MEMORY_BYTES = 64 << 20

_swapping: WeakValueDictionary[tuple[int, str], asyncio.Lock] = WeakValueDictionary()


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
        self._spool = _Spool()
        self._thread = DaemonThread()  # for the spool
        self._uploads: dict[str, Upload[Any]] = {}
        self._left_over: set[str] = set()  # the names of uploads that the server still holds
        self._sending: dict[asyncio.Task[None], str] = {}
        self._lock: RemoteLock | None = None
        self._lock_name = ""
        self._opening: asyncio.Task[None] | None = None

    @_on_storage_loop
    async def open(self, lock_name: str) -> None:
        # Stopped half way, it could leave a file that `close` does not see yet.
        self._opening = asyncio.create_task(self._open(lock_name))
        await asyncio.wait([self._opening])
        self._opening.result()

    async def _open(self, lock_name: str) -> None:
        """This also shows now, not after all the work, that writing and renaming work."""
        await self._ask(self._url, lambda store, url: store.make_folder(url))
        trial, renamed = f"{lock_name}-trial", f"{lock_name}-renamed"
        try:
            url, swap = self._at(lock_name), partial(self._swap, lock_name)
            self._lock = RemoteLock(url, partial(self._get, url), swap)
            self._lock_name = lock_name
            await self._lock.acquire()
            await self._ask(self._at(trial), lambda store, url: store.put(url, b"aiodata"))
            await self._rename(trial, renamed)
        except NotImplementedError:
            await self.remove(trial)
            problem = "its file system can neither rename nor copy a file"
            raise ValueError(f"cannot write to {redacted(self._url)}: {problem}") from None
        await self.remove(renamed)

    async def _confirm_lock(self) -> None:
        if self._lock is not None:
            await self._lock.confirm()

    async def keep_permissions(self, names: Sequence[str]) -> None:
        """The server decides who may read a file."""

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
            self._uploads[name] = (await self._store()).upload(self._at(name))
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
        await self._confirm_lock()
        await self._rename(old, new)

    async def _rename(self, old: str, new: str) -> None:
        await (await self._store()).copy_or_move(self._at(old), self._at(new))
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
        await self._confirm_lock()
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
    async def swap(self, name: str, old: bytes | None, new: bytes) -> bool:
        await self._confirm_lock()
        return await self._swap(name, old, new)

    async def _swap(self, name: str, old: bytes | None, new: bytes) -> bool:
        url, refused = self._at(name), None
        # Without a conditional write, at least this process's writers take turns.
        async with _swapping.setdefault((os.getpid(), url), asyncio.Lock()):
            while True:
                held, version = await self._read(url)
                if held != old:
                    return held == new  # It is, if only the reply to our write was lost.
                # Some servers tell no version, and some refuse even the one that they tell.
                if held is not None and version in (None, refused):
                    break
                try:
                    if await self._ask(url, lambda store, url: store.put_if(url, new, version)):  # noqa: B023
                        return True
                except NotImplementedError:
                    break
                refused = version
            await self._put_at_once(name, new)
        return True

    async def _put_at_once(self, name: str, data: bytes) -> None:
        """Unlike `put`, this may run while a file is being appended to."""
        target = name if (await self._store()).puts_atomically else temporary_name(name)
        await self._ask(self._at(target), lambda store, url: store.put(url, data))
        if target != name:
            try:
                await self._rename(target, name)
            except Exception:
                await self.remove(target)
                raise

    @_on_storage_loop
    async def get(self, name: str) -> bytes | None:
        data = await self._get(url := self._at(name))
        if data is None:
            await self._remote.ask(url, lambda store: store.check_bucket(url))
        return data

    async def _get(self, url: str) -> bytes | None:
        return (await self._read(url))[0]

    async def _read(self, url: str) -> tuple[bytes | None, Any]:
        """A whole file and its version."""
        data, version = await self._download(url)
        store = await self._remote.connected(url)
        if data is None and isinstance(store, WritableStore) and not store.puts_atomically:
            return await self._download(set_aside(url))  # A writer may have been killed just then.
        return data, version

    async def _download(self, url: str) -> tuple[bytes | None, Any]:
        file = RemoteFile(url, self._remote)
        chunks: list[bytes] = []
        try:
            while (start := sum(map(len, chunks))) != file.size:
                await file.fetch(start, start + _RANGE_BYTES, chunks.append)
        except FileNotFoundError:
            if chunks:
                raise
            return None, None
        finally:
            file.close()
        return b"".join(chunks), file.version

    @_on_storage_loop
    async def close(self) -> None:
        await self._cancel(list(self._sending))
        if self._lock is not None:
            self._lock.is_wanted = False
        if self._opening is not None:
            await asyncio.gather(self._opening, return_exceptions=True)
        lock, self._lock = self._lock, None
        with suppress(Exception):  # The next writer takes over a lock that stays.
            if lock is not None and await lock.release():
                await self.remove(self._lock_name)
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


class _Spool:
    """Holds the bytes of many files until each has enough for one part of an upload.

    They are pages of one nameless file, of which a kill leaves no trace. Pages are used again and
    again, so it stays in memory unless there are many shards. The methods may block.
    """

    def __init__(self) -> None:
        self.sizes: dict[str, int] = defaultdict(int)
        self._pages: dict[str, list[int]] = defaultdict(list)
        self._free: list[int] = []
        self._end = 0

    @cached_property
    def _file(self) -> IO[bytes]:
        return tempfile.SpooledTemporaryFile(_MEMORY_BYTES)

    def append(self, name: str, data: memoryview) -> None:
        while data:
            if not (used := self.sizes[name] % _PAGE_BYTES):
                if not self._free:
                    self._free.append(self._end)
                    self._end += _PAGE_BYTES
                self._pages[name].append(self._free.pop())
            self._file.seek(self._pages[name][-1] + used)
            written = self._file.write(data[: _PAGE_BYTES - used])
            self.sizes[name] += written
            data = data[written:]

    def pop(self, name: str) -> bytes:
        pieces, left = [], self.sizes.pop(name, 0)
        for page in self._pages.pop(name, ()):
            self._file.seek(page)
            pieces.append(self._file.read(min(left, _PAGE_BYTES)))
            left -= _PAGE_BYTES
            self._free.append(page)
        return b"".join(pieces)

    def close(self) -> None:
        with suppress(OSError):  # Closing flushes, which fails again on a full disk.
            self._file.close()
