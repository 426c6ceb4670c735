"""The fastest way through a batch: records that differ only in their values.

Such records have one length, and form a matrix whose columns are the features. A layout is learned
from a record that the walk has read, and holds for another only if every bit that is not part of
a value is the same.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aiodata.formats.example.messages import (
    BYTES,
    FLOAT,
    INT64,
    MISSING,
    NO_KIND,
    Column,
    as_values,
)
from aiodata.formats.example.walk import Walk

_MAX_CHECKED_BYTES = 1 << 16


class _Place(NamedTuple):
    kind: int
    values: int
    start: int
    end: int
    # For integers of several bytes: where each starts, and how far each byte is shifted.
    varints: tuple[NDArray[np.intp], NDArray[np.int64]] | None


class Layout:
    """Where the features lie in records of one length and form."""

    def __init__(self, size: int, places: dict[str, _Place], mask: Any, record: Any) -> None:
        self._size = size
        self._places = places
        self._checked = (mask != 0).nonzero()[0]
        self._mask = mask[self._checked]
        self._expected = record[self._checked] & self._mask

    @classmethod
    def of_first_record(cls, walk: Walk, size: int) -> "Layout | None":
        """The layout of the walk's first record, unless it has one that is not worth keeping."""
        record = walk.bytes[:size]
        mask = np.full(size, 0xFF, np.uint8)
        places = {}
        for entry in (walk.owners == 0).nonzero()[0].tolist():
            if entry in walk.long_lists:
                return None
            kind, count = int(walk.kinds[entry]), int(walk.counts[entry])
            start, end = int(walk.starts[entry]), int(walk.ends[entry])
            mask[start:end] = 0x80 if kind == INT64 else 0
            varints = None
            if kind == INT64 and count != end - start:
                firsts = np.append(0, (record[start : end - 1] < 128).nonzero()[0] + 1)
                lengths = np.diff(firsts, append=end - start)
                shifts = 7 * (np.arange(end - start) - firsts.repeat(lengths))
                mask[start:end][shifts == 63] = 0xFE
                varints = firsts, shifts
            name = walk.data[walk.key_starts[entry] : walk.key_ends[entry]].decode()
            places[name] = _Place(kind, count, start, end, varints)
        if np.count_nonzero(mask) > _MAX_CHECKED_BYTES:
            return None
        return cls(size, places, mask, record)

    def columns(self, data: bytes, records: int, kinds: Mapping[str, int]) -> list[Column] | None:
        """The wanted features, or None unless every record has this layout."""
        matrix = np.ndarray((records, self._size), np.uint8, data)
        structure = matrix.take(self._checked, axis=1)
        structure &= self._mask
        if structure.tobytes() != self._expected.tobytes() * records:
            return None
        columns = []
        for name, kind in kinds.items():
            place = self._places.get(name)
            if place is None or place.kind == NO_KIND:
                columns.append(Column(as_values(kind, ()), MISSING))
            elif place.kind != kind:
                return None
            else:
                columns.append(Column(_values(matrix, place), place.values))
        return columns


def _values(matrix: NDArray[Any], place: _Place) -> Any:
    if place.values == 0:
        return as_values(place.kind, ())
    block = matrix[:, place.start : place.end]
    if place.kind == BYTES:
        if place.start == place.end:
            return [b""] * len(matrix)
        return block.view(f"V{place.end - place.start}")[:, 0].tolist()
    if place.kind == FLOAT:
        return block.copy().view("<f4").reshape(-1)
    if place.varints is None:
        return block.astype(np.int64).reshape(-1)
    firsts, shifts = place.varints
    parts = (block & 127).astype(np.int64) << shifts
    return np.bitwise_or.reduceat(parts, firsts, axis=1).reshape(-1)
