"""What the storage layer asks of a server."""

import re
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from aiodata.storage.remote.retrying import Attempts
from aiodata.urls import StorageOptions, redacted, split_chain

T = TypeVar("T")
S = TypeVar("S", bound="Store")
W = TypeVar("W", bound="WritableStore")
Kind = Literal["file", "folder"]

PART_BYTES = 8 << 20

_CONTENT_RANGE = re.compile(r"bytes (?:(\d+)--?\d+|\*)/(\d+|\*)")


def set_aside(url: str) -> str:
    """Where a file waits while it is replaced, on a server that takes two steps for that."""
    head, path, tail = split_chain(url)
    folder, slash, name = path.rpartition("/")
    return f"{head}{folder}{slash}.{name}.aiodata-replaced{tail}"


class Entry(NamedTuple):
    name: str  # relative to the folder that was listed
    kind: Kind


class Reader(ABC, Generic[S]):
    """Reads ranges of one file, and refuses to mix two versions of it."""

    #: Whether several ranges may be read at once. It is known once the first has begun.
    parallel = True

    def __init__(self, url: str, store: S) -> None:
        self.url, self._store = url, store
        self.size: int | None = None
        #: What changes when the file is replaced, such as its ETag, if the server tells.
        self.version: Any = None

    @abstractmethod
    def read(self, start: int, end: int) -> AsyncGenerator[bytes, None]:
        """Yields the bytes as they arrive: all of them, unless the file ends first."""

    def close(self) -> None:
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


class Store(ABC):
    """A file system of fsspec's. Its methods take whole URLs."""

    #: Whether many files may be read at once without the user's asking for it.
    scales = True
    #: Whether `list_all` is one paged listing. If not, folders are listed one by one.
    lists_flat = False

    def __init__(self, fs: Any, options: StorageOptions = None) -> None:
        self.fs, self.options = fs, options

    async def retrying(self, url: str, action: Callable[[], Awaitable[T]]) -> T:
        return await Attempts(url, self.options).run(action)

    @abstractmethod
    def reader(self, url: str) -> Reader[Any]: ...

    @abstractmethod
    async def kind(self, url: str) -> Kind:
        """Raises `FileNotFoundError` if there is nothing of this name."""

    @abstractmethod
    async def list(self, folder: str, prefix: str = "") -> list[Entry]:
        """What is in the folder. What does not start with `prefix` may be left out."""

    async def list_all(self, folder: str) -> "Entries":
        """The files at any depth."""
        raise NotImplementedError

    async def check_bucket(self, url: str) -> None:  # noqa: B027
        """Raises `FileNotFoundError` if the bucket or repository that `url` is in is missing."""

    def close(self) -> None:  # noqa: B027
        """Ends its threads. It may still be used, and then starts others."""


class Upload(ABC, Generic[W]):
    """Sends one file in parts. It makes its own retries, since only it knows which are safe."""

    def __init__(self, url: str, store: W) -> None:
        self.url, self._store = url, store
        self.parts = 0

    @property
    def part_bytes(self) -> int:
        """The size of the next part. It grows, since a file may have only 10,000."""
        return PART_BYTES << self.parts // 1000

    def send(self, part: bytes) -> Coroutine[Any, Any, None]:
        """Several parts may be under way at once. They count in the order of these calls."""
        self.parts += 1
        return self._send(self.parts, part)

    @abstractmethod
    async def _send(self, number: int, part: bytes) -> None: ...

    async def finish(self, rest: bytes) -> None:
        """Makes the file appear. Every part has been sent."""
        if self.parts:
            await self._complete(rest)
        else:
            await self.retrying(lambda: self._store.put(self.url, rest))

    @abstractmethod
    async def _complete(self, rest: bytes) -> None: ...

    async def abandon(self) -> None:
        """Frees what it holds in this process."""

    async def retrying(self, action: Callable[[], Awaitable[T]]) -> T:
        return await self._store.retrying(self.url, action)


class WritableStore(Store):
    """Each request may be made again when its reply was lost."""

    #: Whether a file that is being written keeps its old content until the new one is whole.
    puts_atomically = True

    @abstractmethod
    async def make_folder(self, url: str) -> None: ...

    @abstractmethod
    async def put(self, url: str, data: bytes) -> None: ...

    async def put_if(self, url: str, data: bytes, version: Any) -> bool:
        """`put`, if the file still has a reader's `version`; None means that there is no file.
        Raises `NotImplementedError` if the server has no conditional write."""
        raise NotImplementedError

    @abstractmethod
    def upload(self, url: str) -> Upload[Any]: ...

    @abstractmethod
    async def copy_or_move(self, url: str, new: str) -> None:
        """It makes its own retries, since it may take many requests."""

    @abstractmethod
    async def remove(self, url: str) -> None: ...

    async def unfinished(self, folder: str) -> set[str]:
        """The hidden names under which the server holds parts that no listing shows."""
        return set()

    async def abort(self, url: str) -> None:
        """Has the server drop such parts."""


Entries = list[Entry]
