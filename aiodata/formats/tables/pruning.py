"""Finds the files and row groups in which no row can pass a filter. In doubt, they are read."""

import math
from collections.abc import Mapping
from contextlib import suppress
from functools import reduce
from itertools import combinations
from operator import and_, or_
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
from pyarrow.fs import LocalFileSystem

from aiodata.elements.arrow.expressions import Condition
from aiodata.elements.arrow.types import nested_types
from aiodata.formats.tables.format import TableFormat

_MOST_FLOATS = 4  # each doubles the work
_MOST_FILLED = 256


class Pruner:
    def __init__(self, table: TableFormat, expression: pc.Expression) -> None:
        self._condition = Condition(expression)
        self._fills = table.values == "numpy" or table.fill_null is not None

    @classmethod
    def of(cls, table: TableFormat, expression: pc.Expression, earlier: Self | None) -> Self | None:
        """For the rows that also pass an `earlier` one. None if the expression is not safe."""
        if "coalesce(" in str(expression):
            return None  # pyarrow prunes wrongly by it, where an argument is dictionary-encoded.
        return cls(table, expression & earlier._condition.expression if earlier else expression)

    def skips_file(self, table: TableFormat, path: str) -> bool:
        """Judges by the folders on its path, without opening it."""
        with suppress(ValueError, pa.ArrowException):
            if not self._fills and (folders := _folders(table, path, table.common)):
                kinds = {**table.common, **{key: value.type for key, value in folders.items()}}
                files = ds.FileSystemDataset.from_paths(
                    ["unopened"],
                    pa.schema(kinds),
                    ds.IpcFileFormat(),
                    LocalFileSystem(),
                    [_all_equal(folders)],
                )
                return not list(files.get_fragments(self._condition.expression))
        return False

    def consulted(self, names: list[str]) -> list[str]:
        """The columns whose statistics `row_groups` may read."""
        return names if self._fills else self._condition.named(names)

    def row_groups(
        self, table: TableFormat, path: str, footer: bytes, stored: pa.Schema, given: pa.Schema
    ) -> set[int] | None:
        """Those of a Parquet file that may match, or None for all. Rows have the schema `given`."""
        wanted = self._condition.expression
        named = [given.field(name) for name in self._condition.named(given.names)]
        floats = [f for f in named if any(map(pa.types.is_floating, nested_types(f.type)))]
        if len(floats) > _MOST_FLOATS or (self._fills and len(given) > _MOST_FILLED):
            return None
        if floats and "is_in(" in str(wanted):
            return None  # pyarrow prunes by other rules than it matches by, for -0.0 and float32.
        if self._fills:  # A null becomes another value, or an error.
            wanted = reduce(or_, (pc.field(name).is_null() for name in given.names), wanted)
        with suppress(ValueError, TypeError, OSError, pa.ArrowException):
            folders = _folders(table, path, stored.names)
            index, found = pa.py_buffer(footer), set[int]()
            # Statistics leave NaN out, so any row may have it in any of these columns.
            floats = [field for field in floats if field.name not in folders]
            for nans in (each for n in range(len(floats) + 1) for each in combinations(floats, n)):
                known = folders | {field.name: pa.scalar(math.nan, field.type) for field in nans}
                file = ds.ParquetFileFormat().make_fragment(index, None, _all_equal(known))
                found.update(group.id for group in file.subset(wanted, given).row_groups)
            return found
        return None


def _folders(table: TableFormat, path: str, stored: Any) -> dict[str, pa.Scalar]:
    return {
        key: pa.scalar(value, pa.type_for_alias(kind))
        for key, (value, kind) in table.partition_columns(path).items()
        if key not in stored and key in (table.columns or (key,))
    }


def _all_equal(values: Mapping[str, pa.Scalar]) -> pc.Expression:
    each = (pc.field(k) == v if v.is_valid else pc.field(k).is_null() for k, v in values.items())
    return reduce(and_, each, pc.scalar(True))
