"""reduce_by_time: windows and sessions by the time in each element.

Times are whole microseconds here, so that no rounding puts an element on the wrong side of an edge.
"""

import math
from collections.abc import Callable, Hashable, Mapping
from datetime import UTC, datetime, timedelta
from functools import cached_property
from heapq import heapify, heappop, heappush
from numbers import Real
from operator import itemgetter
from typing import Any, NamedTuple

from aiodata import arguments
from aiodata.contract import LargeState, Operator
from aiodata.engine.tasks.backend import shared_clock
from aiodata.operators.keyed import KeyedState
from aiodata.operators.scan import Folding
from aiodata.plan.calls.functions import Function, is_awaitable, then
from aiodata.plan.node import Pass, Trait, plan_node

_MILLION = 1_000_000
_MICROSECOND = timedelta(microseconds=1)
_EPOCHS = {"naive datetime": datetime(1970, 1, 1), "datetime": datetime(1970, 1, 1, tzinfo=UTC)}
_CLOSED_A_CALL = 512
_LOOKS_PER_IDLE = 4


class Window(NamedTuple):
    """What `reduce_by_time` gives for one key, from `start` up to but not including `end`."""

    key: Any
    """What `key` gave for its elements, or None."""
    start: Any
    """Seconds, or a `datetime` if `time` gives those: in UTC, unless they are naive."""
    end: Any
    """A session ends `gap` after its last element."""
    value: Any
    """The last result of `fn`."""


def seconds(name: str, value: Any, *, allow_zero: bool = False) -> float | None:
    """Whole seconds are an int, so that the edges of such windows are."""
    value = value.total_seconds() if isinstance(value, timedelta) else value
    if (number := arguments.optional_seconds(name, value, allow_zero=allow_zero)) is None:
        return None
    if 0 < number < 1 / _MILLION:
        raise ValueError(f"{name} must be at least a microsecond, got {value!r}")
    return int(number) if number.is_integer() else number


@plan_node
class ReduceByTime(Folding):
    kind = "reduce_by_time"
    declares = Trait.POSITIONAL | Trait.READS_VALUES
    joins_partitions = True
    time_of: Function
    size: float | None
    step: float | None
    gap: float | None
    lateness: float
    idle: float | None
    on_late: Function | None

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.size is None) == (self.gap is None):
            raise ValueError("give exactly one of size, for windows, and gap, for sessions")
        if self.step and self.step > (self.size or 0):
            raise ValueError(f"step needs a size that is at least as long, got {self.size}")

    def arguments(self) -> Mapping[str, Any]:
        return {"size": self.size, "step": self.step, "gap": self.gap, "by": self.key_of and "key"}

    def tuning(self) -> Mapping[str, Any]:
        return {"lateness": self.lateness or None, "idle": self.idle}

    def varies(self) -> str | None:
        return "has idle=, which differs between workers; shard before it" if self.idle else None

    def operator(self, context: Pass) -> Operator[Any, Any]:
        return _FixedWindows(self) if self.gap is None else _Sessions(self)


def _micros(seconds: float | None) -> int:
    return round((seconds or 0) * _MILLION)


