"""Each stage's statistics as OpenTelemetry metrics."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, finalize

from aiodata.engine.running.iterator import DatasetIterator, SyncDatasetIterator
from aiodata.engine.stats.records import StageStats
from aiodata.engine.stats.statistics import Stats

try:
    from opentelemetry import metrics
except ImportError as error:
    raise ImportError("metrics need opentelemetry-api: pip install opentelemetry-api") from error

__all__ = ["observe"]

_Handle = DatasetIterator[Any] | SyncDatasetIterator[Any]
_Attributes = Mapping[str, str | bool | int | float]
_Figures = Callable[[StageStats], Iterable[tuple[float, _Attributes]]]


def _elements(stage: StageStats) -> Iterator[tuple[float, _Attributes]]:
    yield stage.elements, {}


def _time(stage: StageStats) -> Iterator[tuple[float, _Attributes]]:
    for state in ("working", "starved", "blocked"):
        yield getattr(stage, state), {"aiodata.state": state}


def _events(stage: StageStats) -> Iterator[tuple[float, _Attributes]]:
    for event, count in stage.counts.items():
        yield count, {"aiodata.event": event}


def _fill(stage: StageStats) -> Iterator[tuple[float, _Attributes]]:
    if stage.queue_fill is not None:
        yield stage.queue_fill, {}


def _settings(stage: StageStats) -> Iterator[tuple[float, _Attributes]]:
    for setting, value in stage.settings.items():
        yield (0 if value == "inline" else value), {"aiodata.setting": setting}


def _lag(stage: StageStats) -> Iterator[tuple[float, _Attributes]]:
    if stage.lag is not None:
        yield stage.lag, {}


_COUNTERS = (
    ("aiodata.stage.elements", _elements, "{element}", "Elements that a stage has given"),
    ("aiodata.stage.time", _time, "s", "Time spent working, starved and blocked"),
    ("aiodata.stage.events", _events, "{event}", "Failures, retries, drops and the like"),
)
_GAUGES = (
    ("aiodata.stage.queue_fill", _fill, "1", "How full a stage's buffer has been, on average"),
    ("aiodata.stage.setting", _settings, "1", "What AUTOTUNE has chosen"),
    ("aiodata.stage.lag", _lag, "{message}", "Messages that wait at a source's broker"),
)


class _Pipeline:
    """The series of one name and attributes. Counters go on from one iterator to the next."""

    def __init__(self, attributes: _Attributes) -> None:
        self.attributes = attributes
        self._earlier: dict[tuple[object, ...], float] = {}  # the totals of earlier iterators
        self._highest: dict[tuple[object, ...], float] = {}
        self._watch: finalize[[], _Handle] | None = None
        self._final: list[Stats] = []

    @property
    def iterator(self) -> _Handle | None:
        alive = self._watch and self._watch.peek()
        return alive[0] if alive else None

    def follow(self, it: _Handle | None) -> None:
        if self._watch is not None:
            self._watch()  # takes the final figures, unless dropping the iterator has done so
        for stats in self._final:
            for _, figures, _, _ in _COUNTERS:
                self.read(stats, figures, rising=True)
        self._earlier, self._watch, self._final = dict(self._highest), None, []
        if it is not None:
            final, pipeline = self._final, it._pipeline
            self._watch = finalize(it, lambda: final.append(pipeline.stats()))
            self._watch.atexit = False

    def read(self, stats: Stats, figures: _Figures, rising: bool) -> list[metrics.Observation]:
        found = []
        seen: Counter[str] = Counter()
        for stage in stats.stages:
            seen[stage.name] += 1
            name = stage.name if seen[stage.name] == 1 else f"{stage.name} #{seen[stage.name]}"
            for value, own in figures(stage):
                if rising:  # working time dips while a read is under way, which reads as a restart
                    series = (figures, name, *own.values())
                    total = self._earlier.get(series, 0) + value
                    value = self._highest[series] = max(total, self._highest.get(series, 0))
                attributes = {**self.attributes, "aiodata.stage": name, **own}
                found.append(metrics.Observation(value, attributes))
        return found


class _Instruments:
    """One set for all pipelines of a provider: it ignores a second instrument of one name."""

    def __init__(self, provider: metrics.MeterProvider | None) -> None:
        self.pipelines: list[_Pipeline] = []
        meter = metrics.get_meter("aiodata", meter_provider=provider)
        for name, figures, unit, text in _COUNTERS:
            meter.create_observable_counter(name, [partial(self._read, figures, True)], unit, text)
        for name, figures, unit, text in _GAUGES:
            meter.create_observable_gauge(name, [partial(self._read, figures, False)], unit, text)

    def _read(self, figures: _Figures, rising: bool, _: object) -> list[metrics.Observation]:
        with _lock:
            live = [(it, own) for own in self.pipelines if (it := own.iterator) is not None]
            return [each for it, own in live for each in own.read(it.stats(), figures, rising)]


_lock = threading.Lock()  # an exporter reads on a thread of its own
_registering = threading.Lock()  # apart: the SDK holds a lock of its own while it reads
_by_provider: WeakKeyDictionary[metrics.MeterProvider, _Instruments] = WeakKeyDictionary()
_global: _Instruments | None = None  # the global provider may be set later, so it is no key


def _instruments(provider: metrics.MeterProvider | None) -> _Instruments:
    global _global
    if provider is None or provider is metrics.get_meter_provider():
        _global = _global or _Instruments(None)
        return _global
    if provider not in _by_provider:
        _by_provider[provider] = _Instruments(provider)
    return _by_provider[provider]


def observe(
    it: _Handle,
    name: str = "pipeline",
    *,
    attributes: _Attributes | None = None,
    meter_provider: metrics.MeterProvider | None = None,
) -> None:
    """Reports the stages of an open dataset whenever metrics are collected.

    It does not keep `it` alive, and the reports end when `it` is dropped. A later iterator with
    the same `name` and `attributes` takes the place of an earlier one, and counts on from it.

    >>> from aiodata import Dataset
    >>> with Dataset.range(3).open_sync() as it:
    ...     observe(it, "numbers")
    ...     list(it)
    [0, 1, 2]
    """
    if not isinstance(it, DatasetIterator | SyncDatasetIterator):
        raise TypeError(f"it must be what Dataset.open or open_sync returns, got {it!r}")
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, got {name!r}")
    common = {**(attributes or {}), "aiodata.pipeline": name}
    with _registering:
        pipelines = _instruments(meter_provider).pipelines
    with _lock:
        if all(own.attributes != common for own in pipelines):
            pipelines.append(_Pipeline(common))
        for own in pipelines:
            wanted = own.attributes == common
            if wanted != (own.iterator is it):
                own.follow(it if wanted else None)
