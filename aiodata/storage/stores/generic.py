"""Any file system of fsspec's: with its async calls if it has them, else on threads."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import suppress
from typing import Any

from fsspec.core import url_to_fs
from fsspec.spec import AbstractBufferedFile

from aiodata.engine.tasks.threads import in_thread
from aiodata.storage.calls import DaemonThread
from aiodata.storage.stores.base import Entries, Entry, Kind, Reader, Store

# What changes when a file is replaced, best first: on GCS, on Azure and S3, on the Hub, elsewhere.
_VERSION_KEYS = ("generation", "etag", "ETag", "blob_id", "mtime", "last_modified", "modify")
# Their `find` is a listing of their own. fsspec's leaves out a folder that it could not list.
_FLAT_PROTOCOLS = {"gs", "gcs", "abfs", "hf"}


def _version(details: Mapping[str, Any]) -> object:
    return next((details[key] for key in _VERSION_KEYS if details.get(key)), None)


def protocols(fs: Any) -> set[str]:
    return {fs.protocol} if isinstance(fs.protocol, str) else set(fs.protocol)


class FsspecStore(Store):
    def __init__(self, fs: Any, options: Mapping[str, Any]) -> None:
        super().__init__(fs)
        self.options = options
        self.lists_flat = not _FLAT_PROTOCOLS.isdisjoint(protocols(fs))

    def path(self, url: str) -> str:
        """The file system's own name for `url`."""
        return str(self.fs._strip_protocol(url))

    async def call(self, method: str, *urls: str, **arguments: Any) -> Any:
        return await getattr(self.fs, f"_{method}")(*map(self.path, urls), **arguments)

    async def fresh(self, method: str, url: str, **arguments: Any) -> Any:
        """`call`, past the listings that fsspec keeps."""
        self.fs.invalidate_cache()
        return await self.call(method, url, **arguments)

    def reader(self, url: str) -> Reader:
        return _AsyncReader(url, self)

    async def kind(self, url: str) -> Kind:
        return "folder" if (await self.fresh("info", url))["type"] == "directory" else "file"

    async def list(self, folder: str, prefix: str = "") -> Entries:
        entries = []
        own = (await self._path_of(folder)).strip("/")
        for details in await self.fresh("ls", folder, detail=True):
            if (path := details["name"].strip("/")) != own:
                is_folder = details["type"] == "directory"
                entries.append(Entry(path.rpartition("/")[2], "folder" if is_folder else "file"))
        return entries

    async def list_all(self, folder: str) -> Entries:
        found: Iterable[str] = await self.fresh("find", folder)
        # By depth, since the Hub may spell the folder's revision in another way than it was given.
        depth = (await self._path_of(folder)).strip("/").count("/") + 1
        parts = (path.lstrip("/").split("/", depth) for path in found if not path.endswith("/"))
        return [Entry(each[depth], "file") for each in parts if len(each) > depth]

    async def _path_of(self, url: str) -> str:
        return self.path(url)


class _AsyncReader(Reader):
    """fsspec's ranges do not say which version they are of, so the file is described again."""

    def __init__(self, url: str, store: FsspecStore) -> None:
        super().__init__(url)
        self._store = store
        self._decoded: bytes | None = None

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

    def locate(self, url: str) -> tuple[Any, str]:
        """This thread's file system, and its name for `url`."""
        fs, path = url_to_fs(url, **self.options)
        return fs, path

    async def _path_of(self, url: str) -> str:
        return (await in_thread(self.locate, url))[1] if "::" in url else self.path(url)

    async def call(self, method: str, *urls: str, **arguments: Any) -> Any:
        def call() -> Any:
            systems, paths = zip(*map(self.locate, urls), strict=True)
            systems[0].invalidate_cache()
            return getattr(systems[0], method)(*paths, **arguments)

        return await in_thread(call)

    def reader(self, url: str) -> Reader:
        return _BlockingReader(url, self)


class _BlockingReader(Reader):
    parallel = False

    def __init__(self, url: str, store: BlockingStore) -> None:
        super().__init__(url)
        self._store = store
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
