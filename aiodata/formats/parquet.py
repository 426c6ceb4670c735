"""Parquet, through pyarrow."""

import io
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, ClassVar

from aiodata import arguments
from aiodata.formats.base.blocks import (
    MAX_RECORD_BYTES,
    Block,
    Encoder,
    RecordError,
    Sink,
    as_row,
    brief,
    check_names,
    import_extra,
    too_large,
)
from aiodata.formats.base.columnar import ColumnarFormat
from aiodata.formats.base.content import Content, Stream

_BATCH_BYTES = 1 << 20
_SLICE_BYTES = 128 << 10
_MIN_ROW_BYTES = 128  # A dict weighs at least this much.
_ROW_GROUPS_BYTES = 32 << 20
_CODECS = ("snappy", "zstd", "gzip", "brotli", "lz4", "none")


@dataclass(frozen=True)
class Parquet(ColumnarFormat):
    name: ClassVar[str] = "parquet"
    columns: tuple[str, ...] | None = None
    max_record_bytes: int = MAX_RECORD_BYTES

    def __post_init__(self) -> None:
        check_names("columns", self.columns)
        arguments.integer("max_record_bytes", self.max_record_bytes, 1)

    def recognizes(self, head: bytes) -> bool:
        return head.startswith(b"PAR1")  # "table.parquet.gzip" names the codec of its pages.

    def decode(self, content: Content, start: Any) -> Iterator[Block]:
        parquet = import_extra("pyarrow.parquet", "Parquet")
        with ExitStack() as stack:
            stream = content.stream
            if not stream.seekable():  # The index is at the end.
                stream = spool = stack.enter_context(tempfile.TemporaryFile())
                spool.writelines(iter(content.read, b""))
            source = _Source(stream)
            try:
                file = parquet.ParquetFile(
                    source,
                    buffer_size=_BATCH_BYTES,
                    pre_buffer=False,
                    page_checksum_verification=True,
                )
                names = file.schema_arrow.names
            except Exception as error:
                source.raise_own_fault()
                yield content.cut(f"not a whole Parquet file ({error})", source.size)
                return
            stack.callback(file.close)
            if missing := [name for name in self.columns or () if name not in names]:
                raise ValueError(
                    f"{content.path}: columns names {missing}, but the file has {brief(names)}"
                )
            if repeated := sorted({n for n in self.columns or names if names.count(n) > 1}):
                raise ValueError(
                    f"{content.path}: several columns are called {repeated}; "
                    "pass columns= to read the others"
                )
            first_group, skip = start or (0, 0)
            for group in range(first_group, file.num_row_groups):
                yield from self._group(file, group, skip, source, content)
                skip = 0

    def _group(
        self, file: Any, group: int, skip: int, source: "_Source", content: Content
    ) -> Iterator[Block]:
        row = 0
        source.lowest_read = source.size
        try:
            # Not metadata.column(): on a damaged index it aborts the process.
            metadata = file.metadata.row_group(group)
            rows = metadata.num_rows
            if skip >= rows:
                return
            row_bytes = metadata.total_byte_size / rows
            if row_bytes > self.max_record_bytes and not self.columns:
                raise _TooLargeError
            # The index counts unread columns and not what dictionaries hide, so start small.
            size = min(_batch_rows(row_bytes), 64)
            columns = self.columns and list(self.columns)
            for batch in file.iter_batches(size, [group], columns, use_threads=False):
                row_bytes = batch.nbytes / max(batch.num_rows, 1)
                if row_bytes > self.max_record_bytes:
                    raise _TooLargeError
                size = min(_batch_rows(row_bytes), 8 * size)
                file.reader.set_batch_size(size)
                first, row = max(skip - row, 0), row + batch.num_rows
                if row > skip:
                    batch.validate(full=True)
                    yield Block(_rows(batch.slice(first), row_bytes), [group, row])
            if row != rows:
                raise ValueError(f"it holds {row} rows, not {rows}")
        except ImportError:
            raise
        except Exception as error:
            source.raise_own_fault()
            if "anosecond" in str(error):  # A sound file, whose times `datetime` cannot hold.
                raise ValueError(
                    f"{content.path}: {error} Or leave it out with columns=."
                ) from None
            if isinstance(error, _TooLargeError):
                problem = f"row group {group}: {too_large(self.max_record_bytes)}"
                damage = content.error(problem, source.lowest_read, RecordError)
            else:
                problem = f"row group {group} is damaged ({str(error).strip()})"
                damage = content.error(problem, source.lowest_read)
            yield Block([], [group + 1, 0], damage)


