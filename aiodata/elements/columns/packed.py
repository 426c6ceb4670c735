"""Flat rows as a block of columns, which crosses to another process as a few arrays."""

from collections.abc import Sequence
from itertools import chain, repeat
from operator import attrgetter, countOf
from typing import Any, NamedTuple, Self

import numpy as np

from aiodata.elements.columns.block import Columns, as_array, as_index
from aiodata.elements.stacking import stack_leaves
from aiodata.elements.structure import transpose_fields

_LARGE_BYTES = 16 << 10  # such an array crosses without a copy by itself
_form = attrgetter("shape", "dtype")


class _Table(NamedTuple):
    kind: type | None  # of a row: dict, tuple, or None where it is one value
    keys: tuple[Any, ...]
    are_python: tuple[bool, ...]  # whether an array stands for Python's own numbers
    columns: list[Any]  # arrays and lists


class PackedRows(Columns[_Table]):
    """
    >>> block = PackedRows.of([{"id": 1, "name": "a"}, {"id": 2, "name": "b"}])
    >>> block[1], block.stacked()
    ({'id': 2, 'name': 'b'}, {'id': array([1, 2]), 'name': ['a', 'b']})
    """

    __slots__ = ()

    @classmethod
    def of(cls, rows: list[Any]) -> Self | None:
        """None if no field of these rows fits in an array."""
        kind: type | None = type(first := rows[0])
        if countOf(map(type, rows), kind) < len(rows):
            return None
        if kind is dict and set(map(type, first)) == {str} and len(set(map(tuple, rows))) == 1:
            keys, fields = tuple(first), [[row[key] for row in rows] for key in first]
        elif kind is tuple and len(set(map(len, rows))) == 1:
            keys, fields = tuple(range(len(first))), [*map(list, zip(*rows, strict=True))]
        else:
            kind, keys, fields = None, (), [rows]
        columns = list(map(_column, fields))
        if all(type(column) is list for column in columns):
            return None
        are_python = tuple(type(field[0]) in (bool, int, float) for field in fields)
        return cls(_Table(kind, keys, are_python, columns), range(len(rows)))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.source, self.positions)

    def _own(self, column: Any) -> Any:
        """A view of an array, if the positions allow it."""
        if type(column) is not list or isinstance(self.positions, range):
            return column[as_index(self.positions)]
        return [*map(column.__getitem__, as_array(self.positions).tolist())]

    def rows(self) -> list[Any]:
        kind, keys, are_python, columns = self.source
        fields = map(_values, map(self._own, columns), are_python)
        if kind is None:
            return next(fields)
        records = zip(*fields, strict=True)
        return list(records if kind is tuple else map(dict, map(zip, repeat(keys), records)))

    def stacked(self) -> Any:
        kind, keys, _, columns = self.source
        fields = []
        for column, path in zip(map(self._own, columns), zip(keys) if kind else [()], strict=True):
            if type(column) is list:
                fields.append(transpose_fields(column, stack_leaves, path))
            else:
                fields.append(column.copy() if isinstance(self.positions, range) else column)
        if kind is None:
            return fields[0]
        return tuple(fields) if kind is tuple else dict(zip(keys, fields, strict=True))

    def holds_dicts(self) -> bool:
        return self.source.kind is dict

    def named_columns(self) -> dict[str, Any]:
        return dict(zip(self.source.keys, map(self._own, self.source.columns), strict=True))

    @classmethod
    def merge(cls, blocks: Sequence[Self]) -> Self | None:
        first = blocks[0].source
        if any(block.source[:3] != first[:3] for block in blocks):
            return None
        columns = []
        for parts in zip(*[map(b._own, b.source.columns) for b in blocks], strict=True):
            forms = {type(part) is list or (part.dtype, part.shape[1:]) for part in parts}
            if len(forms) > 1:
                return None
            columns.append([*chain(*parts)] if True in forms else np.concatenate(parts))
        return cls(first._replace(columns=columns), range(sum(map(len, blocks))))


def _column(values: list[Any]) -> Any:
    """An array that gives the same values back, or else the list."""
    kind = type(first := values[0])
    if countOf(map(type, values), kind) < len(values):
        return values
    if kind is np.ndarray:
        fits = first.ndim and first.nbytes < _LARGE_BYTES and first.dtype.isnative
        is_uniform = fits and countOf(map(_form, values), _form(first)) == len(values)
        return np.array(values) if is_uniform and first.dtype.kind in "biufc" else values
    if kind in (bool, int, float) or (issubclass(kind, np.generic) and first.dtype.kind in "biufc"):
        try:
            return np.fromiter(values, np.int64 if kind is int else kind, len(values))
        except OverflowError:
            pass
    return values


def _values(column: Any, are_python: bool) -> list[Any]:
    if type(column) is list:
        return column
    if column.ndim > 1:  # a row that is kept must not keep its neighbours alive
        return [*map(np.ndarray.copy, column)]
    return column.tolist() if are_python else list(column)
