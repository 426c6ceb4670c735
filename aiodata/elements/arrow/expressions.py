"""Which rows a `pyarrow.compute.Expression` holds for."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice, product
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import acero

from aiodata.elements.arrow.tables import TableBuilder
from aiodata.elements.arrow.types import without_columns
from aiodata.elements.arrow.values import ArrowColumns, DecodedColumns
from aiodata.elements.columns import Columns, is_run, taken

# A None has no type, and most of Arrow's functions need one. These are tried in turn.
_TYPES_OF_NONE = (pa.string(), pa.bool_(), pa.int64(), pa.timestamp("us"), pa.list_(pa.int64()))
_MOST_TRIES = 125


@lru_cache(maxsize=4096)
def _mentions(text: str, name: Any) -> bool:
    return isinstance(name, str) and bool(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text))


class Condition:
    """A row's answer depends on that row alone, not on those that it is asked with."""

    def __init__(self, expression: pc.Expression) -> None:
        self.expression = expression
        #: The types that the rows had in their files, if they come from Parquet or Arrow.
        self.template: pa.RecordBatch | None = None
        self._text = str(expression)
        self._source: Any = None  # of the latest block
        self._kept: tuple[NDArray[np.intp], DecodedColumns] | None = None  # its places, and rows

    def named(self, names: Iterable[Any]) -> list[str]:
        """Those that it may read. pyarrow cannot list them, but prints each as it is."""
        return [name for name in names if _mentions(self._text, name)]

    def kept(self, rows: Sequence[Any]) -> Sequence[Any]:
        """Those for which it is true, and so neither false nor null."""
        if isinstance(rows, DecodedColumns) and is_run(run := rows.positions):
            # A reader's block comes in slices. Filtered once, its slices can be joined again.
            if rows.source is not self._source:
                self._source, self._kept = rows.source, None
                with suppress(pa.ArrowException):  # The row at fault may not be among these.
                    places = np.flatnonzero(self._evaluate(rows.source.batch))
                    self._kept = places, rows.at(places).compact()
            if self._kept is not None:
                places, block = self._kept
                return block[slice(*places.searchsorted([run.start, run.stop]).tolist())]
        return taken(rows, np.flatnonzero(self._answers(rows)))

    def _answers(self, rows: Sequence[Any]) -> NDArray[np.bool_]:
        if isinstance(rows, ArrowColumns) and rows.source.typed:
            return self._evaluate(rows.record_batch())
        if isinstance(rows, Columns) and rows.holds_dicts():
            columns = rows.named_columns()
            columns = {name: columns[name] for name in self.named(columns)}
            if columns and all(isinstance(each, pa.Array) for each in columns.values()):
                return self._evaluate(pa.record_batch(columns))
        return self._of_dicts(rows)

    def _of_dicts(self, rows: Sequence[Any]) -> NDArray[np.bool_]:
        # A 3 among floats must stay an integer, so rows with the same keys and types go together.
        if set(map(type, rows)) == {dict}:
            names = tuple(self.named(set().union(*rows)))
            if all(len({type(row.get(name, ...)) for row in rows}) == 1 for name in names):
                return self._of_alike(names, rows)
        groups: dict[Any, dict[int, Any]] = defaultdict(dict)
        keys: Any = None
        for place, row in enumerate(rows):
            if type(row) is not dict and not isinstance(row, Mapping):
                raise TypeError(f"an expression filters dicts of columns, got {type(row).__name__}")
            if row.keys() != keys:
                keys, names = {*row}, tuple(self.named(row))
            groups[names, *[type(row[name]) for name in names]][place] = row
        answers = np.empty(len(rows), np.bool_)
        for (names, *_), members in groups.items():
            answers[list(members)] = self._of_alike(names, list(members.values()))
        return answers

    def _of_alike(self, names: Sequence[str], rows: Sequence[Any]) -> NDArray[np.bool_]:
        builder, arrays, problem = TableBuilder(), {}, None
        builder.template = self.template
        for name in names:
            try:
                _, arrays[name] = builder.column(name, [row[name] for row in rows])
            except ValueError as error:  # It matters only if the expression does read it.
                problem = error
        try:
            return self._evaluate(pa.record_batch(arrays) if arrays else without_columns(len(rows)))
        except pa.ArrowInvalid as error:
            raise error from problem

    def _evaluate(self, batch: pa.RecordBatch) -> NDArray[np.bool_]:
        table = pa.Table.from_batches([batch])
        try:
            return self._answers_in(table)
        except (pa.ArrowNotImplementedError, pa.ArrowTypeError):
            untyped = self.named(field.name for field in table.schema if field.type == pa.null())
            for kinds in islice(product(_TYPES_OF_NONE, repeat=len(untyped)), _MOST_TRIES):
                for name, kind in zip(untyped, kinds, strict=True):
                    place = table.schema.get_field_index(name)
                    table = table.set_column(place, name, pa.nulls(len(table), kind))
                with suppress(pa.ArrowException):
                    return self._answers_in(table)
            raise

    def _answers_in(self, table: pa.Table) -> NDArray[np.bool_]:
        source = acero.Declaration("table_source", acero.TableSourceNodeOptions(table))
        plan = acero.Declaration("project", acero.ProjectNodeOptions([self.expression]), [source])
        answers = plan.to_table(use_threads=False).column(0)
        if answers.type not in (pa.bool_(), pa.null()):
            raise TypeError(f"{self._text} must be true or false, but is of type {answers.type}")
        if answers.null_count:
            answers = answers.cast(pa.bool_()).fill_null(False)
        return answers.to_numpy()  # type: ignore[no-any-return]