class _Windows(Operator[Any, Any]):
    """A window is closed once the watermark has reached its end. A timer then gives it out."""

    def __init__(self, node: ReduceByTime) -> None:
        self.node, self.fn, self.time_of = node, node.fold(), node.time_of.call
        self.key_of = node.key_of.call if node.key_of else lambda _: None
        self.lateness = _micros(node.lateness)
        self.open = KeyedState()
        self.ends: list[tuple[int, int, Hashable]] = []  # a heap of each end, number and key
        self.opened = 0  # windows with one end go out in the order of their numbers
        self.kind: str | None = None  # of the times
        self.watermark: float = -math.inf
        self.newest: dict[Hashable, float] = {}  # time, in each partition
        self._slowest = math.inf  # of those
        self._listed: object = None
        self._heard: dict[Hashable, float] = {}  # by the clock, from each partition
        self._wake_at = math.inf

    # What a kind of window defines.

    def add(self, key: Hashable, at: int, element: Any) -> Any:
        raise NotImplementedError

    async def close(self, end: int, number: int, key: Hashable, outputs: list[Window]) -> bool:
        """Deals with the first entry of `ends`. False if the outputs so far must go first."""
        raise NotImplementedError

    def last_end(self, at: float) -> float:
        """Of the windows that an element at this time is in."""
        raise NotImplementedError

    # Elements.

    def process(self, element: Any) -> Any:
        if self.node.idle:
            self._heard[self.input_partition()] = self._clock()
        return self.add(self.key_of(element), self._read_time(self.time_of(element)), element)

    def _read_time(self, time: Any) -> int:
        if type(time) is int or (isinstance(time, float | Real) and math.isfinite(time)):
            kind, at = "number", time * _MILLION if type(time) is int else _micros(float(time))
        elif isinstance(time, datetime):
            kind = "naive datetime" if time.utcoffset() is None else "datetime"
            at = (time - _EPOCHS[kind]) // _MICROSECOND
        else:
            raise TypeError(f"time must give seconds or a datetime, got {time!r}")
        if kind != self.kind:
            if self.kind is not None:
                raise TypeError(f"time gave a {self.kind} before, and now a {kind}: {time!r}")
            self.kind = kind
        return at

    def shown(self, at: int) -> Any:
        if epoch := _EPOCHS.get(self.kind or ""):
            return epoch + at * _MICROSECOND
        is_whole = type(self.node.size) is type(self.node.step or 1) is int
        return at // _MILLION if is_whole else at / _MILLION

    def late(self, element: Any, at: int) -> Any:
        self.record("late")
        if self.node.on_late is None:
            raise ValueError(
                f"an element of the time {self.shown(at)} is late: the windows up to "
                f"{self.shown(int(self.watermark))} are closed. Raise lateness or idle, or pass "
                "on_late= to set such elements aside"
            )
        return then(self.node.on_late.call(element), lambda _: None)

    def begin(self, end: int, key: Hashable) -> int:
        self.opened += 1
        heappush(self.ends, (end, self.opened, key))
        return self.opened

    # The watermark.

    @cached_property
    def _clock(self) -> Callable[[], float]:
        return shared_clock()

    def saw(self, at: int) -> None:
        partition = self.input_partition()
        if at > (before := self.newest.get(partition, -math.inf)):
            self.newest[partition] = at
            if before <= self._slowest or self.source_partitions() is not self._listed:
                self._advance()
        if self.ends[0][0] <= self.watermark or (self.node.idle and self._wake_at == math.inf):
            self._arm()

    def _advance(self) -> None:
        self._listed = partitions = self.source_partitions()
        newest, idle = self.newest, self.node.idle
        names = [*partitions, None] if None in newest else [*partitions]
        if idle:
            now = self._clock()
            heard = self._heard = {name: self._heard.get(name, now) for name in names}
            names = [p for p in names if partitions.get(p) or now < heard[p] + idle - 1e-9]
        if names:
            self._slowest = min([newest.get(name, -math.inf) for name in names])
            self.watermark = max(self.watermark, self._slowest - self.lateness)
        elif newest:
            self._slowest = math.inf
            self.watermark = max(self.watermark, self.last_end(max(newest.values())))

    def _arm(self) -> None:
        now, wait = self._clock(), math.inf
        if self.ends and self.ends[0][0] <= self.watermark:
            wait = 0
        elif self.ends and (idle := self.node.idle):
            left = (heard + idle - now for heard in self._heard.values())
            wait = min([idle / _LOOKS_PER_IDLE, *(each for each in left if each > 1e-9)])
        self._wake_at = now + wait
        self.set_timer(wait)

    async def on_timer(self) -> list[Window]:
        if self.node.idle:
            # The timer is late when later stages hold this one up, and nothing is read meanwhile.
            now = self._clock()
            lost = max(now - self._wake_at, 0)
            self._heard = {name: min(heard + lost, now) for name, heard in self._heard.items()}
            self._advance()
        try:
            return await self._closed_by(self.watermark)
        finally:
            self._arm()

    async def flush(self) -> list[Window]:
        try:
            return await self._closed_by(math.inf)
        finally:
            self.set_timer(0 if self.ends else None)

    async def _closed_by(self, watermark: float) -> list[Window]:
        outputs: list[Window] = []
        for _ in range(_CLOSED_A_CALL):
            if not self.ends or self.ends[0][0] > watermark:
                break
            if not await self.close(*self.ends[0], outputs):
                break
        return outputs

    # State.

    def get_state(self) -> Any:
        state = {name: getattr(self, name) for name in ("opened", "kind", "watermark")}
        state["newest"] = dict(self.newest)
        return LargeState(lambda allow_pickle: {**state, "open": self.open.stored(allow_pickle)})

    def set_state(self, state: Any) -> None:
        self.opened, self.kind, self.watermark = state["opened"], state["kind"], state["watermark"]
        self.newest = dict(state["newest"])
        self.open.restore(state["open"])
        self.set_timer(0)


