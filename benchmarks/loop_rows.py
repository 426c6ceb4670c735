"""Workloads that test the engine itself: cheap elements, waiting calls, overlap, import time."""

import asyncio
import statistics
import subprocess
import sys
import time

import numpy as np

import aiodata
from benchmarks.row import BEST_PEER, Row
from benchmarks.workloads import (
    add_one,
    async_checksum,
    async_fold,
    checksum,
    double,
    fold,
    in_batches,
    is_kept,
)

FUSIONS = ("map_fusion", "filter_fusion", "map_and_filter_fusion")
CALLS = 256


async def call_service(x):
    await asyncio.sleep(0.005)
    return x


def service_with_a_tail(size):
    waits = np.minimum(np.random.default_rng(0).lognormal(np.log(0.005), 1, size), 0.2).tolist()

    async def call(x):
        await asyncio.sleep(waits[x])
        return x

    return call


def tiny_answer(size):
    values = double(add_one(np.arange(size)))
    return checksum(in_batches(values[is_kept(values)], 128))


tiny = Row(
    "tiny",
    "`range(1e6)`, two cheap maps, a filter, `batch(128)`, `prefetch(8)`",
    size=1_000_000,
    expected=tiny_answer,
)
tiny.target("aiodata, fused", "generator chain", at_least=1.2)
tiny.target("aiodata", "generator chain", at_least=0.8)
tiny.target("aiodata", BEST_PEER, at_least=1)


def tiny_pipeline(size):
    ds = aiodata.Dataset.range(size).map(add_one).map(double).filter(is_kept)
    return ds.batch(128).prefetch(8)


@tiny.entrant("aiodata, fused", optimization=dict.fromkeys(FUSIONS, True))
@tiny.entrant("aiodata")
async def tiny_aiodata(trial, optimization=None, **options):
    optimization = aiodata.OptimizationOptions(**optimization or {})
    options = aiodata.Options(optimization=optimization, **options)
    ds = tiny_pipeline(trial.size).with_options(options)
    with trial.timed():
        return await async_checksum(ds)


@tiny.entrant("generator chain", "baseline")
async def tiny_by_hand(trial):
    async def source():
        for x in range(trial.size):
            yield x

    async def mapped(function, upstream):
        async for x in upstream:
            yield function(x)

    async def filtered(predicate, upstream):
        async for x in upstream:
            if predicate(x):
                yield x

    async def batched(upstream):
        batch = []
        async for x in upstream:
            batch.append(x)
            if len(batch) == 128:
                yield np.array(batch)
                batch = []
        if batch:
            yield np.array(batch)

    with trial.timed():
        kept = filtered(is_kept, mapped(double, mapped(add_one, source())))
        return await async_checksum(batched(kept))


@tiny.entrant("streamable, sync", "peer", needs="streamable", synchronous=True)
@tiny.entrant("streamable", "peer", needs="streamable", size=500_000, synchronous=False)
async def tiny_streamable(trial, synchronous):
    from streamable import stream

    kept = stream(range(trial.size)).map(add_one).map(double).filter(is_kept)
    batches = kept.group(128).map(np.array).buffer(8)
    with trial.timed():
        return checksum(batches) if synchronous else await async_checksum(batches)


@tiny.entrant("Grain", "peer", needs="grain", size=120_000)
def tiny_grain(trial):
    import grain

    kept = grain.MapDataset.range(trial.size).map(add_one).map(double).filter(is_kept)
    in_memory = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    batches = kept.to_iter_dataset(in_memory).batch(128)
    ds = grain.experimental.ThreadPrefetchIterDataset(batches, prefetch_buffer_size=8)
    with trial.timed():
        return checksum(ds)


@tiny.entrant("aiostream", "peer", needs="aiostream", size=100_000)
async def tiny_aiostream(trial):
    from aiostream import pipe, stream

    kept = stream.range(trial.size) | pipe.map(add_one) | pipe.map(double) | pipe.filter(is_kept)
    with trial.timed():
        async with (kept | pipe.chunks(128) | pipe.map(np.array)).stream() as batches:
            return await async_checksum(batches)


@tiny.entrant("tf.data", "peer", needs="tensorflow", size=40_000)
def tiny_tensorflow(trial):
    import tensorflow as tf

    options = tf.data.Options()
    for rule in FUSIONS:
        setattr(options.experimental_optimization, rule, True)
    # Handing such cheap calls to threads would slow it down.
    options.experimental_optimization.map_parallelization = False
    kept = tf.data.Dataset.range(trial.size).map(add_one).map(double).filter(is_kept)
    ds = kept.batch(128).prefetch(8).with_options(options)
    with trial.timed():
        return checksum(ds.as_numpy_iterator())


