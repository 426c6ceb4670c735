"""An open Parquet file, read a row group at a time.

The INT96 times of Spark, Hive and Impala hold any year to the nanosecond, which no Arrow type does.
pyarrow wraps 9999-12-31 round to 1816 in nanoseconds, and cuts digits in microseconds, both without
a word. So they are read in both, and given in microseconds unless the file has finer digits.
"""

import io
import os
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from aiodata.elements.arrow.types import has_dtype, is_list, validate
from aiodata.elements.arrow.values import flat_view, list_parts
from aiodata.errors import DataLossError
from aiodata.formats.base.format import (
    Block,
    Content,
    Fetching,
    RecordError,
    Span,
    Stream,
    read_at,
    too_large,
)
from aiodata.formats.tables.format import Part, Source, TableFile, TableFormat, block_rows
from aiodata.formats.tables.shaping import Shaper

_BUFFER_BYTES = 1 << 20  # for each column
_DIRECT_BUFFER_BYTES = 64 << 10  # A larger page is read past it, which spares a copy.
_LEAST_DIRECT_BYTES = 1 << 20  # A smaller file gains less than opening it again costs.
_FIRST_ROWS = 64
_PROBED_ROWS = 1024
_PLANNED_GROUPS, _PLANNED_BYTES = 256, 512 << 20  # of a remote file, to be fetched ahead
_MOST_MICROSECONDS = (2**63 - 1) // 1000 - 1
_NULL_TIME = -(2**63)

_Batches = Iterator[tuple[pa.RecordBatch, ...]]


class _TooLargeError(Exception):
    pass


