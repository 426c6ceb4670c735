"""A folder behind a URL. Its files are uploaded in parts as they grow."""

import asyncio
import os
import tempfile
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import closing, suppress
from functools import cached_property, partial, wraps
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, ParamSpec, TypeVar
from weakref import WeakValueDictionary

from aiodata.errors import another_writer
from aiodata.storage.calls import DaemonThread, on_storage_loop
from aiodata.storage.remote.access import Remote
from aiodata.storage.shard_names import set_aside, temporary_name
from aiodata.urls import StorageOptions, is_http, redacted, split_chain

if TYPE_CHECKING:  # It needs fsspec.
    from aiodata.storage.remote.stores.base import Store, Upload

P = ParamSpec("P")
T = TypeVar("T")

_UPLOADS_AT_ONCE = 8
_RANGE_BYTES = 64 << 20
_PAGE_BYTES = 64 << 10
_MEMORY_BYTES = 64 << 20

_swapping: WeakValueDictionary[tuple[int, str], asyncio.Lock] = WeakValueDictionary()

CHECK_SECONDS = 2.0  # how often a writer looks at its lock
ANSWER_SECONDS = 10.0  # how long a newcomer waits for that
_LOOKS = 20

_claims: set[bytes] = set()  # of this process's writers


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
        self._uploads: dict[str, Upload] = {}
        self._left_over: set[str] = set()  # the names of uploads that the server still holds
        self._sending: dict[asyncio.Task[None], str] = {}
        self._lock: _Lock | None = None
        self._opening: asyncio.Task[None] | None = None

    @_on_storage_loop
    async def open(self, lock_name: str) -> None:
        # Stopped half way, it could leave a file that `close` does not see yet.
        self._opening = asyncio.create_task(self._open(lock_name))
        await asyncio.wait([self._opening])
        self._opening.result()

    async def _open(self, lock_name: str) -> None:
        """This also shows now, not after all the work, that writing and renaming work."""
        await self._make_folder()
        trial, renamed = f"{lock_name}-trial", f"{lock_name}-renamed"
        self._lock = _Lock(self, lock_name)
        try:
            await self._lock.acquire()
            await self._ask(trial, lambda store, url: store.put(url, b"aiodata"))
            await self._rename(trial, renamed)
        except NotImplementedError:
            await self.remove(trial)
            problem = "its file system can neither rename nor copy a file"
            raise ValueError(f"cannot write to {redacted(self._url)}: {problem}") from None
        await self.remove(renamed)

    async def _make_folder(self) -> None:
        if is_http(self._url):
            raise ValueError(f"cannot write to {redacted(self._url)}: HTTP is for reading only")
        await self._ask("", lambda store, url: store.make_folder(url))

    async def _confirm_lock(self) -> None:
        if self._lock is not None:
            await self._lock.confirm()

    async def keep_permissions(self, names: Sequence[str]) -> None:
        """The server decides who may read a file."""

    @_on_storage_loop
    async def names(self) -> set[str]:
        self._left_over = await self._ask("", lambda store, url: store.unfinished(url))
        names: list[str] = []
        with suppress(FileNotFoundError):  # Object stores have no empty folders.
            names = await self._ask("", lambda store, url: store.names(url))
        return self._left_over | {name.removesuffix("/") for name in names}

    @_on_storage_loop
    async def append(self, name: str, data: bytes, *, first: bool) -> None:
        if name not in self._uploads:
            self._uploads[name] = (await self._remote.store(self._url)).upload(self._at(name))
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
        await self._ask(old, lambda store, url: store.copy_or_move(url, self._at(new)))
        await self.remove(old)

    @_on_storage_loop
    async def remove(self, name: str) -> None:
        await self._stop(name)
        with suppress(FileNotFoundError):
            await self._ask(name, lambda store, url: store.remove(url))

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
            await self._ask(name, lambda store, url: store.abort(url))
            self._left_over.discard(name)

    async def sync(self) -> None:
        """A request that was answered is durable."""

    @_on_storage_loop
    async def put(self, name: str, data: bytes) -> None:
        await self._confirm_lock()
        await self._make_folder()
        await self._put(name, data)

    async def _put(self, name: str, data: bytes) -> None:
        store = await self._remote.store(self._url)
        target = name if store.puts_atomically else temporary_name(name)
        try:
            # So the lock is written without the spool, while other files are being appended to.
            if len(data) < (upload := store.upload(self._at(target))).part_bytes:
                await upload.finish(data)
            else:
                await self.append(target, data, first=True)
                await self.store([target])
            if target != name:
                await self._rename(target, name)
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
                held, version = await self._read(name)
                if held != old:
                    return held == new  # It is, if only the reply to our write was lost.
                # Some servers tell no version, and some refuse even the one that they tell.
                if held is not None and version in (None, refused):
                    break
                try:
                    if await self._ask(name, lambda store, url: store.put_if(url, new, version)):  # noqa: B023
                        return True
                except NotImplementedError:
                    break
                refused = version
            await self._put(name, new)
        return True

    @_on_storage_loop
    async def get(self, name: str) -> bytes | None:
        data, _ = await self._read(name)
        if data is None:
            await self._ask(name, lambda store, url: store.check_bucket(url))
        return data

    async def _read(self, name: str) -> tuple[bytes | None, Any]:
        """A whole file and its version. A writer may have been killed as it replaced the file."""
        store = await self._remote.store(url := self._at(name))
        for each in [url] if store.puts_atomically else [url, set_aside(url)]:
            chunks: list[bytes] = []
            try:
                with closing(store.reader(each)) as reader:
                    while (start := sum(map(len, chunks))) != reader.size:
                        await reader.fetch(start, start + _RANGE_BYTES, chunks.append)
                return b"".join(chunks), reader.version
            except FileNotFoundError:
                if chunks:
                    raise
        return None, None

    @_on_storage_loop
    async def close(self) -> None:
        await self._cancel(list(self._sending))
        if self._lock is not None:
            self._lock.is_wanted = False
        if self._opening is not None:
            await asyncio.gather(self._opening, return_exceptions=True)
        lock, self._lock = self._lock, None
        with suppress(Exception):  # The next writer takes over a lock that stays.
            if lock is not None:
                await lock.release()
        self._thread.soon(self._spool.close)
        self._thread.shutdown()
        self._remote.close()

    async def _ask(self, name: str, request: Callable[["Store", str], Awaitable[T]]) -> T:
        """Makes a request about a file, or without a name about the folder."""
        store, url = await self._remote.store(self._url), self._at(name)
        return await store.retrying(url, lambda: request(store, url))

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


