"""A row that is being filled, and how a checkpoint stores such rows."""

import zlib
from typing import Any

import numpy as np

from aiodata.codec import values
from aiodata.operators.packing.documents import Array, Fields

Contents = tuple[list[Array], list[int]]  # an array for each field, and the segments' lengths


class Row:
    """What is written to its arrays never changes, so a state can share them."""

    __slots__ = ("arrays", "documents", "lengths", "room")

    def __init__(self, length: int, fields: Fields, contents: Contents | None = None) -> None:
        self.arrays = [np.empty(length, dtype) for dtype in fields.dtypes.values()]
        self.lengths: list[int] = []
        self.room = length
        self.documents: list[Any] = []  # kept only for a source that acknowledges
        if contents is not None:
            arrays, lengths = contents
            self.add([array[: sum(lengths)] for array in arrays], sum(lengths))
            self.lengths = list(lengths)

    def add(self, arrays: list[Array], size: int) -> None:
        start = -self.room
        self.room -= size
        stop = -self.room or None
        for number, target in enumerate(self.arrays):
            target[start:stop] = arrays[number]
        self.lengths.append(size)

    def widen(self, fields: Fields) -> None:
        with np.errstate(invalid="ignore"):  # The unused part may hold anything.
            self.arrays = list(map(np.ndarray.astype, self.arrays, fields.dtypes.values()))

    def finished(self, fields: Fields, ramp: Array) -> dict[Any, Array]:
        """`ramp` is 0, 1, 2 and so on, as long as a row."""
        row = dict(zip(fields.dtypes, map(np.ndarray.copy, self.arrays), strict=True))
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
        row["segment_ids"], row["positions"] = ids, positions
        return row


def contents_of(row: dict[Any, Array]) -> Contents:
    """A copy of what a finished row was made from."""
    *arrays, ids, _ = row.values()
    return [array.copy() for array in arrays], np.bincount(ids)[1:].tolist()


class SavedRows:
    """Few states are ever stored, so only storing one does any work."""

    __slots__ = ("rows",)

    def __init__(self, rows: list[Contents]) -> None:
        self.rows = rows


def _stored(saved: SavedRows) -> Any:
    used = [[array[: sum(lengths)] for array in arrays] for arrays, lengths in saved.rows]
    columns = [_narrowed(np.concatenate(parts)) for parts in zip(*used, strict=True)]
    packed = [(column.dtype.str, zlib.compress(column.tobytes(), 1)) for column in columns]
    return [lengths for _, lengths in saved.rows], packed


def _narrowed(array: Array) -> Array:
    """Most vocabularies fit in two bytes, a quarter of what a tokenizer's lists become."""
    if array.dtype.kind not in "iu":
        return array
    low, high = int(array.min()), int(array.max())
    return array.astype(np.min_scalar_type(high if low >= 0 else min(low, -1 - high)))


def _loaded(plain: Any) -> SavedRows:
    lengths, packed = plain
    columns = [np.frombuffer(zlib.decompress(data), dtype) for dtype, data in packed]
    ends = np.cumsum(list(map(sum, lengths)))[:-1]
    rows = zip(*[np.split(column, ends) for column in columns], strict=True)
    return SavedRows([(list(arrays), each) for arrays, each in zip(rows, lengths, strict=True)])


values.register(SavedRows, "packed_rows", _stored, _loaded)
