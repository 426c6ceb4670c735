"""Files behind URLs, with passing faults retried. The coroutines run on the storage loop."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from importlib import import_module
from typing import Any, TypeVar

from aiodata.engine.tasks.threads import in_thread
from aiodata.errors import import_extra
from aiodata.storage.remote import stores
from aiodata.storage.remote.retrying import Attempts, split_options
from aiodata.storage.remote.stores.base import Reader, Store
from aiodata.urls import StorageOptions, is_http, redacted

T = TypeVar("T")

_HOST = re.compile(r".*?://[^/]*")
# By the package of the file system. Another one for the same protocol has other calls.
_STORES = {
    "s3fs": "s3.S3Store",
    "gcsfs": "gcs.GcsStore",
    "adlfs": "azure.AzureStore",
    "huggingface_hub": "hub.HubStore",
}


def _connect(url: str, storage_options: StorageOptions) -> Store:
    """Blocks: it imports the file system's package, which may then log in."""
    purpose, options = f"the URL {redacted(url)}", split_options(storage_options)[1]
    fsspec = import_extra("fsspec", purpose)
    if is_http(url):
        import_extra("aiohttp", purpose)
        from aiodata.storage.remote.stores.http import http_store

        protocol = url.partition(":")[0].lower()
        options = {**options.pop(protocol, {}), **options}
        if store := http_store(protocol, options):
            return store
    fs, _ = fsspec.core.url_to_fs(url, **options)
    kind = "generic.FsspecStore" if fs.async_impl and "::" not in url else "generic.BlockingStore"
    if "::" not in url:
        packages = {cls.__module__.partition(".")[0] for cls in type(fs).__mro__}
        kind = next((_STORES[name] for name in _STORES if name in packages), kind)
    module, _, name = kind.partition(".")
    make: type[Store] = getattr(import_module(f"{stores.__name__}.{module}"), name)
    return make(fs, storage_options)


class Remote:
    """The servers that one set of `storage_options` gives access to."""

    def __init__(self, options: StorageOptions) -> None:
        self.options = options
        self._stores: dict[str, Store] = {}
        self._connecting = asyncio.Lock()

    async def store(self, url: str) -> Store:
        host = _HOST.match(url)
        # Some file systems take settings from a query, or from the rest of a chain.
        plain = is_http(url) or ("::" not in url and "?" not in url)
        key = host[0] if host and plain else url
        if key not in self._stores:
            async with self._connecting:
                if key not in self._stores:
                    self._stores[key] = await in_thread(_connect, url, self.options)
        return self._stores[key]

    async def connected(self, url: str) -> Store:
        return await Attempts(url, self.options).run(lambda: self.store(url))

    async def ask(self, url: str, request: Callable[[Store], Awaitable[T]]) -> T:
        """Makes a request about `url` until it works, or its fault is found to last."""

        async def attempt() -> T:
            return await request(await self.store(url))

        return await Attempts(url, self.options).run(attempt)

    def close(self) -> None:
        """Ends the stores' threads. Connections stay in fsspec's pools."""
        for store in list(self._stores.values()):
            store.close()


class RemoteFile:
    """Reads ranges of one version of a file. After a fault it goes on from the offset reached."""

    def __init__(self, url: str, remote: Remote) -> None:
        self.url = url
        self.store: Store | None = None
        self._remote = remote
        self._reader: Reader[Any] | None = None

    @property
    def size(self) -> int | None:
        """Known once a range has begun to arrive, or from some servers only at the end."""
        return None if self._reader is None else self._reader.size

    @property
    def version(self) -> Any:
        return None if self._reader is None else self._reader.version

    @property
    def parallel(self) -> bool:
        return self._reader is not None and self._reader.parallel and self.size is not None

    async def fetch(self, start: int, end: int, deliver: Callable[[bytes], object]) -> None:
        """Hands over the bytes of the range as they arrive, up to the end of the file."""
        attempts = Attempts(self.url, self._remote.options)
        while start < (end := end if self.size is None else min(end, self.size)):
            before = start
            try:
                self.store = self.store or await self._remote.store(self.url)
                reader = self._reader = self._reader or self.store.reader(self.url)
                async with aclosing(reader.read(start, end)) as chunks:
                    async for data in chunks:
                        start += len(data)
                        deliver(data)
                if start > before:  # A server may send less than was asked for.
                    continue
                if reader.size is None:
                    reader.saw(start, None)
                elif start < reader.size:
                    raise ConnectionError(f"{self.url} ended before its {reader.size} bytes")
                return
            except Exception as error:
                failure = error
            if start > before:
                attempts.failures = 0
            await attempts.failed(failure)

    def close(self) -> None:
        if self._reader is not None:
            self._reader.close()
