"""reduce_by_time: windows and sessions by the time in each element.

Times are whole microseconds here, so that no rounding puts an element on the wrong side of an edge.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from datetime import UTC, datetime, timedelta
from functools import cached_property
from heapq import heapify, heappop, heappush
from itertools import repeat
from numbers import Real
from operator import itemgetter
from typing import Any, NamedTuple

from aiodata import arguments
from aiodata.contract import LargeState, Operator
from aiodata.engine.tasks.backend import shared_clock
from aiodata.engine.tasks.threads import close
from aiodata.operators.keyed import KeyedState
from aiodata.operators.scan import Folding
from aiodata.plan.functions import Function, is_awaitable, then
from aiodata.plan.node import Pass, Trait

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
        self.fresh = node.fresh
        self.ends: list[tuple[Any, ...]] = []  # a heap, of entries that begin with a window's end
        self.kind: str | None = None  # of the times
        self.watermark: float = -math.inf
        self.newest: dict[Hashable, float] = {}  # time, in each partition
        self._slowest = math.inf  # of those
        self._listed: object = None
        self._heard: dict[Hashable, float] = {}  # by the clock, from each partition
        self._wake_at, self._is_due = math.inf, False

    # What a kind of window defines.

    def add(self, partition: Hashable, key: Hashable, at: int, element: Any) -> Any:
        raise NotImplementedError

    async def close(self, outputs: list[Window]) -> bool:
        """Deals with the first entry of `ends`. False if the outputs so far must go first."""
        raise NotImplementedError

    def last_end(self, at: float) -> float:
        """Of the windows that an element at this time is in."""
        raise NotImplementedError

    def stored(self, allow_pickle: bool) -> Any:
        raise NotImplementedError

    def restore(self, stored: Any) -> None:
        raise NotImplementedError

    # Elements.

    def process_each(self, inputs: Iterator[tuple[Hashable, Any]]) -> Any:
        for partition, element in inputs:
            at = self.read(self.time_of(element))
            if (result := self.add(partition, self.key_of(element), at, element)) is not None:
                return result
        return None

    def read(self, time: Any) -> int:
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

    def shown(self, at: int, *, exact: bool = False) -> Any:
        if epoch := _EPOCHS.get(self.kind or ""):
            return epoch + at * _MICROSECOND
        is_whole = type(self.node.size) is type(self.node.step or 1) is int
        return at // _MILLION if is_whole and not exact else at / _MILLION

    def late(self, element: Any, at: int) -> Any:
        self.record("late")
        if self.node.on_late is None:
            raise ValueError(
                f"an element of the time {self.shown(at, exact=True)} is late: the windows up to "
                f"{self.shown(int(self.watermark))} are closed. Raise lateness or idle, or pass "
                "on_late= to set such elements aside"
            )
        return then(self.node.on_late.call(element), lambda _: None)

    # The watermark.

    @cached_property
    def _clock(self) -> Callable[[], float]:
        return shared_clock()

    def hear(self, partition: Hashable) -> None:
        if self.node.idle:
            self._heard[partition] = self._clock()

    def saw(self, partition: Hashable, at: int) -> None:
        if at > (before := self.newest.get(partition, -math.inf)):
            self.newest[partition] = at
            if before <= self._slowest or self.source_partitions() is not self._listed:
                self._advance()
        if (self.node.idle and self._wake_at == math.inf) or (
            self.ends[0][0] <= self.watermark and not self._is_due
        ):
            self._arm()

    def _note_partitions(self) -> Mapping[Hashable, bool]:
        """They are kept, since after a resume a source that has ended lists none."""
        if (partitions := self.source_partitions()) is not self._listed:
            self._listed = partitions
            self.newest = {p: -math.inf for p in partitions if p is not None} | self.newest
        return partitions

    def _advance(self) -> None:
        partitions, idle = self._note_partitions(), self.node.idle
        newest, names = self.newest, list(self.newest)
        if idle:
            now, busy = self._clock(), partitions.get(None)
            heard = self._heard = {name: self._heard.get(name, now) for name in names}
            names = [p for p in names if partitions.get(p, busy) or now < heard[p] + idle - 1e-9]
        if names:
            self._slowest = min([newest[name] for name in names])
            self.watermark = max(self.watermark, self._slowest - self.lateness)
        elif self.ends:
            self._slowest = math.inf
            self.watermark = max(self.watermark, self.last_end(max(newest.values())))

    def _arm(self) -> None:
        now, wait = self._clock(), math.inf
        if self.ends and self.ends[0][0] <= self.watermark:
            wait = 0
        elif self.ends and (idle := self.node.idle):
            left = (heard + idle - now for heard in self._heard.values())
            wait = min([idle / _LOOKS_PER_IDLE, *(each for each in left if each > 1e-9)])
        self._wake_at, self._is_due = now + wait, not wait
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
            if not await self.close(outputs) or len(outputs) >= _CLOSED_A_CALL:
                break
        return outputs

    # State.

    def get_state(self) -> Any:
        self._note_partitions()
        state = {"kind": self.kind, "watermark": self.watermark, "newest": dict(self.newest)}
        return LargeState(lambda allow_pickle: {**state, "open": self.stored(allow_pickle)})

    def set_state(self, state: Any) -> None:
        self.kind, self.watermark = state["kind"], state["watermark"]
        self.newest = dict(state["newest"])
        self.restore(state["open"])
        heapify(self.ends)
        self.set_timer(0)


class _Pane:
    """The values of all keys in one window, and the order in which the keys came."""

    def __init__(self, stored: Any = None) -> None:
        self.values, self.pages, self.given = KeyedState(), KeyedState(segment_keys=8), 0
        if stored is not None:
            self.values.restore(stored[0])
            self.pages.restore(stored[1])
            self.given = stored[2]

    def enter(self, key: Hashable) -> None:
        """Before a new key gets its value."""
        number = len(self.values.entries) // _CLOSED_A_CALL
        (page := self.pages.entries.get(number, [])).append(key)
        self.pages.put(number, tuple(page) if len(page) == _CLOSED_A_CALL else page)

    def stored(self, allow_pickle: bool) -> list[Any]:
        return [self.values.stored(allow_pickle), self.pages.stored(allow_pickle), self.given]


class _FixedWindows(_Windows):
    def __init__(self, node: ReduceByTime) -> None:
        super().__init__(node)
        self.size, self.step = _micros(node.size), _micros(node.step or node.size)
        self.panes: dict[int, _Pane] = {}  # by end

    def process_each(self, inputs: Iterator[tuple[Hashable, Any]]) -> Any:
        """An element mostly falls in the same window as the last, and then needs few checks."""
        if self.size != self.step:
            return super().process_each(inputs)
        fn, time_of, key_of, fresh = self.fn, self.time_of, self.key_of, self.fresh
        time_type = value_type = low = high = None
        end = 0
        values: dict[Any, Any] = {}
        changed = newest = values
        try:
            for partition, element in inputs:
                time, key = time_of(element), key_of(element)
                if type(time) is time_type and low <= time < high:
                    value = fn(values[key] if (is_known := key in values) else fresh(), element)
                    if type(value) is not value_type and is_awaitable(value):
                        return self._keep_later(partition, key, self.read(time), [(end, value)])
                    if not is_known:
                        self.panes[end].enter(key)
                    values[key], changed[key] = value, None
                    if partition not in newest or time > newest[partition]:
                        newest[partition] = time
                    continue
                if newest:
                    self._saw_all(newest)
                if (result := self.add(partition, key, at := self.read(time), element)) is not None:
                    return result
                if end != (end := self.last_end(at)) or type(time) is not time_type:
                    if end not in self.panes or end <= self.watermark:
                        time_type = None
                        continue
                    low, high = self.shown(end - self.size), self.shown(end - 1, exact=True)
                    state, newest = self.panes[end].values, {}
                    values, changed = state.entries, state.changed
                    time_type, value_type = type(time), type(values.get(key))
        finally:
            self._saw_all(newest)
        return None

    def _saw_all(self, newest: dict[Hashable, Any]) -> None:
        for partition, time in newest.items():
            self.hear(partition)
            self.saw(partition, self.read(time))
        newest.clear()

    def last_end(self, at: Any) -> Any:
        return at - at % self.step + self.size

    def add(self, partition: Hashable, key: Hashable, at: int, element: Any) -> Any:
        self.hear(partition)
        first = at - (at - self.size) % self.step + self.step
        if first > self.watermark:
            return self._fold(partition, key, first, at, element)
        first += (int(self.watermark) - first) // self.step * self.step + self.step
        told = self.late(element, at)
        return then(told, lambda _: self._fold(partition, key, first, at, element))

    def _fold(self, partition: Hashable, key: Hashable, first: int, at: int, element: Any) -> Any:
        """No window changes until `fn` has taken the element for all of them."""
        results = []
        for end in range(first, at + self.size + 1, self.step):
            values = pane.values.entries if (pane := self.panes.get(end)) else {}
            results.append((end, self.fn(values[key] if key in values else self.fresh(), element)))
        if results and is_awaitable(results[0][1]):
            return self._keep_later(partition, key, at, results)
        return self._keep(partition, key, at, results) if results else None

    async def _keep_later(self, partition: Hashable, key: Hashable, at: int, calls: Any) -> None:
        try:
            self._keep(partition, key, at, [(end, await call) for end, call in calls])
        finally:
            for _, call in calls:
                close(call)

    def _keep(self, partition: Hashable, key: Hashable, at: int, results: list[Any]) -> None:
        for end, value in results:
            if (pane := self.panes.get(end)) is None:
                pane = self.panes[end] = _Pane()
                heappush(self.ends, (end,))
            if key not in pane.values.entries:
                pane.enter(key)
            pane.values.put(key, value)
        self.saw(partition, at)

    async def close(self, outputs: list[Window]) -> bool:
        pane = self.panes[end := self.ends[0][0]]
        start, stop, values = self.shown(end - self.size), self.shown(end), pane.values.entries
        keys = pane.pages.entries[pane.given]
        outputs += map(Window._make, zip(keys, repeat(start), repeat(stop), map(values.get, keys)))
        pane.given += 1
        if pane.given == len(pane.pages.entries):
            del self.panes[heappop(self.ends)[0]]
        return True

    def stored(self, allow_pickle: bool) -> Any:
        return {end: pane.stored(allow_pickle) for end, pane in self.panes.items()}

    def restore(self, stored: Any) -> None:
        self.panes = {end: _Pane(each) for end, each in stored.items()}
        self.ends = [(end,) for end in self.panes]


class _Sessions(_Windows):
    """`open` has each key's sessions, as lists of the start, the end, the number and the elements.

    One that was given out stays for another `gap`, without its elements, to tell late ones.
    """

    def __init__(self, node: ReduceByTime) -> None:
        super().__init__(node)
        self.gap = _micros(node.gap)
        self.open = KeyedState()
        self.opened = 0  # sessions with one end go out in the order of their numbers
        self._failed: Any = None  # a checkpoint keeps it until its failure has been reported

    def last_end(self, at: float) -> float:
        return at + self.gap

    def add(self, partition: Hashable, key: Hashable, at: int, element: Any) -> Any:
        self.hear(partition)
        end, sessions = at + self.gap, self.open.entries.get(key, [])
        touched = [each for each in sessions if each[0] < end and at < each[1]]
        is_inside = any(each[0] <= at for each in touched)
        if any(at < each[1] <= self.watermark for each in sessions) or (
            end <= self.watermark and not is_inside
        ):
            return self.late(element, at)
        session: list[Any]
        if not touched:
            self.opened += 1
            heappush(self.ends, (end, self.opened, key))
            sessions.append(session := [at, end, self.opened, []])
        else:
            session, *others = touched
            for other in others:
                session[:2] = min(session[0], other[0]), max(session[1], other[1])
                session[3] += other[3]
                sessions.remove(other)
            session[:2] = min(session[0], at), max(session[1], end)
        session[3].append([at, element])
        self.open.put(key, sessions)
        self.saw(partition, at)
        return None

    def _due(self, session: list[Any]) -> int:
        return int(session[1] + (self.gap if session[3] is None else 0))

    async def close(self, outputs: list[Window]) -> bool:
        end, number, key = self.ends[0]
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
        session[3], value = items, self.fresh()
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

    def stored(self, allow_pickle: bool) -> Any:
        return [self.opened, self.open.stored(allow_pickle)]

    def restore(self, stored: Any) -> None:
        self.opened = stored[0]
        self.open.restore(stored[1])
        entries = self.open.entries.items()
        self.ends = [(self._due(each), each[2], key) for key, own in entries for each in own]
