"""A service's concerns: latency, the cost of acknowledging, memory over time, and idling."""

import asyncio
import time

import numpy as np

import aiodata
from benchmarks.row import Row
from benchmarks.workloads import async_checksum, checksum, double, fold, in_batches, is_kept


async def enrich(message):
    await asyncio.sleep(0)
    return message


latency = Row(
    "latency",
    "`Inbox.put` to consumer at 1,000 messages a second, through parallel map and prefetch",
    size=2_000,
    expected=lambda size: fold(range(size)),
    metric="ms",
)
latency.target("p99", at_most=2)


@latency.entrant("p99")
async def added_latency(trial):
    inbox = aiodata.Inbox(1000)

    async def produce():
        start = time.perf_counter()
        for number in range(trial.size):
            await asyncio.sleep(max(0, start + number / 1000 - time.perf_counter()))
            await inbox.put((number, time.perf_counter()))
        inbox.close()

    numbers, delays = [], []
    ds = inbox.dataset().map(enrich, num_parallel_calls=16).prefetch(16)
    async with ds.open() as messages, asyncio.TaskGroup() as tasks:
        tasks.create_task(produce())
        async for number, sent in messages:
            delays.append(time.perf_counter() - sent)
            numbers.append(number)
    trial.record(ms=float(np.percentile(delays, 99)) * 1000)
    return fold(numbers)


def service_answer(size):
    messages = np.arange(size)
    return checksum(in_batches(double(messages[is_kept(messages)]), 100))


async def run_service(trial, acknowledge, parallel):
    acknowledged = 0

    async def messages():
        for number in range(trial.size):
            yield number

    def ack(finished):
        nonlocal acknowledged
        assert finished[0] == acknowledged
        acknowledged += len(finished)

    ds = aiodata.Dataset.from_generator(messages, ack=ack if acknowledge else None).filter(is_kept)
    if parallel:
        ds = ds.map(enrich, num_parallel_calls=64)
    with trial.timed():
        answer = await async_checksum(ds.map(double).batch(100).prefetch(4))
    assert acknowledged == (trial.size if acknowledge else 0), acknowledged
    return answer


ack = Row(
    "ack",
    "an async generator, a filter, a parallel async map, `batch(100)`",
    size=100_000,
    expected=service_answer,
    noisy=True,
)
ack.entrant("with ack", acknowledge=True, parallel=True)(run_service)
ack.entrant("without", acknowledge=False, parallel=True)(run_service)
ack.target("with ack", "without", at_least=0.7)

memory = Row(
    "ack-memory",
    "peak memory of ack without its parallel map, over one and ten million messages, one round",
    size=1_000_000,
    expected=service_answer,
    metric="peak_mib",
    once=True,
)
memory.entrant("1x input", acknowledge=True, parallel=False)(run_service)
memory.entrant("10x input", size=10_000_000, acknowledge=True, parallel=False)(run_service)
memory.target("10x input", "1x input", at_most=1.1)

idle = Row(
    "idle",
    "2 s of a quiet `Inbox` under `AUTOTUNE` map, `batch(timeout=)` and prefetch",
    size=100,
    expected=lambda size: list(range(size + 1)),
    metric="cpu_percent",
)
idle.target("CPU use", at_most=0.1)


@idle.entrant("CPU use")
async def cpu_while_idle(trial):
    inbox, received = aiodata.Inbox(1000), []
    ds = inbox.dataset().map(enrich, aiodata.AUTOTUNE).batch(32, timeout=0.05)

    async def consume():
        async for batch in ds.prefetch(aiodata.AUTOTUNE):
            received.extend(batch.tolist())

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(consume())
        for number in range(trial.size):
            await inbox.put(number)
        await asyncio.sleep(0.3)
        assert len(received) == trial.size
        cpu, wall = time.process_time(), time.perf_counter()
        await asyncio.sleep(2)
        trial.record(cpu_percent=100 * (time.process_time() - cpu) / (time.perf_counter() - wall))
        await inbox.put(trial.size)
        inbox.close()
    return received
