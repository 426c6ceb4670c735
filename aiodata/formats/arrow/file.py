"""An open Arrow file or stream, read a record batch at a time."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa

from aiodata.elements.arrow.types import nested_types, validated
from aiodata.errors import DataLossError
from aiodata.formats.base.format import Block, Content, RecordError, too_large
from aiodata.formats.tables.format import Part, SeekingSource, Source, TableFormat, block_rows
from aiodata.formats.tables.shaping import Shaper

_RECORD_BATCH = 3  # in the union MessageHeader of Arrow's Message.fbs


class ArrowInput(ABC):
    def __init__(self, table: TableFormat, content: Content, source: Source) -> None:
        self.table, self.content, self.source = table, content, source

    @abstractmethod
    def schema(self) -> pa.Schema: ...

    @abstractmethod
    def open(self) -> Shaper: ...

    @abstractmethod
    def batches(self, start: list[int]) -> Iterator[tuple[list[int], pa.RecordBatch | Exception]]:
        """Each batch from the one at `start` on, or its damage, with the position of its start."""

    @contextmanager
    def reading(self, problem: str, offset: int) -> Iterator[None]:
        """Raises what pyarrow finds wrong with the content as a `DataLossError`."""
        try:
            yield
        except Exception as error:
            self.source.raise_unless_damage(error, self.content.path)
            raise self.content.damage or self.content.error(
                f"{problem} ({error})", offset
            ) from None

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


class ArrowFile(ArrowInput):
    """It has an index, so a damaged batch costs only itself."""

    source: SeekingSource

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


class ArrowStream(ArrowInput):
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
