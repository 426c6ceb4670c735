"""An open Arrow file or stream: read a record batch at a time, or mapped for any row."""

import struct
from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import pyarrow as pa

from aiodata.elements.arrow.types import named_range_index, nested_types, validated
from aiodata.errors import DataLossError
from aiodata.formats.base.format import Block, RecordError, too_large
from aiodata.formats.tables.format import Part, TableFile, TableFormat, block_rows
from aiodata.formats.tables.shaping import Shaper

_RECORD_BATCH = 3  # in the union MessageHeader of Arrow's Message.fbs
_INSTEAD = "Save it without compression, or use block_shuffle"


class _ArrowInput(TableFile):
    @abstractmethod
    def open(self) -> Shaper: ...

    @abstractmethod
    def batches(self, start: list[int]) -> Iterator[tuple[list[int], pa.RecordBatch | Exception]]:
        """Each batch from the one at `start` on, or its damage, with the position of its start."""

    def template(self) -> pa.RecordBatch:
        shaper = self.open()
        if _has_dictionaries(shaper.template().schema):
            for _, batch in self.batches([0, 0]):
                return shaper.template(None if isinstance(batch, Exception) else batch)
        return shaper.template()

    def decode(self, start: list[int], stop: int | None) -> Iterator[Block]:
        shaper, skip = self.open(), start[1]
        for (number, _, *offset), batch in self.batches(start):
            if isinstance(batch, Exception):
                yield Block([], [number + 1, 0], batch)
            else:
                yield from self._slices(shaper, batch, [number, skip, *offset])
            if number + 1 == stop:
                return
            skip = 0

    def _slices(self, shaper: Shaper, batch: pa.RecordBatch, start: list[int]) -> Iterator[Block]:
        number, skip, *offset = start
        rows, limit = batch.num_rows, self.table.max_record_bytes
        if skip >= rows:
            return
        row_bytes = sum(batch.column(name).nbytes for name in shaper.stored) / rows
        if row_bytes > limit:
            problem = f"batch {number}: {too_large(limit)}"
            damage = self.content.error(problem, offset[0] if offset else 0, RecordError)
            yield Block([], [number, rows, *offset], damage)
            return
        size = block_rows(row_bytes)
        for first in range(skip, rows, size):
            end = [number, min(first + size, rows), *offset]
            yield from shaper.blocks(batch.slice(first, size), end)


class ArrowFile(_ArrowInput):
    """It has an index, so a damaged batch costs only itself."""

    def schema(self) -> pa.Schema:
        with self.reading("not a whole Arrow file", self.source.size):
            return pa.ipc.open_file(self.source).schema

    def open(self) -> Shaper:
        schema = self.schema()
        shaper = Shaper(self.table, schema, self.content.path, self.parts)
        self._choose(schema, sorted(map(schema.get_field_index, shaper.stored)) or [0])
        return shaper

    def _choose(self, schema: pa.Schema, fields: list[int]) -> None:
        options = pa.ipc.IpcReadOptions(
            use_threads=False, included_fields=fields if len(fields) < len(schema) else None
        )
        self._reader = pa.ipc.open_file(self.source, options=options)

    def batches(self, start: list[int]) -> Iterator[tuple[list[int], pa.RecordBatch | Exception]]:
        for number in range(start[0], self._reader.num_record_batches):
            try:
                with self.reading(f"batch {number} is damaged", 0):
                    batch = validated(self._reader.get_batch(number))
            except DataLossError as damage:
                batch = damage
            yield [number, 0], batch

    def parts(self) -> list[Part]:
        schema = self.schema()
        wanted = [at for at, name in enumerate(schema.names) if name in (self.table.columns or ())]
        self._choose(schema, wanted[:1] or [0])
        parts = []
        for start, batch in self.batches([0, 0]):
            if isinstance(batch, Exception):
                raise batch
            parts.append(Part(start, batch.num_rows))
        return parts


