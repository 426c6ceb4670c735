"""A row that is being filled, and how a checkpoint stores such rows."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from aiodata.codec import values
from aiodata.operators.packing.documents import Array, Fields

Segment = list[Array]  # a document or a part of one: an array for each field


class Row:
    __slots__ = ("documents", "room", "segments")

    def __init__(self, length: int, segments: Sequence[Segment] = ()) -> None:
        self.segments = list(segments)
        self.room = length - sum([len(segment[0]) for segment in segments]) if segments else length
        self.documents: list[Any] = []  # kept only for a source that acknowledges

    def finished(self, fields: Fields, ramp: Array) -> dict[Any, Array]:
        """`ramp` is 0, 1, 2 and so on, longer than a row."""
        row, room = {}, self.room
        columns = zip(*self.segments, strict=True)
        for (name, dtype), parts in zip(fields.dtypes.items(), columns, strict=True):
            if room:
                parts += (np.full(room, fields.padding(name), dtype),)
            row[name] = np.concatenate(parts, dtype=dtype)
        lengths = [len(segment[0]) for segment in self.segments]
        ids, positions = ramp[1 : len(lengths) + 1], [ramp[:length] for length in lengths]
        if room:
            ids = np.append(ids, ramp[0])
            lengths.append(room)
            positions.append(np.zeros(room, ramp.dtype))
        row["segment_ids"] = ids.repeat(lengths)
        row["positions"] = np.concatenate(positions)
        return row


def segments_of(row: dict[Any, Array]) -> list[Segment]:
    """Copies of what a finished row was made from."""
    *arrays, ids, _ = row.values()
    arrays = [array.copy() for array in arrays]
    ends = np.bincount(ids)[1:].cumsum().tolist()
    return [[a[start:end] for a in arrays] for start, end in zip([0, *ends], ends, strict=False)]


class SavedRows:
    """The segments of some rows. Few states are ever stored, so only storing one does any work."""

    __slots__ = ("rows",)

    def __init__(self, rows: list[list[Segment]]) -> None:
        self.rows = rows


def _stored(saved: SavedRows) -> Any:
    columns = zip(*chain.from_iterable(saved.rows), strict=True)
    lengths = [[len(segment[0]) for segment in row] for row in saved.rows]
    return lengths, [_narrowed(np.concatenate(parts)) for parts in columns]


def _narrowed(array: Array) -> tuple[Array, str]:
    """Most vocabularies fit in two bytes, a quarter of what a tokenizer's lists become."""
    if array.dtype.kind in "iu":
        low, high = int(array.min()), int(array.max())
        least = np.min_scalar_type(high if low >= 0 else min(low, -1 - high))
        return array.astype(least), array.dtype.str
    return array, array.dtype.str


def _loaded(plain: Any) -> SavedRows:
    lengths, columns = plain
    ends = np.cumsum(list(chain.from_iterable(lengths)))[:-1]
    segments = zip(*[np.split(array.astype(dtype), ends) for array, dtype in columns], strict=True)
    return SavedRows([[list(next(segments)) for _ in row] for row in lengths])


values.register(SavedRows, "packed_rows", _stored, _loaded)
