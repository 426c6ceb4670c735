"""HTTP and HTTPS, through aiohttp with the options of fsspec's HTTP file system."""

import asyncio
import errno
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import lru_cache
from typing import Any
from urllib.parse import quote

import aiohttp
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from aiodata.storage.remote.stores.base import Entries, Entry, Kind, Reader, Store
from aiodata.urls import redacted

_STALL_SECONDS = 60
_ADDRESS = re.compile(r"([^/]*//[^/?#]*)([^#]*)")
_STRAY_PERCENT = re.compile(r"%(?![0-9A-Fa-f]{2})")
_BUFFER_BYTES = 256 << 10


async def new_session(**options: Any) -> aiohttp.ClientSession:
    """For fsspec's `get_client`."""
    # A server without ranges holds a connection for each open file, so a limit could hang.
    if "connector" not in options:
        options["connector"] = aiohttp.TCPConnector(limit=0)
    # aiohttp's own timeout limits the whole reply, which takes as long as its consumer.
    stall = aiohttp.ClientTimeout(sock_connect=_STALL_SECONDS, sock_read=_STALL_SECONDS)
    defaults = {"timeout": stall, "requote_redirect_url": False, "read_bufsize": _BUFFER_BYTES}
    return aiohttp.ClientSession(**{**defaults, **options})


def _as_given(url: str) -> URL:
    """Quotes only what cannot be sent, since a signature covers the spelling."""
    match = _ADDRESS.match(url)
    assert match is not None
    rest = quote(_STRAY_PERCENT.sub("%25", match[2]), safe="%/?&=:@!$'()*+,;~[]")
    return URL(_origin(match[1]) + rest, encoded=True)


@lru_cache(maxsize=64)
def _origin(text: str) -> str:
    return str(URL(text))


def _public(error: aiohttp.ClientResponseError, url: str) -> aiohttp.ClientResponseError:
    """aiohttp's error shows the request's headers and the whole URL."""
    address = URL(redacted(url))
    request = aiohttp.RequestInfo(address, "GET", CIMultiDictProxy(CIMultiDict()), address)
    kept = CIMultiDict(
        (k, v) for k, v in (error.headers or {}).items() if "cookie" not in k.lower()
    )
    return type(error)(request, (), status=error.status, message=error.message, headers=kept)


class HttpStore(Store):
    def reader(self, url: str) -> Reader[Any]:
        return _HttpReader(url, self)

    async def kind(self, url: str) -> Kind:
        # Not HEAD, for which a signature made for GET does not hold.
        reader = self.reader(url)
        try:
            async with aclosing(reader.read(0, 1)) as chunks:
                await anext(chunks, None)
        finally:
            reader.close()
        return "file"

    async def list(self, folder: str, prefix: str = "") -> Entries:
        """The links of an index page."""
        base = folder.rstrip("/") + "/"
        try:
            links = await self.fs._ls(base, detail=False)
        except aiohttp.ClientResponseError as error:
            raise _public(error, folder) from None
        names = [link[len(base) :] for link in links if link.startswith(base)]
        return [
            Entry(name.rstrip("/"), "folder" if name.endswith("/") else "file")
            for name in names
            if name and "/" not in name[:-1] and not name.startswith(("?", "#"))
        ]


class _HttpReader(Reader[HttpStore]):
    def __init__(self, url: str, store: HttpStore) -> None:
        super().__init__(url, store)
        # A server without ranges sends the whole file, so its reply is kept for the next range.
        self._whole: aiohttp.ClientResponse | None = None
        self._offset = 0
        self._turn = asyncio.Lock()

    async def read(self, start: int, end: int) -> AsyncGenerator[bytes, None]:
        if self.parallel and (reply := await self._get_range(start, end)):
            async with reply:
                if reply.status == 416:  # `start` is at or past the end.
                    if "Content-Range" in reply.headers:
                        self.saw_range(reply.headers["Content-Range"], start, None)
                    return
                self.saw_range(reply.headers.get("Content-Range"), start, _tag(reply))
                while start < end and (data := await reply.content.read(end - start)):
                    start += len(data)
                    yield data
            return
        async with self._turn:
            try:
                if self._whole is None or start < self._offset:
                    self._keep(await self._get({}))
                while self._whole is not None and self._offset < end:
                    skip = start - self._offset
                    data = await self._whole.content.read(skip if skip > 0 else end - self._offset)
                    self._offset += len(data)
                    if not data:
                        self.saw(self._offset, None)
                        self.close()
                    elif skip <= 0:
                        yield data
            except BaseException:
                self.close()
                raise

    async def _get_range(self, start: int, end: int) -> aiohttp.ClientResponse | None:
        """None if the file can only be had from its start."""
        reply = await self._get({"Range": f"bytes={start}-{end - 1}"})
        if reply.status == 416 or (reply.status == 206 and not _is_encoded(reply)):
            return reply
        self.parallel = False
        if reply.status == 206 or self._turn.locked():  # A piece of gzip cannot be decoded.
            reply.close()
        else:
            self._keep(reply)
        return None

    async def _get(self, headers: dict[str, str]) -> aiohttp.ClientResponse:
        options = self._store.fs.kwargs
        headers = {**options.get("headers", {}), "Accept-Encoding": "identity", **headers}
        session: aiohttp.ClientSession = await self._store.fs.set_session()
        try:
            reply = await session.get(_as_given(self.url), **{**options, "headers": headers})
            if reply.status != 416 or "Range" not in headers:
                reply.raise_for_status()
        except aiohttp.ClientResponseError as error:
            failure = _public(error, self.url)
        else:
            return reply
        if failure.status == 404:
            raise FileNotFoundError(errno.ENOENT, "No such file", redacted(self.url))
        raise failure

    def _keep(self, reply: aiohttp.ClientResponse) -> None:
        self.close()
        self._whole, self._offset = reply, 0
        # The length of an encoded reply counts bytes that aiohttp has already decompressed.
        self.saw(None if _is_encoded(reply) else reply.content_length, _tag(reply))

    def close(self) -> None:
        reply, self._whole = self._whole, None
        if reply is not None:
            reply.release()


def _is_encoded(reply: aiohttp.ClientResponse) -> bool:
    return reply.headers.get("Content-Encoding", "").lower() in ("gzip", "deflate", "br", "zstd")


def _tag(reply: aiohttp.ClientResponse) -> str | None:
    return reply.headers.get("ETag", "").removeprefix("W/") or reply.headers.get("Last-Modified")
