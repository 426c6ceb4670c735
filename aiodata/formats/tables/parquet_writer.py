"""Writes Parquet. It imports pyarrow, so import it on first use."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from aiodata.elements.arrow.tables import TableBuilder, weight_of
from aiodata.elements.arrow.types import nested_types
from aiodata.elements.arrow.values import ArrowColumns, blocks_of_table
from aiodata.elements.columns import Columns, RowBuffer
from aiodata.elements.structure import is_arrow_batch
from aiodata.formats.base.encoder import PartEncoder, Sink, as_table_rows
from aiodata.formats.base.format import brief
from aiodata.log import advise

_ROW_GROUPS_BYTES = 32 << 20
_RUN_BYTES = 1 << 20
_MOST_RUN_ROWS = 8192
_CODECS = ("snappy", "zstd", "gzip", "brotli", "lz4", "none")


class ParquetEncoder(PartEncoder):
    """Gathers rows, then writes one row group to every shard. The first rows set the types.

    Rows are converted in runs whose lengths follow from the rows alone, so neither the files nor
    the errors depend on how the rows arrived.
    """

    takes_columns = True

    def __init__(self, schema: Any, compression: str | None) -> None:
        if schema is not None and not isinstance(schema, pa.Schema):
            raise TypeError(f"schema must be a pyarrow.Schema or None, got {brief(schema)}")
        self._codec = str(compression or "snappy").lower()
        if self._codec not in _CODECS:
            raise ValueError(
                f"compression must be None or one of {_CODECS} for Parquet, got {compression!r}"
            )
        #: Its `template` may be set before the first row.
        self.builder = TableBuilder(schema, advice=f"; {'see' if schema else 'pass'} schema=")
        self._schema: pa.Schema | None = None  # that of the files, once they are begun
        self._given_schema = schema
        self._warned = False
        self._rows = RowBuffer()
        self._run = 1
        self._batches: list[pa.RecordBatch] = []
        self._bytes = 0
        self._count = 0
        self._files: list[tuple[Any, io.BytesIO]] = []
        self._converted_rows = self._converted_bytes = 0
        self._row_bytes = 0.0  # in the last run

    def begin_part(self, carried: Mapping[str, Any]) -> None:
        self._files, self._count = [], 0
        self._converted_rows = self._converted_bytes = 0
        if not carried:
            return
        schema = pa.ipc.read_schema(pa.py_buffer(carried["schema"]))
        if self._given_schema not in (None, schema):
            fields = ", ".join(f"{field.name}: {field.type}" for field in schema)
            raise ValueError(f"schema= differs from that of the earlier parts ({fields})")
        self._schema = schema
        untyped = [f.name for f in schema if pa.null() in nested_types(f.type)]
        if untyped and self._given_schema is None and not self._warned:
            self._warned = True
            advise(
                f"the first part has no value to give a type to {untyped}, and all parts share "
                "its schema, so a later value there will be an error; pass schema="
            )

    def carry(self) -> dict[str, Any]:
        return {} if self._schema is None else {"schema": self._schema.serialize().to_pybytes()}

    def extent(self, records: int, written: int) -> tuple[int, int]:
        waiting = len(self._rows)
        size = self._converted_bytes + round(waiting * self._row_bytes)
        return self._converted_rows + waiting, size

    def write(self, records: Sequence[Any], sinks: Sequence[Sink]) -> None:
        if isinstance(records, Columns) or not any(map(is_arrow_batch, set(map(type, records)))):
            self._rows += records
        else:
            self._add_mixed(records)
        while len(self._rows) >= self._run:
            self._convert_run()
            if self._bytes >= _ROW_GROUPS_BYTES:
                self._flush(sinks)

    def _add_mixed(self, records: Sequence[Any]) -> None:
        for record in records:
            if not is_arrow_batch(type(record)):
                self._rows += [record]
                continue
            self.builder.adopt(record)
            for block in blocks_of_table(record):
                self._rows += block

    def finish(self, sinks: Sequence[Sink]) -> None:
        if self._rows:
            self._convert_run()
        self._flush(sinks)
        for (writer, output), sink in zip(self._files, sinks, strict=True):
            writer.close()
            sink(_drained(output))

    def _convert_run(self) -> None:
        rows = self._rows[: self._run]
        del self._rows[: self._run]
        batch = self.builder.batch(as_table_rows(rows, "write_parquet"))
        self._batches.append(batch)
        weight = sum(map(weight_of, batch.columns))
        self._bytes += weight
        self._converted_rows += len(rows)
        self._converted_bytes += weight
        self._row_bytes = weight / len(rows)
        fitting = _RUN_BYTES * len(rows) // max(weight, 1)
        self._run = max(min(fitting, 8 * self._run, _MOST_RUN_ROWS), 1)

    def _flush(self, sinks: Sequence[Sink]) -> None:
        table = self.builder.table(self._batches, self._schema)
        self._batches, self._bytes = [], 0
        if self._schema is None:
            _check_writable(table)
            self._schema = table.schema
        table = _without_view_dictionaries(table)
        while len(self._files) < len(sinks):
            output = io.BytesIO()
            writer = pq.ParquetWriter(
                output, table.schema, compression=self._codec, write_page_checksum=True
            )
            self._files.append((writer, output))
        for first in range(min(len(sinks), table.num_rows)):
            shard = (self._count + first) % len(sinks)
            writer, output = self._files[shard]
            writer.write_table(_every(table, first, len(sinks)))
            sinks[shard](_drained(output))
        self._count += table.num_rows


def _without_view_dictionaries(table: pa.Table) -> pa.Table:
    """pyarrow cannot write the categoricals of polars' Arrow files as they are."""
    for index, field in enumerate(table.schema):
        kind = field.type
        if pa.types.is_dictionary(kind) and kind.value_type == pa.string_view():
            plain = pa.dictionary(kind.index_type, pa.large_string(), kind.ordered)
            table = table.set_column(index, field.with_type(plain), table[index].cast(plain))
    return table


def _check_writable(table: pa.Table) -> None:
    if table.num_rows and not table.num_columns:
        raise ValueError(
            "every row is {}, and a Parquet file needs at least one column; give the rows a "
            "key, or pass schema="
        )
    for field in table.schema:
        if any(each == pa.struct([]) for each in nested_types(field.type)):
            raise ValueError(
                f"column {field.name!r} holds only {{}} where a struct belongs, and Parquet "
                "cannot store one without fields; replace {} with None, or pass schema="
            )
        try:
            pq.ParquetWriter(io.BytesIO(), pa.schema([field])).close()
        except pa.ArrowNotImplementedError:
            raise ValueError(
                f"column {field.name!r} has the type {field.type}, which Parquet cannot "
                "store; convert it first, or leave it out"
            ) from None


def _every(table: pa.Table, first: int, step: int) -> pa.Table:
    """`table[first::step]`, for all types."""
    if step == 1:
        return table
    chosen = []
    for batch in table.to_batches():
        chosen.append(ArrowColumns(batch)[first::step].record_batch())
        first = (first - batch.num_rows) % step
    return pa.Table.from_batches(chosen, table.schema)


def _drained(output: io.BytesIO) -> bytes:
    """pyarrow writes to memory, so that a storage fault is raised outside it."""
    data = output.getvalue()
    output.truncate(output.seek(0))
    return data
