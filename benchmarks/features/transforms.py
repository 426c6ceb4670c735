"""Transforms, and the ways to join datasets."""

import asyncio
import pickle
import random
import zlib
from collections import defaultdict, deque
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from itertools import accumulate, chain, cycle, islice, takewhile

import numpy as np

import aiodata
from aiodata import Dataset
from benchmarks.features.inputs import write_parquet
from benchmarks.features.row import anything, as_plain, row
from benchmarks.features.sources import (
    parquet_arrays,
    parquet_columns,
    parquet_rows,
    shuffled,
    shuffled_arrays,
    slices,
    streamed,
    unpickled,
)

POSITIONS = aiodata.Options(checkpoint="positions")
NO_LIMIT = 10**9


def unordered(elements):
    return sorted(map(repr, as_plain(elements)))


def one(_):
    return 1


async def echo(element):
    return element


def batched(items, size):
    items = iter(items)
    return iter(lambda: list(islice(items, size)), [])


def stacked(items):
    if isinstance(items[0], dict):
        return {key: np.array([item[key] for item in items]) for key in items[0]}
    return np.array(items)


# Functions of each element.


async def awaited(d):
    for item in d.items:
        yield await echo(item)


async def in_tasks(d):
    for part in batched(d.items, 8):
        for result in await asyncio.gather(*map(echo, part)):
            yield result


def in_pool(d, kind=ThreadPoolExecutor, **settings):
    with kind(2) as pool:
        yield from pool.map(one, d.items, **settings)


def noisy(element, rng):
    return element, rng.random()


def busy_users():
    import pyarrow.compute as pc

    return pc.field("user") > 99


def filtered_table(d, columns=None):
    import pyarrow.parquet as pq

    return pq.read_table(d.rows_parquet, columns=columns, filters=busy_users())


def filtered_batches(d):
    for batch in filtered_table(d, ["id", "user"]).combine_chunks().to_batches(d.batch):
        yield {name: batch[name].to_numpy() for name in batch.schema.names}


def skipping_errors(d):
    for item in d.items:
        try:
            yield 1 / d.key(item)
        except ZeroDivisionError:
            pass


row("map", lambda d: d.ds.map(d.key), lambda d: map(d.key, d.items))
row("map, async", lambda d: d.ds.map(echo), awaited)
row("map, 8 tasks", lambda d: d.ds.map(echo, 8), in_tasks, size=10_000)
row("map(key=), 8 tasks", lambda d: d.ds.map(echo, 8, key=d.key), in_tasks, size=10_000)
row("map, 2 threads", lambda d: d.ds.map(one, 2), in_pool, size=5000)
row("map(retries=), 2 threads", lambda d: d.ds.map(one, 2, retries=2), in_pool, size=5000)
row("map(retries=), async", lambda d: d.ds.map(echo, retries=2), awaited)
row("map(limits=)", lambda d: d.ds.map(echo, limits=[aiodata.RateLimit(NO_LIMIT)]), awaited)
row(
    "map, 2 processes",
    lambda d: d.ds.map(one, 2, executor="process"),
    lambda d: in_pool(d, ProcessPoolExecutor, chunksize=d.batch),
    waits=True,
)
row(
    "distribute",
    lambda d: d.ds.map(one).distribute(2),
    lambda d: in_pool(d, ProcessPoolExecutor, chunksize=d.batch),
    waits=True,
)
row(
    "random_map",
    lambda d: d.ds.random_map(noisy, 0),
    lambda d: map(noisy, d.items, cycle([np.random.default_rng(0)])),
    same=len,
    size=10_000,
)
row("filter", lambda d: d.ds.filter(d.key), lambda d: filter(d.key, d.items))
row(
    "filter(expression), dicts",
    lambda d: d.from_rows().filter(busy_users()),
    lambda d: (each for each in d.rows if each["user"] > 99),
    needs="pyarrow",
)
row(
    "filter(expression), Parquet to batch",
    lambda d: (
        aiodata.read_parquet(d.rows_parquet, ["id", "user"]).filter(busy_users()).batch(d.batch)
    ),
    filtered_batches,
    needs="pyarrow",
)
row(
    "filter(expression), Parquet to write_parquet",
    lambda d: aiodata.write_parquet(
        aiodata.read_parquet(d.rows_parquet).filter(busy_users()), d.new_path()
    ),
    lambda d: write_parquet(filtered_table(d), d.new_path()),
    same=lambda paths: list(parquet_rows(*paths)),
    needs="pyarrow",
)
row("apply", lambda d: d.ds.apply(lambda ds: ds.map(d.key)), lambda d: map(d.key, d.items))
row(
    "ignore_errors",
    lambda d: d.ds.map(lambda item: 1 / d.key(item)).ignore_errors(ZeroDivisionError),
    skipping_errors,
)
row("rate_limit", lambda d: d.ds.rate_limit(NO_LIMIT), streamed)
row(
    "scan",
    lambda d: d.ds.scan(0, lambda total, item: (total := total + d.key(item), total)),
    lambda d: accumulate(map(d.key, d.items)),
)


