"""The operators of pack's two methods."""

from bisect import bisect_left, insort
from operator import attrgetter
from typing import Any

import numpy as np

from aiodata.contract import Operator
from aiodata.elements.stacking import end_to_end
from aiodata.engine.driver.builtin import Vectorized
from aiodata.operators.packing.documents import ADDED, Array, Fields
from aiodata.operators.packing.rows import Contents, Row, SavedRows

Packed = dict[Any, Array]

_room = attrgetter("room")


class Packer(Operator[Any, Packed]):
    positional = False

    def __init__(self, length: int, overlong: str, padding_values: Any, *, tracks: bool) -> None:
        self.length = length
        self.open: list[Row] = []
        self.fields = Fields(padding_values)
        self.tracks = tracks
        self._overlong = overlong
        self._ramp = np.arange(length, dtype=np.int32)

    def place(self, arrays: list[Array], size: int, document: Any) -> list[Packed]:
        """Puts a document into the open rows, and gives those that this finishes."""
        raise NotImplementedError

    def process(self, element: Any) -> list[Packed]:
        fields = self.fields
        dtypes, arrays = fields.dtypes, fields.arrays_of(element)
        if fields.dtypes is not dtypes:
            for row in self.open:
                row.widen(fields)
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
        return self.place(arrays, size, element) if size else []

    def finish(self, row: Row) -> Packed:
        if row.room:
            self.record("padding", row.room)
        return row.finished(self.fields, self._ramp)

    def flush(self) -> list[Packed]:
        rows, self.open = self.open, []
        return [self.finish(row) for row in rows]

    def held(self) -> list[Any]:
        return [document for row in self.open for document in row.documents]

    def get_state(self) -> Any:
        return state_of(self.fields.dtypes, [(row.arrays, row.lengths[:]) for row in self.open])

    def set_state(self, state: Any) -> None:
        self.fields.dtypes = {name: np.dtype(dtype) for name, dtype in state["dtypes"]}
        self.open = [Row(self.length, self.fields, contents) for contents in state["rows"].rows]


def state_of(dtypes: dict[Any, np.dtype[Any]], rows: list[Contents]) -> Any:
    return {"dtypes": [(n, dtype.str) for n, dtype in dtypes.items()], "rows": SavedRows(rows)}


class Concatenating(Packer, Vectorized):
    """Has at most one open row."""

    def place(self, arrays: list[Array], size: int, document: Any) -> list[Packed]:
        row = self.open.pop() if self.open else Row(self.length, self.fields)
        finished = []
        if size > row.room:
            self.record("split")
        while size > (room := row.room):
            row.add([array[:room] for array in arrays], room)
            finished.append(self.finish(row))
            row = Row(self.length, self.fields)
            arrays, size = [array[room:] for array in arrays], size - room
        row.add(arrays, size)
        if not row.room:
            return [*finished, self.finish(row)]
        self.open.append(row)
        if self.tracks:
            row.documents.append(document)
        return finished

    def process_all(self, elements: list[Any]) -> list[Packed] | None:
        if self._overlong != "split" or (found := self.fields.columns_of(elements)) is None:
            return None
        (columns, lengths), length = found, self.length
        row = self.open[0] if self.open else Row(length, self.fields)
        sizes = np.array(row.lengths + [size for size in lengths if size], np.intp)
        ends = sizes.cumsum()
        if not len(ends) or ends[-1] < length:
            return None
        if split := np.count_nonzero((ends - sizes) // length != (ends - 1) // length):
            self.record("split", int(split))
        streams = [
            end_to_end([begun[: length - row.room], *column], begun.dtype)
            for begun, column in zip(row.arrays, columns, strict=True)
        ]

        # A segment ends where a document or a row does.
        cuts = np.sort(np.concatenate([[0], ends, np.arange(length, ends[-1], length)]))
        sizes = cuts[1:] - cuts[:-1]
        starts, sizes = cuts[:-1][sizes > 0], sizes[sizes > 0]
        packed = int(ends[-1]) // length * length
        count = int(starts.searchsorted(packed))
        rest = [stream[packed:] for stream in streams], sizes[count:].tolist()
        self.open = [Row(length, self.fields, rest)] if rest[1] else []

        starts, sizes, ramp = starts[:count], sizes[:count], self._ramp.data
        ids = np.arange(1, count + 1) - starts.searchsorted(starts - starts % length)
        streams.append(ids.astype(np.int32).repeat(sizes))
        streams.append(end_to_end([ramp[:size] for size in sizes.tolist()], self._ramp.dtype))
        names = [*self.fields.dtypes, *ADDED]
        rows = zip(*[stream[:packed].reshape(-1, length) for stream in streams], strict=True)
        return [dict(zip(names, arrays, strict=True)) for arrays in rows]


class BestFitting(Packer):
    """The open rows are sorted by their room. The fullest makes way when a new one is needed."""

    def __init__(
        self, length: int, overlong: str, padding_values: Any, *, tracks: bool, bins: int
    ) -> None:
        super().__init__(length, overlong, padding_values, tracks=tracks)
        self._bins = bins

    def place(self, arrays: list[Array], size: int, document: Any) -> list[Packed]:
        rows, length = self.open, self.length
        if size > length:
            self.record("split")
            parts = ([array[at : at + length] for array in arrays] for at in range(0, size, length))
            return [row for part in parts for row in self.place(part, len(part[0]), document)]
        tightest = bisect_left(rows, size, key=_room)
        row = rows.pop(tightest) if tightest < len(rows) else Row(length, self.fields)
        row.add(arrays, size)
        if self.tracks:
            row.documents.append(document)
        insort(rows, row, key=_room)
        return [self.finish(rows.pop(0))] if not row.room or len(rows) > self._bins else []
