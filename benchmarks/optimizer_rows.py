"""Each optimizer rule, on against off with every other rule off, on a pipeline it should help."""

import asyncio
import functools
import hashlib

import numpy as np

import aiodata
from benchmarks.row import Row
from benchmarks.workloads import (
    add_one,
    async_checksum,
    async_fold,
    checksum,
    double,
    fold,
    in_batches,
    is_kept,
    large_array,
    last_item,
    small_array,
    tokenize,
)

HELPS = 1.05


def on_against_off(rule, description, size, expected, *, consume=async_checksum, name=None):
    """Turn a function that builds a dataset of a given size into a row."""

    def make_row(build):
        async def run(trial, enabled):
            rules = aiodata.OptimizationOptions(
                apply_default_optimizations=False, **{rule: enabled}
            )
            options = aiodata.Options(optimization=rules)
            ds = build(trial.size).with_options(options)
            assert (rule in ds.explain()) == enabled, ds.explain()
            await consume(build(8).with_options(options))  # Worker start-up is not the rule's.
            with trial.timed():
                return await consume(ds)

        row = Row(name or rule, description, size, expected)
        row.entrant("on", enabled=True)(run)
        row.entrant("off", enabled=False)(run)
        if name is None:
            row.target("on", "off", at_least=HELPS)
        return row

    return make_row


def batches_of(values, size=128):
    return checksum(in_batches(values, size))


def counted(size):
    return batches_of(np.arange(size))


@on_against_off("noop_elimination", "five stages that do nothing", 1_500_000, counted)
def noop_elimination(size):
    ds = aiodata.Dataset.range(size).take(-1).skip(0).repeat(1).shard(1, 0)
    return ds.map(lambda x: x).batch(128)


async def sum_slowly(ds):
    total = 0
    async for x in ds:
        await asyncio.sleep(0.001)
        total += x
    return total


async def after_a_wait(x):
    await asyncio.sleep(0.001)
    return x


@on_against_off(
    "shuffle_and_repeat_fusion",
    "four shuffled epochs; the source and the consumer each wait 1 ms an element",
    400,
    lambda size: 4 * sum(range(size // 4)),
    consume=sum_slowly,
)
def shuffle_and_repeat_fusion(size):
    epoch = size // 4
    return aiodata.Dataset.range(epoch).map(after_a_wait).shuffle(epoch, seed=0).repeat(4)


@on_against_off(
    "shard_pushdown",
    "a stateless map, then one shard of eight",
    8_000,
    lambda size: checksum(map(tokenize, range(0, size, 8))),
)
def shard_pushdown(size):
    return aiodata.Dataset.range(size).map(aiodata.stateless(tokenize)).shard(8, 0)


@on_against_off("map_fusion", "two maps in processes, with 16 KiB between them", 4_000, counted)
def map_fusion(size):
    ds = aiodata.Dataset.range(size).map(large_array, 2, executor="process")
    return ds.map(last_item, 2, executor="process").batch(128)


FILTERS = (is_kept, lambda x: x % 101 != 0, lambda x: x != 7, lambda x: x >= 5)


def filtered(size):
    values = np.arange(size)
    return batches_of(values[np.all([keep(values) for keep in FILTERS], axis=0)])


@on_against_off("filter_fusion", "four cheap filters", 500_000, filtered)
def filter_fusion(size):
    ds = aiodata.Dataset.range(size)
    for keep in FILTERS:
        ds = ds.filter(keep)
    return ds.batch(128)


def mapped_and_filtered(size):
    values = add_one(np.arange(size))
    values = double(values[is_kept(values)])
    return batches_of(values[is_kept(values)])


@on_against_off(
    "map_and_filter_fusion", "cheap maps and filters in turn", 500_000, mapped_and_filtered
)
def map_and_filter_fusion(size):
    ds = aiodata.Dataset.range(size).map(add_one).filter(is_kept)
    return ds.map(double).filter(is_kept).batch(128)


@functools.cache
def block():
    return bytes(2**20)


def digest(x):
    """hashlib lets go of the GIL."""
    return hashlib.sha256(memoryview(block())[x:]).digest()[0]


def has_even_digest(x):
    return digest(x) % 2 == 0


@on_against_off(
    "map_parallelization",
    "a stateless map that hashes 1 MiB",
    600,
    lambda size: fold(map(digest, range(size))),
    consume=async_fold,
)
def map_parallelization(size):
    return aiodata.Dataset.range(size).map(aiodata.stateless(digest))


@on_against_off(
    "map_parallelization",
    "a stateless map too cheap to gain from threads",
    2_000_000,
    lambda size: batches_of(add_one(np.arange(size))),
    name="map_parallelization-cheap",
)
def cheap_map_parallelization(size):
    return aiodata.Dataset.range(size).map(aiodata.stateless(add_one)).batch(128)


cheap_map_parallelization.target("on", "off", at_most=1.1, metric="seconds")


@on_against_off(
    "filter_parallelization",
    "a stateless filter that hashes 1 MiB",
    600,
    lambda size: fold(filter(has_even_digest, range(size))),
    consume=async_fold,
)
def filter_parallelization(size):
    return aiodata.Dataset.range(size).filter(aiodata.stateless(has_even_digest))


@on_against_off(
    "map_and_batch_fusion",
    "a map in processes that gives 16 int32, then `batch(128)`",
    40_000,
    lambda size: batches_of(np.stack([small_array(x) for x in range(size)])),
)
def map_and_batch_fusion(size):
    return aiodata.Dataset.range(size).map(small_array, 2, executor="process").batch(128)


async def sum_of_frames(ds):
    return sum([int(batch.max(axis=(1, 2, 3)).sum()) async for batch in ds])


@on_against_off(
    "parallel_batch",
    "batches of 18 MiB, which the consumer reads through",
    3_200,
    lambda size: sum(i % 64 for i in range(size)),
    consume=sum_of_frames,
)
def parallel_batch(size):
    frames = [np.full((224, 224, 3), i, np.float32) for i in range(64)]
    return aiodata.Dataset.range(size).map(lambda i: frames[i % 64]).batch(32).prefetch(2)


@on_against_off(
    "seq_interleave_prefetch",
    "an ordered parallel interleave of 100 cheap datasets, four at a time",
    200_000,
    counted,
)
def seq_interleave_prefetch(size):
    def part(number):  # each four together give the next stretch of numbers
        start = number // 4 * (size // 25)
        return aiodata.Dataset.range(start + number % 4, start + size // 25, 4)

    return (
        aiodata.Dataset.range(100).interleave(part, cycle_length=4, num_parallel_calls=4).batch(128)
    )


@on_against_off(
    "inject_prefetch",
    "a map and a consumer that each wait 1 ms an element",
    400,
    lambda size: sum(range(size)),
    consume=sum_slowly,
)
def inject_prefetch(size):
    return aiodata.Dataset.range(size).map(after_a_wait)
