"""Files behind URLs, through fsspec, with passing faults retried."""

import errno
import os
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from aiodata.formats.base.blocks import import_extra

T = TypeVar("T")

#: Seconds to wait before each further attempt. Progress starts the count again.
RETRY_DELAYS: tuple[float, ...] = (0.05, 0.2, 0.5, 1.0, 2.0)

_MAX_READ_AHEAD = 8 << 20
_STALL_SECONDS = 60
_LASTING_TYPES = (ValueError, TypeError, LookupError, ImportError, AttributeError, RuntimeError)
_LASTING_FILE_TYPES = (FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError)
_LASTING_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EINVAL, errno.ENOTDIR)


def retrying(action: Callable[[], T], url: str) -> T:
    """Call `action` until it works, and raise its own error if it does not."""
    delays = iter(RETRY_DELAYS)
    while True:
        try:
            return action()
        except Exception as error:
            if not _may_pass(error):
                raise
            if (delay := next(delays, None)) is None:
                error.add_note(f"Gave up on {url} after {len(RETRY_DELAYS) + 1} attempts.")
                raise
        time.sleep(delay)


def _may_pass(error: Exception) -> bool:
    # Every storage library has its own network errors, so it is the lasting ones that are listed.
    status = getattr(error, "status", None)
    if isinstance(status, int) and 400 <= status < 500:
        return status in (408, 429)
    return not (
        isinstance(error, _LASTING_TYPES + _LASTING_FILE_TYPES)
        or getattr(error, "errno", None) in _LASTING_ERRNOS
        or "Credentials" in type(error).__name__
    )


class Remote:
    """The file system that a URL belongs to. Its methods take and return whole URLs."""

    def __init__(self, url: str, storage_options: Mapping[str, Any] | None) -> None:
        self._fsspec = import_extra("fsspec", f"the URL {url}")
        self.is_http = url.lower().startswith(("http://", "https://"))
        self.can_list = not self.is_http
        if self.is_http:
            import_extra("aiohttp", f"the URL {url}")
        self.fs, _ = self._fsspec.core.url_to_fs(url, **(storage_options or {}))
        self._options = storage_options

    def path(self, url: str) -> str:
        """The file system's own name for `url`."""
        if self.is_http:
            return url
        return str(self._fsspec.core.url_to_fs(url, **(self._options or {}))[1])

    def exists(self, url: str) -> bool:
        if not self.is_http:
            return bool(retrying(lambda: self.fs.exists(self.path(url)), url))
        try:  # fsspec's own test takes every network fault for a missing file.
            retrying(lambda: _open_http(self.fs, url, 0).close(), url)
        except FileNotFoundError:
            return False
        return True

    def glob(self, pattern: str) -> list[str]:
        path = self.path(pattern)
        self.fs.invalidate_cache()
        found = retrying(lambda: self.fs.glob(path, detail=True), pattern)
        hidden_too = path.rpartition("/")[2].startswith(".")
        return [
            self._url(name, pattern, path)
            for name, details in found.items()
            if details["type"] != "directory"
            and (hidden_too or not name.rpartition("/")[2].startswith("."))
        ]

    def _url(self, name: str, pattern: str, path: str) -> str:
        """Spell `name` as `pattern` is spelled, with its host and any chained URL."""
        if self.is_http:
            return name
        outer, chain, inner = pattern.partition("::")
        if chain and "://" not in outer:  # As in simplecache::s3://bucket/*.
            return outer + chain + self._url(name, inner, path)
        root = path.lstrip("/")
        if root and outer.endswith(root):
            return outer[: -len(root)] + name.lstrip("/") + chain + inner
        return f"{outer.partition('://')[0]}://{name}{chain}{inner}"


def _open_http(fs: Any, url: str, offset: int) -> Any:
    import aiohttp

    headers = {**fs.kwargs.get("headers", {}), "Accept-Encoding": "identity"}
    if offset:
        headers["Range"] = f"bytes={offset}-"
    options: dict[str, Any] = {"headers": headers}
    if "timeout" not in fs.kwargs and "timeout" not in fs.client_kwargs:
        # The default limits the whole response, and a large file takes as long as its consumer.
        options["timeout"] = aiohttp.ClientTimeout(
            sock_connect=_STALL_SECONDS, sock_read=_STALL_SECONDS
        )
    # One streamed response works on any server. Giving a size spares a request that would report
    # every fault as a missing file.
    return fs.open(url, "rb", block_size=0, size=1, **options)


