"""Retry: when a failed call is tried again."""

import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC
from typing import Any

from aiodata import arguments
from aiodata.plan.calls.functions import Function

_LONGEST_RETRY_AFTER = 300.0


@dataclass(frozen=True)
class Retry:
    """Tries a failed call up to `retries` more times, if its exception is one of `on`.

    `when(error)` narrows that down. The first wait is between half of `backoff` and `backoff`
    seconds. Each later one is twice as long, up to `max_backoff`.

    `wait(error)` gives the seconds to wait instead, or None, and all calls of the stage wait that
    long. Without it, they wait for the `Retry-After` of an HTTP error, up to five minutes.

    >>> Retry(3, on=OSError, when=lambda error: error.errno != 2, backoff=0.5).retries
    3
    """

    retries: int
    on: type[Exception] | tuple[type[Exception], ...] = Exception
    backoff: float = 0.1
    max_backoff: float = 30.0
    when: Callable[[Any], object] | None = None
    wait: Callable[[Any], float | None] | None = None

    def __post_init__(self) -> None:
        arguments.integer("retries", self.retries, 0)
        arguments.real("backoff", self.backoff, allow_zero=True)
        arguments.real("max_backoff", self.max_backoff, allow_zero=True)
        if isinstance(self.on, list):
            object.__setattr__(self, "on", tuple(self.on))
        arguments.exception_types("on", self.on)
        Function.plain("when", self.when)
        Function.plain("wait", self.wait)


def applies_to(retry: Retry, error: Exception) -> bool:
    return isinstance(error, retry.on) and (retry.when is None or bool(retry.when(error)))


def delays(retry: Retry, error: Exception, failures: int) -> tuple[float, float]:
    """The seconds until this call's next attempt, and those that were asked of all calls."""
    longest = min(retry.backoff * 2.0 ** min(failures - 1, 64), retry.max_backoff)
    jitter = int.from_bytes(os.urandom(2)) / 2**16  # leaves the user's generator alone
    backoff = longest * (1 + jitter) / 2
    if retry.wait is None:
        asked = _retry_after(response_of(error)[1])
        return max(backoff, asked), asked
    if (seconds := retry.wait(error)) is None:
        return backoff, 0.0
    asked = arguments.real("the result of wait", seconds, allow_zero=True)
    return asked, asked


def response_of(error: BaseException) -> tuple[int | None, Mapping[str, str]]:
    """The HTTP status and headers behind an error, or its cause, of the common libraries."""
    for each in (error, error.__cause__):
        fields = vars(each) if each is not None else {}
        response = fields.get("response")
        if isinstance(response, dict):  # botocore, under s3fs's OSError
            details = response.get("ResponseMetadata", {})
            return details.get("HTTPStatusCode"), details.get("HTTPHeaders", {})
        if hasattr(response, "status_code") and hasattr(response, "headers"):  # httpx, requests
            return response.status_code, response.headers  # type: ignore[union-attr]
        if isinstance(status := fields.get("status", fields.get("code")), int):  # aiohttp, urllib
            return status, fields.get("headers") or fields.get("hdrs") or {}
    return None, {}


def _retry_after(headers: Mapping[str, str]) -> float:
    """The header has seconds or a date. One that has neither counts as absent."""
    pairs = headers.items() if hasattr(headers, "items") else ()
    text = next((str(v).strip() for k, v in pairs if str(k).lower() == "retry-after"), "")
    try:
        seconds = float(text or 0) if not text[:1].isalpha() else _seconds_until(text)
    except (ValueError, OverflowError):
        return 0.0
    return min(seconds, _LONGEST_RETRY_AFTER) if seconds > 0 else 0.0


def _seconds_until(date: str) -> float:
    from email.utils import parsedate_to_datetime

    moment = parsedate_to_datetime(date)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - time.time()
