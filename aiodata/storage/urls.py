"""Telling URLs from paths, and keeping their secrets out of whatever is stored or shown."""

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

StorageOptions = Mapping[str, Any] | None

_URL = re.compile(r"(\w+::)*[A-Za-z][\w+.-]+://")
_CHAIN = re.compile(r"(.*?://(?:[^/]*:[^/]*@|\[[0-9A-Fa-f:]+\])?)(.*?)((?:::.*://.*)?)", re.DOTALL)
_URL_IN_TEXT = re.compile(r"[A-Za-z][\w+.-]+://[^\s'\"<>]+")
_USER = re.compile(r"(?<=://)([^/:@]*)(:[^/]*)?@")
_SECRET_WORDS = (
    r".*(signature|token|secret|passw(or)?d|credential|hmac|jwt|(api|access|account).?key).*"
)
# The dates and scopes of a signature go with it, so that a fresh one names the same file.
_SIGNING_PARAMETER = re.compile(
    rf"{_SECRET_WORDS}|x-(amz|goog|oss)-.*|auth(orization)?|expires|policy|key-pair-id"
    r"|googleaccessid|sig",
    re.IGNORECASE,
)
_AZURE_PARAMETER = re.compile(r"s(v|s|rt|p|e|t|pr|r|i|ip|dd|k\w+)")
_SECRET_OPTION = re.compile(
    rf"{_SECRET_WORDS}|.*(authorization|cookie)|key|connection_string", re.IGNORECASE
)
_SHORTEST_SECRET = 6  # Shorter ones would match by chance.


def is_url(path: str) -> bool:
    return "://" in path and _URL.match(path) is not None


def is_http(url: str) -> bool:
    return url[:8].lower().startswith(("http://", "https://"))


def split_chain(url: str) -> tuple[str, str, str]:
    """What comes before the path, the path, and the archive or the like that it is in.

    >>> split_chain("zip://d/a.txt::s3://bucket/a.zip")
    ('zip://', 'd/a.txt', '::s3://bucket/a.zip')
    """
    match = _CHAIN.fullmatch(url)
    assert match is not None
    return match[1], match[2], match[3]


def redacted(path: str) -> str:
    """The path without its password, signature or token.

    >>> redacted("https://me:hunter2@host/a.csv?id=7&X-Amz-Signature=f00d")
    'https://me@host/a.csv?id=7'
    """
    if ("@" not in path and "?" not in path) or not is_url(path):
        return path
    return "::".join(_parts(link)[0] for link in re.split(r"::(?=[\w+.-]+://)", path))


def _parts(url: str) -> tuple[str, list[str]]:
    """The public part of one URL, and its secrets."""
    secrets = []
    if user := _USER.search(url):
        # Over HTTP a name without a password is a token. On Azure it is the container.
        is_token = is_http(url) and user[2] in (None, ":")
        secrets.append(user[1] if is_token else (user[2] or ":")[1:])
        url = url[: user.start()] + ("" if is_token else f"{user[1]}@") + url[user.end() :]
    address, _, query = url.partition("?")
    fields = [field.partition("=") for field in query.split("&")]
    is_azure = any(name == "sig" for name, _, _ in fields)
    kept = []
    for name, equals, value in fields:
        if equals and _SIGNING_PARAMETER.fullmatch(name):
            secrets.append(value)
        elif not (is_azure and _AZURE_PARAMETER.fullmatch(name)):
            kept.append(name + equals + value)
    if len(kept) < len(fields):
        url = f"{address}?{'&'.join(kept)}" if kept else address
    return url, secrets


def _secret_options(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secret_options(value)
        elif isinstance(value, str) and _SECRET_OPTION.fullmatch(str(name)):
            yield from (value, value.rpartition(" ")[2])  # as in "Bearer ..."


def without_secrets(error: Exception, url: str, options: StorageOptions) -> Exception:
    """A library's error, with the secrets taken out of it and its causes."""
    found = [secret for link in url.split("::") for secret in _parts(link)[1]]
    found += [*map(unquote, found), *_secret_options(options or {})]
    secrets = sorted((each for each in found if len(each) >= _SHORTEST_SECRET), key=len)

    def clean(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        text = _URL_IN_TEXT.sub(lambda match: redacted(match[0]), value)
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
