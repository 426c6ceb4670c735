"""Turns the record batches of a file into the blocks that the reader's arguments ask for."""

from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from aiodata.elements.arrow.types import (
    column_type,
    column_types,
    empty_batch,
    named_range_index,
    repeated_names,
    without_range_index,
)
from aiodata.elements.arrow.values import DecodedColumns
from aiodata.formats.base.format import Block, brief
from aiodata.formats.tables.format import Part, TableFormat

if TYPE_CHECKING:
    from aiodata.elements.arrow.building import Filler

# Their readers trust these keys over the file's own schema, so they must not outlast the columns.
_FOREIGN_SCHEMAS = (b"org.apache.spark.sql.parquet.row.metadata", b"parquet.avro.schema")


class Shaper:
    """Chooses the columns, adds those that the file does not store, and fills or refuses nulls."""

    def __init__(
        self,
        table: TableFormat,
        schema: pa.Schema,
        path: str,
        parts: Callable[[], list[Part]] | None = None,
    ) -> None:
        self._path = path
        self._numpy = table.values == "numpy"
        stored: list[str] = schema.names
        #: Makes a column from the number of its part, that of its first row there, and its length.
        self._made: dict[str, Callable[[int, int, int], pa.Array]] = {}
        if parts is not None and (index := named_range_index(schema)):
            self._number_rows(*index, parts())
        index_name = next(iter(self._made), None)
        partitions = table.partition_columns(path)
        own = column_types(schema, table.columns) if table.common else {}
        for name, kind in table.common.items() if own != table.common else ():
            is_absent = name not in stored and name not in partitions and name != index_name
            if is_absent or (own.get(name) == pa.null() != kind):
                self._made[name] = lambda _, __, rows, kind=kind: pa.nulls(rows, kind)  # type: ignore[misc]
            elif own.get(name, kind) != kind:
                column_type(name, kind, own[name], path)
        present = dict.fromkeys([*(table.common if self._made else ()), *stored, *self._made])
        unweighed = [name for name in self._made if name not in stored]
        for key, (value, kind) in partitions.items():
            if key not in stored:  # polars also stores them in the file, with their real types.
                one = present[key] = pa.scalar(value, pa.type_for_alias(kind))
                self._made[key] = lambda _, __, rows, one=one: pa.repeat(one, rows)  # type: ignore[misc]
        self._names = list(table.columns or present)
        self._unweighed = [name for name in unweighed if name in self._names]
        if missing := [name for name in self._names if name not in present]:
            raise ValueError(
                f"{path}: columns names {missing}, but the file has {brief([*present])}"
            )
        #: The columns to read from the file.
        self.stored = [name for name in self._names if name not in self._made]
        if len(set(stored)) < len(stored) and (
            repeated := sorted({name for name in self.stored if stored.count(name) > 1})
        ):
            raise ValueError(
                f"{path}: several columns are called {repeated}; pass columns= to read the others"
            )
        for field in map(schema.field, self.stored):
            if field.type.num_fields and (repeated := repeated_names(field.type)):
                raise ValueError(
                    f"{path}: in column {field.name!r}, several fields are called {repeated}; "
                    "pass columns= to read the others"
                )
        metadata = without_range_index(schema, stored_as=index_name).metadata
        if metadata and self._names != stored:
            metadata = {key: text for key, text in metadata.items() if key not in _FOREIGN_SCHEMAS}
        fields = [
            (name, self._made[name](0, 0, 0).type) if name in self._made else schema.field(name)
            for name in self._names
        ]
        self.schema = pa.schema(fields, metadata)
        each = dict(table.fill_null) if isinstance(table.fill_null, tuple) else None
        if unknown := [name for name in each or () if name not in present]:
            raise ValueError(
                f"{path}: fill_null names {unknown}, but the file has {brief([*present])}"
            )
        self._fillers: list[Filler] = []
        if self._numpy or table.fill_null is not None:
            from aiodata.elements.arrow import building

            values = [table.fill_null if each is None else each.get(name) for name in self._names]
            self._fillers = [building.Filler(v, self._numpy, each is not None) for v in values]

    def _number_rows(self, name: str, labels: range, parts: list[Part]) -> None:
        """pandas stores an index of evenly spaced numbers only as their range."""
        firsts = [0, *accumulate(part.rows for part in parts)]

        def numbers(part: int, row: int, rows: int) -> pa.Array:
            own = labels[firsts[part] + row :][:rows]
            return pa.array(np.arange(own.start, own.stop, own.step, dtype=np.int64))

        if firsts[-1] == len(labels):  # Else it is that of a frame which this file is a part of.
            self._made[name] = numbers

    def template(self, batch: pa.RecordBatch | None = None) -> pa.RecordBatch:
        """No rows, with the dictionaries of `batch`."""
        return (
            empty_batch(self.schema) if batch is None else self._arranged(batch.slice(0, 0), [0, 0])
        )

    def blocks(self, batch: pa.RecordBatch, end: list[int]) -> Iterator[Block]:
        """The block that ends at `end`, a part's number and row. Raises at a refused null."""
        batch = self._arranged(batch, end)
        try:
            filled = self._filled(batch)
        except ValueError as error:
            if batch.num_rows == 1:
                raise ValueError(f"{self._path}: {error}") from None
            # The rows before the null come first, wherever the batch began.
            half = batch.num_rows // 2
            middle = [end[0], end[1] - batch.num_rows + half, *end[2:]]
            yield from self.blocks(batch.slice(0, half), middle)
            yield from self.blocks(batch.slice(half), end)
        else:
            rows = DecodedColumns(filled, numpy=self._numpy, typed=True)
            yield Block(rows, end, unweighed=self._unweighed)

    def _arranged(self, batch: pa.RecordBatch, end: list[int]) -> pa.RecordBatch:
        if not self._made and batch.schema.names == self._names:
            return batch.replace_schema_metadata(self.schema.metadata)
        rows = batch.num_rows
        arrays = [
            self._made[name](end[0], end[1] - rows, rows) if name in self._made else batch[name]
            for name in self._names
        ]
        return _with_arrays(self.schema, arrays)

    def _filled(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        if not self._fillers:
            return batch
        arrays, filled = batch.columns, []
        for name, array, filler in zip(self._names, arrays, self._fillers, strict=True):
            try:
                filled.append(filler.filled(array))
            except ValueError as error:
                raise ValueError(f"column {name!r} {error}") from None
        unchanged = all(new is old for new, old in zip(filled, arrays, strict=True))
        return batch if unchanged else _with_arrays(batch.schema, filled)


def _with_arrays(schema: pa.Schema, arrays: list[pa.Array]) -> pa.RecordBatch:
    fields = [field.with_type(array.type) for field, array in zip(schema, arrays, strict=True)]
    return pa.RecordBatch.from_arrays(arrays, schema=pa.schema(fields, schema.metadata))
