"""A file to read and a folder to write in: on a disk, or else behind a URL."""

import asyncio
import os
import re
import stat
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from functools import partial, reduce
from operator import and_
from typing import IO, Any, Protocol

import sniffio
from aiofiles.threadpool import wrap

from aiodata.errors import another_writer
from aiodata.formats.base.format import Fetching, Stream, read_at
from aiodata.storage.calls import DaemonThread, is_blocking
from aiodata.storage.shard_names import temporary_name
from aiodata.urls import StorageOptions, is_url

_ABANDONED_SECONDS = 600
_WHOLE_FILE_BYTES = 1 << 20
_SAMPLES = 8
_SAMPLE_BYTES = 32 << 10
_READ_AHEAD_BYTES = 32 << 20  # for a file that is read outside a reader's stage

_Permissions = tuple[int, int, int]  # mode, user and group


class LocalFile:
    """An open file. aiofiles needs asyncio, so on trio the same thread is called directly:
    a call on one of anyio's files cannot be cancelled, and one that hung would block closing."""

    def __init__(self, file: IO[bytes], thread: DaemonThread) -> None:
        self.read: Callable[..., Awaitable[bytes]] = partial(thread.call, file.read)
        self.write: Callable[[bytes], Awaitable[int]] = partial(thread.call, file.write)
        if not is_blocking() and sniffio.current_async_library() == "asyncio":
            aiofile: Any = wrap(file, loop=asyncio.get_running_loop(), executor=thread)
            self.read, self.write = aiofile.read, aiofile.write


@asynccontextmanager
async def open_local(path: str, mode: str, thread: DaemonThread) -> AsyncIterator[LocalFile]:
    """The mode "r+b" appends to a file that must exist. After an error, it closes unawaited."""
    opened = ExitStack()

    def open_file() -> IO[bytes]:
        file = opened.enter_context(open(path, mode))  # noqa: SIM115
        if "+" in mode:
            file.seek(0, os.SEEK_END)
        return file

    try:
        yield LocalFile(await thread.call(open_file), thread)
        await thread.call(opened.close)
    except BaseException as error:
        with suppress(OSError):  # Closing flushes, which fails again on a full disk.
            thread.soon(opened.close)
        if isinstance(error, OSError):
            error.filename = error.filename or path
        raise


