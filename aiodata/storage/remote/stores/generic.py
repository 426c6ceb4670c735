"""Any file system of fsspec's: with its async calls if it has them, else on threads."""

import asyncio
import errno
from abc import abstractmethod
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable, Mapping
from contextlib import suppress
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.core import strip_protocol, url_to_fs
from fsspec.spec import AbstractBufferedFile

from aiodata.errors import add_note, not_found
from aiodata.storage.calls import DaemonThread
from aiodata.storage.remote.retrying import may_pass, split_options, without_secrets
from aiodata.storage.remote.stores.base import (
    PART_BYTES,
    Entries,
    Entry,
    Kind,
    Reader,
    Upload,
    WritableStore,
    set_aside,
)
from aiodata.urls import StorageOptions

# What changes when a file is replaced, best first.
_VERSION_KEYS = ("generation", "etag", "ETag", "blob_id", "mtime", "last_modified", "modify")


def _version(details: Mapping[str, Any]) -> object:
    return next((details[key] for key in _VERSION_KEYS if details.get(key)), None)


class FsspecStore(WritableStore):
    def __init__(self, fs: Any, options: StorageOptions) -> None:
        super().__init__(fs, options)
        self.thread = DaemonThread()

    async def call(self, method: str, url: str, *args: Any, **arguments: Any) -> Any:
        call = getattr(self.fs, f"_{method}")(strip_protocol(url), *args, **arguments)
        return await self.on_own_loop(call)

    async def on_own_loop(self, call: Coroutine[Any, Any, Any]) -> Any:
        """The file system's connections belong to the loop that it was made with."""
        if self.fs.loop in (None, asyncio.get_running_loop()):
            return await call
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(call, self.fs.loop))

    async def fresh(self, method: str, url: str, *args: Any, **arguments: Any) -> Any:
        """`call`, past the listings that fsspec keeps."""
        self.fs.invalidate_cache()
        return await self.call(method, url, *args, **arguments)

    def reader(self, url: str) -> Reader[Any]:
        return _AsyncReader(url, self)

    async def kind(self, url: str) -> Kind:
        details = await self.fresh("info", url)  # Some take the marker of a folder for a file.
        return "folder" if details["type"] == "directory" or details["name"][-1:] == "/" else "file"

    async def list(self, folder: str, prefix: str = "") -> Entries:
        entries = []
        own = (await self._path_of(folder)).strip("/")
        for details in await self.fresh("ls", folder, detail=True):
            if (path := details["name"].strip("/")) != own:
                is_folder = details["type"] == "directory"
                entries.append(Entry(path.rpartition("/")[2], "folder" if is_folder else "file"))
        return entries

    async def _path_of(self, url: str) -> str:
        """The file system's own name for `url`."""
        return str(strip_protocol(url))

    def locate(self, url: str) -> Any:
        """This thread's file system, and its name for `url`."""
        return url_to_fs(url, **split_options(self.options)[1])

    async def make_folder(self, url: str) -> None:
        # On object storage this would create a mistyped bucket.
        if (await self._path_of(url)).startswith("/"):
            await self.call("makedirs", url, exist_ok=True)

    async def put(self, url: str, data: bytes) -> None:
        await self.call("pipe_file", url, data)

    def upload(self, url: str) -> Upload[Any]:
        return _StreamedUpload(url, self)

    async def copy_or_move(self, url: str, new: str) -> None:
        await self.retrying(url, lambda: self._copy_or_move(url, new))

    async def _copy_or_move(self, url: str, new: str) -> None:
        # Not fsspec's own mv, which reads brackets in a name as a pattern.
        await self.fresh("cp_file", url, await self._path_of(new))

    async def remove(self, url: str) -> None:
        await self.call("rm_file", url)

    def close(self) -> None:
        self.thread.shutdown()


class ObjectStore(FsspecStore):
    """A bucket of keys, which lists by their start. Folders are only the slashes in them."""

    lists_flat = True

    @abstractmethod
    async def list_keys(
        self, bucket: str, base: str, prefix: str, *, flat: bool, most: int | None = None
    ) -> Entries:
        """What starts with `prefix` in the folder `base`, which is empty or ends in a slash."""

    async def list(self, folder: str, prefix: str = "") -> Entries:
        return await self.list_keys(*self._bucket_and_base(folder), prefix, flat=False)

    async def list_all(self, folder: str) -> Entries:
        return await self.list_keys(*self._bucket_and_base(folder), "", flat=True)

    def _bucket_and_base(self, folder: str) -> tuple[str, str]:
        if folder.endswith("://"):
            raise ValueError("a pattern must name its bucket")
        bucket, key, _ = self.fs.split_path(folder.rstrip("/"))
        return bucket, f"{key}/" if key else ""

    async def check_bucket(self, url: str) -> None:
        bucket, base = self._bucket_and_base(url)
        try:  # Not everyone who may list a folder may ask about its bucket.
            await self.list_keys(bucket, base, "", flat=False, most=1)
        except FileNotFoundError:
            raise not_found(url, f"There is no bucket or container {bucket!r}") from None
        except Exception as error:
            if may_pass(error):
                raise


