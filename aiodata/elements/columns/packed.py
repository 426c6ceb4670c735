"""Flat rows as a block of columns, which crosses to another process as a few arrays."""

from array import array
from contextlib import suppress
from operator import attrgetter, countOf
from typing import Any, Self

import numpy as np

from aiodata.elements.columns.arrays import CopiedColumns

_LARGE_BYTES = 16 << 10  # such an array crosses without a copy by itself
_form = attrgetter("shape", "dtype")


class PackedRows(CopiedColumns):
    """
    >>> block = PackedRows.of([{"id": 1, "name": "a"}, {"id": 2, "name": "b"}])
    >>> block[1], block.stacked()
    ({'id': 2, 'name': 'b'}, {'id': array([1, 2]), 'name': ['a', 'b']})
    """

    __slots__ = ()

    @classmethod
    def of(cls, rows: list[Any]) -> Self | None:
        """None if no field of these rows fits in an array."""
        kind = type(first := rows[0])
        if countOf(map(type, rows), kind) < len(rows):
            return None
        source: Any
        if kind is dict and set(map(type, first)) == {str} and len(set(map(tuple, rows))) == 1:
            columns = [_column([row[key] for row in rows]) for key in first]
            source = dict(zip(first, columns, strict=True))
        elif kind is tuple and len(set(map(len, rows))) == 1:
            columns = [_column(list(values)) for values in zip(*rows, strict=True)]
            source = tuple(columns)
        else:
            columns = [source := _column(rows)]
        return None if all(type(c) is list for c in columns) else cls(source, range(len(rows)))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.source, self.positions)


def _column(values: list[Any]) -> Any:
    """An array that gives the same values back, or else the list."""
    kind = type(first := values[0])
    if countOf(map(type, values), kind) < len(values):
        return values
    if kind is int or kind is float:
        with suppress(OverflowError):
            return array("q" if kind is int else "d", values)  # Its items are Python's numbers.
    elif issubclass(kind, np.generic) and first.dtype.kind in "biufc":
        return np.fromiter(values, kind, len(values))
    elif kind is np.ndarray and first.dtype.kind in "biufc" and first.dtype.isnative:
        is_small = first.ndim and first.nbytes < _LARGE_BYTES
        if is_small and countOf(map(_form, values), _form(first)) == len(values):
            return np.array(values)
    return values
