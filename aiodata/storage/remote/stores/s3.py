"""S3, through s3fs's client. Its own calls hide the ETag of a range and retry by their own rule."""

import asyncio
import os
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from typing import Any

from aiodata.plan.calls.retry import response_of
from aiodata.storage.calls import storage_loop
from aiodata.storage.remote.retrying import may_pass
from aiodata.storage.remote.stores.base import Entries, Reader, Upload
from aiodata.storage.remote.stores.generic import ObjectStore, entries_below
from aiodata.urls import StorageOptions

# botocore keeps 10 connections, and would multiply our attempts by its own.
_CLIENT_DEFAULTS = {"max_pool_connections": 1024, "retries": {"total_max_attempts": 1}}
COPY_PART_BYTES = 128 << 20  # A request that copies much more may outlast the read timeout.
_COPIES_AT_ONCE = 8
_MOST_PARTS = 10_000


def _listable(bucket: str, prefix: str) -> str:
    """S3 Express, whose buckets and access points end like this, lists only whole folders."""
    return prefix[: prefix.rfind("/") + 1] if bucket.endswith(("--x-s3", "--xa-s3")) else prefix


class S3Store(ObjectStore):
    def __init__(self, fs: Any, options: StorageOptions) -> None:
        own = {"config_kwargs": {**_CLIENT_DEFAULTS, **fs.config_kwargs}, "loop": storage_loop()}
        fs = type(fs)(*fs.storage_args, **{**fs.storage_options, **own})
        fs.retries = 1
        super().__init__(fs, options)

    async def request(self, method: str, url: str, **arguments: Any) -> Any:
        """One call of the S3 API on the object at `url`."""
        bucket, key, version = self.fs.split_path(url)
        named = {"Bucket": bucket, "Key": key, **({"VersionId": version} if version else {})}
        return await self.fs._call_s3(method, **self.fs.req_kw, **named, **arguments)

    def reader(self, url: str) -> Reader[Any]:
        return _S3Reader(url, self)

    async def list_keys(
        self, bucket: str, base: str, prefix: str, *, flat: bool, most: int | None = None
    ) -> Entries:
        arguments = {**self.fs.req_kw, "Bucket": bucket, "Prefix": _listable(bucket, base + prefix)}
        arguments |= ({} if flat else {"Delimiter": "/"}) | ({"MaxKeys": most} if most else {})
        files: list[str] = []
        folders: list[str] = []
        while True:
            page = await self.fs._call_s3("list_objects_v2", **arguments)
            files += (each["Key"] for each in page.get("Contents", ()))
            folders += (each["Prefix"] for each in page.get("CommonPrefixes", ()))
            if most or not page.get("IsTruncated"):
                return entries_below(base, files, folders)
            arguments["ContinuationToken"] = page["NextContinuationToken"]

    async def put(self, url: str, data: bytes) -> None:
        await self.request("put_object", url, Body=data)

    async def put_if(self, url: str, data: bytes, version: str | None) -> bool:
        condition = {"IfNoneMatch": "*"} if version is None else {"IfMatch": version}
        try:
            await self.request("put_object", url, Body=data, **condition)
        except OSError as error:
            status, _ = response_of(error)
            if status == 412 or (status == 404 and version is not None):
                return False
            if status == 409:
                raise ConnectionError("another conditional write is under way") from None
            if status in (400, 501) and not may_pass(error):
                raise NotImplementedError from error
            raise
        return True

    def upload(self, url: str) -> Upload[Any]:
        return _MultipartUpload(url, self)

    async def copy_or_move(self, url: str, new: str) -> None:
        bucket, key, _ = self.fs.split_path(url)
        source = {"Bucket": bucket, "Key": key}
        size = (await self.retrying(url, lambda: self.request("head_object", url)))["ContentLength"]
        if size <= COPY_PART_BYTES:
            await self.retrying(url, lambda: self.request("copy_object", new, CopySource=source))
            return
        try:
            await _MultipartUpload(new, self).copy(source, size)
        finally:  # This also finds what a killed writer, or a request that was made twice, left.
            with suppress(Exception):
                await self.retrying(new, lambda: self.abort(new))

    async def unfinished(self, folder: str) -> set[str]:
        base = self._bucket_and_base(folder)[1]
        names = {key[len(base) :] for key, _ in await self._uploads(folder + ".")}
        return {name for name in names if name.startswith(".") and "/" not in name}

    async def abort(self, url: str) -> None:
        # By listing, which also finds an upload whose number was lost on the way.
        for key, upload in await self._uploads(url):
            if key == self.fs.split_path(url)[1]:
                with suppress(FileNotFoundError, PermissionError):
                    await self.request("abort_multipart_upload", url, UploadId=upload)

    async def _uploads(self, prefix: str) -> Sequence[tuple[str, str]]:
        bucket, key, _ = self.fs.split_path(prefix)
        arguments = {**self.fs.req_kw, "Bucket": bucket, "Prefix": _listable(bucket, key)}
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
            if marker := page.get("NextUploadIdMarker"):  # S3 Express has none.
                arguments["UploadIdMarker"] = marker


class _MultipartUpload(Upload[S3Store]):
    def __init__(self, url: str, store: S3Store) -> None:
        super().__init__(url, store)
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
        await self._add_part("upload_part", number, Body=part)

    async def copy(self, source: dict[str, str], size: int) -> None:
        """Makes the file from the ranges of another, on the server."""
        step = max(COPY_PART_BYTES, -(-size // _MOST_PARTS))
        starts = range(0, size, step)
        self.parts, waiting = len(starts), enumerate(starts, 1)

        async def copy_parts() -> None:
            for number, start in waiting:
                span = f"bytes={start}-{min(start + step, size) - 1}"
                await self._add_part(
                    "upload_part_copy", number, CopySource=source, CopySourceRange=span
                )

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(_COPIES_AT_ONCE):
                    group.create_task(copy_parts())
        except ExceptionGroup as errors:
            failure = errors.exceptions[0]
        else:
            return await self._complete(b"")
        raise failure

    async def _add_part(self, method: str, number: int, **content: Any) -> None:
        async with self._creating:
            if not self._id:
                mark = {"aiodata-upload": self._mark}
                given = self._store.fs.s3_additional_kwargs.get("Metadata", {})
                reply = await self._request("create_multipart_upload", Metadata={**given, **mark})
                self._id = reply["UploadId"]
        reply = await self._request(method, UploadId=self._id, PartNumber=number, **content)
        reply = reply.get("CopyPartResult", reply)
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