@tiny.entrant("SPDL", "peer", needs="spdl", size=4_000)
def tiny_spdl(trial):
    from spdl.pipeline import PipelineBuilder

    def on_the_loop(function):  # A plain function would cost a trip to a thread for each call.
        async def call(x):
            return function(x)

        return call

    async def source():
        for x in range(trial.size):
            yield x

    builder = PipelineBuilder().add_source(source())
    for function in (add_one, double, lambda x: x if is_kept(x) else None):
        builder = builder.pipe(on_the_loop(function))
    builder = builder.aggregate(128).pipe(on_the_loop(np.array)).add_sink(8)
    pipeline = builder.build(num_threads=2, use_thread_output_queue=True)
    with trial.timed(), pipeline.auto_stop():
        return checksum(pipeline)


def in_order(size):
    return fold(range(size))


def steady_service(size):
    return call_service


io = Row("io", "40,000 async 5 ms calls, 256 at once, in order", size=40_000, expected=in_order)
io.target("aiodata", BEST_PEER, at_least=1)
io.noisy = True

tail = Row(
    "tail",
    "the same with log-normal waits (median 5 ms, sigma 1, at most 200 ms)",
    size=40_000,
    expected=in_order,
)
tail.target("aiodata", "worker tasks", at_least=0.97)
tail.target("aiodata", BEST_PEER, at_least=5)


@io.entrant("aiodata")
@tail.entrant("aiodata", service=service_with_a_tail)
async def calls_aiodata(trial, service=steady_service, calls=CALLS):
    ds = aiodata.Dataset.range(trial.size).map(service(trial.size), num_parallel_calls=calls)
    with trial.timed():
        return await async_fold(ds)


@io.entrant("worker tasks", "baseline")
@tail.entrant("worker tasks", "baseline", service=service_with_a_tail)
async def calls_by_hand(trial, service=steady_service):
    call, todo, results = service(trial.size), iter(range(trial.size)), [None] * trial.size

    async def work():
        for x in todo:
            results[x] = await call(x)

    with trial.timed():
        await asyncio.gather(*(work() for _ in range(CALLS)))
        return fold(results)


@io.entrant("streamable", "peer", needs="streamable")
@tail.entrant("streamable", "peer", needs="streamable", size=10_000, service=service_with_a_tail)
async def calls_streamable(trial, service=steady_service):
    from streamable import stream

    results = stream(range(trial.size)).map(service(trial.size), concurrency=CALLS)
    with trial.timed():
        return await async_fold(results)


@io.entrant("aiostream", "peer", needs="aiostream", size=10_000)
@tail.entrant("aiostream", "peer", needs="aiostream", size=10_000, service=service_with_a_tail)
async def calls_aiostream(trial, service=steady_service):
    from aiostream import pipe, stream

    results = stream.range(trial.size) | pipe.map(service(trial.size), task_limit=CALLS)
    with trial.timed():
        async with results.stream() as numbers:
            return await async_fold(numbers)


@io.entrant("SPDL", "peer", needs="spdl", size=5_000)
@tail.entrant("SPDL", "peer", needs="spdl", size=6_000, service=service_with_a_tail)
def calls_spdl(trial, service=steady_service):
    from spdl.pipeline import PipelineBuilder

    async def source():
        for x in range(trial.size):
            yield x

    builder = PipelineBuilder().add_source(source())
    builder = builder.pipe(service(trial.size), concurrency=CALLS, output_order="input")
    pipeline = builder.add_sink(CALLS).build(num_threads=2, use_thread_output_queue=True)
    with trial.timed(), pipeline.auto_stop():
        return fold(pipeline)


overlap = Row(
    "overlap",
    "10 ms to make a batch (an async wait), a blocking 10 ms step, `background=True`",
    size=150,
    expected=in_order,
)
overlap.target("aiodata", "the step alone", at_least=0.95)


def blocking_step(batch):
    time.sleep(0.01)
    return batch


@overlap.entrant("aiodata")
async def overlap_aiodata(trial):
    async def make_batch(x):
        await asyncio.sleep(0.01)
        return x

    ds = aiodata.Dataset.range(trial.size).map(make_batch).prefetch(2)
    with trial.timed():
        async with ds.open(background=True) as batches:
            return await async_fold(blocking_step(batch) async for batch in batches)


@overlap.entrant("the step alone", "baseline")
def overlap_step_alone(trial):
    with trial.timed():
        return fold(map(blocking_step, range(trial.size)))


imports = Row(
    "import",
    "importing the library in a new interpreter",
    size=10,
    expected=lambda size: True,
    metric="seconds",
)
imports.noisy = True
imports.target("aiodata", "numpy and anyio", at_most=1.5)


@imports.entrant("tf.data", "peer", needs="tensorflow", code="import tensorflow", repeats=1)
@imports.entrant("Grain", "peer", needs="grain", code="import grain", repeats=1)
@imports.entrant("SPDL", "peer", needs="spdl", code="import spdl.pipeline", repeats=1)
@imports.entrant("numpy and anyio", "baseline", code="import numpy, anyio")
@imports.entrant("aiodata", code="from aiodata import Dataset")
def time_import(trial, code, repeats=5):
    program = f"from time import perf_counter as now; start = now(); {code}; print(now() - start)"
    times = [
        float(subprocess.check_output([sys.executable, "-c", program])) for _ in range(repeats)
    ]
    trial.record(seconds=statistics.median(times))
    return True  # An import that failed has raised.
