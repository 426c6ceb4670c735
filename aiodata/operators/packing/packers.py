"""The operators of pack's two methods."""

from bisect import bisect_left, insort
from operator import attrgetter
from typing import Any

import numpy as np

from aiodata.contract import Operator
from aiodata.operators.packing.documents import Array, Fields
from aiodata.operators.packing.rows import Row, SavedRows, Segment

Packed = dict[Any, Array]

_room = attrgetter("room")


class Packer(Operator[Any, Packed]):
    """An open row keeps copies, which nothing changes. So a state can share them."""

    positional = False

    def __init__(self, length: int, overlong: str, padding_values: Any, *, tracks: bool) -> None:
        self.length = length
        self.open: list[Row] = []
        self._overlong = overlong
        self._padding_values = padding_values
        self._fields = Fields(padding_values)
        self._tracks = tracks
        self._ramp = np.arange(length + 1, dtype=np.int32)

    def place(self, arrays: Segment, document: Any) -> list[Packed]:
        """Puts a document into the open rows, and gives those that this finishes."""
        raise NotImplementedError

    def process(self, element: Any) -> list[Packed]:
        arrays = self._fields.arrays_of(element)
        size = len(arrays[0])
        if size > self.length and self._overlong != "split":
            if self._overlong == "error":
                raise ValueError(
                    f"a sequence of {size} does not fit a row of {self.length}; "
                    'pass overlong="split", "truncate" or "drop"'
                )
            kept = self.length if self._overlong == "truncate" else 0
            self.record("truncated" if kept else "dropped")
            self.record("cut tokens", size - kept)
            arrays, size = [array[:kept] for array in arrays], kept
        return self.place(arrays, element) if size else []

    def add(self, row: Row, arrays: Segment, document: Any) -> None:
        row.room -= len(arrays[0])
        row.segments.append([array.copy() for array in arrays] if row.room else arrays)
        if self._tracks:
            row.documents.append(document)

    def finish(self, row: Row) -> Packed:
        if row.room:
            self.record("padding", row.room)
        return row.finished(self._fields, self._ramp)

    def flush(self) -> list[Packed]:
        rows, self.open = self.open, []
        return [self.finish(row) for row in rows]

    def held(self) -> list[Any]:
        return [document for row in self.open for document in row.documents]

    def get_state(self) -> Any:
        return state_of(self._fields.dtypes, [list(row.segments) for row in self.open])

    def set_state(self, state: Any) -> None:
        self._fields = Fields(self._padding_values, dict(state["dtypes"]))
        self.open = [Row(self.length, segments) for segments in state["rows"].rows]


def state_of(dtypes: dict[Any, np.dtype[Any]], rows: list[list[Segment]]) -> Any:
    return {"dtypes": [(n, dtype.str) for n, dtype in dtypes.items()], "rows": SavedRows(rows)}


class Concatenating(Packer):
    """Has at most one open row."""

    def place(self, arrays: Segment, document: Any) -> list[Packed]:
        row = self.open.pop() if self.open else Row(self.length)
        finished = []
        if len(arrays[0]) > row.room:
            self.record("split")
        while len(arrays[0]) > (room := row.room):
            self.add(row, [array[:room] for array in arrays], document)
            finished.append(self.finish(row))
            row, arrays = Row(self.length), [array[room:] for array in arrays]
        self.add(row, arrays, document)
        if row.room:
            self.open.append(row)
        else:
            finished.append(self.finish(row))
        return finished


class BestFitting(Packer):
    """The open rows are sorted by their room. The fullest makes way when a new one is needed."""

    def __init__(
        self, length: int, overlong: str, padding_values: Any, *, tracks: bool, bins: int
    ) -> None:
        super().__init__(length, overlong, padding_values, tracks=tracks)
        self._bins = bins

    def place(self, arrays: Segment, document: Any) -> list[Packed]:
        size, length = len(arrays[0]), self.length
        if size <= length:
            return self._fit(arrays, document)
        self.record("split")
        parts = ([array[at : at + length] for array in arrays] for at in range(0, size, length))
        return [row for part in parts for row in self._fit(part, document)]

    def _fit(self, arrays: Segment, document: Any) -> list[Packed]:
        rows = self.open
        tightest = bisect_left(rows, len(arrays[0]), key=_room)
        row = rows.pop(tightest) if tightest < len(rows) else Row(self.length)
        self.add(row, arrays, document)
        insort(rows, row, key=_room)
        return [self.finish(rows.pop(0))] if not row.room or len(rows) > self._bins else []