class LocalFolder:
    def __init__(self, path: str, thread: DaemonThread) -> None:
        self._path = path
        self._thread = thread
        self._lock: tuple[int, str] | None = None
        self._claim = os.urandom(8).hex().encode()
        self._permissions: _Permissions | None = None  # of new files, if not the usual ones

    async def open(self, lock_name: str) -> None:
        await self._thread.call(self._open, self._at(lock_name))

    def _open(self, path: str) -> None:
        os.makedirs(self._path, exist_ok=True)
        if sys.platform == "win32":
            return
        import fcntl

        while self._lock is None:
            with ExitStack() as stack:
                descriptor = os.open(path, os.O_CREAT | os.O_RDWR, 0o666)
                stack.callback(os.close, descriptor)
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise another_writer(path) from None
                except OSError:
                    pass  # Some network file systems have no locks; see `_holds_lock`.
                with suppress(FileNotFoundError):  # Its last holder may just have removed it.
                    if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                        self._lock = descriptor, path
                        stack.pop_all()
        os.pwrite(self._lock[0], self._claim, 0)
        os.fsync(self._lock[0])

    def _holds_lock(self, descriptor: int, path: str) -> bool:
        """Where locks do not reach other machines, the writer that opened last goes on alone."""
        with suppress(FileNotFoundError):
            is_in_place = os.path.samestat(os.fstat(descriptor), os.stat(path))
            return is_in_place and os.pread(descriptor, len(self._claim), 0) == self._claim
        return False

    async def names(self) -> set[str]:
        return set(await self._thread.call(lambda: os.listdir(self._path)))

    async def keep_permissions(self, names: Sequence[str]) -> None:
        self._permissions = await self._thread.call(_permissions, [*map(self._at, names)])

    async def append(self, name: str, data: bytes, *, first: bool) -> None:
        # Opened for each piece, since a set may have more shards than a process may open files.
        # Only the first piece creates it: a file that was removed must not start again midway.
        if first:
            await self._thread.call(_create, self._at(name), self._permissions)
        async with open_local(self._at(name), "r+b", self._thread) as file:
            await file.write(data)

    async def store(self, names: Sequence[str]) -> None:
        for name in names:
            await self._thread.call(_finish, self._at(name), self._permissions)

    async def rename(self, old: str, new: str) -> None:
        await self._thread.call(self._rename, self._at(old), self._at(new))

    def _rename(self, old: str, new: str) -> None:
        if self._lock is not None and not self._holds_lock(*self._lock):
            raise another_writer(self._lock[1])
        os.replace(old, new)

    async def remove(self, name: str) -> None:
        await self._thread.call(_remove, self._at(name))

    async def sync(self) -> None:
        await self._thread.call(_sync_folder, self._path)

    async def put(self, name: str, data: bytes) -> None:
        await self._thread.call(self._prepare_put, name)
        temporary, usual = temporary_name(name), self._permissions
        try:
            self._permissions = await self._thread.call(_permissions, [self._at(name)]) or usual
            await self.append(temporary, data, first=True)
            await self.store([temporary])
            await self.rename(temporary, name)
        except BaseException:
            with suppress(OSError):
                self._thread.soon(_remove, self._at(temporary))
            raise
        finally:
            self._permissions = usual
        await self.sync()

    async def swap(self, name: str, old: bytes | None, new: bytes) -> bool:
        if is_unchanged := await self.get(name) == old:
            await self.put(name, new)
        return is_unchanged

    def _prepare_put(self, name: str) -> None:
        """Makes the folder, and removes what a process that was killed in `put` left behind."""
        os.makedirs(self._path, exist_ok=True)
        pattern = re.compile(rf"\.{re.escape(name)}\.[0-9a-f]{{12}}\.tmp")
        for path in map(self._at, filter(pattern.fullmatch, os.listdir(self._path))):
            with suppress(OSError):
                if time.time() - os.stat(path).st_mtime > _ABANDONED_SECONDS:
                    os.remove(path)

    async def get(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError):
            async with open_local(self._at(name), "rb", self._thread) as file:
                return await file.read()
        return None

    async def close(self) -> None:
        try:
            await self._thread.call(self._unlock)
        finally:
            self._thread.shutdown()

    def _unlock(self) -> None:
        if self._lock is not None:
            (descriptor, path), self._lock = self._lock, None
            with suppress(OSError):
                if self._holds_lock(descriptor, path):
                    os.remove(path)
            os.close(descriptor)

    def _at(self, name: str) -> str:
        return os.path.join(self._path, name)


def _remove(path: str) -> None:
    with suppress(FileNotFoundError):
        os.remove(path)


def _permissions(paths: Sequence[str]) -> _Permissions | None:
    found = []
    for path in paths:
        with suppress(FileNotFoundError):
            found.append(os.stat(path))
    if not found or sys.platform == "win32":
        return None
    mode = reduce(and_, (each.st_mode for each in found), 0o777)
    return mode, found[0].st_uid, found[0].st_gid


def _create(path: str, permissions: _Permissions | None) -> None:
    """A file that will get other permissions is private until then."""
    mode = 0o666 if permissions is None else 0o600
    os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, mode))


def _finish(path: str, permissions: _Permissions | None) -> None:
    with open(path, "r+b") as file:
        if permissions is not None:
            _grant(file.fileno(), permissions)
        os.fsync(file.fileno())


def _grant(descriptor: int, permissions: _Permissions) -> None:
    mode, user, group = permissions
    for owner in (user, -1):  # Only root may give a file away.
        with suppress(OSError):
            os.fchown(descriptor, owner, group)
            break
    if os.fstat(descriptor).st_gid != group:  # Our own group gets no more than anyone did.
        mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    with suppress(OSError):  # Some file systems have no modes.
        os.fchmod(descriptor, mode)


