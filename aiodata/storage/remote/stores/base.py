"""What the storage layer asks of a server, and how any async file system of fsspec's does it."""

import asyncio
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Mapping
from contextlib import aclosing, suppress
from typing import Any, Literal, TypeVar

from fsspec.core import strip_protocol, url_to_fs
from fsspec.spec import AbstractBufferedFile

from aiodata.errors import add_note, not_found
from aiodata.storage.calls import DaemonThread
from aiodata.storage.remote.retrying import (
    back_off,
    may_pass,
    retrying,
    split_options,
    without_secrets,
)
from aiodata.urls import StorageOptions, redacted

T = TypeVar("T")

PART_BYTES = 8 << 20

_CONTENT_RANGE = re.compile(r"bytes (?:(\d+)--?\d+|\*)/(\d+|\*)")
# What changes when a file is replaced, best first.
_VERSION_KEYS = ("generation", "etag", "ETag", "blob_id", "mtime", "last_modified", "modify")


def version_of(details: Mapping[str, Any]) -> object:
    return next((details[key] for key in _VERSION_KEYS if details.get(key)), None)


class Store:
    """Its methods take whole URLs. Each may be called again when its reply was lost."""

    #: Whether many files may be read at once without the user's asking for it.
    scales = True
    #: Whether a file that is being written keeps its old content until the new one is whole.
    puts_atomically = True

    def __init__(self, fs: Any, options: StorageOptions) -> None:
        self.fs, self.options = fs, options
        self.thread = DaemonThread()

    async def retrying(self, url: str, request: Callable[[], Awaitable[T]]) -> T:
        return await retrying(url, self.options, request)

    async def call(self, method: str, url: str, *args: Any, **arguments: Any) -> Any:
        """A call of the file system, past the listings that it keeps."""
        self.fs.invalidate_cache()
        coroutine = getattr(self.fs, f"_{method}")  # fsspec's name for the async form
        return await self.on_own_loop(coroutine(strip_protocol(url), *args, **arguments))

    async def on_own_loop(self, call: Coroutine[Any, Any, Any]) -> Any:
        """The file system's connections belong to the loop that it was made with."""
        if self.fs.loop in (None, asyncio.get_running_loop()):
            return await call
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(call, self.fs.loop))

    def locate(self, url: str) -> Any:
        """This thread's file system, and its name for `url`."""
        return url_to_fs(url, **split_options(self.options)[1])

    async def _path_of(self, url: str) -> str:
        """The file system's own name for `url`."""
        return str(strip_protocol(url))

    def reader(self, url: str) -> "Reader":
        return _DescribingReader(url, self)

    async def kind(self, url: str) -> Literal["file", "folder"]:
        """Raises `FileNotFoundError` if there is nothing of this name."""
        details = await self.call("info", url)  # Some take the marker of a folder for a file.
        return "folder" if details["type"] == "directory" or details["name"][-1:] == "/" else "file"

    async def names(self, folder: str, prefix: str = "") -> list[str]:
        """Those of folders end in a slash. What does not start with `prefix` may be left out."""
        own = (await self._path_of(folder)).strip("/")
        return [
            path.rpartition("/")[2] + ("/" if details["type"] == "directory" else "")
            for details in await self.call("ls", folder, detail=True)
            if (path := details["name"].strip("/")) != own
        ]

    async def all_files(self, folder: str) -> list[str] | None:
        """The files at any depth. None if the folders must be listed one by one."""
        return None

    async def check_bucket(self, url: str) -> None:
        """Raises `FileNotFoundError` if the bucket or repository that `url` is in is missing."""

    async def make_folder(self, url: str) -> None:
        # On object storage this would create a mistyped bucket.
        if (await self._path_of(url)).startswith("/"):
            await self.call("makedirs", url, exist_ok=True)

    async def put(self, url: str, data: bytes) -> None:
        await self.call("pipe_file", url, data)

    async def put_if(self, url: str, data: bytes, version: Any) -> bool:
        """`put`, if the file still has a reader's `version`; None means that there is no file.
        Raises `NotImplementedError` if the server has no conditional write."""
        raise NotImplementedError

    def upload(self, url: str) -> "Upload":
        return _StreamedUpload(url, self)

    async def copy_or_move(self, url: str, new: str) -> None:
        # Not fsspec's own mv, which reads brackets in a name as a pattern.
        await self.call("cp_file", url, await self._path_of(new))

    async def remove(self, url: str) -> None:
        await self.call("rm_file", url)

    async def unfinished(self, folder: str) -> set[str]:
        """The hidden names under which the server holds parts that no listing shows."""
        return set()

    async def abort(self, url: str) -> None:
        """Has the server drop such parts."""


class ObjectStore(Store, ABC):
    """A bucket of keys, which lists by their start. Folders are only the slashes in them."""

    @abstractmethod
    async def keys(self, bucket: str, prefix: str, *, flat: bool, most: int | None) -> list[str]:
        """Those that start with `prefix`. One that ends in a slash is a folder, or its marker."""

    async def names(self, folder: str, prefix: str = "") -> list[str]:
        bucket, base = self._bucket_and_base(folder)
        keys = await self.keys(bucket, base + prefix, flat=False, most=None)
        return sorted({key[len(base) :] for key in keys} - {"", "/"})

    async def all_files(self, folder: str) -> list[str]:
        bucket, base = self._bucket_and_base(folder)
        keys = await self.keys(bucket, base, flat=True, most=None)
        return [key[len(base) :] for key in keys if not key.endswith("/")]

    def _bucket_and_base(self, folder: str) -> tuple[str, str]:
        if folder.endswith("://"):
            raise ValueError("a pattern must name its bucket")
        bucket, key, _ = self.fs.split_path(folder.rstrip("/"))
        return bucket, f"{key}/" if key else ""

    async def check_bucket(self, url: str) -> None:
        bucket, base = self._bucket_and_base(url)
        try:  # Not everyone who may list a folder may ask about its bucket.
            await self.keys(bucket, base, flat=False, most=1)
        except FileNotFoundError:
            raise not_found(url, f"There is no bucket or container {bucket!r}") from None
        except Exception as error:
            if may_pass(error):
                raise


