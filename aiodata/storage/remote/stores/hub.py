"""The Hugging Face Hub. Its file system's ranges do not say which version they are of, and asking
its API after each would use up the rate limit. So ranges go through its HTTP client instead."""

import errno
from collections.abc import AsyncGenerator
from typing import Any

from aiodata.engine.tasks.threads import in_thread
from aiodata.extras import import_extra
from aiodata.storage.remote.stores.base import Reader
from aiodata.storage.remote.stores.generic import BlockingStore

_STALL_SECONDS = 60


class HubStore(BlockingStore):
    scales = True
    puts_atomically = True

    def reader(self, url: str) -> Reader[Any]:
        return _HubReader(url, self)


class _HubReader(Reader[HubStore]):
    _address = ""

    async def read(self, start: int, end: int) -> AsyncGenerator[bytes, None]:
        reply = await in_thread(self._get, start, end)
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

    def _get(self, start: int, end: int) -> Any:
        hub = import_extra("huggingface_hub.utils", "an hf:// URL")
        self._address = self._address or self._store.fs.url(self.url)
        if "/resolve/" not in self._address:
            raise IsADirectoryError(errno.EISDIR, "Is a folder", self.url)
        headers = hub.build_hf_headers(token=self._store.fs.token)
        headers.update({"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"})
        reply = hub.get_session().get(self._address, headers=headers, timeout=_STALL_SECONDS)
        if reply.status_code == 404:
            raise FileNotFoundError(errno.ENOENT, "No such file", self.url)
        if reply.status_code != 416:
            hub.hf_raise_for_status(reply)
        return reply
