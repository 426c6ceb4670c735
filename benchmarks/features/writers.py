"""Writers, and the other calls that read a dataset to its end."""

import functools
import json
import os

import aiodata
from aiodata import Dataset
from benchmarks.features import inputs, sources
from benchmarks.features.row import row


def read_with(read):
    return lambda paths: list(read(*paths))


def table_of(rows):
    import pyarrow as pa

    return pa.Table.from_pylist(rows)


def kept_rows(d):
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    return pq.read_table(d.rows_parquet).filter(pc.field("user") > 99)


async def saved(d):
    await d.from_rows().save(path := d.new_path())
    return [path]


class Collecting(aiodata.Sink):
    async def write(self, elements):
        self.last = elements


def parity(d):
    return lambda item: d.key(item) % 2


def halves(d):
    key, found = parity(d), {0: [], 1: []}
    for item in d.items:
        found[key(item)].append(item)
    return found


row(
    "write_lines",
    lambda d: aiodata.write_lines(Dataset.from_sequence(d.texts), d.new_path()),
    lambda d: inputs.write_lines(d.texts, d.new_path()),
    same=read_with(sources.lines),
)
row(
    "write_jsonl",
    lambda d: aiodata.write_jsonl(d.from_rows(), d.new_path()),
    lambda d: inputs.write_lines(map(json.dumps, d.rows), d.new_path()),
    same=read_with(sources.json_lines),
)
row(
    "write_jsonl(roll=)",
    lambda d: aiodata.write_jsonl(d.from_rows(), d.new_path(), roll=aiodata.Roll(rows=10_000)),
    lambda d: inputs.write_lines(map(json.dumps, d.rows), d.new_path()),
    same=read_with(sources.json_lines),
)
row(
    "write_csv",
    lambda d: aiodata.write_csv(d.from_rows(), d.new_path()),
    lambda d: inputs.write_csv(d.rows, d.new_path()),
    same=read_with(sources.csv_rows),
)
row(
    "write_parquet",
    lambda d: aiodata.write_parquet(d.from_rows(), d.new_path()),
    lambda d: inputs.write_parquet(table_of(d.rows), d.new_path()),
    same=read_with(sources.parquet_rows),
)
row(
    "write_parquet, filtered Parquet",
    lambda d: aiodata.write_parquet(
        aiodata.read_parquet(d.rows_parquet).filter(lambda row: row["user"] > 99), d.new_path()
    ),
    lambda d: inputs.write_parquet(kept_rows(d), d.new_path()),
    same=read_with(sources.parquet_rows),
)
row(
    "write_tfrecord",
    lambda d: aiodata.write_tfrecord(Dataset.from_sequence(d.blobs), d.new_path()),
    lambda d: inputs.write_tfrecord(d.blobs, d.new_path()),
    same=read_with(sources.records),
)
row(
    "write_tfrecord, Examples",
    lambda d: aiodata.write_tfrecord(d.from_rows(), d.new_path()),
    lambda d: inputs.write_tfrecord(map(as_example, d.rows), d.new_path()),
    same=read_with(lambda path: map(sources.by_protobuf, sources.records(path))),
    size=5000,
)
row(
    "write_webdataset",
    lambda d: aiodata.write_webdataset(Dataset.from_sequence(d.samples), d.new_path()),
    lambda d: inputs.write_tar(d.samples, d.new_path()),
    same=read_with(sources.samples),
    size=5000,
)
row(
    "save",
    saved,
    lambda d: inputs.write_pickle(d.rows, d.new_path()),
    same=read_with(lambda path: (Dataset.load if os.path.isdir(path) else sources.unpickled)(path)),
)
row("write", lambda d: aiodata.write(d.ds, Collecting), lambda d: len(list(d.items)))
row(
    "route",
    lambda d: aiodata.route(d.ds, dict.fromkeys([0, 1], Dataset.to_list), key=parity(d)),
    halves,
)
row("to_list", lambda d: d.ds.to_list(), lambda d: list(d.items))
row("count", lambda d: d.ds.filter(d.key).count(), lambda d: sum(1 for x in d.items if d.key(x)))
row(
    "reduce",
    lambda d: d.ds.reduce(0, lambda total, item: total + d.key(item)),
    lambda d: functools.reduce(lambda total, item: total + d.key(item), d.items, 0),
)
row(
    "get_single_element",
    lambda d: d.ds.batch(d.size, collate=list).get_single_element(),
    lambda d: list(d.items),
)


def as_example(values):
    from aiodata.formats.example.messages import message_class

    example = message_class("Example")()
    for name, value in values.items():
        feature = example.features.feature[name]
        if isinstance(value, str):
            feature.bytes_list.value.append(value.encode())
        else:
            (feature.int64_list if type(value) is int else feature.float_list).value.append(value)
    return example.SerializeToString()