class _TooLargeError(Exception):
    pass


def _batch_rows(row_bytes: float) -> int:
    return max(int(_BATCH_BYTES / max(row_bytes, _MIN_ROW_BYTES)), 1)


def _rows(batch: Any, row_bytes: float) -> list[dict[str, Any]]:
    """Convert a slice at a time, since pyarrow holds the GIL meanwhile."""
    step = max(int(_SLICE_BYTES / max(row_bytes, _MIN_ROW_BYTES)), 1)
    return [
        row
        for first in range(0, batch.num_rows, step)
        for row in batch.slice(first, step).to_pylist()
    ]


class _Source(io.RawIOBase):
    """A stream as pyarrow wants it. It remembers its own fault: pyarrow reports damage and a
    broken connection alike as `OSError`."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._offset = 0
        self._fault: Exception | None = None
        self.size = stream.seek(0, os.SEEK_END)
        #: Shows where the row group that is being read starts.
        self.lowest_read = self.size

    def raise_own_fault(self) -> None:
        if self._fault is not None:
            raise self._fault from None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._offset = offset + (0, self._offset, self.size)[whence]
        return self._offset

    def read(self, size: int = -1, /) -> bytes:
        left = self.size - self._offset
        size = left if size < 0 else min(size, left)
        if size <= 0 or self._offset < 0:
            return b""
        self.lowest_read = min(self.lowest_read, self._offset)
        try:
            self._stream.seek(self._offset)
            pieces = []
            while size and (piece := self._stream.read(size)):
                pieces.append(piece)
                size -= len(piece)
                self._offset += len(piece)
        except Exception as error:
            self._fault = error
            raise
        return b"".join(pieces)


class ParquetEncoder(Encoder):
    """Gathers rows, then writes one row group to every shard. The first rows set the types."""

    def __init__(self, schema: Any, compression: str | None) -> None:
        self._count = 0
        self._arrow = import_extra("pyarrow", "Parquet")
        self._parquet = import_extra("pyarrow.parquet", "Parquet")
        if schema is not None and not isinstance(schema, self._arrow.Schema):
            raise TypeError(f"schema must be a pyarrow.Schema or None, got {brief(schema)}")
        self._codec = str(compression or "snappy").lower()
        if self._codec not in _CODECS:
            raise ValueError(
                f"compression must be None or one of {_CODECS} for Parquet, got {compression!r}"
            )
        self._given = self._schema = schema
        self._tables: list[Any] = []
        self._merged = 0
        self._bytes = 0
        self._files: list[tuple[Any, _Output]] = []

    def write(self, records: list[Any], sinks: Sequence[Sink]) -> None:
        self._tables.append(self._table([as_row(record, "write_parquet") for record in records]))
        self._bytes += self._tables[-1].nbytes
        if len(self._tables) - self._merged >= 256:  # A tiny table weighs far more than its rows.
            self._tables[self._merged :] = [self._join(self._tables[self._merged :])]
            self._merged += 1
        if self._bytes >= _ROW_GROUPS_BYTES:
            self._flush(sinks)

    def finish(self, sinks: Sequence[Sink]) -> None:
        self._flush(sinks)
        for (writer, output), sink in zip(self._files, sinks, strict=True):
            writer.close()
            sink(output.drain())

    def _table(self, rows: list[Any]) -> Any:
        columns = {}
        for name in dict.fromkeys(name for row in rows for name in row):
            if not isinstance(name, str):
                raise ValueError(f"a row's keys must be column names, got {name!r}")
            if self._given is not None and name not in self._given.names:
                raise ValueError(f"a row has the key {name!r}, which schema= lacks")
            try:
                columns[name] = self._column(name, [_plain(row.get(name)) for row in rows])
            except (self._arrow.ArrowException, OverflowError, TypeError) as error:
                raise ValueError(f"column {name!r}: {error}; see schema=") from None
        if not columns:
            raise ValueError("a Parquet row needs at least one column, got {}")
        return self._arrow.table(columns)

    def _column(self, name: str, values: list[Any]) -> Any:
        if self._given is None:
            return self._arrow.array(values)
        kind = self._given.field(name).type
        try:
            inferred = self._arrow.array(values)
        except (self._arrow.ArrowException, OverflowError):
            return self._arrow.array(values, kind)  # Maps, or integers above 2**63.
        if lost := _fields_lost(inferred.type, kind):
            raise TypeError(f"its type lacks the keys {lost}")
        try:  # Building with the type would cut 1.5 down to 1; a cast refuses to.
            return inferred.cast(kind)
        except self._arrow.ArrowNotImplementedError:
            return self._arrow.array(values, kind)

    def _join(self, tables: list[Any]) -> Any:
        try:
            return self._arrow.concat_tables(tables, promote_options="permissive").combine_chunks()
        except self._arrow.ArrowException as error:
            raise ValueError(f"the rows do not share their types ({error}); pass schema=") from None

    def _flush(self, sinks: Sequence[Sink]) -> None:
        empty = (self._schema or self._arrow.schema([])).empty_table()
        table = self._join([empty, *self._tables])
        self._tables, self._merged, self._bytes = [], 0, 0
        if self._given is not None:
            table = table.cast(self._given)
        elif self._schema is not None and table.schema != self._schema:
            changed = [f"{f.name}: {f.type}" for f in table.schema if f not in list(self._schema)]
            raise ValueError(f"later rows need {changed}, unlike the first ones; pass schema=")
        self._schema = table.schema
        while len(self._files) < len(sinks):
            output = _Output()
            writer = self._parquet.ParquetWriter(
                output, self._schema, compression=self._codec, write_page_checksum=True
            )
            self._files.append((writer, output))
        for first in range(min(len(sinks), table.num_rows)):
            shard = (self._count + first) % len(sinks)
            writer, output = self._files[shard]
            writer.write_table(table[first :: len(sinks)] if len(sinks) > 1 else table)
            sinks[shard](output.drain())
        self._count += table.num_rows


class _Output:
    """Keeps what pyarrow writes, so that a storage fault is raised outside pyarrow."""

    closed = False

    def __init__(self) -> None:
        self._pieces: list[bytes] = []

    def write(self, data: bytes) -> int:
        self._pieces.append(bytes(data))
        return len(data)

    def drain(self) -> bytes:
        pieces, self._pieces = self._pieces, []
        return b"".join(pieces)


def _fields_lost(source: Any, target: Any) -> list[str]:
    """The nested keys that a cast would drop without a word."""
    if hasattr(source, "value_field") and hasattr(target, "value_field"):
        return _fields_lost(source.value_type, target.value_type)
    if not (hasattr(source, "get_field_index") and hasattr(target, "get_field_index")):
        return []
    kept = {field.name: field.type for field in target}
    return [
        name
        for field in source
        for name in (
            _fields_lost(field.type, kept[field.name]) if field.name in kept else [field.name]
        )
    ]


def _plain(value: Any) -> Any:
    """pyarrow takes NumPy scalars and vectors; other arrays become those, keeping their dtype."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if hasattr(value, "detach"):
        value = value.detach().cpu().numpy()
    dimensions = getattr(value, "ndim", None)
    if dimensions is None:
        return value
    return value[()] if dimensions == 0 else value if dimensions == 1 else list(map(_plain, value))