def entries_below(base: str, keys: Iterable[str], folders: Iterable[str]) -> Entries:
    """A key that ends in a slash is the marker of a folder, not a file."""
    names = {folder[len(base) :].removesuffix("/") for folder in folders}
    files = [Entry(key[len(base) :], "file") for key in keys if not key.endswith("/")]
    return files + [Entry(name, "folder") for name in sorted(names) if name]


class _StreamedUpload(Upload[FsspecStore]):
    """fsspec's file object. Its library may retry a part, but once it has given up nobody can."""

    _file: Any = None

    async def _send(self, number: int, part: bytes) -> None:
        await self._step(self._write, part)

    async def _complete(self, rest: bytes) -> None:
        await self._step(self._write, rest)
        await self._step(self._file.close)

    async def _step(self, fn: Callable[..., object], *args: bytes) -> None:
        try:
            await self._store.thread.call(fn, *args)
        except Exception as error:
            failure = without_secrets(error, self.url, self._store.options)
        else:
            return
        add_note(failure, "this file system cannot go on with an upload after a fault")
        raise failure

    def _write(self, data: bytes) -> None:
        if self._file is None:
            fs, path = self._store.locate(self.url)
            self._file = fs.open(path, "wb", block_size=PART_BYTES)
        self._file.write(data)

    async def abandon(self) -> None:
        await self._store.thread.call(self._discard)

    def _discard(self) -> None:
        with suppress(Exception):  # The fault that brought us here matters more.
            if isinstance(self._file, AbstractBufferedFile):
                self._file.closed = True  # Closing it would make the unfinished file appear.
                self._file.discard()
            elif self._file is not None:
                self._file.close()


class _AsyncReader(Reader[FsspecStore]):
    """fsspec's ranges do not say which version they are of, so the file is described again."""

    _decoded: bytes | None = None

    async def read(self, start: int, end: int) -> AsyncGenerator[bytes, None]:
        if self.size is None:
            await self._describe()
        assert self.size is not None
        if start >= (end := min(end, self.size)):
            return
        if self._decoded is not None:
            yield self._decoded[start:end]
            return
        data = await self._store.call("cat_file", self.url, start=start, end=end)
        await self._describe()
        if len(data) > end - start:
            raise ValueError("the server sent a range that was not asked for")
        yield bytes(data)

    async def _describe(self) -> None:
        details = await self._store.fresh("info", self.url)
        if details["type"] == "directory":
            raise IsADirectoryError
        # GCS decompresses such an object as it serves it, and ignores ranges.
        if details.get("size") is None or details.get("contentEncoding") == "gzip":
            self._decoded = bytes(await self._store.call("cat_file", self.url))
        size = details["size"] if self._decoded is None else len(self._decoded)
        self.saw(size, _version(details))


class BlockingStore(FsspecStore):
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

    async def _copy_or_move(self, url: str, new: str) -> None:
        if type(self.fs).mv is AbstractFileSystem.mv:
            await super()._copy_or_move(url, new)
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

    def reader(self, url: str) -> Reader[Any]:
        return _BlockingReader(url, self)


class _BlockingReader(Reader[BlockingStore]):
    parallel = False

    def __init__(self, url: str, store: BlockingStore) -> None:
        super().__init__(url, store)
        self._thread = DaemonThread()
        self._file: Any = None

    async def read(self, start: int, end: int) -> AsyncGenerator[bytes, None]:
        if data := await asyncio.wrap_future(self._thread.submit(self._read, start, end)):
            yield data

    def _read(self, start: int, end: int) -> bytes:
        try:
            fs, path = self._store.locate(self.url)
            if is_first := self._file is None:
                fs.invalidate_cache(path)
                self._file = fs.open(path, "rb", cache_type="none")
                self._file.seek(0, 2)
                self.saw(self._file.tell(), None)
            self._file.seek(start)
            data = bytes(self._file.read(end - start))
            if isinstance(self._file, AbstractBufferedFile):  # It asks for each range by name.
                if is_first:
                    self.saw(None, _version(self._file.details))
                if len(data) != self.size:
                    fs.invalidate_cache()
                    self.saw((details := fs.info(path))["size"], _version(details))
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
