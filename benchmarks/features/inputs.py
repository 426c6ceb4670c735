"""What the rows read. There are two sets, so that tuning to one shows in the other."""

import asyncio
import contextlib
import csv
import io
import itertools
import json
import pickle
import struct
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, wraps
from operator import itemgetter
from pathlib import Path

import numpy as np

import aiodata
from aiodata import Dataset


def made_once(write):
    """A property with the path of a file, which `write(self, path)` makes on first use."""

    @wraps(write)
    def path(self):
        write(self, str(target := self.folder / write.__name__.replace("_", ".")))
        return str(target)

    return cached_property(path)


def run_aside(coroutine):
    """For a property, which cannot await."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, coroutine).result()


class Inputs(contextlib.ExitStack):
    """`size` numbers, and as many narrow rows."""

    keys, batch, buffer, span, sources, shards, longest = 100, 256, 1000, 8, 2, 8, 100

    def __init__(self, size):
        super().__init__()
        self.size = size
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._names = itertools.count()

    @staticmethod
    def number(element):
        return element

    def row(self, i):
        return {"id": i, "user": i * 7919 % 1000, "score": i / 8, "text": f"text number {i}"}

    @cached_property
    def items(self):
        return list(range(self.size))

    @property
    def ds(self):
        return Dataset.from_sequence(self.items)

    @cached_property
    def key(self):
        number, keys = self.number, self.keys
        return lambda element: number(element) % keys

    @cached_property
    def rows(self):
        return list(map(self.row, range(self.size)))

    @cached_property
    def texts(self):
        return [row["text"] for row in self.rows]

    @cached_property
    def blobs(self):
        return [text.encode() for text in self.texts]

    @cached_property
    def documents(self):
        return [list(range(1, 2 + i * 7919 % self.longest)) for i in range(self.size)]

    @cached_property
    def arrays(self):
        return {name: np.array([row[name] for row in self.rows]) for name in ("id", "score")}

    @cached_property
    def batches(self):
        starts = range(0, self.size, self.batch)
        return [{k: v[at : at + self.batch] for k, v in self.arrays.items()} for at in starts]

    @cached_property
    def parts(self):
        """The items, in `sources` lists."""
        return [self.items[first :: self.sources] for first in range(self.sources)]

    @cached_property
    def spans(self):
        """The items, in lists of `span`."""
        return [self.items[at : at + self.span] for at in range(0, self.size, self.span)]

    @cached_property
    def samples(self):
        return [{"__key__": f"{i:08}", "txt": blob} for i, blob in enumerate(self.blobs)]

    @cached_property
    def table(self):
        import pyarrow as pa

        return pa.Table.from_pylist(self.rows)

    def name(self):
        """One that has not been used."""
        return f"size{self.size}-{next(self._names)}"

    def new_path(self):
        """In a folder of its own, since a writer lists that."""
        (folder := self.folder / self.name()).mkdir()
        return str(folder / "rows")

    @made_once
    def rows_txt(self, path):
        write_lines(self.texts, path)

    @made_once
    def rows_jsonl(self, path):
        write_lines(map(json.dumps, self.rows), path)

    @made_once
    def rows_csv(self, path):
        write_csv(self.rows, path)

    @made_once
    def rows_parquet(self, path):
        write_parquet(self.table, path)

    @made_once
    def rows_arrow(self, path):
        import pyarrow as pa

        with pa.ipc.new_file(path, self.table.schema) as file:
            file.write(self.table)

    @made_once
    def rows_tfrecord(self, path):
        write_tfrecord(self.blobs, path)

    @made_once
    def rows_tar(self, path):
        write_tar(self.samples, path)

    @made_once
    def rows_bin(self, path):
        Path(path).write_bytes(self.arrays["score"].tobytes())

    @made_once
    def rows_pickle(self, path):
        write_pickle(self.rows, path)

    @made_once
    def rows_saved(self, path):
        run_aside(self.from_rows().save(path))

    @made_once
    def small_files(self, path):
        """A file for each row."""
        Path(path).mkdir()
        for i, row in enumerate(self.rows):
            write_lines([json.dumps(row)], f"{path}/{i:08}.jsonl")

    @cached_property
    def examples(self):
        paths = run_aside(aiodata.write_tfrecord(self.from_rows(), self.new_path()))
        return list(aiodata.read_tfrecord(paths))

    def from_rows(self):
        return Dataset.from_sequence(self.rows)


class OtherInputs(Inputs):
    """Wider rows in place of the numbers too, more keys and sources, and smaller batches."""

    keys, batch, buffer, span, sources, shards, longest = 1500, 32, 5000, 3, 7, 32, 400

    number = staticmethod(itemgetter("id"))

    def row(self, i):
        wide = {f"n{n}": i * n % 997 for n in range(8)}
        return {**super().row(i), "text": f"text number {i} " * (1 + i % 12), **wide}

    @cached_property
    def items(self):
        return self.rows


# Plain writers. Each returns its paths, as aiodata's do.


def write_lines(lines, path):
    with open(path, "w") as file:
        file.writelines(line + "\n" for line in lines)
    return [path]


def write_csv(rows, path):
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return [path]


def write_parquet(table, path):
    import pyarrow.parquet as pq

    pq.write_table(table, path, row_group_size=8192)
    return [path]


def write_pickle(rows, path):
    Path(path).write_bytes(pickle.dumps(rows))
    return [path]


def write_tar(samples, path):
    with tarfile.open(path, "w") as archive:
        for sample in samples:
            member = tarfile.TarInfo(f"{sample['__key__']}.txt")
            member.size = len(sample["txt"])
            archive.addfile(member, io.BytesIO(sample["txt"]))
    return [path]


def masked_crc():
    try:
        from google_crc32c import value as crc
    except ImportError:
        from fastcrc.crc32 import iscsi as crc

    def masked(data):
        value = crc(data)
        return struct.pack("<I", ((value >> 15 | value << 17) + 0xA282EAD8) & 0xFFFFFFFF)

    return masked


def write_tfrecord(records, path):
    checksum = masked_crc()
    with open(path, "wb") as file:
        for record in records:
            length = struct.pack("<Q", len(record))
            file.write(length + checksum(length) + record + checksum(record))
    return [path]
