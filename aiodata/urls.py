"""Telling URLs from paths, and keeping their secrets out of whatever is stored or shown."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

StorageOptions = Mapping[str, Any] | None

_REQUESTS_AT_ONCE = 32
_URL = re.compile(r"(\w+::)*[A-Za-z][\w+.-]+://")
_CHAIN = re.compile(r"(.*?://(?:[^/]*:[^/]*@|\[[0-9A-Fa-f:]+\])?)(.*?)((?:::.*://.*)?)", re.DOTALL)
_LINK = re.compile(r"::(?=[\w+.-]+://)")
# Some libraries name a request by its path and query alone.
_URL_IN_TEXT = re.compile(
    r"""(?:(?<![\w+.-])[\w+.-]+://|(?<![^\s'"<>(=])/)[^\s'"<>?]*(?:\?(?:[^\s'"<>]|'\w)*)?"""
)
_USER = re.compile(r"(?<=://)([^/:@?]*)(:[^/]*)?@")
_PARAMETER_NAME = re.compile(r"[\w.%$:\[\]-]+")
_DIGEST = re.compile(r"~[0-9a-f]{16}")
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
_SIGNATURE = re.compile(r"[?&](sig|[\w-]*signature)=", re.IGNORECASE)
_TOKEN = re.compile(r"[?&][\w.-]*(?:token|jwt)[\w.-]*=([^&]*)", re.IGNORECASE)


def is_url(path: str) -> bool:
    return "://" in path and _URL.match(path) is not None


def for_each_file(
    look: Callable[[Any], Any], items: Iterable[Any], paths: Iterable[str]
) -> list[Any]:
    """Blocks. Many at once if one of the `paths` that they stand for is remote."""
    if not any(map(is_url, paths)):
        return list(map(look, items))
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(look, items))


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


def may_have_secrets(path: str) -> bool:
    """A quick test. If it is false, `redacted` changes nothing."""
    return ("@" in path or "?" in path) and is_url(path)


def without_signature(path: str) -> str:
    """What stays of a URL when it is signed afresh. It is for digests, not for showing or storing.

    Stored digests were made from this form, so it must not change.

    >>> without_signature("https://me:hunter2@host/a.csv?id=7&X-Amz-Signature=f00d")
    'https://me@host/a.csv?id=7'
    """
    return "::".join(map(_unsigned, _LINK.split(path))) if may_have_secrets(path) else path


def redacted(path: str) -> str:
    """The form of a path to show or store: no password, and a digest for each value of its query.

    Any value may be a key, whatever its name. The digests keep distinct URLs distinct. A URL, the
    same one signed afresh, and the result of this or of `without_signature` all give one result.

    >>> redacted("https://me:hunter2@host/a.csv?id=7&X-Amz-Signature=f00d")
    'https://me@host/a.csv?id=~e75017cace788f82'
    """
    return "::".join(map(_redacted, _LINK.split(path))) if may_have_secrets(path) else path


def redacted_text(text: str) -> str:
    """A message, with every URL in it redacted."""

    def replace(match: re.Match[str]) -> str:
        url = match[0].rstrip(",:;.)")
        return "::".join(map(_redacted, _LINK.split(url))) + match[0][len(url) :]

    return _URL_IN_TEXT.sub(replace, text) if "@" in text or "?" in text else text


def token_digest(url: str) -> str:
    """Tells apart URLs that differ only in a token, which may name a page or a file as well as
    give access to it. Empty if there is none, or if it is part of a signature."""
    tokens = [] if _SIGNATURE.search(url) else _TOKEN.findall(url)
    return _digest("&".join(tokens)) if tokens else ""


def secrets_of(url: str) -> list[str]:
    """Every part of a URL that may be a secret."""
    found: list[str] = []
    for link in _LINK.split(url):
        if user := _USER.search(link):
            found += [user[1], (user[2] or ":")[1:]]
        found += (field.split("=", 1)[-1] for field in link.partition("?")[2].split("&"))
    return found


def _unsigned(url: str) -> str:
    if user := _USER.search(url):
        # Over HTTP a name without a password is a token. On Azure it is the container.
        is_token = is_http(url) and user[2] in (None, ":")
        url = url[: user.start()] + ("" if is_token else f"{user[1]}@") + url[user.end() :]
    address, _, query = url.partition("?")
    fields = [field.partition("=") for field in query.split("&")]
    is_azure = any(name == "sig" for name, _, _ in fields)
    kept = [
        name + equals + value
        for name, equals, value in fields
        if not (equals and _SIGNING_PARAMETER.fullmatch(name))
        and not (is_azure and _AZURE_PARAMETER.fullmatch(name))
    ]
    if len(kept) == len(fields):
        return url
    return f"{address}?{'&'.join(kept)}" if kept else address


def _redacted(url: str) -> str:
    address, mark, query = _unsigned(url).partition("?")
    fields = []
    for field in query.split("&"):
        name, _, value = field.partition("=")
        if value.strip("=") and _PARAMETER_NAME.fullmatch(name):
            field = f"{name}={_digest(value)}"
        elif is_http(url) and field[:1] not in ("", "?"):  # Elsewhere "?" is a wildcard.
            field = _digest(field)
        fields.append(field)
    return address + mark + "&".join(fields)


def _digest(value: str) -> str:
    from hashlib import blake2b

    if _DIGEST.fullmatch(value):
        return value
    return "~" + blake2b(value.encode(errors="surrogatepass"), digest_size=8).hexdigest()
