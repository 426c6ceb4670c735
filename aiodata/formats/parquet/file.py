"""An open Parquet file, read a row group at a time."""

import io
import os
from collections.abc import Collection, Iterator
from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq

from aiodata.elements.arrow.types import has_dtype, validate
from aiodata.errors import DataLossError
from aiodata.formats.base.format import (
    Block,
    Content,
    Fetching,
    RecordError,
    Stream,
    too_large,
)
from aiodata.formats.parquet.int96 import Int96Times, int96_columns
from aiodata.formats.parquet.ranges import ColumnRanges, DryRun
from aiodata.formats.tables.format import Part, SeekingSource, TableFormat, block_rows
from aiodata.formats.tables.shaping import Shaper

_BUFFER_BYTES = 1 << 20  # for each column
_DIRECT_BUFFER_BYTES = 64 << 10  # A larger page is read past it, which spares a copy.
_LEAST_DIRECT_BYTES = 1 << 20  # A smaller file gains less than opening it again costs.
_FIRST_ROWS = 64
_PROBED_ROWS = 1024

_Batches = Iterator[tuple[pa.RecordBatch, ...]]


class _TooLargeError(Exception):
    pass


class ParquetFile:
    def __init__(self, table: TableFormat, content: Content, source: SeekingSource) -> None:
        self._table, self._content, self._source = table, content, source
        self._readers: list[pq.ParquetFile] = []
        self._direct: pq.ParquetFile | None = None
        try:
            file = _reader(source, _BUFFER_BYTES, "us", None)
            self._readers.append(file)
            self._schema = file.schema_arrow
            self._int96_names = int96_columns(file)
        except Exception as error:
            source.raise_unless_damage(error, content.path)
            if content.damage is None and _is_encrypted(source):
                raise ValueError(f"{content.path} is encrypted; decrypt it first") from None
            problem = f"not a whole Parquet file ({error})"
            raise content.damage or content.error(problem, source.size) from None
        self._metadata = file.metadata
        self.row_groups: int = file.num_row_groups

    def schema(self) -> pa.Schema:
        """With the keys that were added to the footer after the schema was stored."""
        keys = {**(self._metadata.metadata or {}), **(self._schema.metadata or {})}
        keys.pop(b"ARROW:schema", None)
        return self._schema.with_metadata(keys) if keys else self._schema

    def _choose_columns(self) -> None:
        schema, source, content = self.schema(), self._source, self._content
        self._shaper = Shaper(self._table, schema, content.path, self.parts)
        fields = list(map(schema.field, self._shaper.stored))
        self._varying = [f.name for f in fields if not has_dtype(f.type)]
        self._fixed_bytes = sum(f.type.bit_width for f in fields if has_dtype(f.type)) / 8
        self._has_dictionaries = any(pa.types.is_dictionary(field.type) for field in fields)
        self._int96: Int96Times | None = None
        if chosen := [name for name in self._shaper.stored if name in self._int96_names]:
            self._readers.append(_reader(source, _BUFFER_BYTES, "ns", self._metadata))
            self._int96 = Int96Times(chosen, content.path)
            self._int96.choose_units(self._first_batches())

    def close(self) -> None:
        for file in self._readers:
            file.close()
        if self._direct is not None:
            self._direct.close(force=True)

    def rows(self, group: int) -> int:
        return int(self._metadata.row_group(group).num_rows)

    def parts(self) -> list[Part]:
        return [Part([group, 0], self.rows(group)) for group in range(self.row_groups)]

    def decode(self, start: list[int], stop: int | None) -> Iterator[Block]:
        self._choose_columns()
        return self.read(range(start[0], self.row_groups if stop is None else stop), start[1])

    def template(self) -> pa.RecordBatch:
        self._choose_columns()
        if (self._int96 or self._has_dictionaries) and (first := self._first_batches()):
            return self._shaper.template(self._int96.exact(*first) if self._int96 else first[0])
        return self._shaper.template()

    def _first_batches(self) -> tuple[pa.RecordBatch, ...]:
        """The first rows from each reader; none if there are none, or they are damaged."""
        try:
            groups = [group for group in range(self.row_groups) if self.rows(group)][:1]
            return next(self._read(self._readers, groups[0], _PROBED_ROWS))
        except Exception as error:
            self._source.raise_unless_damage(error, self._content.path)
            return ()

    def _read(self, readers: list[pq.ParquetFile], group: int, size: int) -> _Batches:
        """Batches of the chosen columns, each with its INT96 columns in nanoseconds, if any."""
        wanted = [self._shaper.stored, *([self._int96.names] if self._int96 else [])]
        return zip(
            *[
                file.iter_batches(size, [group], columns, use_threads=False)
                for file, columns in zip(readers, wanted, strict=True)
            ],
            strict=True,
        )

    def read(self, groups: range, skip: int) -> Iterator[Block]:
        """The blocks of these row groups, after `skip` rows of the first."""
        source, ranges, wanted = self._source, None, self._may_match(groups)
        if isinstance(source.stream, Fetching):
            columns = self._shaper.stored
            ranges = ColumnRanges(source.stream, source, self._metadata, columns, sorted(wanted))
        elif self._int96 is None and source.size >= _LEAST_DIRECT_BYTES:
            self._direct = _direct_reader(source.stream, self._metadata)
        for group in groups:
            if group in wanted:
                if ranges is not None:
                    ranges.reach(group)
                yield from self.blocks(group, skip)
            else:
                yield Block([], [group + 1, 0], pruned=self.rows(group) - skip)
            skip = 0

    def _may_match(self, groups: range) -> Collection[int]:
        table, source, pruner = self._table, self._source, self._table.pruner
        if (
            pruner is None
            or self._int96
            or not self._is_sound(pruner.consulted(self._schema.names))
        ):
            return groups
        source.seek(-8, os.SEEK_END)
        source.seek(-8 - int.from_bytes(source.read(4), "little"), os.SEEK_END)
        footer, schemas = b"PAR1" + source.read(), (self._schema, self._shaper.schema)
        found = pruner.row_groups(table, self._content.path, footer, *schemas)
        return groups if found is None else found.intersection(groups)

    def _is_sound(self, names: list[str]) -> bool:
        """Whether pyarrow accepts the index of these columns. Pruning aborts the process if not.

        It also does for a minimum or maximum that is too short, which no public call can detect.
        """
        schema, dry_run = self._metadata.schema, DryRun(self._source, self._metadata, names)
        prefixes = tuple(f"{name}." for name in names)
        leaves = [n for n in range(len(schema)) if f"{schema[n].path}.".startswith(prefixes)]
        for group in range(self.row_groups):
            if len(dry_run.spans(group)) != len(leaves):
                return False
            chunk = self._metadata.row_group(group).column  # safe to call after the dry run
            if any(chunk(n).physical_type != schema[n].physical_type for n in leaves):
                return False
        return True

    def blocks(self, group: int, skip: int) -> Iterator[Block]:
        self._source.lowest_read = self._source.size
        readers = self._readers if self._direct is None else [self._direct]
        batches: _Batches = iter(())
        if skip < self.rows(group):
            batches = self._batches(readers, group, skip)
        row = 0
        while True:
            try:
                read = next(batches, None)
            except Exception as error:
                if readers is self._readers:
                    damage = self._damage_of(group, error)
                    break
                # Only `source` can tell damage from a failing disk, and where the damage is.
                readers, skip = self._readers, max(skip, row)
                batches, row = self._batches(readers, group, skip), 0
                continue
            if read is None:
                return
            first, row = max(skip - row, 0), row + read[0].num_rows
            if row > skip:
                batch = self._int96.exact(*read) if self._int96 else read[0]
                yield from self._shaper.blocks(batch.slice(first), [group, row])
        yield Block([], [group + 1, 0], damage)

    def _damage_of(self, group: int, error: Exception) -> DataLossError:
        """Raises if the file is not at fault."""
        content, source = self._content, self._source
        if isinstance(error, _TooLargeError):
            problem = f"row group {group}: {too_large(self._table.max_record_bytes)}"
            return content.error(problem, source.lowest_read, RecordError)
        source.raise_unless_damage(error, content.path)
        problem = f"row group {group} is damaged ({str(error).strip()})"
        return content.error(problem, source.lowest_read)

    def _batches(self, readers: list[pq.ParquetFile], group: int, skip: int) -> _Batches:
        # Not metadata.column(): on a damaged index it aborts the process.
        metadata = self._metadata.row_group(group)
        rows, seen, limit = metadata.num_rows, 0, self._table.max_record_bytes
        row_bytes, columns = metadata.total_byte_size / rows, len(self._shaper.stored)
        if row_bytes > limit and not self._table.columns:
            raise _TooLargeError
        # The index counts unread columns and not what dictionaries hide, so start small.
        size = (
            min(block_rows(row_bytes), _FIRST_ROWS)
            if self._varying
            else block_rows(self._fixed_bytes, columns)
        )
        for read in self._read(readers, group, size):
            varying = list(map(read[0].column, self._varying))
            count = read[0].num_rows
            row_bytes = self._fixed_bytes + sum(map(_own_bytes, varying)) / max(count, 1)
            if row_bytes > limit:
                raise _TooLargeError
            size = min(block_rows(row_bytes, columns), 16 * size)
            for file in readers:
                file.reader.set_batch_size(size)
            seen += count
            if seen > skip:
                for array in varying:
                    validate(array)
            yield read
        if seen != rows:
            raise ValueError(f"it holds {seen} rows, not {rows}")


