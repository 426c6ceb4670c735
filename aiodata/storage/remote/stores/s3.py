"""S3, through s3fs's client. Its own calls hide the ETag of a range and retry by their own rule."""

import asyncio
import os
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from s3fs.errors import translate_boto_error

from aiodata.plan.attempts import response_of
from aiodata.storage.calls import storage_loop
from aiodata.storage.remote.retrying import may_pass
from aiodata.storage.remote.stores.base import ObjectStore, Reader, Upload
from aiodata.urls import StorageOptions

# botocore keeps 10 connections, and would multiply our attempts by its own.
_CLIENT_DEFAULTS = {"max_pool_connections": 1024, "retries": {"total_max_attempts": 1}}
COPY_PART_BYTES = 128 << 20  # A request that copies much more may outlast the read timeout.
_COPIES_AT_ONCE = 8
_MOST_PARTS = 10_000


class S3Store(ObjectStore):
    def __init__(self, fs: Any, options: StorageOptions) -> None:
        own = {"config_kwargs": {**_CLIENT_DEFAULTS, **fs.config_kwargs}, "loop": storage_loop()}
        fs = type(fs)(*fs.storage_args, **{**fs.storage_options, **own})
        fs.retries = 1
        super().__init__(fs, options)

    @asynccontextmanager
    async def _client(self, bucket: str) -> AsyncIterator[Any]:
        await self.fs.set_session()
        try:
            yield await self.fs.get_s3(bucket)
        except Exception as error:
            raise translate_boto_error(error)  # noqa: B904  (It sets the cause.)

    def _arguments(self, client: Any, method: str, **own: Any) -> dict[str, Any]:
        """With those of the user's that the method takes, such as a key for encryption."""
        model = client.meta.service_model.operation_model(client.meta.method_to_api_mapping[method])
        given = {**self.fs.s3_additional_kwargs, **self.fs.req_kw, **own}
        return {k: v for k, v in given.items() if k in model.input_shape.members and v is not None}

    async def request(self, method: str, url: str, **arguments: Any) -> Any:
        """One call of the S3 API on the object at `url`."""
        bucket, key, version = self.fs.split_path(url)
        arguments |= {"Bucket": bucket, "Key": key, "VersionId": version or None}
        async with self._client(bucket) as client:
            return await getattr(client, method)(**self._arguments(client, method, **arguments))

    async def _pages(
        self, method: str, bucket: str, prefix: str, **arguments: Any
    ) -> AsyncIterator[Any]:
        if bucket.endswith(("--x-s3", "--xa-s3")):  # S3 Express lists only whole folders.
            prefix = prefix[: prefix.rfind("/") + 1]
        async with self._client(bucket) as client:
            arguments = self._arguments(client, method, Bucket=bucket, Prefix=prefix, **arguments)
            async for page in client.get_paginator(method).paginate(**arguments):
                yield page
                if "MaxKeys" in arguments:
                    return

    def reader(self, url: str) -> Reader:
        return _S3Reader(url, self)

    async def keys(self, bucket: str, prefix: str, *, flat: bool, most: int | None) -> list[str]:
        query = {"Delimiter": None if flat else "/", "MaxKeys": most}
        keys: list[str] = []
        async for page in self._pages("list_objects_v2", bucket, prefix, **query):
            keys += (each["Key"] for each in page.get("Contents", ()))
            keys += (each["Prefix"] for each in page.get("CommonPrefixes", ()))
        return keys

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

    def upload(self, url: str) -> Upload:
        return _MultipartUpload(url, self)

    async def copy_or_move(self, url: str, new: str) -> None:
        bucket, key, _ = self.fs.split_path(url)
        source = {"Bucket": bucket, "Key": key}
        size = (await self.request("head_object", url))["ContentLength"]
        if size <= COPY_PART_BYTES:
            await self.request("copy_object", new, CopySource=source)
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

    async def _uploads(self, prefix: str) -> list[tuple[str, str]]:
        bucket, key, _ = self.fs.split_path(prefix)
        found: list[tuple[str, str]] = []
        try:
            async for page in self._pages("list_multipart_uploads", bucket, key):
                found += ((each["Key"], each["UploadId"]) for each in page.get("Uploads", ()))
        except OSError as error:  # Not every writer may ask, and not every server can tell.
            if may_pass(error):
                raise
        return found


class _MultipartUpload(Upload):
    store: S3Store

    def __init__(self, url: str, store: S3Store) -> None:
        super().__init__(url, store)
        self._id = ""
        self._creating = asyncio.Lock()
        self._sent: dict[int, dict[str, Any]] = {}
        self._mark = os.urandom(8).hex()

    @property
    def part_bytes(self) -> int:
        fs = self.store.fs  # R2 wants parts of one size.
        is_fixed = fs.storage_options.get("fixed_upload_size")
        return int(fs.default_block_size) if is_fixed else super().part_bytes

    async def _request(self, method: str, **arguments: Any) -> Any:
        store, url = self.store, self.url
        return await store.retrying(url, lambda: store.request(method, url, **arguments))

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
            return await self._complete()
        raise failure

    async def _add_part(self, method: str, number: int, **content: Any) -> None:
        async with self._creating:
            if not self._id:
                mark = {"aiodata-upload": self._mark}
                given = self.store.fs.s3_additional_kwargs.get("Metadata", {})
                reply = await self._request("create_multipart_upload", Metadata={**given, **mark})
                self._id = reply["UploadId"]
        reply = await self._request(method, UploadId=self._id, PartNumber=number, **content)
        reply = reply.get("CopyPartResult", reply)
        kept = {name: reply[name] for name in ("ETag", "ChecksumSHA256") if name in reply}
        self._sent[number] = {"PartNumber": number, **kept}

    async def _complete(self) -> None:
        parts = {"Parts": [self._sent[number + 1] for number in range(self.parts)]}
        try:
            await self._request(
                "complete_multipart_upload", UploadId=self._id, MultipartUpload=parts
            )
        except FileNotFoundError:  # The upload is gone also when only the reply was lost.
            metadata = (await self._request("head_object")).get("Metadata", {})
            if self._mark not in metadata.values():
                raise


class _S3Reader(Reader):
    store: S3Store

    async def read(self, start: int, end: int) -> AsyncGenerator[bytes, None]:
        asked = f"bytes={start}-{end - 1}"
        try:
            reply = await self.store.request("get_object", self.url, Range=asked)
        except OSError as error:
            if "InvalidRange" not in str(error.__cause__) and "(416)" not in str(error.__cause__):
                raise
            details = await self.store.request("head_object", self.url)  # It ends before `start`.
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
