import subprocess
import sys
import weakref
from dataclasses import replace

import pytest
from opentelemetry.sdk.metrics import MeterProvider, ObservableCounter
from opentelemetry.sdk.metrics.export import AggregationTemporality, InMemoryMetricReader

from aiodata import AUTOTUNE, Dataset, Retry, Source
from aiodata.integrations.otel import observe


@pytest.fixture
def reader():
    return InMemoryMetricReader()


@pytest.fixture
def provider(reader):
    provider = MeterProvider([reader])
    yield provider
    provider.shutdown()


def points(reader, name, *keys):
    data = reader.get_metrics_data()
    return {
        tuple(point.attributes[key] for key in keys): point.value
        for resource in (data.resource_metrics if data else ())
        for scope in resource.scope_metrics
        for metric in scope.metrics
        for point in metric.data.data_points
        if metric.name == f"aiodata.stage.{name}"
    }


async def test_metrics_are_the_statistics_of_each_stage(reader, provider):
    async def invert(n):
        return 1 / (n % 5)

    it = (
        Dataset.range(20, name="numbers")
        .map(invert, AUTOTUNE, retries=Retry(2, backoff=0), name="invert")
        .ignore_errors(name="skip")
        .batch(8, name="eights")
        .open()
    )
    observe(it, meter_provider=provider)
    assert set(points(reader, "elements", "aiodata.stage").values()) == {0}
    assert len([batch async for batch in it]) == 2

    elements = points(reader, "elements", "aiodata.stage")
    assert [elements[name,] for name in ("numbers", "invert", "eights")] == [20, 16, 2]
    assert points(reader, "events", "aiodata.stage", "aiodata.event") == {
        ("invert", "retried"): 8,
        ("invert", "failed"): 4,
        ("skip", "ignored"): 4,
    }
    [stats] = [stage for stage in it.stats().stages if stage.name == "invert"]
    assert points(reader, "time", "aiodata.stage", "aiodata.state")["invert", "working"] == (
        stats.working
    )
    settings = points(reader, "setting", "aiodata.stage", "aiodata.setting")
    assert settings["invert", "num_parallel_calls"] == stats.settings["num_parallel_calls"]


def test_pipelines_and_stages_of_one_name_stay_apart(reader, provider):
    ds = Dataset.range(8).filter(lambda n: n % 2, name="keep").filter(lambda n: n > 4, name="keep")
    replaced, first, second = ds.open_sync(), ds.open_sync(), ds.open_sync()
    observe(replaced, "a", attributes={"zone": "x"}, meter_provider=provider)
    observe(first, "a", attributes={"zone": "x"}, meter_provider=provider)
    observe(second, "b", attributes={"zone": "y"}, meter_provider=provider)
    list(first)
    found = points(reader, "elements", "aiodata.pipeline", "zone", "aiodata.stage")
    stages = ("range", "keep", "keep #2")
    assert [found["a", "x", stage] for stage in stages] == [8, 4, 2]
    assert [found["b", "y", stage] for stage in stages] == [0, 0, 0]


def test_only_a_stage_with_a_buffer_reports_its_fill(reader, provider, monkeypatch):
    it = Dataset.range(3).prefetch(2).open_sync()
    observe(it, meter_provider=provider)
    stats = it.stats()
    stages = (stats.stages[0], replace(stats.stages[1], queue_fill=0.25))
    monkeypatch.setattr(it, "stats", lambda: replace(stats, stages=stages))
    assert points(reader, "queue_fill", "aiodata.stage") == {("prefetch",): 0.25}


def test_a_counter_never_falls(reader, provider, monkeypatch):
    it = Dataset.range(3).open_sync()
    observe(it, meter_provider=provider)
    stats, found = it.stats(), []
    for working in (2.0, 1.5, 3.0):
        stages = (replace(stats.stages[0], working=working),)
        monkeypatch.setattr(it, "stats", lambda: replace(stats, stages=stages))
        found.append(points(reader, "time", "aiodata.state")["working",])
    assert found == [2.0, 2.0, 3.0]


async def test_observing_does_not_keep_a_pipeline_running(reader, provider, no_leaks):
    it = Dataset.counter().map(abs, AUTOTUNE).prefetch(2).open()
    observe(it, meter_provider=provider)
    await anext(it)
    assert points(reader, "elements", "aiodata.stage")
    handle = weakref.ref(it)
    del it
    assert handle() is None
    assert points(reader, "elements", "aiodata.stage") == {}


GLOBAL_PROVIDER = """
from opentelemetry import metrics
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from aiodata import Dataset
from aiodata.integrations.otel import observe

observe(early := Dataset.range(3).open_sync(), "early")
metrics.set_meter_provider(MeterProvider([reader := InMemoryMetricReader()]))
observe(late := Dataset.range(3).open_sync(), "late")
print(reader.get_metrics_data().to_json())
"""


def test_the_global_provider_may_be_set_later():
    output = subprocess.check_output([sys.executable, "-c", GLOBAL_PROVIDER], text=True)
    assert '"aiodata.pipeline": "early"' in output
    assert '"aiodata.pipeline": "late"' in output


def test_a_dataset_that_is_not_open_is_refused():
    with pytest.raises(TypeError, match=r"what Dataset\.open"):
        observe(Dataset.range(3))


@pytest.mark.parametrize("kept", [False, True], ids=["dropped", "kept"])
def test_the_deltas_of_each_epochs_iterator_add_up(kept):
    reader = InMemoryMetricReader({ObservableCounter: AggregationTemporality.DELTA})
    provider, deltas, earlier = MeterProvider([reader]), [], []
    for _ in range(3):
        with Dataset.range(1000).open_sync() as it:
            observe(it, meter_provider=provider)
            next(it)
            observe(it, meter_provider=provider)
            deltas += points(reader, "elements").values()
            list(it)
            deltas += points(reader, "elements").values()
        with Dataset.range(7).open_sync() as it:  # It ends between two collections.
            observe(it, meter_provider=provider)
            list(it)
        earlier += [it] * kept
        del it
    with Dataset.range(0).open_sync() as it:
        observe(it, meter_provider=provider)
        deltas += points(reader, "elements").values()
    provider.shutdown()
    assert min(deltas) >= 0
    assert sum(deltas) == 3 * 1007


async def test_a_source_that_knows_its_lag_has_a_gauge(reader, provider):
    class Behind(Source):
        lag = 42

    async with Dataset.from_source(Behind, name="behind").map(str).prefetch(0).open() as it:
        observe(it, meter_provider=provider)
        assert points(reader, "lag", "aiodata.stage") == {("behind",): 42}