def _reader(
    source: SeekingSource | pa.OSFile,
    buffer_bytes: int,
    int96_unit: str,
    metadata: pq.FileMetaData | None,
) -> pq.ParquetFile:
    return pq.ParquetFile(
        source,
        metadata=metadata,
        buffer_size=buffer_bytes,
        pre_buffer=False,
        coerce_int96_timestamp_unit=int96_unit,
        page_checksum_verification=True,
    )


def _direct_reader(stream: Stream, metadata: pq.FileMetaData) -> pq.ParquetFile | None:
    """One that reads a local file itself, without the GIL and a copy. That gains about 6%."""
    if type(stream) is not io.FileIO:
        return None
    with suppress(OSError):  # The name may be gone, or another file's by now.
        file = pa.OSFile(os.fsencode(stream.name))
        if os.path.sameopenfile(file.fileno(), stream.fileno()):
            return _reader(file, _DIRECT_BUFFER_BYTES, "us", metadata)
        file.close()
    return None


def _own_bytes(array: pa.Array) -> int:
    """Every batch shares the whole dictionary, so count a row as one of its entries."""
    if not pa.types.is_dictionary(array.type):
        return int(array.nbytes)
    entries = array.dictionary
    return int(array.indices.nbytes + len(array) * entries.nbytes // max(len(entries), 1))


def _is_encrypted(source: SeekingSource) -> bool:
    source.seek(0)
    return source.read(4) == b"PARE"