class Reader(ABC):
    """Reads ranges of one file, and refuses to mix two versions of it."""

    #: Whether several ranges may be read at once. It is known once the first has begun.
    parallel = True

    def __init__(self, url: str, store: Store) -> None:
        self.url, self.store = url, store
        #: Known once a range has begun to arrive, or from some servers only at the end.
        self.size: int | None = None
        #: What changes when the file is replaced, such as its ETag, if the server tells.
        self.version: Any = None

    @abstractmethod
    def read(self, start: int, end: int) -> AsyncGenerator[bytes, None]:
        """One attempt. Yields the bytes as they arrive."""

    async def fetch(self, start: int, end: int, deliver: Callable[[bytes], object]) -> None:
        """Hands over the bytes of the range, up to the end of the file. After a fault it goes on
        from the offset reached."""
        failures = 0
        while start < (end := end if self.size is None else min(end, self.size)):
            before = start
            try:
                async with aclosing(self.read(start, end)) as chunks:
                    async for data in chunks:
                        start += len(data)
                        deliver(data)
                if start > before:  # A server may send less than was asked for.
                    continue
                if self.size is None:
                    self.size = start
                elif start < self.size:
                    raise ConnectionError(f"{self.url} ended before its {self.size} bytes")
                return
            except Exception as error:
                failure = error
            failures = 1 if start > before else failures + 1
            await back_off(self.url, self.store.options, failure, failures)

    def close(self) -> None:  # noqa: B027
        """Frees what is kept from one range to the next. It does not wait."""

    def saw(self, size: int | None, version: object) -> None:
        """Takes note of what a reply says of the whole file."""
        for old, new in ((self.size, size), (self.version, version)):
            if old is not None and new is not None and old != new:
                raise RuntimeError(f"{redacted(self.url)} was replaced while it was being read")
        self.size = self.size if size is None else size
        self.version = self.version if version is None else version

    def saw_range(self, content_range: str | None, start: int, version: object) -> None:
        """`saw`, for a reply to an HTTP request for the bytes from `start`."""
        match = _CONTENT_RANGE.fullmatch(content_range or "")
        if not match or int(match[1] or start) != start:
            problem = f"the server sent a range that was not asked for ({content_range})"
            raise ValueError(f"{redacted(self.url)}: {problem}")
        self.saw(None if match[2] == "*" else int(match[2]), version)


class _DescribingReader(Reader):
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
        data = await self.store.call("cat_file", self.url, start=start, end=end)
        await self._describe()
        if len(data) > end - start:
            raise ValueError("the server sent a range that was not asked for")
        yield bytes(data)

    async def _describe(self) -> None:
        details = await self.store.call("info", self.url)
        if details["type"] == "directory":
            raise IsADirectoryError
        # GCS decompresses such an object as it serves it, and ignores ranges.
        if details.get("size") is None or details.get("contentEncoding") == "gzip":
            self._decoded = bytes(await self.store.call("cat_file", self.url))
        size = details["size"] if self._decoded is None else len(self._decoded)
        self.saw(size, version_of(details))


class Upload(ABC):
    """Sends one file in parts. It makes its own retries, since only it knows which are safe."""

    def __init__(self, url: str, store: Store) -> None:
        self.url, self.store = url, store
        self.parts = 0

    @property
    def part_bytes(self) -> int:
        """The size of the next part. It grows, since a file may have only 10,000."""
        return PART_BYTES << self.parts // 1000

    def send(self, part: bytes) -> Coroutine[Any, Any, None]:
        """Several parts may be under way at once. They count in the order of these calls."""
        self.parts += 1
        return self._send(self.parts, part)

    async def finish(self, rest: bytes) -> None:
        """Makes the file appear. Every part has been sent."""
        if not self.parts:
            await self.store.retrying(self.url, lambda: self.store.put(self.url, rest))
            return
        if rest:
            await self.send(rest)
        await self._complete()

    @abstractmethod
    async def _send(self, number: int, part: bytes) -> None: ...

    @abstractmethod
    async def _complete(self) -> None: ...

    async def abandon(self) -> None:  # noqa: B027
        """Frees what it holds in this process."""


class _StreamedUpload(Upload):
    """fsspec's file object. Its library may retry a part, but once it has given up nobody can."""

    _file: Any = None

    async def _send(self, number: int, part: bytes) -> None:
        await self._step(self._write, part)

    async def _complete(self) -> None:
        await self._step(self._file.close)

    async def _step(self, fn: Callable[..., object], *args: bytes) -> None:
        try:
            await self.store.thread.call(fn, *args)
        except Exception as error:
            failure = without_secrets(error, self.url, self.store.options)
        else:
            return
        add_note(failure, "this file system cannot go on with an upload after a fault")
        raise failure

    def _write(self, data: bytes) -> None:
        if self._file is None:
            fs, path = self.store.locate(self.url)
            self._file = fs.open(path, "wb", block_size=PART_BYTES)
        self._file.write(data)

    async def abandon(self) -> None:
        await self.store.thread.call(self._discard)

    def _discard(self) -> None:
        with suppress(Exception):  # The fault that brought us here matters more.
            if isinstance(self._file, AbstractBufferedFile):
                self._file.closed = True  # Closing it would make the unfinished file appear.
                self._file.discard()
            elif self._file is not None:
                self._file.close()
