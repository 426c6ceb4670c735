"""Which faults of a server may pass, and how long to wait for that."""

import asyncio
import errno
import os
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from aiodata.log import logger
from aiodata.notes import add_note
from aiodata.plan.retry import Retry
from aiodata.storage.urls import StorageOptions, redacted, without_secrets

T = TypeVar("T")

DEFAULT_RETRY = Retry(7, backoff=0.1)

_LONGEST_RETRY_AFTER = 300.0
_LASTING_TYPES = (ValueError, TypeError, LookupError, ImportError, AttributeError, RuntimeError)
_LASTING_FILE_TYPES = (FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError)
_LASTING_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EINVAL, errno.ENOTDIR)


def split_options(options: StorageOptions) -> tuple[Retry, dict[str, Any]]:
    """The retry policy in `storage_options`, and the rest, which is fsspec's."""
    rest = dict(options or {})
    return rest.pop("retry") if isinstance(rest.get("retry"), Retry) else DEFAULT_RETRY, rest


class Attempts:
    """Counts the failures of one request. It runs on the storage loop."""

    def __init__(self, url: str, options: StorageOptions) -> None:
        self._url = url
        self._options = options
        self.failures = 0

    async def run(self, action: Callable[[], Awaitable[T]]) -> T:
        """Awaits `action` until it works, and raises its own error if it does not."""
        while True:
            try:
                return await action()
            except Exception as error:
                failure = error
            await self.failed(failure)

    async def failed(self, error: Exception) -> None:
        """Waits until the next attempt is due, or raises. Call it outside the `except` block,
        which would chain an error that holds secrets to the one that is raised."""
        retry = split_options(self._options)[0]
        status, headers = _response_of(error)
        again = isinstance(error, retry.on) and may_pass(error)
        error, name = without_secrets(error, self._url, self._options), redacted(self._url)
        self.failures += 1
        if not again or self.failures > retry.retries:
            if again:
                add_note(error, f"gave up on {name} after {self.failures} attempts")
            elif name not in str(error):
                add_note(error, f"the URL is {name}")
            raise error
        longest = min(retry.backoff * 2.0 ** min(self.failures - 1, 64), retry.max_backoff)
        jitter = int.from_bytes(os.urandom(2)) / 2**16  # leaves the user's generator alone
        wait = max(longest * (1 + jitter) / 2, _retry_after(headers))
        logger.info(
            "%s: retry %d of %d in %.2f s after %s",
            *(name, self.failures, retry.retries, wait, status or type(error).__name__),
        )
        await asyncio.sleep(wait)


def may_pass(error: Exception) -> bool:
    # Every storage library has its own network errors, so it is the lasting ones that are listed.
    status, _ = _response_of(error)
    if status is not None and status >= 400:
        is_busy = status in (408, 429) or (status >= 500 and status != 501)
        # S3 answers a stalled upload with 400 and RequestTimeout.
        return is_busy or "RequestTimeout" in str(error.__cause__)
    return not (
        isinstance(error, _LASTING_TYPES + _LASTING_FILE_TYPES)
        or (isinstance(error, OSError) and error.errno in _LASTING_ERRNOS)
        or type(error).__name__ in ("error_perm", "AuthenticationException")  # FTP, SFTP
        or "Credentials" in type(error).__name__
        or str(error).startswith("Forbidden")  # gcsfs's 403 is a bare OSError.
    )


def _response_of(error: BaseException) -> tuple[int | None, Mapping[str, str]]:
    """The HTTP status and headers behind an error of any of the storage libraries."""
    for each in (error, error.__cause__):
        fields = vars(each) if each is not None else {}
        response = fields.get("response")
        if isinstance(response, dict):  # botocore, under s3fs's OSError
            details = response.get("ResponseMetadata", {})
            return details.get("HTTPStatusCode"), details.get("HTTPHeaders", {})
        if response is not None and hasattr(response, "status_code"):  # Azure, the Hub
            return response.status_code, response.headers
        if isinstance(status := fields.get("status", fields.get("code")), int):  # aiohttp, gcsfs
            return status, fields.get("headers") or {}
    return None, {}


def _retry_after(headers: Mapping[str, str]) -> float:
    from email.utils import parsedate_to_datetime

    text = headers.get("retry-after", "").strip()
    seconds = 0.0
    with suppress(ValueError):
        is_date = not text[:1].isdigit()
        seconds = parsedate_to_datetime(text).timestamp() - time.time() if is_date else float(text)
    return min(seconds, _LONGEST_RETRY_AFTER)
