"""Each stage's statistics as OpenTelemetry metrics."""

import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, finalize

from aiodata.engine.running.iterator import DatasetIterator, SyncDatasetIterator
from aiodata.engine.stats.report import StageStats, Stats

try:
    from opentelemetry import metrics
except ImportError as error:
    raise ImportError("metrics need opentelemetry-api: pip install opentelemetry-api") from error

__all__ = ["observe"]

_Handle = DatasetIterator[Any] | SyncDatasetIterator[Any]
_Attributes = Mapping[str, str | bool | int | float]

# Each name, after "aiodata.stage.", with its unit and description.
_COUNTERS = {
    "elements": ("{element}", "Elements that a stage has given"),
    "time": ("s", "Time spent working, starved and blocked"),
    "events": ("{event}", "Failures, retries, drops and the like"),
}
_GAUGES = {
    "queue_fill": ("1", "How full a stage's buffer has been, on average"),
    "setting": ("1", "What AUTOTUNE has chosen"),
    "lag": ("{message}", "Messages that wait at a source's broker"),
}


def _figures(stage: StageStats) -> Iterator[tuple[str, float | None, _Attributes]]:
    yield "elements", stage.elements, {}
    yield "queue_fill", stage.queue_fill, {}
    yield "lag", stage.lag, {}
    for state in ("working", "starved", "blocked"):
        yield "time", getattr(stage, state), {"aiodata.state": state}
    for event, count in stage.counts.items():
        yield "events", count, {"aiodata.event": event}
    for setting, value in stage.settings.items():
        yield "setting", 0 if value == "inline" else value, {"aiodata.setting": setting}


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
            for metric in _COUNTERS:
                self.read(stats, metric)
        self._earlier, self._watch, self._final = dict(self._highest), None, []
        if it is not None:
            final, pipeline = self._final, it._pipeline
            self._watch = finalize(it, lambda: final.append(pipeline.stats()))
            self._watch.atexit = False

    def read(self, stats: Stats, metric: str) -> list[metrics.Observation]:
        found = []
        seen: Counter[str] = Counter()
        for stage in stats.stages:
            seen[stage.name] += 1
            name = stage.name if seen[stage.name] == 1 else f"{stage.name} #{seen[stage.name]}"
            for kind, value, own in _figures(stage):
                if kind != metric or value is None:
                    continue
                if metric in _COUNTERS:  # working time dips during a read, as if after a restart
                    series = (metric, name, *own.values())
                    total = self._earlier.get(series, 0) + value
                    value = self._highest[series] = max(total, self._highest.get(series, 0))
                attributes = {**self.attributes, "aiodata.stage": name, **own}
                found.append(metrics.Observation(value, attributes))
        return found


_lock = threading.Lock()  # an exporter reads on a thread of its own
_registering = threading.Lock()  # apart: the SDK holds a lock of its own while it reads
_by_provider: WeakKeyDictionary[object, list[_Pipeline]] = WeakKeyDictionary()


def _pipelines_of(provider: metrics.MeterProvider | None) -> list[_Pipeline]:
    """They share one set of instruments, as a provider ignores a second of one name."""
    # The global provider may be set later, so the module stands for it.
    key = metrics if provider in (None, metrics.get_meter_provider()) else provider
    if key not in _by_provider:
        pipelines = _by_provider[key] = []
        meter = metrics.get_meter("aiodata", meter_provider=provider)
        counter, gauge = meter.create_observable_counter, meter.create_observable_gauge
        for metric, (unit, text) in (_COUNTERS | _GAUGES).items():
            create: Any = counter if metric in _COUNTERS else gauge
            create(f"aiodata.stage.{metric}", [partial(_collect, pipelines, metric)], unit, text)
    return _by_provider[key]


def _collect(pipelines: list[_Pipeline], metric: str, _: object) -> list[metrics.Observation]:
    with _lock:
        live = [(it, own) for own in pipelines if (it := own.iterator) is not None]
        return [each for it, own in live for each in own.read(it.stats(), metric)]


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
        pipelines = _pipelines_of(meter_provider)
    with _lock:
        if all(own.attributes != common for own in pipelines):
            pipelines.append(_Pipeline(common))
        for own in pipelines:
            wanted = own.attributes == common
            if wanted != (own.iterator is it):
                own.follow(it if wanted else None)
