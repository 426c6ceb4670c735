"""Keeps secrets out of the errors of storage libraries."""

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from aiodata.urls import SECRET_WORDS, StorageOptions, redacted, redacted_text, secrets_of

_SECRET_OPTION = re.compile(
    rf"{SECRET_WORDS}|.*(authorization|cookie)|key|connection_string", re.IGNORECASE
)
_SHORTEST_SECRET = 6  # Shorter ones would match by chance.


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