class ArrowStream(_ArrowInput):
    def schema(self) -> pa.Schema:
        with self.reading("not an Arrow file or stream", 0):
            options = pa.ipc.IpcReadOptions(use_threads=False)
            self._reader = pa.ipc.open_stream(self.source, options=options)
        return self._reader.schema

    def open(self) -> Shaper:
        return Shaper(self.table, self.schema(), self.content.path)

    def batches(self, start: list[int]) -> Iterator[tuple[list[int], pa.RecordBatch | Exception]]:
        content, number = self.content, 0
        # A batch needs the dictionaries that came before it, so only others can be jumped to.
        if start[0] and not _has_dictionaries(self._reader.schema):
            content.resume_at(start[2])
            number = start[0]
        while True:
            offset = content.offset
            with self.reading(f"batch {number} is damaged or cut", offset):
                if (batch := next(self._reader, None)) is None:
                    break
                validated(batch)
            if number >= start[0]:
                yield [number, 0, offset], batch
            number += 1
        if content.peek(1):
            raise ValueError(
                f"{content.path}: more follows the end of the stream at offset {content.offset}; "
                "if streams were joined, read each from a file of its own"
            )

    def parts(self) -> list[Part]:
        """Steps from header to header: pyarrow would read each body too."""
        self.schema()
        content = self.content
        parts: list[Part] = []
        while True:
            offset = content.offset
            with self.reading(f"batch {len(parts)} is damaged or cut", offset):
                size = content.take(4)
                size = content.take(4) if size == b"\xff\xff\xff\xff" else size
                if size in (b"", bytes(4)):
                    return parts
                header = content.take(struct.unpack("<i", size)[0])
                body_bytes, rows = _sizes(header)
                if not content.skip_to(content.offset + body_bytes):
                    raise EOFError("the file ends inside it")
            if rows is not None:
                parts.append(Part([len(parts), 0, offset], rows))


class MappedFile:
    """A local one, in memory."""

    def __init__(self, path: str, room: int) -> None:
        """`room`: how many bytes of compressed columns may be unpacked."""
        self._path = path
        self._batches: list[pa.RecordBatch] = []
        self._checked: set[int] = set()
        self._shaper: tuple[TableFormat, Shaper] | None = None
        self.held_bytes = 0
        with pa.memory_map(path) as file:
            whole = file.read_buffer()  # it keeps the mapping, and needs no open file
        try:
            self._map(whole, room)
        except (pa.ArrowException, OSError) as error:
            raise ValueError(
                f"{path} has no random access: it is compressed as a whole, damaged or not Arrow "
                f"({error}). {_INSTEAD}"
            ) from None
        self.firsts = [0, *accumulate(map(len, self._batches))]
        self.row_bytes = max(whole.size, self.held_bytes) / (self.firsts[-1] or 1)

    def _map(self, whole: pa.Buffer, room: int) -> None:
        if bytes(whole[:6]) == b"ARROW1":
            reader = pa.ipc.open_file(whole)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader = pa.ipc.open_stream(whole)
        self._schema = reader.schema
        mapping = range(whole.address, whole.address + whole.size)
        for batch in batches:
            self._batches.append(batch)
            buffers = filter(None, (each for column in batch.columns for each in column.buffers()))
            self.held_bytes += sum(each.size for each in buffers if each.address not in mapping)
            if self.held_bytes > room:
                raise ValueError(
                    f"{self._path} has compressed columns, and the files are too large to hold in "
                    f"memory for random access. {_INSTEAD}"
                )

    def rows(self, table: TableFormat, wanted: list[int]) -> list[Any]:
        if self._shaper is None or self._shaper[0] is not table:
            whole = [Part([0, 0], self.firsts[-1])]
            self._shaper = table, Shaper(table, self._schema, self._path, lambda: whole)
        slices = list(map(self._row, wanted))
        if len(slices) > 1 and not named_range_index(self._schema):  # which is made from `end`
            slices = pa.Table.from_batches(slices).combine_chunks().to_batches()
        shaped = self._shaper[1].blocks
        blocks = (shaped(part, [0, row + 1]) for part, row in zip(slices, wanted, strict=False))
        return [row for each in blocks for block in each for row in block.records]

    def _row(self, row: int) -> pa.RecordBatch:
        batch = self._batches[number := bisect_right(self.firsts, row) - 1]
        if number not in self._checked:
            try:
                validated(batch)
            except pa.ArrowException as error:
                problem = f"{self._path}: batch {number} is damaged ({error})"
                raise DataLossError(problem, self._path, 0) from None
            self._checked.add(number)
        return batch.slice(row - self.firsts[number], 1)


def _sizes(header: bytes) -> tuple[int, int | None]:
    """From a message's flatbuffer: the length of its body, and its rows if it is a batch."""

    def number(code: str, at: int) -> int:
        return int(struct.unpack_from(f"<{code}", header, at)[0])

    def place(table: int, field: int) -> int:
        index = table - number("i", table)
        entry = 4 + 2 * field
        relative = number("H", index + entry) if entry < number("H", index) else 0
        return relative and table + relative

    def value(code: str, table: int, field: int) -> int:
        return (at := place(table, field)) and number(code, at)

    message = number("I", 0)
    body_bytes = value("q", message, 3)
    if value("B", message, 1) != _RECORD_BATCH:
        return body_bytes, None
    return body_bytes, value("q", place(message, 2) + value("I", message, 2), 0)


def _has_dictionaries(schema: pa.Schema) -> bool:
    return any(pa.types.is_dictionary(each) for kind in schema.types for each in nested_types(kind))
