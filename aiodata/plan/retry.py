"""Retry: when a failed call is tried again."""

from dataclasses import dataclass

from aiodata import arguments


@dataclass(frozen=True)
class Retry:
    """Tries a failed call up to `retries` more times, if its exception is one of `on`.

    The first wait is between half of `backoff` and `backoff` seconds. Each later one is twice as
    long, up to `max_backoff`.

    >>> Retry(3, on=ConnectionError, backoff=0.5).retries
    3
    """

    retries: int
    on: type[Exception] | tuple[type[Exception], ...] = Exception
    backoff: float = 0.1
    max_backoff: float = 30.0

    def __post_init__(self) -> None:
        arguments.integer("retries", self.retries, 0)
        arguments.real("backoff", self.backoff, allow_zero=True)
        arguments.real("max_backoff", self.max_backoff, allow_zero=True)
        if isinstance(self.on, list):
            object.__setattr__(self, "on", tuple(self.on))
        arguments.exception_types("on", self.on)
