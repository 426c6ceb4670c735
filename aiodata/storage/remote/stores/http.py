"""HTTP and HTTPS, through aiohttp with the options of fsspec's HTTP file system."""

import asyncio
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing, closing
from functools import lru_cache
from typing import Any, Literal
from urllib.parse import quote

import aiohttp
import fsspec
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from aiodata.errors import not_found
from aiodata.formats.base.compression import codec_of_name
from aiodata.storage.calls import storage_loop
from aiodata.storage.remote.stores.base import Reader, Store
from aiodata.urls import StorageOptions, redacted

_STALL_SECONDS = 60
_ADDRESS = re.compile(r"([^/]*//[^/?#]*)([^#]*)")
_STRAY_PERCENT = re.compile(r"%(?![0-9A-Fa-f]{2})")
_SECRET_HEADER = re.compile("cookie|location|token|key", re.IGNORECASE)  # of a reply
_GZIP_START = b"\x1f\x8b"
_BUFFER_BYTES = 256 << 10


def http_store(protocol: str, settings: dict[str, Any], options: StorageOptions) -> Store | None:
    """`settings` are fsspec's. None if they have a connector, which is tied to another loop."""
    if "connector" in settings.get("client_kwargs", {}):
        return None
    settings = {"get_client": _new_session, **settings, "loop": storage_loop()}
    return _HttpStore(fsspec.filesystem(protocol, **settings), options)


async def _new_session(**options: Any) -> aiohttp.ClientSession:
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
    headers = (error.headers or {}).items()
    kept = CIMultiDict((k, v) for k, v in headers if not _SECRET_HEADER.search(k))
    return type(error)(request, (), status=error.status, message=error.message, headers=kept)


class _HttpStore(Store):
    def reader(self, url: str) -> Reader:
        return HttpReader(url, self)

    async def kind(self, url: str) -> Literal["file"]:
        # Not HEAD, for which a signature made for GET does not hold.
        with closing(self.reader(url)) as reader:
            async with aclosing(reader.read(0, 1)) as chunks:
                await anext(chunks, None)
        return "file"

    async def names(self, folder: str, prefix: str = "") -> list[str]:
        """The links of an index page."""
        base = folder.rstrip("/") + "/"
        try:
            links = await self.fs._ls(base, detail=False)
        except aiohttp.ClientResponseError as error:
            raise _public(error, folder) from None
        names = [link[len(base) :] for link in links if link.startswith(base)]
        return [name for name in names if name[:1] not in ("", "?", "#") and "/" not in name[:-1]]


class HttpReader(Reader):
    """Undoes a Content-Encoding, unless that only says what a name such as "a.gz" says too."""

    def __init__(self, url: str, store: Store) -> None:
        super().__init__(url, store)
        # A server without ranges sends the whole file, so its reply is kept for the next range.
        self._whole: aiohttp.ClientResponse | None = None
        self._offset = 0
        self._turn = asyncio.Lock()
        self._keeps_encoding: bool | None = None  # is found out at the first encoded reply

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
                    self._keep(await self._get({}, decoded=not self._keeps_encoding))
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
        reply = await self._get({"Range": f"bytes={start}-{end - 1}"}, decoded=False)
        if reply.status != 416 and _encoding(reply) and not self._keeps_encoding:
            reply.close()  # A piece of it cannot be decoded.
            if self._keeps_encoding is None:
                self._keeps_encoding = await self._is_encoded_once(_encoding(reply))
            if self._keeps_encoding:
                return await self._get_range(start, end)
        elif reply.status in (206, 416):
            return reply
        elif self._turn.locked():
            reply.close()
        else:
            self._keep(reply)
        self.parallel = False
        return None

    async def _is_encoded_once(self, encoding: str) -> bool:
        """Whether this is a gzip file that is labelled as such, not one compressed once more."""
        if not encoding == codec_of_name(self.url) == "gzip":
            return False
        async with await self._get({}, decoded=True) as reply:
            try:
                return await reply.content.readexactly(len(_GZIP_START)) != _GZIP_START
            except asyncio.IncompleteReadError:
                return True

    async def send(
        self, url: str, headers: dict[str, str], **options: Any
    ) -> aiohttp.ClientResponse:
        given = self.store.fs.kwargs
        headers = {**given.get("headers", {}), **headers}
        session: aiohttp.ClientSession = await self.store.fs.set_session()
        return await session.get(_as_given(url), **{**given, **options, "headers": headers})

    async def _get(self, headers: dict[str, str], *, decoded: bool) -> aiohttp.ClientResponse:
        headers = {"Accept-Encoding": "identity", **headers}
        try:
            reply = await self.send(self.url, headers, auto_decompress=decoded)
            if reply.status != 416 or "Range" not in headers:
                reply.raise_for_status()
        except aiohttp.ClientResponseError as error:
            failure = _public(error, self.url)
        else:
            return reply
        raise not_found(self.url) if failure.status == 404 else failure

    def _keep(self, reply: aiohttp.ClientResponse) -> None:
        self.close()
        self._whole, self._offset = reply, 0
        is_decoded = _encoding(reply) and not self._keeps_encoding
        self.saw(None if is_decoded else reply.content_length, _tag(reply))

    def close(self) -> None:
        reply, self._whole = self._whole, None
        if reply is not None:
            reply.release()


def _encoding(reply: aiohttp.ClientResponse) -> str:
    encoding = reply.headers.get("Content-Encoding", "").lower()
    return encoding if encoding in ("gzip", "deflate", "br", "zstd") else ""


def _tag(reply: aiohttp.ClientResponse) -> str | None:
    """What changes when the file is replaced. On GCS a change of metadata changes the ETag too."""
    tags = map(reply.headers.get, ("x-goog-generation", "ETag", "Last-Modified"))
    return next((tag.removeprefix("W/") for tag in tags if tag), None)
