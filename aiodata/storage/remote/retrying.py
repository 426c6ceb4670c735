"""The faults of a server: which may pass, how long to wait, and how to raise the others."""

import errno
import re
from asyncio import sleep
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any, TypeVar
from urllib.parse import unquote

from aiodata.errors import add_note
from aiodata.log import logger
from aiodata.plan.attempts import Retry, applies_to, delays, response_of
from aiodata.urls import SECRET_WORDS, StorageOptions, redacted, redacted_text, secrets_of

T = TypeVar("T")

DEFAULT_RETRY = Retry(7, backoff=0.1)

# No requests remain, and the count starts again in t seconds.
_RATE_LIMIT = re.compile(r"\br\s*=\s*0\s*;\s*t\s*=\s*(\d{1,9})")
_LONGEST_WINDOW = 300
_GAVE_UP = "gave up on"
_LASTING_TYPES = (ValueError, TypeError, LookupError, ImportError, AttributeError, RuntimeError)
_LASTING_FILE_TYPES = (FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError)
_LASTING_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EINVAL, errno.ENOTDIR)
_SECRET_OPTION = re.compile(
    rf"{SECRET_WORDS}|.*(authorization|cookie)|key|connection_string", re.IGNORECASE
)
_SHORTEST_SECRET = 6  # Shorter ones would match by chance.


def split_options(options: StorageOptions) -> tuple[Retry, dict[str, Any]]:
    """The retry policy in `storage_options`, and the rest, which is fsspec's."""
    rest = dict(options or {})
    rest.pop("asynchronous", None)  # It would forbid the blocking calls, which run on threads.
    return rest.pop("retry") if isinstance(rest.get("retry"), Retry) else DEFAULT_RETRY, rest


async def retrying(url: str, options: StorageOptions, request: Callable[[], Awaitable[T]]) -> T:
    """Makes a request about `url` until it works, or its fault is found to last."""
    failures = 0
    while True:
        try:
            return await request()
        except Exception as error:
            failure = error
        await back_off(url, options, failure, failures := failures + 1)


async def back_off(url: str, options: StorageOptions, error: Exception, failures: int) -> None:
    """Waits until the next attempt is due, or raises. Call it outside the `except` block,
    which would chain an error that holds secrets to the one that is raised."""
    if any(_GAVE_UP in note for note in getattr(error, "__notes__", ())):
        raise error  # A request within this one has used up its attempts.
    retry = split_options(options)[0]
    status, headers = response_of(error)
    again = applies_to(retry, error) and may_pass(error)
    wait = delays(retry, error, failures)[0] if again else 0.0
    if retry.wait is None:
        wait = max(wait, _until_next_window(headers))
    error, name = without_secrets(error, url, options), redacted(url)
    if not again or failures > retry.retries:
        if again:
            add_note(error, f"{_GAVE_UP} {name} after {failures} attempts")
        elif name not in str(error):
            add_note(error, f"the URL is {name}")
        raise error
    cause = status or type(error).__name__
    logger.info("%s: retry %d of %d in %.2f s after %s", name, failures, retry.retries, wait, cause)
    await sleep(wait)


def _until_next_window(headers: Mapping[str, str]) -> float:
    """The Hugging Face Hub sends this header in place of Retry-After. It counts whole seconds."""
    limit = next((value for name, value in headers.items() if name.lower() == "ratelimit"), "")
    match = _RATE_LIMIT.search(limit)
    return min(int(match[1]), _LONGEST_WINDOW) + 1 if match else 0


def may_pass(error: Exception) -> bool:
    # Every storage library has its own network errors, so it is the lasting ones that are listed.
    status, _ = response_of(error)
    if status is not None and status >= 400:
        is_busy = status in (408, 429) or (status >= 500 and status != 501)
        # S3 answers a stalled upload with 400 and RequestTimeout.
        return is_busy or "RequestTimeout" in str(error.__cause__)
    return not (
        isinstance(error, _LASTING_TYPES + _LASTING_FILE_TYPES)
        or (isinstance(error, OSError) and error.errno in _LASTING_ERRNOS)
        or re.search("error_perm|Authentication|Credentials", type(error).__name__)
        or str(error).startswith("Forbidden")  # gcsfs's 403 is a bare OSError.
    )


def _secret_options(options: Mapping[str, Any], *, every: bool = False) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secret_options(value, every=name in ("headers", "params", "cookies"))
        elif isinstance(value, str) and (every or _SECRET_OPTION.fullmatch(str(name))):
            yield from (value, value.rpartition(" ")[2])  # as in "Bearer ..."


def without_secrets(error: Exception, url: str, options: StorageOptions) -> Exception:
    """A library's error, with the secrets taken out of it and its causes."""
    found = secrets_of(url)
    found += [*map(unquote, found), *_secret_options(options or {})]
    public = redacted(url)
    secrets = sorted((s for s in found if len(s) >= _SHORTEST_SECRET and s not in public), key=len)

    def clean(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        text = redacted_text(value)
        for secret in reversed(secrets):
            text = text.replace(secret, "***")
        return text

    def reveals(error: BaseException) -> bool:
        return any(clean(text) != text for text in (str(error), repr(error)))

    if reveals(error):
        error.args = tuple(map(clean, error.args))
        if isinstance(error, OSError) and error.strerror:
            error.strerror = clean(error.strerror)
            if error.filename is not None:
                error.filename = clean(error.filename)
    if reveals(error):  # It keeps the secret in a field of its own.
        return OSError(f"{type(error).__name__}: {clean(str(error))}")
    link: BaseException = error
    seen = {id(link)}
    while (cause := link.__cause__ or link.__context__) is not None and id(cause) not in seen:
        if reveals(cause):
            link.__cause__ = link.__context__ = None
            break
        seen.add(id(link := cause))
    return error