def running_counts(d):
    counts = defaultdict(int)
    for key in map(d.key, d.items):
        counts[key] += 1
        yield counts[key]


def counted_windows(d):
    counts = defaultdict(int)
    for item in d.items:
        counts[d.number(item) // d.buffer, d.key(item)] += 1
    return list(counts.values())


row("scan(key=)", lambda d: d.ds.scan(0, lambda n, _: (n + 1, n + 1), key=d.key), running_counts)
row(
    "reduce_by_time",
    lambda d: d.ds.reduce_by_time(
        0, lambda n, _: n + 1, time=d.number, size=d.buffer, key=d.key
    ).map(lambda window: window.value),
    counted_windows,
    same=sorted,
)
row(
    "map_batches",
    lambda d: d.ds.map_batches(list, d.batch),
    lambda d: chain.from_iterable(map(list, batched(d.items, d.batch))),
)


class Passing(aiodata.Operator):
    def process(self, element):
        yield element


async def passing(upstream):
    async for element in upstream:
        yield element


row("through", lambda d: d.ds.through(Passing), lambda d: (item for item in d.items))
row("transform", lambda d: d.ds.transform(passing), lambda d: passing(streamed(d)))

# Inner datasets.


def spans(d):
    return Dataset.range(len(d.spans))


def sliding(items, size):
    window = deque(maxlen=size)
    for item in items:
        window.append(item)
        if len(window) == size:
            yield list(window)


def grouped(items, key, size):
    groups = defaultdict(list)
    for item in items:
        (group := groups[name := key(item)]).append(item)
        if len(group) == size:
            yield groups.pop(name)
    yield from groups.values()


def in_turn(*parts):
    turns = deque(map(iter, parts))
    while turns:
        for item in turns[0]:
            yield item
            turns.rotate(-1)
            break
        else:
            turns.popleft()


row(
    "flat_map, lists",
    lambda d: spans(d).flat_map(d.spans.__getitem__),
    lambda d: chain.from_iterable(d.spans),
)
row(
    "flat_map, generators",
    lambda d: spans(d).flat_map(lambda n: (item for item in d.spans[n])),
    lambda d: (item for span in d.spans for item in span),
)
row(
    "flat_map, small datasets",
    lambda d: spans(d).flat_map(lambda n: Dataset.from_sequence(d.spans[n])),
    lambda d: chain.from_iterable(d.spans),
    size=10_000,
)
row(
    "flat_map, small mapped datasets",
    lambda d: spans(d).flat_map(lambda n: Dataset.from_sequence(d.spans[n]).map(d.key)),
    lambda d: map(d.key, chain.from_iterable(d.spans)),
    size=10_000,
)
row(
    "interleave",
    lambda d: Dataset.range(d.sources).interleave(lambda n: Dataset.from_sequence(d.parts[n])),
    lambda d: in_turn(*d.parts),
)
row(
    "interleave, in parallel",
    lambda d: Dataset.range(d.sources).interleave(
        lambda n: Dataset.from_sequence(d.parts[n]), num_parallel_calls=2
    ),
    lambda d: in_turn(*d.parts),
)
row(
    "window, flat_map",
    lambda d: Dataset.range(d.size).window(d.span, 1, 1, True).flat_map(lambda w: w.batch(d.span)),
    lambda d: map(np.array, sliding(range(d.size), d.span)),
    size=2000,
)
row(
    "group_by_window",
    lambda d: d.ds.group_by_window(d.key, lambda _, window: window.batch(d.span), d.span),
    lambda d: map(stacked, grouped(d.items, d.key, d.span)),
    same=unordered,
    size=10_000,
)

# Batches.


def documents(d):
    return Dataset.from_sequence(d.documents)


def padded(rows):
    batch = np.zeros((len(rows), max(map(len, rows))), np.int64)
    for line, tokens in zip(batch, rows, strict=True):
        line[: len(tokens)] = tokens
    return batch


def within(budget, documents):
    rows, longest = [], 0
    for tokens in documents:
        if (longest := max(longest, len(tokens))) * (len(rows) + 1) > budget:
            yield padded(rows)
            rows, longest = [], len(tokens)
        rows.append(tokens)
    yield padded(rows)


def sorted_within(budget, d):
    for window in batched(d.documents, d.buffer):
        yield from shuffled(list(within(budget, sorted(window, key=len, reverse=True))))


def packed(d):
    tokens, segments, positions = [], [], []
    for number, document in enumerate(d.documents):
        tokens += document
        segments += [number] * len(document)
        positions += range(len(document))
        while len(tokens) >= 1024:
            yield np.array([tokens[:1024], segments[:1024], positions[:1024]])
            del tokens[:1024], segments[:1024], positions[:1024]
    yield np.array([tokens, segments, positions])


def rebatched(d, size):
    for batch in d.batches:
        for at in range(0, len(batch["id"]), size):
            yield {name: column[at : at + size].copy() for name, column in batch.items()}


row("batch", lambda d: d.ds.batch(d.batch), lambda d: map(stacked, batched(d.items, d.batch)))
row(
    "batch(key=)",
    lambda d: d.ds.batch(d.batch, key=d.key, collate=list),
    lambda d: grouped(d.items, d.key, d.batch),
    same=unordered,
)
row(
    "batch(cost=)",
    lambda d: d.ds.batch(d.batch, cost=one, collate=list),
    lambda d: batched(filter(one, d.items), d.batch),
)
row(
    "batch(timeout=)",
    lambda d: d.ds.batch(d.batch, timeout=60, collate=list),
    lambda d: batched(d.items, d.batch),
)
row(
    "padded_batch",
    lambda d: documents(d).padded_batch(d.batch),
    lambda d: map(padded, batched(d.documents, d.batch)),
    size=10_000,
)
row(
    "padded_batch(cost=)",
    lambda d: documents(d).padded_batch(4096, cost=len),
    lambda d: within(4096, d.documents),
    size=10_000,
)
row(
    "padded_batch(sort_window=)",
    lambda d: documents(d).padded_batch(4096, cost=len, sort_window=d.buffer, seed=0),
    lambda d: sorted_within(4096, d),
    same=unordered,
    size=10_000,
)
row(
    "bucket_by_sequence_length",
    lambda d: documents(d).bucket_by_sequence_length(len, [50], [d.batch] * 2),
    lambda d: map(padded, grouped(d.documents, lambda tokens: len(tokens) < 50, d.batch)),
    same=unordered,
    size=10_000,
)
row("pack", lambda d: documents(d).pack(1024), packed, same=len, size=10_000)
row("pack, best_fit", lambda d: documents(d).pack(1024, "best_fit"), packed, anything, size=10_000)
row(
    "unbatch",
    lambda d: Dataset.from_sequence(d.batches).unbatch(),
    lambda d: chain.from_iterable(map(slices, d.batches)),
)
row("rebatch", lambda d: Dataset.from_sequence(d.batches).rebatch(16), lambda d: rebatched(d, 16))

# Order and selection.


def buffer_shuffled(items, size):
    buffer = list(islice(items := iter(items), size))
    for item in items:
        place = int(random.random() * size)
        yield buffer[place]
        buffer[place] = item
    yield from shuffled(buffer)


def first_of_each(d):
    seen = set()
    for item in d.items:
        if (number := d.number(item)) not in seen:
            seen.add(number)
            yield item


row(
    "shuffle",
    lambda d: d.ds.shuffle(d.buffer, 0),
    lambda d: buffer_shuffled(d.items, d.buffer),
    same=unordered,
)
row(
    "shuffle, Parquet to batch",
    lambda d: parquet_columns(d).shuffle(d.buffer, 0).batch(d.batch),
    shuffled_arrays,
    same=len,
)
row("global_shuffle", lambda d: d.ds.global_shuffle(0), lambda d: shuffled(d.items), unordered)
row("repeat", lambda d: d.ds.repeat(2).take(d.size + 1), lambda d: chain(d.items, d.items[:1]))
row("take", lambda d: d.ds.take(d.size - 1), lambda d: islice(d.items, d.size - 1))
row("skip", lambda d: d.ds.skip(1), lambda d: islice(d.items, 1, None))
row("take_while", lambda d: d.ds.take_while(one), lambda d: takewhile(one, d.items))
row("enumerate", lambda d: d.ds.enumerate(), lambda d: enumerate(d.items))
row("assert_cardinality", lambda d: d.ds.assert_cardinality(d.size), lambda d: iter(d.items))
row("unique", lambda d: d.ds.unique(d.number), first_of_each)
row("unique(limit=)", lambda d: d.ds.unique(d.number, limit=d.buffer), first_of_each)
row(
    "rejection_resample",
    lambda d: d.ds.rejection_resample(lambda item: d.key(item) % 2, [0.6, 0.4], seed=0),
    lambda d: ((k, x) for x in d.items if random.random() < (1, 0.67)[k := d.key(x) % 2]),
    same=anything,
)
row(
    "split",
    lambda d: d.ds.split([0.9, 0.1])[0],
    lambda d: (item for item in d.items if random.random() < 0.9),
    same=anything,
)
row(
    "split(key=)",
    lambda d: d.ds.split([0.9, 0.1], key=d.number)[0],
    lambda d: (item for item in d.items if zlib.crc32(b"%d" % d.number(item)) % 10),
    same=anything,
)
row(
    "split, Parquet to batch",
    lambda d: parquet_columns(d).split([0.9, 0.1])[0].batch(d.batch),
    parquet_arrays,
    same=anything,
)
row("shard", lambda d: d.ds.shard(2, 0), lambda d: islice(d.items, 0, None, 2))
row("auto_shard", lambda d: d.ds.auto_shard(2, 0), lambda d: islice(d.items, 0, None, 2))
row(
    "auto_shard(virtual_shards=)",
    lambda d: d.ds.auto_shard(1, 0, virtual_shards=d.shards),
    lambda d: in_turn(*(d.items[first :: d.shards] for first in range(d.shards))),
    size=10_000,
)
row(
    "auto_shard(virtual_shards=), Parquet to batch",
    lambda d: parquet_columns(d).auto_shard(1, 0, virtual_shards=4).batch(d.batch),
    parquet_arrays,
    same=len,
)

# Several datasets.


def parts(d):
    return list(map(Dataset.from_sequence, d.parts))


def mixed(datasets, **settings):
    named = {f"source {number}": ds for number, ds in enumerate(datasets)}
    return Dataset.mix(named, dict.fromkeys(named, 1), **settings)


def chosen(d):
    return Dataset.choose_from_datasets(parts(d), Dataset.range(d.size).map(d.sources.__rmod__))


def parquet_parts(d):
    return [parquet_columns(d).shard(d.sources, index) for index in range(d.sources)]


row("zip", lambda d: Dataset.zip(d.ds, d.ds), lambda d: zip(d.items, d.items, strict=True))
row("concatenate", lambda d: d.ds.take(1).concatenate(d.ds.skip(1)), lambda d: chain(d.items))
row("choose_from_datasets", chosen, lambda d: in_turn(*d.parts))
row(
    "sample_from_datasets",
    lambda d: Dataset.sample_from_datasets(parts(d), seed=0),
    lambda d: in_turn(*d.parts),
    same=unordered,
)
row("merge", lambda d: Dataset.merge(*parts(d)), lambda d: in_turn(*d.parts), unordered)
row("mix", lambda d: mixed(parts(d)), lambda d: in_turn(*d.parts), unordered)
row("mix(cost=)", lambda d: mixed(parts(d), cost=one), lambda d: in_turn(*d.parts), unordered)
row(
    "mix of 200",
    lambda d: mixed(Dataset.from_sequence(d.items[first::200]) for first in range(200)),
    lambda d: in_turn(*(d.items[first::200] for first in range(200))),
    same=unordered,
)
row("mix, Parquet to batch", lambda d: mixed(parquet_parts(d)).batch(d.batch), parquet_arrays, len)

# How it runs.


def with_bar(d):
    from tqdm import tqdm

    return iter(tqdm(d.items))


async def checkpointed(d):
    async with d.from_rows().shuffle(d.size, 0).open() as it:
        await anext(it)
        return bool(await it.checkpoint())


row("prefetch", lambda d: d.ds.prefetch(d.batch), streamed)
row("progress", lambda d: d.ds.progress(), with_bar, needs="tqdm")
row("cache", lambda d: d.ds.cache().repeat(2), lambda d: chain(d.items, list(d.items)))
row(
    "cache(filename), read",
    lambda d: d.from_rows().cache(d.folder / "cache"),
    lambda d: iter(unpickled(d.rows_pickle)),
)
row(
    "snapshot, read",
    lambda d: d.from_rows().snapshot(d.folder / "snapshot"),
    lambda d: iter(unpickled(d.rows_pickle)),
)
row(
    "with_options, by positions",
    lambda d: d.ds.map(d.key).with_options(POSITIONS),
    lambda d: map(d.key, d.items),
)
row(
    "mix, shuffle, by positions",
    lambda d: mixed(parts(d)).shuffle(d.buffer, 0).with_options(POSITIONS),
    lambda d: buffer_shuffled(in_turn(*d.parts), d.buffer),
    same=unordered,
    size=10_000,
)
row(
    "mix, unique, by positions",
    lambda d: mixed(parts(d)).unique(d.number).with_options(POSITIONS),
    first_of_each,
    same=unordered,
    size=10_000,
)
row("open, checkpoint of a shuffle", checkpointed, lambda d: bool(pickle.dumps(d.rows)), size=1000)
