"""Google Cloud Storage, with gcsfs's login. Its own ranges do not say which version they are of,
and describing an object makes it list the bucket. So ranges are plain HTTP requests."""

from functools import cached_property
from typing import Any

import aiohttp

from aiodata.engine.tasks.threads import in_thread
from aiodata.plan.calls.retry import response_of
from aiodata.storage.remote.stores.base import Entries, Reader
from aiodata.storage.remote.stores.generic import ObjectStore, entries_below
from aiodata.storage.remote.stores.http import HttpReader, HttpStore, http_store


class GcsStore(ObjectStore):
    @cached_property
    def _web(self) -> HttpStore | None:
        if ".mtls." in self.fs.base:  # Only gcsfs's own session has the client's certificate.
            return None
        return http_store("https", {"client_kwargs": self.fs.session_kwargs})

    def reader(self, url: str) -> Reader[Any]:
        return super().reader(url) if self._web is None else _ObjectReader(url, self._web, self)

    async def list_keys(
        self, bucket: str, base: str, prefix: str, *, flat: bool, most: int | None = None
    ) -> Entries:
        query = {"prefix": base + prefix, "delimiter": None if flat else "/", "maxResults": most}
        files: list[str] = []
        folders: list[str] = []
        while True:
            call = self.fs._call("GET", "b/{}/o", bucket, json_out=True, **query)
            page = await self.on_own_loop(call)
            files += (each["name"] for each in page.get("items", ()))
            folders += page.get("prefixes", ())
            if most or not page.get("nextPageToken"):
                return entries_below(base, files, folders)
            query["pageToken"] = page["nextPageToken"]

    async def put_if(self, url: str, data: bytes, version: str | None) -> bool:
        if version is not None and not str(version).isdecimal():
            raise NotImplementedError  # An emulator may not tell the generation.
        bucket, key, _ = self.fs.split_path(url)
        address = self.fs.base.removesuffix("storage/v1/") + "upload/storage/v1/b/{}/o"
        query = {"uploadType": "media", "name": key, "ifGenerationMatch": version or "0"}
        try:
            await self.on_own_loop(self.fs._call("POST", address, bucket, data=data, **query))
        except Exception as error:
            status, _ = response_of(error)
            if isinstance(error, FileExistsError) or status == 412:
                return False
            if isinstance(error, ValueError) or status == 400:  # A zonal bucket takes only gRPC.
                raise NotImplementedError from error
            raise
        return True


class _ObjectReader(HttpReader):
    def __init__(self, url: str, web: HttpStore, store: GcsStore) -> None:
        super().__init__(url, web)
        self._gcs = store

    async def send(
        self, url: str, headers: dict[str, str], **options: Any
    ) -> aiohttp.ClientResponse:
        fs = self._gcs.fs
        address = fs.url(url)
        if payer := fs.requester_pays:
            address += f"&userProject={payer if isinstance(payer, str) else fs.project}"
        # Without this, GCS decompresses an object that is stored so, and ignores the range.
        headers = {**headers, "Accept-Encoding": "gzip"}
        await in_thread(fs.credentials.apply, headers)  # It may renew the token.
        return await super().send(address, headers, **options)