class _Lock:
    """Keeps a second writer out of a set of remote files, with a file that names the first.

    A killed writer leaves that file behind. So a newcomer adds its own name to it, and a writer
    that is alive takes that out again. If nothing happens, the newcomer takes over. Should the
    first writer only have been stalled, it finds out before its next rename.
    """

    def __init__(self, folder: RemoteFolder, name: str) -> None:
        self.is_wanted = True  # Else a wait for the holder's answer ends.
        self._folder, self._name, self._url = folder, name, folder._at(name)
        self._swap = partial(folder._swap, name)
        self._claim = f"{_machine()} {os.getpid()} {os.urandom(8).hex()}".encode()
        self._answering: asyncio.Task[None] | None = None

    async def _get(self) -> bytes | None:
        return (await self._folder._read(self._name))[0]

    async def acquire(self) -> None:
        """Call `release` whatever happened."""
        _claims.add(self._claim)
        seen = await self._get()
        is_alive = seen is not None and _is_alive(_holder(seen))
        if seen is not None and is_alive is None:
            seen = await self._ask_holder(seen)
        if is_alive or not await self._swap(seen, self._claim):
            raise another_writer(self._url)
        self._answering = asyncio.create_task(self._answer())

    async def _ask_holder(self, seen: bytes) -> bytes:
        """Returns the content of the file if its holder does not answer."""
        question = _holder(seen) + b"\n" + self._claim
        if not await self._swap(seen, question):
            raise another_writer(self._url)
        for _ in range(_LOOKS):
            await asyncio.sleep(ANSWER_SECONDS / _LOOKS)
            if not self.is_wanted or await self._get() != question:
                raise another_writer(self._url)
        return question

    async def _answer(self) -> None:
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            with suppress(Exception):  # The writer meets the same fault, and reports it.
                await self.confirm()

    async def confirm(self) -> None:
        """After this, no newcomer takes over for `ANSWER_SECONDS`."""
        while (seen := await self._get()) != self._claim:
            if seen is None or _holder(seen) != self._claim:
                raise another_writer(self._url)
            await self._swap(seen, self._claim)

    async def release(self) -> None:
        """Removes the file, if it is still this writer's."""
        if self._answering is not None:
            self._answering.cancel()
            await asyncio.wait([self._answering])
        try:
            if _holder(await self._get() or b"") == self._claim:
                await self._folder.remove(self._name)
        finally:
            _claims.discard(self._claim)


def _holder(content: bytes) -> bytes:
    return content.partition(b"\n")[0]


def _is_alive(claim: bytes) -> bool | None:
    """None if only the writer itself can tell."""
    machine, _, rest = claim.decode(errors="replace").partition(" ")
    pid = rest.partition(" ")[0]
    if pid == str(os.getpid()) and claim in _claims:
        return True
    if not machine or machine != _machine() or not pid.isdecimal():
        return None
    if int(pid) == os.getpid():
        return False
    try:
        os.kill(int(pid), 0)
    except OSError as error:
        return False if isinstance(error, ProcessLookupError) else None
    return None


def _machine() -> str:
    """The same for processes that see each other's ids. Only Linux tells."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return ""
