"""The Hugging Face Hub, which allows some thousand requests in five minutes.

It redirects the request for a large file to a server that has no such limit, so further ranges
are fetched from there. They go through its HTTP client, and cost no call of its API.
"""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any
from urllib.parse import urlsplit

from huggingface_hub import hf_hub_url
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

from aiodata.engine.tasks.threads import in_thread
from aiodata.errors import not_found
from aiodata.storage.remote.stores.base import Reader
from aiodata.storage.remote.stores.blocking import BlockingStore

_STALL_SECONDS = 60
_EXPIRED = (400, 401, 403, 404, 410)  # the answers to an address whose signature is too old


class HubStore(BlockingStore):
    scales = True
    puts_atomically = True

    def reader(self, url: str) -> Reader:
        return _HubReader(url, self)

    async def all_files(self, folder: str) -> list[str]:
        found = await self.call("find", folder)
        # By depth, since the Hub may spell the folder's revision in another way than it was given.
        depth = (await self._path_of(folder)).strip("/").count("/") + 1
        parts = (path.lstrip("/").split("/", depth) for path in found if not path.endswith("/"))
        return [each[depth] for each in parts if len(each) > depth]

    async def check_bucket(self, url: str) -> None:
        await self.address(url)

    async def address(self, url: str) -> str:
        """On one thread, so that the API is asked once whether the repository exists."""
        found = await self.thread.call(self.fs.resolve_path, url)
        if not hasattr(found, "repo_id"):  # a storage bucket
            return str(await self.thread.call(self.fs.url, url))
        where = {"repo_type": found.repo_type, "revision": found.revision}
        return str(
            hf_hub_url(found.repo_id, found.path_in_repo, **where, endpoint=self.fs.endpoint)
        )


class _HubReader(Reader):
    store: HubStore

    def __init__(self, url: str, store: HubStore) -> None:
        super().__init__(url, store)
        self._address = ""  # on the Hub
        self._is_redirected = False
        self._target = ""  # of the redirect
        self._resolving = asyncio.Lock()

    async def read(self, start: int, end: int) -> AsyncGenerator[bytes, None]:
        reply = await self._get({"Range": f"bytes={start}-{end - 1}"})
        tag, content_range = reply.headers.get("ETag"), reply.headers.get("Content-Range")
        if reply.status_code == 416:  # `start` is at or past the end.
            return
        if reply.status_code == 206:
            self.saw_range(content_range, start, tag)
            data = reply.content[: end - start]
        else:
            self.saw(len(reply.content), tag)
            data = reply.content[start:end]
        if data:
            yield data

    async def _get(self, headers: dict[str, str]) -> Any:
        self._address = self._address or await self.store.address(self.url)
        if self._is_redirected:
            target = await self._resolve()
            reply = await in_thread(self._send, "GET", target, headers)
            if reply.status_code not in _EXPIRED:
                return self._checked(reply)
            if self._target == target:
                self._target = ""
        reply = await in_thread(self._send, "GET", self._address, headers)
        self._is_redirected = urlsplit(str(reply.url)).netloc != urlsplit(self._address).netloc
        return self._checked(reply)

    async def _resolve(self) -> str:
        """Asks without a range, so that the signature is for the whole file."""
        async with self._resolving:
            if not self._target:
                reply = await in_thread(self._send, "HEAD", self._address, {})
                self._target = str((reply if reply.history else self._checked(reply)).url)
            return self._target

    def _send(self, method: str, address: str, headers: dict[str, str]) -> Any:
        is_hub = urlsplit(address).netloc == urlsplit(self._address).netloc
        login = build_hf_headers(token=self.store.fs.token if is_hub else False)
        headers = {**login, **headers, "Accept-Encoding": "identity"}
        return get_session().request(method, address, headers=headers, timeout=_STALL_SECONDS)

    def _checked(self, reply: Any) -> Any:
        if reply.status_code == 404:
            raise not_found(self.url)
        if reply.status_code != 416:
            hf_raise_for_status(reply)
        return reply
