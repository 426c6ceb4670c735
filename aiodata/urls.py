"""Telling URLs from paths, and keeping their secrets out of whatever is stored or shown."""

import re
from collections.abc import Mapping
from typing import Any

StorageOptions = Mapping[str, Any] | None

_URL = re.compile(r"(\w+::)*[A-Za-z][\w+.-]+://")
_URL_IN_TEXT = re.compile(r"[A-Za-z][\w+.-]+://[^\s'\"<>]*[^\s'\"<>,:;.)]")
_USER = re.compile(r"(?<=://)([^/:@?]*)(:[^/]*)?@")
SECRET_WORDS = (
    r".*(signature|token|secret|passw(or)?d|credential|hmac|jwt|(api|access|account).?key).*"
)
# The dates and scopes of a signature go with it, so that a fresh one names the same file.
_SIGNING_PARAMETER = re.compile(
    rf"{SECRET_WORDS}|x-(amz|goog|oss)-.*|auth(orization)?|expires|policy|key-pair-id"
    r"|googleaccessid|sig",
    re.IGNORECASE,
)
_AZURE_PARAMETER = re.compile(r"s(v|s|rt|p|e|t|pr|r|i|ip|dd|k\w+)")


def is_url(path: str) -> bool:
    return "://" in path and _URL.match(path) is not None


def is_http(url: str) -> bool:
    return url[:8].lower().startswith(("http://", "https://"))


def redacted(path: str) -> str:
    """The path without its password, signature or token.

    >>> redacted("https://me:hunter2@host/a.csv?id=7&X-Amz-Signature=f00d")
    'https://me@host/a.csv?id=7'
    """
    if ("@" not in path and "?" not in path) or not is_url(path):
        return path
    return "::".join(_parts(link)[0] for link in re.split(r"::(?=[\w+.-]+://)", path))


def redacted_text(text: str) -> str:
    """A message, with every URL in it redacted."""
    return _URL_IN_TEXT.sub(lambda match: redacted(match[0]), text) if "://" in text else text


def secrets_of(url: str) -> list[str]:
    return [secret for link in url.split("::") for secret in _parts(link)[1]]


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
