"""The public readers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from aiodata import arguments
from aiodata.dataset import Dataset
from aiodata.formats.base.compression import check_compression
from aiodata.formats.base.format import MAX_RECORD_BYTES, Format
from aiodata.io.reading.names import reader_input
from aiodata.io.reading.stage import Read
from aiodata.io.tables.footers import Survey
from aiodata.io.tables.mapped import ReadArrow
from aiodata.storage.paths import Files

Partitioning = Literal["infer", "hive"] | Mapping[str, type] | None

# Each reader imports its own format, so that nobody pays for the libraries of the others.


def read_lines(
    files: Files | Dataset[Any],
    *,
    encoding: str | None = None,
    newline: str | None = None,
    follow: bool = False,
    compression: str | None = "infer",
    num_parallel_reads: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
    max_record_bytes: int = MAX_RECORD_BYTES,
    name: str | None = None,
) -> Dataset[str]:
    """Read text line by line, without the line ends.

    `files` is a path, URL, glob, list, `basename@N` or dataset of names, as for every reader. The
    text is UTF-8 unless a byte-order mark or `encoding` says otherwise. LF and CRLF end a line, and
    CR does in a file that has neither. `newline` names the only line end, or is "any" for all.

    With `follow=True`, every reader goes on without end: with new files once they are whole, and
    with whole lines that are appended, also across a rotation. The place may be empty at first.

    >>> import aiodata, pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "a.txt")
    ...     _ = path.write_bytes(b"one\\r\\ntwo")
    ...     list(aiodata.read_lines(path))
    ['one', 'two']
    """
    from aiodata.formats.lines import Lines

    file_format = Lines(encoding, max_record_bytes, newline)
    return _read(files, file_format, follow, compression, num_parallel_reads, storage_options, name)


def read_jsonl(
    files: Files | Dataset[Any],
    *,
    encoding: str | None = None,
    json_array: bool | None = None,
    partitioning: Partitioning = "infer",
    follow: bool = False,
    compression: str | None = "infer",
    num_parallel_reads: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
    max_record_bytes: int = MAX_RECORD_BYTES,
    name: str | None = None,
) -> Dataset[Any]:
    """Read one JSON value from each line that is not blank.

    `json_array=True` reads the items of a file that is one JSON array instead. Objects get the
    columns of `key=value` folders, as in `read_parquet`.

    >>> import aiodata, pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "a.jsonl")
    ...     _ = path.write_bytes(b'{"x": 1}\\n{"x": NaN}\\n')
    ...     list(aiodata.read_jsonl(path))
    [{'x': 1}, {'x': nan}]
    """
    from aiodata.formats.jsonl import Jsonl

    table = Jsonl(encoding, json_array, max_record_bytes)
    return _read(
        files, table, follow, compression, num_parallel_reads, storage_options, name, partitioning
    )


def read_csv(
    files: Files | Dataset[Any],
    *,
    types: Mapping[str, Callable[[str], Any]] | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    null_values: Sequence[str] | None = None,
    column_names: Sequence[str] | None = None,
    header: bool | None = None,
    skip_rows: int | None = None,
    allow_ragged: bool = False,
    keep_empty_rows: bool | None = None,
    quoting: bool = True,
    escapechar: str | None = None,
    comment: str | None = None,
    partitioning: Partitioning = "infer",
    encoding: str | None = None,
    follow: bool = False,
    compression: str | None = "infer",
    num_parallel_reads: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
    max_record_bytes: int = MAX_RECORD_BYTES,
    name: str | None = None,
) -> Dataset[dict[str, Any]]:
    """Read a dict from each row of a CSV or TSV file.

    The delimiter, the decimal mark and a title above the header are found from the file.

    - `types`: maps a column to `int`, `float`, `bool`, `Decimal` or a function of the text. An
      empty cell of such a column is None. Other cells are text.
    - `null_values`: cells that are None in any column, such as "NA".
    - `delimiter`, `decimal`, `skip_rows`: take the place of what would be found.
    - `header`: whether the first row names the columns. Unset, it does, unless it looks like the
      rows below it, which is an error.
    - `column_names`: replaces the header, or stands in for it with `header=False`.
    - `allow_ragged`: fills short rows with None, and trims long ones.
    - `keep_empty_rows`: whether to keep rows of only empty cells. Unset, they are an error among
      other rows, and skipped at the end.
    - `quoting`: False makes the double quote an ordinary character.
    - `escapechar`: what stands before a quote that is text, such as a backslash in Spark's files.
    - `comment`: what starts a line that is no row, such as "#".
    - `partitioning`: as in `read_parquet`.

    >>> import aiodata, pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "a.csv")
    ...     _ = path.write_bytes(b"item;price\\ntea;2,50\\n")
    ...     list(aiodata.read_csv(path, types={"price": float}))
    [{'item': 'tea', 'price': 2.5}]
    """
    from aiodata.formats.csv.reader import Csv

    if not isinstance(types, Mapping | None):
        raise TypeError(f"types must map column names to types or functions, got {types!r}")
    table = Csv(
        tuple((types or {}).items()),
        delimiter,
        decimal,
        arguments.names("null_values", null_values or None) or (),
        arguments.names("column_names", column_names),
        arguments.optional_flag("header", header) is not False,
        skip_rows,
        allow_ragged,
        quoting,
        encoding,
        max_record_bytes,
        keep_empty_rows,
        escapechar,
        comment,
        checks_header=header is None,
    )
    return _read(
        files, table, follow, compression, num_parallel_reads, storage_options, name, partitioning
    )


def read_parquet(
    files: Files | Dataset[Any],
    columns: Sequence[str] | None = None,
    *,
    values: Literal["python", "numpy"] = "python",
    fill_null: Any = None,
    partitioning: Partitioning = "infer",
    follow: bool = False,
    compression: str | None = "infer",
    num_parallel_reads: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
    max_record_bytes: int = MAX_RECORD_BYTES,
    name: str | None = None,
) -> Dataset[dict[str, Any]]:
    """Read a dict from each row of a Parquet file, with all columns or only `columns`.

    With `values="numpy"`, numbers, times and lists of numbers keep their stored dtypes, and a null
    is NaN in a float column and an error in another number column. `fill_null` replaces nulls: one
    value for all columns of its kind, or a dict by column. A column that a file lacks is null.

    In a folder, `key=value` folders become columns. `partitioning="hive"` does that for any path,
    None for none, and a dict such as `{"zip": str}` gives keys their types.

    >>> import aiodata, asyncio, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     rows = aiodata.Dataset.from_sequence([{"x": 1, "y": "a"}])
    ...     paths = asyncio.run(aiodata.write_parquet(rows, f"{folder}/data"))
    ...     list(aiodata.read_parquet(paths, columns=["y"]))
    [{'y': 'a'}]
    """
    from aiodata.formats.tables.readers import Parquet

    table = Parquet(
        arguments.names("columns", columns), max_record_bytes, values, _fills(fill_null)
    )
    return _read(
        files, table, follow, compression, num_parallel_reads, storage_options, name, partitioning
    )


def read_arrow(
    files: Files | Dataset[Any],
    columns: Sequence[str] | None = None,
    *,
    values: Literal["python", "numpy"] = "python",
    fill_null: Any = None,
    partitioning: Partitioning = "infer",
    follow: bool = False,
    compression: str | None = "infer",
    num_parallel_reads: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
    max_record_bytes: int = MAX_RECORD_BYTES,
    name: str | None = None,
) -> Dataset[dict[str, Any]]:
    """Like `read_parquet`, for Arrow IPC files (Feather) and streams.

    A folder that Hugging Face's `save_to_disk` wrote is one of these. Local files have random
    access, for `global_shuffle` and `weighted_sample`: they are mapped into memory, or, if their
    columns are compressed, held there up to 1 GiB.

    >>> import aiodata, pyarrow as pa, tempfile
    >>> table = pa.table({"x": pa.array([1], pa.int8())})
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     with pa.ipc.new_file(f"{folder}/a.arrow", table.schema) as writer:
    ...         writer.write(table)
    ...     list(aiodata.read_arrow(folder, values="numpy"))
    [{'x': np.int8(1)}]
    """
    from aiodata.formats.tables.readers import Arrow

    table = Arrow(arguments.names("columns", columns), max_record_bytes, values, _fills(fill_null))
    return _read(
        files, table, follow, compression, num_parallel_reads, storage_options, name, partitioning
    )


def read_tfrecord(
    files: Files | Dataset[Any],
    *,
    follow: bool = False,
    compression: str | None = "infer",
    num_parallel_reads: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
    max_record_bytes: int = MAX_RECORD_BYTES,
    name: str | None = None,
) -> Dataset[bytes]:
    """Read the records of a TFRecord file, checking their CRCs. `parse_example` decodes them.

    >>> import aiodata, asyncio, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     rows = aiodata.Dataset.from_sequence([b"one", b"two"])
    ...     paths = asyncio.run(aiodata.write_tfrecord(rows, f"{folder}/data"))
    ...     list(aiodata.read_tfrecord(paths))
    [b'one', b'two']
    """
    from aiodata.formats.tfrecord import TFRecord

    file_format = TFRecord(max_record_bytes)
    return _read(files, file_format, follow, compression, num_parallel_reads, storage_options, name)


def read_webdataset(
    files: Files | Dataset[Any],
    *,
    follow: bool = False,
    compression: str | None = "infer",
    num_parallel_reads: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
    max_record_bytes: int = MAX_RECORD_BYTES,
    name: str | None = None,
) -> Dataset[dict[str, Any]]:
    """Read the samples of a WebDataset tar: dicts of extension to bytes, with `__key__`.

    >>> import aiodata, asyncio, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     rows = aiodata.Dataset.from_sequence([{"__key__": "a", "cls": 3}])
    ...     paths = asyncio.run(aiodata.write_webdataset(rows, f"{folder}/data"))
    ...     list(aiodata.read_webdataset(paths))
    [{'__key__': 'a', 'cls': b'3'}]
    """
    from aiodata.formats.webdataset import WebDataset

    file_format = WebDataset(max_record_bytes)
    return _read(files, file_format, follow, compression, num_parallel_reads, storage_options, name)


def read_fixed_length(
    files: Files | Dataset[Any],
    record_bytes: int,
    header_bytes: int = 0,
    footer_bytes: int = 0,
    *,
    follow: bool = False,
    compression: str | None = "infer",
    num_parallel_reads: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
    max_record_bytes: int = MAX_RECORD_BYTES,
    name: str | None = None,
) -> Dataset[bytes]:
    """Read records of `record_bytes` each, between a header and a footer that are dropped.

    >>> import aiodata, pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "a.bin")
    ...     _ = path.write_bytes(b"#aabb")
    ...     list(aiodata.read_fixed_length(path, 2, header_bytes=1))
    [b'aa', b'bb']
    """
    from aiodata.formats.fixed_length import FixedLength

    file_format = FixedLength(record_bytes, header_bytes, footer_bytes, max_record_bytes)
    return _read(files, file_format, follow, compression, num_parallel_reads, storage_options, name)


def read_files(
    files: Files | Dataset[Any],
    *,
    num_parallel_reads: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
    name: str | None = None,
) -> Dataset[dict[str, Any]]:
    """Read `{"path": str, "data": bytes}` for each whole file as it is stored, local or remote.

    Its length is known, and `global_shuffle`, `weighted_sample`, `split` and shards fetch only the
    files that they give. Remote files are fetched many at once, or `num_parallel_reads` at a time.
    A file that is missing is a failure of that element. A resume checks the files' names, and
    not their contents.

    >>> import aiodata, pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = pathlib.Path(folder, "a.jpg").write_bytes(b"JFIF")
    ...     [(file["path"][-5:], file["data"]) for file in aiodata.read_files(folder)]
    [('a.jpg', b'JFIF')]
    """
    from aiodata.io.reading.whole_files import whole_files

    reads = arguments.parallelism(num_parallel_reads, "num_parallel_reads")
    given = files._node if isinstance(files, Dataset) else files
    return Dataset(whole_files(given, reads, storage_options, name))


def _fills(fill_null: Any) -> Any:
    """`fill_null` as a format stores it."""

    def plain(value: Any) -> Any:
        return value.item() if isinstance(value, np.number | np.bool_) else value

    if isinstance(fill_null, Mapping):
        return tuple((name, plain(value)) for name, value in fill_null.items()) or None
    if not isinstance(fill_null := plain(fill_null), int | float | str | None):
        raise TypeError(
            f"fill_null must be a number, a text or a dict by column, got {fill_null!r}"
        )
    return fill_null


def _read(
    files: Files | Dataset[Any],
    file_format: Format,
    follow: bool,
    compression: str | None,
    num_parallel_reads: int | None,
    storage_options: Mapping[str, Any] | None,
    name: str | None,
    partitioning: Partitioning = None,
) -> Dataset[Any]:
    arguments.integer("max_record_bytes", file_format.max_record_bytes, 1)
    compression = check_compression(compression)
    reads = arguments.parallelism(num_parallel_reads, "num_parallel_reads")
    if not isinstance(partitioning, Mapping):
        arguments.choice("partitioning", partitioning, ("infer", "hive", None))
    given = files._node if isinstance(files, Dataset) else files
    if arguments.flag("follow", follow):
        from aiodata.io.reading.following import followed

        return Dataset(
            followed(given, file_format, compression, storage_options, partitioning, name)
        )
    names, file_format = reader_input(given, file_format, partitioning, storage_options)
    return Dataset(
        (ReadArrow if file_format.name == "arrow" else Read)(
            inputs=(names,),
            file_format=file_format,
            compression=compression,
            reads=reads,
            storage_options=storage_options,
            partitioning=partitioning,
            survey=Survey.of(names, file_format),
            name=name,
        )
    )
