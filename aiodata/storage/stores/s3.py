"""S3, through s3fs's client. Its own calls hide the ETag of a range and retry by their own rule."""

from collections.abc import AsyncGenerator, Mapping
from typing import Any

from aiodata.storage.stores.base import Entries, Entry, Reader
from aiodata.storage.stores.generic import FsspecStore

# botocore keeps 10 connections, and would multiply our attempts by its own.
_CLIENT_DEFAULTS = {"max_pool_connections": 1024, "retries": {"total_max_attempts": 1}}


class S3Store(FsspecStore):
    def __init__(self, fs: Any, options: Mapping[str, Any]) -> None:
        config = {**_CLIENT_DEFAULTS, **fs.config_kwargs}
        fs = type(fs)(*fs.storage_args, **{**fs.storage_options, "config_kwargs": config})
        fs.retries = 1
        super().__init__(fs, options)
        self.lists_flat = True

    async def request(self, method: str, url: str, **arguments: Any) -> Any:
        """One call of the S3 API on the object at `url`."""
        bucket, key, version = self.fs.split_path(url)
        named = {"Bucket": bucket, "Key": key, **({"VersionId": version} if version else {})}
        return await self.fs._call_s3(method, **self.fs.req_kw, **named, **arguments)

    def reader(self, url: str) -> Reader:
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


class _S3Reader(Reader):
    def __init__(self, url: str, store: S3Store) -> None:
        super().__init__(url)
        self._store = store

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
