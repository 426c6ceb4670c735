"""A local Arrow file or stream, mapped into memory so that any row can be read."""

from bisect import bisect_right
from itertools import accumulate
from typing import Any

import pyarrow as pa

from aiodata.elements.arrow.types import named_range_index, validated
from aiodata.errors import DataLossError
from aiodata.formats.tables.format import Part, TableFormat
from aiodata.formats.tables.shaping import Shaper

_INSTEAD = "Save it without compression, or use block_shuffle"


class MappedFile:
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