class ParquetFile(TableFile):
    def __init__(self, table: TableFormat, content: Content, source: Source) -> None:
        super().__init__(table, content, source)
        try:
            with self.reading("not a whole Parquet file", source.size):
                file = _reader(source, _BUFFER_BYTES, "us", None)
                self._schema, self._metadata = file.schema_arrow, file.metadata
                leaves = zip(file.reader.column_paths, file.schema, strict=True)
                self._int96 = {path[0] for path, leaf in leaves if leaf.physical_type == "INT96"}
        except DataLossError:
            if content.damage is None and read_at(source, 0, 4) == b"PARE":
                raise ValueError(f"{content.path} is encrypted; decrypt it first") from None
            raise
        self._readers = [file]  # and one in nanoseconds, if INT96 columns are read
        self._direct: pq.ParquetFile | None = None
        self._groups = range(file.num_row_groups)

    def schema(self) -> pa.Schema:
        """With the keys that were added to the footer after the schema was stored."""
        keys = {**(self._metadata.metadata or {}), **(self._schema.metadata or {})}
        keys.pop(b"ARROW:schema", None)
        return self._schema.with_metadata(keys) if keys else self._schema

    def _choose_columns(self) -> None:
        schema = self.schema()
        self._shaper = Shaper(self.table, schema, self.content.path, self.parts)
        fields = list(map(schema.field, self._shaper.stored))
        self._varying = [f.name for f in fields if not has_dtype(f.type)]
        self._fixed_bytes = sum(f.type.bit_width for f in fields if has_dtype(f.type)) / 8
        self._has_dictionaries = any(pa.types.is_dictionary(field.type) for field in fields)
        self._times = [name for name in self._shaper.stored if name in self._int96]
        self._fine: set[str] = set()  # the times whose first rows have nanoseconds
        if self._times:
            self._readers.append(_reader(self.source, _BUFFER_BYTES, "ns", self._metadata))
            if first := self._first_batches():
                self._fine = {n for n in self._times if _losses(first[0][n], first[1][n])[0]}

    def close(self) -> None:
        for file in self._readers:
            file.close()
        if self._direct is not None:
            self._direct.close(force=True)

    def _rows(self, group: int) -> int:
        return int(self._metadata.row_group(group).num_rows)

    def parts(self) -> list[Part]:
        return [Part([group, 0], self._rows(group)) for group in self._groups]

    def template(self) -> pa.RecordBatch:
        self._choose_columns()
        if (self._times or self._has_dictionaries) and (first := self._first_batches()):
            return self._shaper.template(self._exact(*first))
        return self._shaper.template()

    def _first_batches(self) -> tuple[pa.RecordBatch, ...]:
        """The first rows from each reader; none if there are none, or they are damaged."""
        try:
            group = next(filter(self._rows, self._groups))
            return next(self._read(self._readers, group, _PROBED_ROWS))
        except Exception as error:
            self.raise_unless_damage(error)
            return ()

    def _read(self, readers: list[pq.ParquetFile], group: int, size: int) -> _Batches:
        """Batches of the chosen columns, each with its INT96 columns in nanoseconds, if any."""
        wanted = zip(readers, (self._shaper.stored, self._times), strict=False)
        each = [
            file.iter_batches(size, [group], names, use_threads=False) for file, names in wanted
        ]
        return zip(*each, strict=True)

    def _exact(self, micro: pa.RecordBatch, nano: pa.RecordBatch = None) -> pa.RecordBatch:
        """`micro`, with each INT96 column in a unit that changes none of these rows."""
        for name in self._times:
            cut, wrapped = _losses(micro[name], nano[name])
            if cut and wrapped:
                raise ValueError(
                    f"{self.content.path}: column {name!r} has nanoseconds, and also years outside "
                    "1677 to 2262, which no Arrow type holds together; leave it out with columns="
                )
            if cut or (name in self._fine and not wrapped):
                index = micro.schema.get_field_index(name)
                micro = micro.set_column(index, nano.schema.field(name), nano[name])
        return micro

    def decode(self, start: list[int], stop: int | None) -> Iterator[Block]:
        self._choose_columns()
        groups, skip, stream = self._groups[start[0] : stop], start[1], self.source.stream
        wanted = self._may_match(groups)
        fetches: Iterator[None] = iter(())
        if isinstance(stream, Fetching):
            fetches = _fetching_ahead(stream, self._spans(sorted(wanted), self._shaper.stored))
        elif not self._times and self.source.size >= _LEAST_DIRECT_BYTES:
            self._direct = _direct_reader(stream, self._metadata)
        for group in groups:
            if group in wanted:
                next(fetches, None)
                yield from self._blocks(group, skip)
            else:
                yield Block([], [group + 1, 0], pruned=self._rows(group) - skip)
            skip = 0

    def _spans(self, groups: Iterable[int], columns: list[str]) -> Iterator[list[Span]]:
        """The ranges of each row group: pyarrow asks for every column chunk before it decodes one.

        `RowGroupMetaData.column` would give them too, but on a damaged index it aborts the process.
        """
        recorder = _Recorder(self.source.stream)
        file = pq.ParquetFile(recorder, metadata=self._metadata, pre_buffer=False)
        for group in groups:
            recorder.spans = []
            with suppress(pa.ArrowException, OSError, MemoryError):  # Zeros are no page.
                next(file.iter_batches(1, [group], columns, use_threads=False), None)
            yield recorder.spans

    def _may_match(self, groups: range) -> Collection[int]:
        table, source, pruner = self.table, self.source, self.table.pruner
        if not pruner or self._times or not self._is_sound(pruner.consulted(self._schema.names)):
            return groups
        source.seek(-8, os.SEEK_END)
        source.seek(-8 - int.from_bytes(source.read(4), "little"), os.SEEK_END)
        footer, schemas = b"PAR1" + source.read(), (self._schema, self._shaper.schema)
        found = pruner.row_groups(table, self.content.path, footer, *schemas)
        return groups if found is None else found.intersection(groups)

    def _is_sound(self, names: list[str]) -> bool:
        """Whether pyarrow accepts the index of these columns. Pruning aborts the process if not.

        It also does for a minimum or maximum that is too short, which no public call can detect.
        """
        schema, prefixes = self._metadata.schema, tuple(f"{name}." for name in names)
        leaves = [n for n in range(len(schema)) if f"{schema[n].path}.".startswith(prefixes)]
        for group, spans in enumerate(self._spans(self._groups, names)):
            if len(spans) != len(leaves):
                return False
            chunk = self._metadata.row_group(group).column  # safe to call after the dry run
            if any(chunk(n).physical_type != schema[n].physical_type for n in leaves):
                return False
        return True

    def _blocks(self, group: int, skip: int) -> Iterator[Block]:
        self.source.lowest_read = self.source.size
        readers = self._readers if self._direct is None else [self._direct]
        if skip >= self._rows(group):
            return
        batches, row = self._batches(readers, group, skip), 0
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
                yield from self._shaper.blocks(self._exact(*read).slice(first), [group, row])
        yield Block([], [group + 1, 0], damage)

    def _damage_of(self, group: int, error: Exception) -> DataLossError:
        """Raises if the file is not at fault."""
        content, source = self.content, self.source
        if isinstance(error, _TooLargeError):
            problem = f"row group {group}: {too_large(self.table.max_record_bytes)}"
            return content.error(problem, source.lowest_read, RecordError)
        self.raise_unless_damage(error)
        problem = f"row group {group} is damaged ({str(error).strip()})"
        return content.error(problem, source.lowest_read)

    def _batches(self, readers: list[pq.ParquetFile], group: int, skip: int) -> _Batches:
        # Not metadata.column(): on a damaged index it aborts the process.
        metadata = self._metadata.row_group(group)
        rows, seen, limit = metadata.num_rows, 0, self.table.max_record_bytes
        row_bytes, columns = metadata.total_byte_size / rows, len(self._shaper.stored)
        if row_bytes > limit and not self.table.columns:
            raise _TooLargeError
        # The index counts unread columns and not what dictionaries hide, so start small.
        small = min(block_rows(row_bytes), _FIRST_ROWS)
        size = small if self._varying else block_rows(self._fixed_bytes, columns)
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


