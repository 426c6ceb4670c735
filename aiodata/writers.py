"""The public writers."""

from __future__ import annotations

import errno
import os
from collections.abc import Mapping, Sequence
from typing import Any

from aiodata import arguments
from aiodata.dataset import Dataset
from aiodata.engine.running.consume import Readable, plan_of
from aiodata.engine.running.iterator import DatasetIterator
from aiodata.engine.tasks.threads import in_thread
from aiodata.errors import import_extra
from aiodata.formats.base.encoder import PartEncoder
from aiodata.io.writing.consuming import Roll, write, write_set
from aiodata.io.writing.files import Target
from aiodata.io.writing.job import CannotGoOn
from aiodata.io.writing.part_set import PartSet


async def _write(
    ds: Readable, file_format: str, encoder: PartEncoder, target: Target, roll: Roll | None
) -> list[str]:
    if roll is None:
        return await write_set(ds, encoder, target)
    if target.num_shards not in (None, 1):
        raise ValueError(
            f"roll= writes one part after another, so leave out num_shards, got {target.num_shards}"
        )
    parts = PartSet(target, file_format, encoder, await plan_of(ds))
    try:
        await write(ds, lambda: parts, roll=roll)
    except CannotGoOn as error:
        message = f"{error}. Pass overwrite=True to remove the parts and start again"
        raise FileExistsError(errno.EEXIST, message, parts.shown) from None
    return parts.paths


async def write_lines(
    ds: Dataset[Any] | DatasetIterator[Any],
    basename: str | os.PathLike[str],
    num_shards: int | None = 1,
    *,
    suffix: str = "",
    compression: str | None = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    roll: Roll | None = None,
) -> list[str]:
    """Write each string of `ds` as a line of UTF-8, and return the paths.

    As with every writer, elements go in turn to `num_shards` files named
    `basename-00000-of-00008` plus `suffix`; `num_shards=None` writes the one file `basename` plus
    `suffix`. The set appears only when it is whole, and replaces a finished one only with
    `overwrite=True`. Without `compression`, a suffix such as ".gz" chooses the codec.

    With `roll`, numbered parts appear one by one instead; see `Roll`. `ds` may be an open iterator,
    so that it can be drained. The writer reads it to its end, and closes it.

    >>> import aiodata, asyncio, os, tempfile
    >>> ds = aiodata.Dataset.from_sequence(["a", "b", "c"])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     paths = asyncio.run(aiodata.write_lines(ds, f"{folder}/a", 2, suffix=".txt"))
    ...     [os.path.basename(path) for path in paths]
    ['a-00000-of-00002.txt', 'a-00001-of-00002.txt']
    """
    from aiodata.formats.lines import LinesEncoder

    target = Target(basename, num_shards, suffix, compression, overwrite, storage_options)
    return await _write(ds, "lines", LinesEncoder(), target, roll)


async def write_jsonl(
    ds: Dataset[Any] | DatasetIterator[Any],
    basename: str | os.PathLike[str],
    num_shards: int | None = 1,
    *,
    suffix: str = "",
    compression: str | None = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    roll: Roll | None = None,
) -> list[str]:
    """Write each element of `ds` as a line of JSON, and return the paths. Arrays become lists.

    >>> import aiodata, asyncio, os, tempfile
    >>> ds = aiodata.Dataset.from_sequence([{"x": 1}])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     paths = asyncio.run(aiodata.write_jsonl(ds, f"{folder}/a", suffix=".jsonl.gz"))
    ...     list(aiodata.read_jsonl(paths))
    [{'x': 1}]
    """
    from aiodata.formats.jsonl import JsonlEncoder

    target = Target(basename, num_shards, suffix, compression, overwrite, storage_options)
    return await _write(ds, "jsonl", JsonlEncoder(), target, roll)