def _sync_folder(path: str) -> None:
    with suppress(OSError):  # Windows and some file systems cannot sync a folder.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class File(Stream, Protocol):
    def close(self) -> None: ...


def open_stream(path: str, storage_options: StorageOptions = None) -> File:
    """Open a file for a thread to read. One that cannot seek is a pipe or a terminal."""
    if not is_url(path):
        return open(path, "rb", buffering=0)
    from aiodata.storage.remote.access import Remote
    from aiodata.storage.remote.download import Download, Fetcher

    return Download(path, Remote(storage_options), Fetcher(lambda: _READ_AHEAD_BYTES))


def identity(path: str, storage_options: StorageOptions = None) -> str:
    """Return a fingerprint that a file keeps when it is copied and loses when it is replaced.

    It is the size and a hash: of everything up to 1 MiB, of evenly spread samples beyond that.
    """
    import hashlib

    if not is_url(path) and not stat.S_ISREG(os.stat(path).st_mode):
        return "stream"  # Reading a pipe would use it up.
    digest = hashlib.blake2b(digest_size=12)
    with closing(open_stream(path, storage_options)) as stream:
        size = stream.seek(0, os.SEEK_END)
        samples = [(0, size)]
        if size > _WHOLE_FILE_BYTES:
            span = size - _SAMPLE_BYTES
            samples = [(span * i // (_SAMPLES - 1), _SAMPLE_BYTES) for i in range(_SAMPLES)]
        if isinstance(stream, Fetching):
            stream.expect([(offset, offset + length) for offset, length in samples])
        for offset, length in samples:
            digest.update(read_at(stream, offset, length))
    return f"{size}:{digest.hexdigest()}"


class Folder(Protocol):
    """What writing asks of a folder. Every method takes names of files in it, and may be cancelled.

    Await one at a time, on any loop or under `run_blocking`. Call `close` whatever happened.
    """

    async def open(self, lock_name: str) -> None:
        """Make the folder, and keep other writers of the same set out until `close`.

        Raises `FileExistsError` if there is one. On a server, a writer that stalls can lose its
        lock, and its `rename`, `put` and `swap` then raise that error too.
        """

    async def keep_permissions(self, names: Sequence[str]) -> None:
        """Give the files that are made from now on the permissions that these have in common."""

    async def names(self) -> set[str]:
        """With the hidden files that a killed writer left unfinished."""

    async def append(self, name: str, data: bytes, *, first: bool) -> None: ...
    async def store(self, names: Sequence[str]) -> None:
        """Finish the files that were appended to, and make them durable."""

    async def rename(self, old: str, new: str) -> None:
        """Replaces `new`. On object storage it copies, so a kill can leave both names."""

    async def remove(self, name: str) -> None:
        """The file may be unfinished, or missing."""

    async def sync(self) -> None:
        """Make the renames so far durable."""

    async def put(self, name: str, data: bytes) -> None:
        """Replace a file durably, in one step, with its permissions. It needs no `open`."""

    async def swap(self, name: str, old: bytes | None, new: bytes) -> bool:
        """`put` a small file, if it still holds `old`; None means that there is no such file.

        False if it holds something else. On S3, GCS and Azure this is one conditional write.
        Elsewhere it relies on the lock of `open`.
        """

    async def get(self, name: str) -> bytes | None:
        """A whole file, or None if there is none. It needs no `open`."""

    async def close(self) -> None: ...


def folder_of(
    path: str, storage_options: StorageOptions, thread: DaemonThread | None = None
) -> tuple[Folder, str]:
    """Return the folder that `path` is in, and its name there. Nothing is touched yet.

    A local folder makes its calls on `thread`, after any that the caller has given to that.
    """
    path = path.removeprefix("file://")
    if not is_url(path):
        folder, name = os.path.split(os.path.abspath(path))
        return LocalFolder(folder, thread or DaemonThread()), name
    from aiodata.storage.remote.folder import RemoteFolder

    remote = RemoteFolder(path, storage_options)
    return remote, remote.given_name