class RemoteFile:
    """A seekable file that connects again, at the offset reached, after a fault."""

    def __init__(self, url: str, storage_options: Mapping[str, Any] | None) -> None:
        self._url = url
        self._remote = Remote(url, storage_options)
        self._file: Any = None
        self._file_offset = 0
        self._offset = 0
        self._size: int | None = None
        self._version: tuple[Any, Any] | None = None
        self._buffer = b""
        self._buffer_offset = 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        if whence == os.SEEK_END:
            offset += self._measure()
        elif whence == os.SEEK_CUR:
            offset += self._offset
        self._offset = offset
        return offset

    def read(self, size: int, /) -> bytes:
        start = self._offset - self._buffer_offset
        if not 0 <= start < len(self._buffer):
            # Requests grow while reading goes straight on, and stay small when it jumps about.
            ahead = min(2 * start, _MAX_READ_AHEAD) if start == len(self._buffer) else 0
            self._buffer = retrying(lambda: self._fetch(max(size, ahead)), self._url)
            self._buffer_offset, start = self._offset, 0
        data = self._buffer[start : start + size]
        self._offset += len(data)
        return data

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with suppress(Exception):  # A broken connection has nothing more to tell.
                file.close()

    def _measure(self) -> int:
        if self._version is None:
            self.read(1)
        if self._size is None:  # The server does not say, so count.
            while self.read(_MAX_READ_AHEAD):
                pass
            self._size = self._file_offset
        return self._size

    def _fetch(self, size: int) -> bytes:
        if self._size is not None and self._offset >= self._size:
            return b""
        try:
            data = self._fetch_http(size) if self._remote.is_http else self._fetch_range(size)
            if not data and self._size is not None and self._offset < self._size:
                raise ConnectionError(f"{self._url} ended before its {self._size} bytes")
        except BaseException:
            self.close()
            raise
        return data

    def _fetch_range(self, size: int) -> bytes:
        if self._file is None:
            path = self._remote.path(self._url)
            self._remote.fs.invalidate_cache(path)
            self._file = self._remote.fs.open(path, "rb", cache_type="none")
            details = getattr(self._file, "details", None) or {}
            self._opened(self._file.seek(0, os.SEEK_END), details.get("ETag"))
        self._file.seek(self._offset)
        return bytes(self._file.read(size))

    def _fetch_http(self, size: int) -> bytes:
        gap = self._offset - self._file_offset
        if self._file is None or gap < 0 or (gap > _MAX_READ_AHEAD // 8 and self._has_ranges()):
            self.close()
            try:
                self._file = _open_http(self._remote.fs, self._url, self._offset)
            except Exception as error:
                if getattr(error, "status", None) == 416:  # The offset is at or past the end.
                    return b""
                raise
            self._connected(self._file.r)
        while True:  # A server without ranges starts from the top.
            gap = self._offset - self._file_offset
            data: bytes = self._file.read(min(gap, _MAX_READ_AHEAD) or size)
            self._file_offset += len(data)
            if not gap or not data:
                return data

    def _has_ranges(self) -> bool:
        response = self._file.r
        return bool(response.status == 206 or response.headers.get("Accept-Ranges") == "bytes")

    def _connected(self, response: Any) -> None:
        size, self._file_offset = response.content_length, 0
        if response.status == 206:
            match = re.fullmatch(r"bytes (\d+)-\d+/(\d+|\*)", response.headers["Content-Range"])
            if not match or int(match[1]) > self._offset:
                raise ValueError(f"{self._url}: the server sent a range that was not asked for")
            size, self._file_offset = None if match[2] == "*" else int(match[2]), int(match[1])
        if response.headers.get("Content-Encoding", "identity") != "identity":
            size = None  # It counts bytes that the client has already decompressed.
            if response.status == 206:
                raise ValueError(f"{self._url}: cannot resume inside a Content-Encoding")
        self._opened(size, response.headers.get("ETag"))

    def _opened(self, size: int | None, tag: object) -> None:
        for old, new in zip(self._version or (), (size, tag), strict=False):
            if old is not None and new is not None and old != new:
                raise RuntimeError(f"{self._url} was replaced while it was being read")
        self._version = (size, tag)
        if size is not None:
            self._size = size