async def write_csv(
    ds: Dataset[Any] | DatasetIterator[Any],
    basename: str | os.PathLike[str],
    num_shards: int | None = 1,
    *,
    suffix: str = "",
    compression: str | None = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    roll: Roll | None = None,
    columns: Sequence[str] | None = None,
    delimiter: str | None = None,
    escape_formulas: bool = True,
    bom: bool = False,
) -> list[str]:
    """Write each dict of `ds` as a row, under a header in every file, and return the paths.

    The columns are the first row's keys, or `columns`, in which case a row may lack some. The
    delimiter is a comma, or a tab for the suffix ".tsv". Text that a spreadsheet would run as a
    formula gets an apostrophe in front, and a warning counts those cells; `escape_formulas=False`
    writes the exact text. `bom` adds the byte-order mark by which Excel recognizes UTF-8.

    >>> import aiodata, asyncio, os, tempfile
    >>> ds = aiodata.Dataset.from_sequence([{"text": "tea", "n": -2}])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     paths = asyncio.run(aiodata.write_csv(ds, f"{folder}/a"))
    ...     list(aiodata.read_csv(paths))
    [{'text': 'tea', 'n': '-2'}]
    """
    from aiodata.formats.csv.options import check_delimiter, delimiter_of_name
    from aiodata.formats.csv.writer import CsvEncoder

    check_delimiter(delimiter)
    delimiter = delimiter or delimiter_of_name(f"{basename}{suffix}") or ","
    encoder = CsvEncoder(
        arguments.names("columns", columns),
        delimiter,
        escape_formulas=arguments.flag("escape_formulas", escape_formulas),
        bom=arguments.flag("bom", bom),
    )
    target = Target(basename, num_shards, suffix, compression, overwrite, storage_options)
    return await _write(ds, "csv", encoder, target, roll)


async def write_parquet(
    ds: Dataset[Any] | DatasetIterator[Any],
    basename: str | os.PathLike[str],
    num_shards: int | None = 1,
    *,
    suffix: str = "",
    compression: str | None = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    roll: Roll | None = None,
    schema: Any = None,
) -> list[str]:
    """Write the dicts or Arrow batches of `ds` as rows of Parquet, and return the paths.

    `compression` is the codec of the pages, snappy by default. Rows that come unchanged from
    Parquet or Arrow files keep their schema. Other types follow from the first 32 MiB of rows,
    unless `schema` gives a `pyarrow.Schema`.

    >>> import aiodata, asyncio, os, tempfile
    >>> ds = aiodata.Dataset.from_sequence([{"x": 1}, {"x": None}])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     paths = asyncio.run(aiodata.write_parquet(ds, f"{folder}/a"))
    ...     list(aiodata.read_parquet(paths))
    [{'x': 1}, {'x': None}]
    """
    await in_thread(import_extra, "aiodata.formats.tables.parquet_writer", "Parquet", "pyarrow")
    from aiodata.formats.tables.parquet_writer import ParquetEncoder
    from aiodata.io.tables.footers import template_of

    encoder = ParquetEncoder(schema, compression)
    if schema is None:
        encoder.builder.template = await template_of(await plan_of(ds))
    # Parquet compresses its pages, so the file as a whole is never compressed.
    target = Target(basename, num_shards, suffix, None, overwrite, storage_options, infers=False)
    return await _write(ds, "parquet", encoder, target, roll)


async def write_tfrecord(
    ds: Dataset[Any] | DatasetIterator[Any],
    basename: str | os.PathLike[str],
    num_shards: int | None = 1,
    *,
    suffix: str = "",
    compression: str | None = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    roll: Roll | None = None,
) -> list[str]:
    """Write bytes as they are, and dicts as Examples, to TFRecord files, and return the paths.

    >>> import aiodata, asyncio, os, tempfile
    >>> ds = aiodata.Dataset.from_sequence([b"one", b"two"])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     paths = asyncio.run(aiodata.write_tfrecord(ds, f"{folder}/a", compression="gzip"))
    ...     list(aiodata.read_tfrecord(paths))
    [b'one', b'two']
    """
    from aiodata.formats.tfrecord import TFRecordEncoder

    target = Target(basename, num_shards, suffix, compression, overwrite, storage_options)
    return await _write(ds, "tfrecord", TFRecordEncoder(), target, roll)


async def write_webdataset(
    ds: Dataset[Any] | DatasetIterator[Any],
    basename: str | os.PathLike[str],
    num_shards: int | None = 1,
    *,
    suffix: str = "",
    compression: str | None = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    roll: Roll | None = None,
) -> list[str]:
    """Write each dict of `ds` as a sample of a WebDataset tar, and return the paths.

    Keys are extensions. Values are bytes, text or numbers; "json" also takes lists and dicts, and
    "npy" arrays. A sample without `__key__` is named by its position.

    >>> import aiodata, asyncio, os, tempfile
    >>> ds = aiodata.Dataset.from_sequence([{"txt": "hello"}])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     paths = asyncio.run(aiodata.write_webdataset(ds, f"{folder}/a", suffix=".tar"))
    ...     list(aiodata.read_webdataset(paths))
    [{'__key__': '000000000', 'txt': b'hello'}]
    """
    from aiodata.formats.webdataset import WebDatasetEncoder

    target = Target(basename, num_shards, suffix, compression, overwrite, storage_options)
    return await _write(ds, "webdataset", WebDatasetEncoder(), target, roll)
