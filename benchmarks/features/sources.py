"""Sources and readers."""

import asyncio
import csv
import glob
import json
import pickle
import random
import struct
import tarfile
from itertools import count, islice
from pathlib import Path

import numpy as np

import aiodata
from aiodata import Dataset
from benchmarks.features.inputs import masked_crc
from benchmarks.features.row import anything, row


def generated(d):
    yield from d.items


async def streamed(d):
    for item in d.items:
        yield item


class Pages(aiodata.Source):
    def __init__(self, d):
        self.pages = (d.items[at : at + d.batch] for at in range(0, d.size, d.batch))

    async def read(self):
        return next(self.pages, None)


async def paged(d):
    source = Pages(d)
    while page := await source.read():
        for item in page:
            yield item


async def acknowledged(d):
    done = []
    async for item in streamed(d):
        yield item
        done.append(item)


async def through_inbox(d, read=lambda ds: ds):
    inbox = aiodata.Inbox(d.buffer)

    async def produce():
        for item in d.items:
            await inbox.put(item)
        inbox.close()

    async with asyncio.TaskGroup() as group:
        group.create_task(produce())
        return [item async for item in read(inbox.dataset())]


async def through_queue(d):
    queue = asyncio.Queue(d.buffer)

    async def produce():
        for item in d.items:
            await queue.put(item)

    async with asyncio.TaskGroup() as group:
        group.create_task(produce())
        return [await queue.get() for _ in d.items]


def slices(arrays):
    return (dict(zip(arrays, values, strict=True)) for values in zip(*arrays.values(), strict=True))


row("range", lambda d: Dataset.range(d.size), lambda d: iter(range(d.size)))
row("counter", lambda d: Dataset.counter().take(d.size), lambda d: islice(count(), d.size))
row(
    "random",
    lambda d: Dataset.random(0).take(d.size),
    lambda d: (random.getrandbits(32) for _ in d.items),
    same=len,
)
row(
    "from_tensors, repeat",
    lambda d: Dataset.from_tensors(d.items[1]).repeat(d.size),
    lambda d: (d.items[1] for _ in d.items),
    size=5000,
)
row("from_sequence", lambda d: d.ds, lambda d: iter(d.items))
row(
    "from_tensor_slices", lambda d: Dataset.from_tensor_slices(d.arrays), lambda d: slices(d.arrays)
)
row(
    "from_tensor_slices to batch",
    lambda d: Dataset.from_tensor_slices(d.arrays).batch(d.batch),
    lambda d: ({k: v.copy() for k, v in batch.items()} for batch in d.batches),
)
row("from_iterable, iterator", lambda d: Dataset.from_iterable(generated(d)), generated, size=5000)
row("from_iterable, async", lambda d: Dataset.from_iterable(streamed(d)), streamed, size=5000)
row("from_generator", lambda d: Dataset.from_generator(generated, [d]), generated)
row("from_generator, async", lambda d: Dataset.from_generator(streamed, [d]), streamed)
row("from_generator(ack=)", lambda d: Dataset.from_generator(streamed, [d], ack=len), acknowledged)
row("from_source", lambda d: Dataset.from_source(lambda: Pages(d)), paged)
row("Inbox", through_inbox, through_queue)
row("Inbox, opened", lambda d: through_inbox(d, Dataset.open), through_queue, size=10_000)
row(
    "Inbox, batch(timeout=0)",
    lambda d: through_inbox(d, lambda ds: ds.batch(d.batch, timeout=0, collate=list)),
    through_queue,
    same=anything,
)


def lines(path):
    with open(path) as file:
        for line in file:
            yield line.rstrip("\n")


def json_lines(*paths):
    for path in paths:
        with open(path) as file:
            yield from map(json.loads, file)


def csv_rows(path):
    with open(path, newline="") as file:
        yield from csv.DictReader(file)


def parquet_batches(path, size=65536, **settings):
    import pyarrow.parquet as pq

    return pq.ParquetFile(path).iter_batches(size, **settings)


def parquet_rows(path):
    return (row for batch in parquet_batches(path) for row in batch.to_pylist())


def parquet_arrays(d):
    batches = parquet_batches(d.rows_parquet, d.batch, columns=list(d.arrays))
    return ({name: batch[name].to_numpy() for name in d.arrays} for batch in batches)


def parquet_columns(d):
    return aiodata.read_parquet(d.rows_parquet, list(d.arrays))


def arrow_rows(path):
    import pyarrow as pa

    return iter(pa.ipc.open_file(path).read_all().to_pylist())


def records(path):
    checksum = masked_crc()
    with open(path, "rb") as file:
        while header := file.read(12):
            record = file.read(struct.unpack("<Q", header[:8])[0])
            assert (header[8:], file.read(4)) == (checksum(header[:8]), checksum(record))
            yield record


def samples(path):
    with tarfile.open(path, "r|") as archive:
        for member in archive:
            key, _, extension = member.name.partition(".")
            yield {"__key__": key, extension: archive.extractfile(member).read()}


def pieces(path, size):
    with open(path, "rb") as file:
        yield from iter(lambda: file.read(size), b"")


def unpickled(path):
    return pickle.loads(Path(path).read_bytes())