class _Recorder(Source):
    """Answers every read with zeros, which take no memory until they are touched."""

    spans: list[Span]

    def _read(self, size: int) -> bytes:
        start, size = self.offset, max(min(size, self.size - self.offset), 0)
        self.spans.append((start, self.seek(start + size)))
        return bytes(size)


def _fetching_ahead(stream: Fetching, groups: Iterator[list[Span]]) -> Iterator[None]:
    """Each step has one row group and the next ones fetched, and the earlier ones freed."""
    planned: deque[list[Span]] = deque()
    size = 0
    while True:
        while len(planned) < _PLANNED_GROUPS and size < _PLANNED_BYTES:
            if (spans := next(groups, None)) is None:
                break
            planned.append(spans)
            size += sum(end - start for start, end in spans)
        stream.expect([span for spans in planned for span in spans])
        yield
        size -= sum(end - start for start, end in planned.popleft())


def _reader(
    source: Source | pa.OSFile, buffer_bytes: int, int96_unit: str, metadata: pq.FileMetaData | None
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


def _losses(micro: pa.Array, nano: pa.Array) -> tuple[bool, bool]:
    """Whether microseconds cut a time, and whether nanoseconds wrap one round."""
    if micro.type == nano.type:
        return False, False
    if pa.types.is_timestamp(micro.type):
        coarse, fine = (np.asarray(flat_view(each, True)).view(np.int64) for each in (micro, nano))
        coarse, fine = coarse[coarse != _NULL_TIME], fine[coarse != _NULL_TIME]
        return bool((coarse * 1000 != fine).any()), bool((abs(coarse) > _MOST_MICROSECONDS).any())
    if is_list(micro.type) or pa.types.is_map(micro.type):
        return _losses(list_parts(micro)[0], list_parts(nano)[0])
    inner = [_losses(*pair) for pair in zip(micro.flatten(), nano.flatten(), strict=True)]
    return any(cut for cut, _ in inner), any(wrapped for _, wrapped in inner)
