"""Google Cloud Storage, with gcsfs's login. Its own ranges do not say which version they are of,
and describing an object makes it list the bucket. So ranges are plain HTTP requests."""

from functools import cached_property, partial
from typing import Any

import aiohttp

from aiodata.engine.tasks.threads import in_thread
from aiodata.plan.attempts import response_of
from aiodata.storage.remote.stores.base import ObjectStore, Reader, Store
from aiodata.storage.remote.stores.http import HttpReader, http_store


class GcsStore(ObjectStore):
    @cached_property
    def _web(self) -> Store | None:
        if ".mtls." in self.fs.base:  # Only gcsfs's own session has the client's certificate.
            return None
        return http_store("https", {"client_kwargs": self.fs.session_kwargs}, self.options)

    def reader(self, url: str) -> Reader:
        return super().reader(url) if self._web is None else _ObjectReader(url, self._web, self.fs)

    async def _request(self, method: str, address: str, bucket: str, **arguments: Any) -> Any:
        """One call of the JSON API."""
        return await in_thread(partial(self.fs.call, method, address, bucket, **arguments))

    async def keys(self, bucket: str, prefix: str, *, flat: bool, most: int | None) -> list[str]:
        query = {"prefix": prefix, "delimiter": None if flat else "/", "maxResults": most}
        keys: list[str] = []
        while True:
            page = await self._request("GET", "b/{}/o", bucket, json_out=True, **query)
            keys += [each["name"] for each in page.get("items", ())] + page.get("prefixes", [])
            if most or not page.get("nextPageToken"):
                return keys
            query["pageToken"] = page["nextPageToken"]

    async def put_if(self, url: str, data: bytes, version: str | None) -> bool:
        if version is not None and not str(version).isdecimal():
            raise NotImplementedError  # An emulator may not tell the generation.
        bucket, key, _ = self.fs.split_path(url)
        address = self.fs.base.removesuffix("storage/v1/") + "upload/storage/v1/b/{}/o"
        query = {"uploadType": "media", "name": key, "ifGenerationMatch": version or "0"}
        try:
            await self._request("POST", address, bucket, data=data, **query)
        except Exception as error:
            status, _ = response_of(error)
            if isinstance(error, FileExistsError) or status == 412:
                return False
            if isinstance(error, ValueError) or status == 400:  # A zonal bucket takes only gRPC.
                raise NotImplementedError from error
            raise
        return True


class _ObjectReader(HttpReader):
    def __init__(self, url: str, web: Store, gcs: Any) -> None:
        super().__init__(url, web)
        self._gcs = gcs

    async def send(
        self, url: str, headers: dict[str, str], **options: Any
    ) -> aiohttp.ClientResponse:
        fs, address = self._gcs, self._gcs.url(url)
        if payer := fs.requester_pays:
            address += f"&userProject={payer if isinstance(payer, str) else fs.project}"
        # Without this, GCS decompresses an object that is stored so, and ignores the range.
        headers = {**headers, "Accept-Encoding": "gzip"}
        await in_thread(fs.credentials.apply, headers)  # It may renew the token.
        return await super().send(address, headers, **options)