class _FixedWindows(_Windows):
    """`open` has the number and the value for each key and end."""

    def __init__(self, node: ReduceByTime) -> None:
        super().__init__(node)
        self.size, self.step = _micros(node.size), _micros(node.step or node.size)

    def last_end(self, at: float) -> float:
        return at - at % self.step + self.size

    def add(self, key: Hashable, at: int, element: Any) -> Any:
        first = at - (at - self.size) % self.step + self.step
        if first > self.watermark:
            return self._fold(key, first, at, element)
        first += (int(self.watermark) - first) // self.step * self.step + self.step
        return then(self.late(element, at), lambda _: self._fold(key, first, at, element))

    def _fold(self, key: Hashable, first: int, at: int, element: Any) -> Any:
        """No window changes until `fn` has taken the element for all of them."""
        entries, results = self.open.entries, []
        for end in range(first, at + self.size + 1, self.step):
            entry = entries.get((key, end))
            value = self.fn(entry[1] if entry else self.node.fresh(), element)
            results.append((end, entry, value))
        if results and is_awaitable(results[0][2]):
            return self._keep_later(key, at, results)
        return self._keep(key, at, results) if results else None

    async def _keep_later(self, key: Hashable, at: int, results: list[Any]) -> None:
        try:
            self._keep(key, at, [(end, entry, await call) for end, entry, call in results])
        finally:
            for *_, call in results:
                getattr(call, "close", bool)()

    def _keep(self, key: Hashable, at: int, results: list[Any]) -> None:
        for end, entry, value in results:
            self.open.put((key, end), (entry[0] if entry else self.begin(end, key), value))
        self.saw(at)

    async def close(self, end: int, number: int, key: Hashable, outputs: list[Window]) -> bool:
        heappop(self.ends)
        value = self.open.remove((key, end))[1]
        outputs.append(Window(key, self.shown(end - self.size), self.shown(end), value))
        return True

    def set_state(self, state: Any) -> None:
        super().set_state(state)
        self.ends = [(end, entry[0], key) for (key, end), entry in self.open.entries.items()]
        heapify(self.ends)


class _Sessions(_Windows):
    """`open` has each key's sessions, as lists of the start, the end, the number and the elements.

    One that was given out stays for another `gap`, without its elements, to tell late ones.
    """

    def __init__(self, node: ReduceByTime) -> None:
        super().__init__(node)
        self.gap = _micros(node.gap)
        self._failed: Any = None  # a checkpoint keeps it until its failure has been reported

    def last_end(self, at: float) -> float:
        return at + self.gap

    def add(self, key: Hashable, at: int, element: Any) -> Any:
        end, sessions = at + self.gap, self.open.entries.get(key, [])
        touched = [each for each in sessions if each[0] < end and at < each[1]]
        is_inside = any(each[0] <= at for each in touched)
        if any(at < each[1] <= self.watermark for each in sessions) or (
            end <= self.watermark and not is_inside
        ):
            return self.late(element, at)
        session: list[Any]
        if not touched:
            sessions.append(session := [at, end, self.begin(end, key), []])
        else:
            session, *others = touched
            for other in others:
                session[:2] = min(session[0], other[0]), max(session[1], other[1])
                session[3] += other[3]
                sessions.remove(other)
            session[:2] = min(session[0], at), max(session[1], end)
        session[3].append([at, element])
        self.open.put(key, sessions)
        self.saw(at)
        return None

    def _due(self, session: list[Any]) -> int:
        return int(session[1] + (self.gap if session[3] is None else 0))

    async def close(self, end: int, number: int, key: Hashable, outputs: list[Window]) -> bool:
        sessions = self.open.entries.get(key, [])
        session = next((each for each in sessions if each[2] == number), None)
        if session is not None and self._due(session) == end:
            if session[3] is None:
                sessions.remove(session)
                session = None
            elif await self._fold(key, session, outputs):
                session[3] = None
            else:
                return False
            self.open.put(key, sessions) if sessions else self.open.remove(key)
        heappop(self.ends)
        if session is not None:
            heappush(self.ends, (self._due(session), number, key))
        return True

    async def _fold(self, key: Hashable, session: list[Any], outputs: list[Window]) -> bool:
        items = sorted((x for x in session[3] if x is not self._failed), key=itemgetter(0))
        session[3], value = items, self.node.fresh()
        if not items:
            return True
        start, end = self.shown(items[0][0]), self.shown(items[-1][0] + self.gap)
        if self.kind == "number":  # the elements' own times, which may be finer
            start = float(self.time_of(items[0][1]))
            end = float(self.time_of(items[-1][1])) + (self.node.gap or 0)
        for item in items:
            try:
                value = self.fn(value, item[1])
                value = await value if is_awaitable(value) else value
            except Exception:
                if outputs:
                    return False
                self._failed = item
                self.open.put(key, self.open.entries[key])
                self.blame(item[1])
                raise
        outputs.append(Window(key, start, end, value))
        return True

    def set_state(self, state: Any) -> None:
        super().set_state(state)
        entries = self.open.entries.items()
        self.ends = [(self._due(each), each[2], key) for key, own in entries for each in own]
        heapify(self.ends)
