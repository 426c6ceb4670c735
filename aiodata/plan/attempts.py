"""RateLimit and Retry: when a call may start, and when a failed one is tried again.

Within a process nothing here waits or wakes anyone. A claim that cannot be met is told when to try
again, so a loop that is blocked or gone cannot hold up the others.
"""

import bisect
import contextlib
import itertools
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC
from typing import Any

from aiodata import arguments
from aiodata.plan.functions import Function

_OVERDUE_SECONDS = 0.5  # a claim that is this late has a blocked loop, and loses its place
_ROUNDING = 1e-9
_LONGEST_RETRY_AFTER = 300.0

_lock = threading.Lock()  # one for all limits, since a claim is met by several at once
_numbers = itertools.count()

Costs = dict[int, float]  # by the `id` of a limit in the process that it was sent from
_sent: weakref.WeakValueDictionary[int, "RateLimit"] = weakref.WeakValueDictionary()
_ask_at_home: Callable[[Costs], Awaitable[None]] | None = None


@contextlib.contextmanager
def kept_elsewhere(ask: Callable[[Costs], Awaitable[None]]) -> Iterator[None]:
    """For a worker of `distribute`: the limits that it was sent are counted by the sender."""
    global _ask_at_home
    _ask_at_home = ask
    try:
        yield
    finally:
        _ask_at_home = None


def _new_lock() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_lock)


class RateLimit:
    """At most `count` attempts in any span of `per` seconds, for `map(limits=[...])`.

    With `cost`, an attempt counts as `cost(element)`, such as its tokens. One object may serve
    several stages, pipelines and threads of a process, and the workers of `distribute`. Any other
    process, such as another rank, has its own copy.

    >>> from aiodata import Dataset
    >>> requests, letters = RateLimit(500, per=60), RateLimit(90_000, per=60, cost=len)
    >>> list(Dataset.from_iterable(["a", "bc"]).map(str.upper, limits=[requests, letters]))
    ['A', 'BC']
    """

    def __init__(
        self, count: int, per: float = 1.0, *, cost: Callable[..., float] | None = None
    ) -> None:
        self._count = arguments.integer("count", count, 1)
        self._per = arguments.real("per", per)
        self._cost = Function.plain("cost", cost)
        self._spent: deque[tuple[float, float]] = deque()  # (when it expires, amount)
        self._total = 0.0
        self._waiting: list[Claim] = []  # oldest first
        self._home: int | None = None

    @property
    def count(self) -> int:
        return self._count

    @property
    def per(self) -> float:
        return self._per

    @property
    def cost(self) -> Callable[..., float] | None:
        return None if self._cost is None else self._cost.given

    def __repr__(self) -> str:
        cost = "" if self._cost is None else f", cost={self._cost}"
        return f"RateLimit({self._count}, per={self._per:g}{cost})"

    def __reduce__(self) -> tuple[Any, ...]:
        _sent[id(self)] = self
        home = self._home if _ask_at_home else id(self)
        return _unspent, (self._count, self._per, self.cost, home)

    def _cost_of(self, element: Any) -> float:
        if self._cost is None:
            return 1
        cost = arguments.real(f"the cost for {self}", self._cost.call(element), allow_zero=True)
        if cost > self._count:
            raise ValueError(f"an element costs {cost:g}, which is more than {self} ever allows")
        return cost

    def _expire(self, now: float) -> None:
        spent = self._spent
        if spent and spent[-1][0] > now + self._per + _OVERDUE_SECONDS:
            spent.clear()  # it was spent on another clock, such as a test's virtual one
        while spent and spent[0][0] <= now + _ROUNDING:
            self._total -= spent.popleft()[1]
        if not spent:
            self._total = 0.0

    def _room_at(self, claim: "Claim", now: float) -> float:
        """When the claim may fit at the earliest, with room left for those that came before it."""
        self._expire(now)
        needed, most = claim.costs[self], self._count * (1 + _ROUNDING)
        for other in self._waiting:
            if other.number >= claim.number:
                break
            if now < other.due + _OVERDUE_SECONDS:
                needed += other.costs[self]
                if needed > most:
                    return now + self._per  # what those spend must expire first
        moment, excess = now, self._total + needed - most
        for expiry, amount in self._spent:
            if excess <= 0:
                break
            moment, excess = expiry, excess - amount
        return moment

    def _spend(self, amount: float, now: float) -> None:
        if amount:
            self._spent.append((now + self._per, amount))
            self._total += amount


def _unspent(count: int, per: float, cost: Any, home: int | None = None) -> RateLimit:
    limit = RateLimit(count, per, cost=cost)
    limit._home = home if _ask_at_home else None
    return limit


def checked_limits(limits: Any) -> tuple[RateLimit, ...]:
    given = [limits] if isinstance(limits, RateLimit) else () if limits is None else limits
    if not isinstance(given, Sequence) or not all(isinstance(each, RateLimit) for each in given):
        raise TypeError(f"limits must be a list of RateLimit objects, got {limits!r}")
    return tuple(dict.fromkeys(given))


def room_in(limit: RateLimit, clock: Callable[[], float]) -> int:
    """How many elements the limit is sure to allow now, if nobody else uses it."""
    with _lock:
        limit._expire(clock())
        return 0 if limit._cost else int(limit._count - limit._total)


def spend_at_once(limits: Sequence[RateLimit], clock: Callable[[], float]) -> bool:
    """Counts one attempt, if that is against a lone limit with room that nobody waits for."""
    limit = limits[0]
    if len(limits) > 1 or limit._cost or limit._home:
        return False
    with _lock:
        limit._expire(now := clock())
        if has_room := not limit._waiting and limit._total < limit._count:
            limit._spend(1, now)
    return has_room


class Claim:
    """What one attempt needs of its limits. While it waits, later claims leave room for it."""

    def __init__(self, limits: Sequence[RateLimit], elements: Sequence[Any]) -> None:
        self.costs = {limit: sum(map(limit._cost_of, elements)) for limit in limits}
        self.number = next(_numbers)
        self.due = 0.0
        self.is_kept_elsewhere = _ask_at_home is not None
        self._waits_for: RateLimit | None = None

    @classmethod
    def on_behalf(cls, costs: Costs) -> "Claim":
        claim = cls((), ())
        claim.costs = {_sent[home]: cost for home, cost in costs.items()}
        return claim

    async def spend_at_home(self) -> None:
        """Leaves only the limits that this process counts itself."""
        if _ask_at_home and (away := [limit for limit in self.costs if limit._home]):
            await _ask_at_home({limit._home or 0: self.costs.pop(limit) for limit in away})

    def try_to_spend(self, clock: Callable[[], float]) -> float:
        """Spends from all limits and gives 0, or from none and gives the seconds to wait."""
        with _lock:
            self._leave_queue()
            now = self.due = clock()
            for limit in self.costs:
                if (moment := limit._room_at(self, now)) > self.due:
                    self.due, self._waits_for = moment, limit
            if self._waits_for is None:
                for limit, cost in self.costs.items():
                    limit._spend(cost, now)
            else:  # only there, so that it holds up nobody who needs just its other limits
                bisect.insort(self._waits_for._waiting, self, key=lambda claim: claim.number)
            return self.due - now

    def withdraw(self) -> None:
        if self._waits_for is not None:
            with _lock:
                self._leave_queue()

    def _leave_queue(self) -> None:
        if self._waits_for is not None:
            self._waits_for._waiting.remove(self)
            self._waits_for = None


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
