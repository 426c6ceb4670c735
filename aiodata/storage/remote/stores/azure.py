"""Azure Blob Storage, through adlfs's client. Its own calls hide the ETag of a range, take the
marker of a folder for a file, and do not wait for a copy."""

import asyncio
import errno
import os
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from typing import Any

from azure.core import MatchConditions
from azure.core.exceptions import HttpResponseError, ResourceNotFoundError

from aiodata.errors import not_found
from aiodata.storage.remote.stores.base import ObjectStore, Reader, Upload
from aiodata.urls import StorageOptions

_TIMEOUTS = ("timeout", "connection_timeout", "read_timeout")
_FIRST_LOOK_SECONDS = 0.1  # at a copy that is pending
_LONGEST_LOOK_SECONDS = 5.0


class AzureStore(ObjectStore):
    def __init__(self, fs: Any, options: StorageOptions) -> None:
        super().__init__(fs, options)
        # The client's own retries would multiply our attempts, and wait 15 s before the first.
        given = {name: value for name, value in fs.storage_options.items() if name in _TIMEOUTS}
        self.settings = {**given, "retry_total": 0}

    def blob(self, url: str) -> Any:
        container, name, _ = self.fs.split_path(url)
        return self.fs.service_client.get_blob_client(container, name)

    async def request(self, url: str, call: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """One call of the client, about `url`."""
        try:
            return await self.on_own_loop(call(*args, **options, **self.settings))
        except ResourceNotFoundError as error:
            raise not_found(url) from error

    def reader(self, url: str) -> Reader:
        return _BlobReader(url, self)

    async def keys(self, bucket: str, prefix: str, *, flat: bool, most: int | None) -> list[str]:
        container = self.fs.service_client.get_container_client(bucket)
        walk = container.list_blobs if flat else container.walk_blobs
        keys = []

        async def listing(**settings: Any) -> None:
            async for each in walk(prefix, ["metadata"], results_per_page=most, **settings):
                is_marker = hasattr(each, "size") and _marks_folder(each)
                keys.append(each.name.removesuffix("/") + "/" if is_marker else each.name)
                if most:
                    break

        await self.request(f"az://{bucket}", listing)
        return keys

    async def put(self, url: str, data: bytes) -> None:
        await self.request(url, self.blob(url).upload_blob, data, overwrite=True)

    async def put_if(self, url: str, data: bytes, version: str | None) -> bool:
        unchanged = {"etag": version, "match_condition": MatchConditions.IfNotModified}
        condition = {"overwrite": False} if version is None else {"overwrite": True, **unchanged}
        try:
            await self.request(url, self.blob(url).upload_blob, data, **condition)
        except HttpResponseError as error:
            if error.status_code not in (409, 412):
                raise
            return False
        return True

    def upload(self, url: str) -> Upload:
        return _BlockUpload(url, self)

    async def copy_or_move(self, url: str, new: str) -> None:
        start = self.blob(new).start_copy_from_url
        try:
            status = (await self.request(url, start, self.blob(url).url))["copy_status"]
        except HttpResponseError as error:
            if getattr(error, "error_code", None) != "PendingCopyOperation":
                raise
            await self._end_of_copy(new)  # It is a killed writer's, or ours if a reply was lost.
            return await self.copy_or_move(url, new)
        if status != "success" and (copy := await self._end_of_copy(new)).status != "success":
            with suppress(FileNotFoundError):
                await self.remove(new)  # It is empty.
            raise OSError(errno.EIO, f"The copy is {copy.status}: {copy.status_description}", new)
        return None

    async def _end_of_copy(self, url: str) -> Any:
        seconds = _FIRST_LOOK_SECONDS
        while True:
            details = await self.retrying(url, lambda: self.describe(url))
            if details.copy.status != "pending":
                return details.copy
            await asyncio.sleep(seconds)
            seconds = min(2 * seconds, _LONGEST_LOOK_SECONDS)

    def describe(self, url: str, **options: Any) -> Awaitable[Any]:
        return self.request(url, self.blob(url).get_blob_properties, **options)

    async def remove(self, url: str) -> None:
        await self.request(url, self.blob(url).delete_blob)


def _marks_folder(blob: Any) -> bool:
    """Each folder of an account with a hierarchical namespace is an empty blob with such a mark."""
    marks = {name.lower(): value.lower() for name, value in (blob.metadata or {}).items() if value}
    return "true" in (marks.get("hdi_isfolder"), marks.get("is_directory"))


class _BlockUpload(Upload):
    """Blocks that are never committed show in no listing, and Azure drops them after a week."""

    store: AzureStore

    def __init__(self, url: str, store: AzureStore) -> None:
        super().__init__(url, store)
        self._blob = store.blob(url)
        self._mark = os.urandom(8).hex()  # Another upload to this name may have left blocks.

    def _id(self, number: int) -> str:
        return f"{self._mark}{number:08d}"

    async def _request(self, call: Callable[..., Any], *args: Any) -> None:
        await self.store.retrying(self.url, lambda: self.store.request(self.url, call, *args))

    async def _send(self, number: int, part: bytes) -> None:
        await self._request(self._blob.stage_block, self._id(number), part)

    async def _complete(self) -> None:
        blocks = [self._id(number + 1) for number in range(self.parts)]
        await self._request(self._blob.commit_block_list, blocks)


class _BlobReader(Reader):
    """Gives the bytes as they are stored, whatever their Content-Encoding."""

    store: AzureStore

    async def read(self, start: int, end: int) -> AsyncGenerator[bytes, None]:
        store = self.store
        version = {"version_id": store.fs.split_path(self.url)[2]}

        async def download(**settings: Any) -> tuple[Any, bytes]:
            blob = store.blob(self.url)
            reply = await blob.download_blob(start, end - start, decompress=False, **settings)
            return reply.properties, await reply.readall()

        try:
            details, data = await store.request(self.url, download, **version)
            size = int(details.content_range.rpartition("/")[2])
        except HttpResponseError as error:
            if error.status_code != 416:  # The blob ends before `start`.
                raise
            details, data = await store.describe(self.url, **version), b""
            size = details.size
        if _marks_folder(details):
            raise IsADirectoryError(errno.EISDIR, "Is a folder", self.url)
        if details.copy.status not in (None, "success"):  # Until then the blob is empty.
            raise OSError(errno.EBUSY, f"The copy to this file is {details.copy.status}", self.url)
        self.saw(size, details.etag)
        if data:
            yield data
