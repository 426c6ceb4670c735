"""S3, through s3fs's client. Its own calls hide the ETag of a range and retry by their own rule."""

import asyncio
import os
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from aiodata.storage.calls import storage_loop
from aiodata.storage.remote.retrying import may_pass
from aiodata.storage.remote.stores.base import Entries, Entry, Reader, Upload
from aiodata.storage.remote.stores.generic import FsspecStore
from aiodata.urls import StorageOptions

# botocore keeps 10 connections, and would multiply our attempts by its own.
_CLIENT_DEFAULTS = {"max_pool_connections": 1024, "retries": {"total_max_attempts": 1}}


class S3Store(FsspecStore):
    def __init__(self, fs: Any, options: Mapping[str, Any]) -> None:
        own = {"config_kwargs": {**_CLIENT_DEFAULTS, **fs.config_kwargs}, "loop": storage_loop()}
        fs = type(fs)(*fs.storage_args, **{**fs.storage_options, **own})
        fs.retries = 1
        super().__init__(fs, options)
        self.lists_flat = True

    async def request(self, method: str, url: str, **arguments: Any) -> Any:
        """One call of the S3 API on the object at `url`."""
        bucket, key, version = self.fs.split_path(url)
        named = {"Bucket": bucket, "Key": key, **({"VersionId": version} if version else {})}
        return await self.fs._call_s3(method, **self.fs.req_kw, **named, **arguments)

    def reader(self, url: str) -> Reader[Any]:
        return _S3Reader(url, self)

    async def list(self, folder: str, prefix: str = "") -> Entries:
        return await self._list(folder, prefix, Delimiter="/")

    async def list_all(self, folder: str) -> Entries:
        return await self._list(folder, "")

    async def _list(self, folder: str, prefix: str, **arguments: str) -> Entries:
        bucket, key, _ = self.fs.split_path(folder.rstrip("/"))
        if folder.endswith("://"):
            raise ValueError("a pattern must name its bucket")
        base = f"{key}/" if key else ""
        arguments.update(self.fs.req_kw, Bucket=bucket, Prefix=base + prefix)
        entries: Entries = []
        while True:
            page = await self.fs._call_s3("list_objects_v2", **arguments)
            for each in page.get("CommonPrefixes", ()):
                entries.append(Entry(each["Prefix"][len(base) : -1], "folder"))
            for each in page.get("Contents", ()):
                if not each["Key"].endswith("/"):  # the console's marker of a folder
                    entries.append(Entry(each["Key"][len(base) :], "file"))
            if not page.get("IsTruncated"):
                return entries
            arguments["ContinuationToken"] = page["NextContinuationToken"]

    async def put(self, url: str, data: bytes) -> None:
        await self.request("put_object", url, Body=data)

    def upload(self, url: str, options: StorageOptions) -> Upload[Any]:
        return _MultipartUpload(url, options, self)

    async def unfinished(self, folder: str) -> set[str]:
        names = {key.rpartition("/")[2] for key, _ in await self._uploads(folder + ".")}
        return {name for name in names if name.startswith(".")}

    async def abort(self, url: str) -> None:
        # By listing, which also finds an upload whose number was lost on the way.
        for key, upload in await self._uploads(url):
            if key == self.fs.split_path(url)[1]:
                with suppress(FileNotFoundError, PermissionError):
                    await self.request("abort_multipart_upload", url, UploadId=upload)

    async def _uploads(self, prefix: str) -> Sequence[tuple[str, str]]:
        bucket, key, _ = self.fs.split_path(prefix)
        arguments = {**self.fs.req_kw, "Bucket": bucket, "Prefix": key}
        found: list[tuple[str, str]] = []
        while True:
            try:
                page = await self.fs._call_s3("list_multipart_uploads", **arguments)
            except OSError as error:  # Not every writer may ask, and not every server can tell.
                if may_pass(error):
                    raise
                return found
            found += [(each["Key"], each["UploadId"]) for each in page.get("Uploads", ())]
            if not page.get("IsTruncated"):
                return found
            arguments["KeyMarker"] = page.get("NextKeyMarker", "")
            arguments["UploadIdMarker"] = page.get("NextUploadIdMarker", "")


class _MultipartUpload(Upload[S3Store]):
    def __init__(self, url: str, options: StorageOptions, store: S3Store) -> None:
        super().__init__(url, options, store)
        self._id = ""
        self._creating = asyncio.Lock()
        self._sent: dict[int, dict[str, Any]] = {}
        self._mark = os.urandom(8).hex()

    @property
    def part_bytes(self) -> int:
        fs = self._store.fs  # R2 wants parts of one size.
        is_fixed = fs.storage_options.get("fixed_upload_size")
        return int(fs.default_block_size) if is_fixed else super().part_bytes

    async def _request(self, method: str, **arguments: Any) -> Any:
        return await self.retrying(lambda: self._store.request(method, self.url, **arguments))

    async def _send(self, number: int, part: bytes) -> None:
        async with self._creating:
            if not self._id:
                mark = {"aiodata-upload": self._mark}
                given = self._store.fs.s3_additional_kwargs.get("Metadata", {})
                reply = await self._request("create_multipart_upload", Metadata={**given, **mark})
                self._id = reply["UploadId"]
        reply = await self._request("upload_part", UploadId=self._id, PartNumber=number, Body=part)
        kept = {name: reply[name] for name in ("ETag", "ChecksumSHA256") if name in reply}
        self._sent[number] = {"PartNumber": number, **kept}

    async def _complete(self, rest: bytes) -> None:
        if rest:
            await self.send(rest)
        parts = {"Parts": [self._sent[number + 1] for number in range(self.parts)]}
        try:
            await self._request(
                "complete_multipart_upload", UploadId=self._id, MultipartUpload=parts
            )
        except FileNotFoundError:  # The upload is gone also when only the reply was lost.
            metadata = (await self._request("head_object")).get("Metadata", {})
            if self._mark not in metadata.values():
                raise


class _S3Reader(Reader[S3Store]):
    async def read(self, start: int, end: int) -> AsyncGenerator[bytes, None]:
        asked = f"bytes={start}-{end - 1}"
        try:
            reply = await self._store.request("get_object", self.url, Range=asked)
        except OSError as error:
            if "InvalidRange" not in str(error.__cause__) and "(416)" not in str(error.__cause__):
                raise
            details = await self._store.request("head_object", self.url)  # It ends before `start`.
            self.saw(details["ContentLength"], details.get("ETag"))
            return
        body = reply["Body"]
        try:
            if start == 0 and "ContentRange" not in reply:
                self.saw(reply["ContentLength"], reply.get("ETag"))
            else:
                self.saw_range(reply.get("ContentRange"), start, reply.get("ETag"))
            while start < end and (data := await body.read(end - start)):
                start += len(data)
                yield data
        finally:
            body.close()
