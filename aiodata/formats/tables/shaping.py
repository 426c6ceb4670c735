"""Turns the record batches of a file into the blocks that the reader's arguments ask for."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pyarrow as pa

from aiodata.elements.arrow.decoded import DecodedColumns
from aiodata.elements.arrow.types import empty_batch, repeated_names
from aiodata.formats.base.blocks import Block, brief
from aiodata.formats.tables.format import TableFormat
from aiodata.formats.tables.partitions import partition_texts, partition_value

if TYPE_CHECKING:
    from aiodata.elements.arrow.nulls import Filler


class Shaper:
    """Chooses the columns, adds those of the folders, and fills or refuses nulls."""

    def __init__(self, table: TableFormat, schema: pa.Schema, path: str) -> None:
        self._path = path
        self._numpy = table.values == "numpy"
        stored: list[str] = schema.names
        texts = partition_texts(path) if table.partitions else {}
        kinds = (
            dict.fromkeys(texts, "string")
            if isinstance(table.partitions, str)
            else dict(table.partitions)
        )
        self._constants = {
            key: pa.scalar(partition_value(texts.get(key), kind), pa.type_for_alias(kind))
            for key, kind in kinds.items()
            if key not in stored  # polars also stores them in the file, with their real types.
        }
        present = [*stored, *self._constants]
        self._names = list(table.columns or present)
        if missing := [name for name in self._names if name not in present]:
            raise ValueError(f"{path}: columns names {missing}, but the file has {brief(present)}")
        #: The columns to read from the file.
        self.stored = [name for name in self._names if name not in self._constants]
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
        self._schema = pa.schema(
            [
                (name, self._constants[name].type)
                if name in self._constants
                else schema.field(name)
                for name in self._names
            ],
            schema.metadata,
        )
        each = dict(table.fill_null) if isinstance(table.fill_null, tuple) else None
        if unknown := [name for name in each or () if name not in present]:
            raise ValueError(
                f"{path}: fill_null names {unknown}, but the file has {brief(present)}"
            )
        self._fillers: list[Filler] = []
        if self._numpy or table.fill_null is not None:
            from aiodata.elements.arrow import nulls

            values = [table.fill_null if each is None else each.get(name) for name in self._names]
            self._fillers = [nulls.Filler(value, self._numpy, each is not None) for value in values]

    def template(self, batch: pa.RecordBatch | None = None) -> pa.RecordBatch:
        """No rows, with the dictionaries of `batch`."""
        return empty_batch(self._schema) if batch is None else self._arranged(batch.slice(0, 0))

    def blocks(self, batch: pa.RecordBatch, end: list[int]) -> Iterator[Block]:
        """The block that ends at `end`, a part's number and row. Raises at a refused null."""
        batch = self._arranged(batch)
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
            yield Block(DecodedColumns(filled, numpy=self._numpy, typed=True), end)

    def _arranged(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        if batch.schema.names == self._names:
            return batch
        arrays = [
            pa.repeat(self._constants[name], batch.num_rows)
            if name in self._constants
            else batch.column(name)
            for name in self._names
        ]
        return _with_arrays(self._schema, arrays)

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
