"""Finds the store for a URL, and connects to it. The coroutines run on the storage loop."""

import asyncio
import re
from importlib import import_module
from typing import TYPE_CHECKING

from aiodata.engine.tasks.threads import in_thread
from aiodata.errors import import_extra
from aiodata.storage.remote import stores
from aiodata.storage.remote.retrying import retrying, split_options
from aiodata.urls import StorageOptions, is_http, redacted

if TYPE_CHECKING:  # It needs fsspec.
    from aiodata.storage.remote.stores.base import Store

_HOST = re.compile(r".*?://[^/]*")
# By the package of the file system. Another one for the same protocol has other calls.
_STORES = {
    "s3fs": "s3.S3Store",
    "gcsfs": "gcs.GcsStore",
    "adlfs": "azure.AzureStore",
    "huggingface_hub": "hub.HubStore",
}


def _connect(url: str, storage_options: StorageOptions) -> "Store":
    """Blocks: it imports the file system's package, which may then log in."""
    purpose, options = f"the URL {redacted(url)}", split_options(storage_options)[1]
    fsspec = import_extra("fsspec", purpose)
    if is_http(url):
        import_extra("aiohttp", purpose)
        from aiodata.storage.remote.stores.http import http_store

        protocol = url.partition(":")[0].lower()
        options = {**options.pop(protocol, {}), **options}
        if store := http_store(protocol, options, storage_options):
            return store
    fs, _ = fsspec.core.url_to_fs(url, **options)
    kind = "base.Store" if fs.async_impl and "::" not in url else "blocking.BlockingStore"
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

    async def store(self, url: str) -> "Store":
        host = _HOST.match(url)
        # Some file systems take settings from a query, or from the rest of a chain.
        plain = is_http(url) or ("::" not in url and "?" not in url)
        key = host[0] if host and plain else url

        async def connect() -> None:
            async with self._connecting:
                if key not in self._stores:
                    self._stores[key] = await in_thread(_connect, url, self.options)

        if key not in self._stores:
            await retrying(url, self.options, connect)
        return self._stores[key]

    def close(self) -> None:
        """Ends the stores' threads until they are needed again. Connections stay in their pools."""
        for store in list(self._stores.values()):
            store.thread.shutdown()
