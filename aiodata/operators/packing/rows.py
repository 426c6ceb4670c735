"""A row that is being filled, and how a checkpoint stores such rows."""

import zlib
from collections.abc import Callable
from operator import attrgetter
from typing import Any, Self

import numpy as np

from aiodata.codec.values import register
from aiodata.elements.structure import PerDocument, detach
from aiodata.operators.packing.documents import ADDED, Array, Fields

Packed = dict[Any, Any]
#: An array for each field, each segment's length and per-document values, and how many segments.
Contents = tuple[list[Array], list[int], list[tuple[Any, ...]], int]

contents: Callable[["Row"], Contents] = attrgetter("arrays", "lengths", "values", "count")


class Row:
    """It only grows, and what is written to it never changes. So a state can share its parts."""

    __slots__ = ("arrays", "count", "documents", "lengths", "room", "values")

    def __init__(self, length: int, fields: Fields, begun: Contents | None = None) -> None:
        self.arrays = [np.empty(length, dtype) for dtype in fields.dtypes.values()]
        self.lengths: list[int] = []
        self.values: list[tuple[Any, ...]] = []  # empty without per-document fields
        self.room, self.count = length, 0
        self.documents: list[Any] = []  # kept only for a source that acknowledges
        if begun is not None:
            arrays, lengths, values, _ = _used(begun)
            self.add(arrays, sum(lengths), ())
            self.lengths, self.values, self.count = lengths, values, len(lengths)

    def add(self, arrays: list[Array], size: int, values: tuple[Any, ...]) -> None:
        start = -self.room
        self.room -= size
        stop = -self.room or None
        for number, target in enumerate(self.arrays):
            target[start:stop] = arrays[number]
        self.lengths.append(size)
        self.count += 1
        if values:
            self.values.append(detach(values))

    def widen(self, fields: Fields) -> None:
        with np.errstate(invalid="ignore"):  # The unused part may hold anything.
            self.arrays = list(map(np.ndarray.astype, self.arrays, fields.dtypes.values()))

    def finished(self, fields: Fields, ramp: Array) -> Packed:
        """`ramp` is 0, 1, 2 and so on, as long as a row."""
        row: Packed = dict(zip(fields.dtypes, map(np.ndarray.copy, self.arrays), strict=True))
        ids, positions = np.empty_like(ramp), ramp.copy()
        stop = 0
        for number, size in enumerate(self.lengths, 1):
            start, stop = stop, stop + size
            ids[start:stop] = number
            if start:
                positions[start:stop] = ramp[:size]
        if self.room:
            ids[stop:] = positions[stop:] = 0
            for name, array in row.items():
                array[stop:] = fields.padding(name)
        for number, name in enumerate(fields.per_document):
            row[name] = PerDocument([detach(values[number]) for values in self.values])
        row["segment_ids"], row["positions"] = ids, positions
        return row


def _used(row: Contents) -> Contents:
    """Without what the row has gained since."""
    arrays, lengths, values, count = row
    size = sum(lengths[:count])
    return [array[:size] for array in arrays], lengths[:count], values[:count], count


class SavedRows:
    """Few states are ever stored, so only storing one does any work."""

    __slots__ = ("rows",)

    def __init__(self, rows: list[Contents]) -> None:
        self.rows = rows


class PackState:
    """It never changes, so a snapshot may share it. One is taken for each element at times."""

    __slots__ = ("dtypes", "per_document", "rows")

    def __init__(
        self, dtypes: dict[Any, np.dtype[Any]], per_document: tuple[Any, ...], rows: list[Contents]
    ) -> None:
        self.dtypes, self.per_document, self.rows = dtypes, per_document, rows

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def plain(self) -> dict[str, Any]:
        dtypes = [(name, dtype.str) for name, dtype in self.dtypes.items()]
        more = {"per_document": list(self.per_document)} if self.per_document else {}
        return {"dtypes": dtypes, "rows": SavedRows(self.rows), **more}

    @classmethod
    def of_finished(cls, rows: list[Packed]) -> Self:
        """With copies of what these rows were made from."""
        names = [name for name in rows[0] if name not in ADDED]
        per_document = tuple(name for name in names if isinstance(rows[0][name], list))
        dtypes = {name: rows[0][name].dtype for name in names if name not in per_document}

        def made_from(row: Packed) -> Contents:
            lengths = np.bincount(row["segment_ids"])[1:].tolist()
            values = list(zip(*[detach(row[name]) for name in per_document], strict=True))
            return [row[name].copy() for name in dtypes], lengths, values, len(lengths)

        return cls(dtypes, per_document, list(map(made_from, rows)))


def _stored(saved: SavedRows) -> Any:
    rows = list(map(_used, saved.rows))
    by_field = zip(*[row[0] for row in rows], strict=True)
    columns = [_narrowed(np.concatenate(parts)) for parts in by_field]
    packed = [(column.dtype.str, zlib.compress(column.tobytes(), 1)) for column in columns]
    values = [row[2] for row in rows]
    return [row[1] for row in rows], packed, *([values] if any(values) else [])


def _narrowed(array: Array) -> Array:
    """Most vocabularies fit in two bytes, a quarter of what a tokenizer's lists become."""
    if array.dtype.kind not in "iu":
        return array
    low, high = int(array.min()), int(array.max())
    return array.astype(np.min_scalar_type(high if low >= 0 else min(low, -1 - high)))


def _loaded(plain: Any) -> SavedRows:
    lengths, packed, *more = plain
    columns = [np.frombuffer(zlib.decompress(data), dtype) for dtype, data in packed]
    ends = np.cumsum(list(map(sum, lengths)))[:-1]
    arrays = map(list, zip(*[np.split(column, ends) for column in columns], strict=True))
    values = more[0] if more else [[] for _ in lengths]
    return SavedRows(list(zip(arrays, lengths, values, map(len, lengths), strict=True)))


register(SavedRows, "packed_rows", _stored, _loaded)