def shuffled(items):
    random.shuffle(items := list(items))
    return iter(items)


def shuffled_arrays(d):
    import pyarrow.parquet as pq

    table = pq.read_table(d.rows_parquet, columns=list(d.arrays))
    table = table.take(np.random.default_rng(0).permutation(d.size))
    return ({k: batch[k].to_numpy() for k in d.arrays} for batch in table.to_batches(d.batch))


def small_files(d):
    return sorted(glob.glob(f"{d.small_files}/*"))


row("read_lines", lambda d: aiodata.read_lines(d.rows_txt), lambda d: lines(d.rows_txt))
row("read_jsonl", lambda d: aiodata.read_jsonl(d.rows_jsonl), lambda d: json_lines(d.rows_jsonl))
row(
    "read_jsonl, a file for each row",
    lambda d: aiodata.read_jsonl(d.small_files),
    lambda d: json_lines(*small_files(d)),
    size=2000,
)
row(
    "read_jsonl(follow=)",
    lambda d: aiodata.read_jsonl(d.rows_jsonl, follow=True).take(d.size),
    lambda d: json_lines(d.rows_jsonl),
)
row("read_csv", lambda d: aiodata.read_csv(d.rows_csv), lambda d: csv_rows(d.rows_csv))
row(
    "read_parquet",
    lambda d: aiodata.read_parquet(d.rows_parquet),
    lambda d: parquet_rows(d.rows_parquet),
)
row("read_parquet to batch", lambda d: parquet_columns(d).batch(d.batch), parquet_arrays, same=len)
row("read_arrow", lambda d: aiodata.read_arrow(d.rows_arrow), lambda d: arrow_rows(d.rows_arrow))
row(
    "read_tfrecord",
    lambda d: aiodata.read_tfrecord(d.rows_tfrecord),
    lambda d: records(d.rows_tfrecord),
)
row(
    "read_webdataset",
    lambda d: aiodata.read_webdataset(d.rows_tar),
    lambda d: samples(d.rows_tar),
    size=5000,
)
row(
    "read_fixed_length",
    lambda d: aiodata.read_fixed_length(d.rows_bin, 8),
    lambda d: pieces(d.rows_bin, 8),
)
row(
    "list_files",
    lambda d: Dataset.list_files(f"{d.small_files}/*"),
    lambda d: iter(small_files(d)),
    size=2000,
)
row(
    "read_files",
    lambda d: aiodata.read_files(d.small_files),
    lambda d: ({"path": path, "data": Path(path).read_bytes()} for path in small_files(d)),
    size=2000,
)
row(
    "read_arrow, global_shuffle",
    lambda d: aiodata.read_arrow(d.rows_arrow).global_shuffle(0),
    lambda d: shuffled(arrow_rows(d.rows_arrow)),
    same=len,
)
row(
    "concatenate, global_shuffle",
    lambda d: d.ds.take(d.size // 2).concatenate(d.ds.skip(d.size // 2)).global_shuffle(0),
    lambda d: shuffled(d.items),
    same=len,
)
row(
    "weighted_sample",
    lambda d: d.ds.weighted_sample(range(1, d.size + 1), seed=0),
    lambda d: iter(random.choices(d.items, range(1, d.size + 1), k=d.size)),
    same=len,
)
row("load", lambda d: Dataset.load(d.rows_saved), lambda d: iter(unpickled(d.rows_pickle)))
row(
    "load, global_shuffle",
    lambda d: Dataset.load(d.rows_saved).global_shuffle(0),
    lambda d: shuffled(unpickled(d.rows_pickle)),
    same=len,
)
row(
    "block_shuffle, Parquet to batch",
    lambda d: parquet_columns(d).block_shuffle(0).batch(d.batch),
    shuffled_arrays,
    same=len,
)
row(
    "block_shuffle, lines",
    lambda d: aiodata.read_lines(d.rows_txt).block_shuffle(0),
    lambda d: shuffled(lines(d.rows_txt)),
    same=sorted,
)


FEATURES = {"id": aiodata.FixedLenFeature([], np.int64), "text": aiodata.FixedLenFeature([], bytes)}


def by_protobuf(record, name="Example"):
    from aiodata.formats.example.messages import message_class

    message = message_class(name).FromString(record)
    found = (message.features if name == "Example" else message.context).feature
    return {"id": found["id"].int64_list.value[0], "text": found["text"].bytes_list.value[0]}


def examples(d):
    return Dataset.from_sequence(d.examples)


row(
    "parse_example",
    lambda d: (
        examples(d).batch(d.batch).map(lambda b: aiodata.parse_example(b, FEATURES)).unbatch()
    ),
    lambda d: map(by_protobuf, d.examples),
    size=10_000,
)
row(
    "parse_single_example",
    lambda d: examples(d).map(lambda record: aiodata.parse_single_example(record, FEATURES)),
    lambda d: map(by_protobuf, d.examples),
    size=10_000,
)
row(
    "parse_sequence_example",
    lambda d: examples(d).map(lambda record: aiodata.parse_sequence_example(record, FEATURES)[0]),
    lambda d: (by_protobuf(record, "SequenceExample") for record in d.examples),
    size=10_000,
)
