"""pack: the rows that are being filled, their stored form, and the operators that fill them."""

import copy
import zlib
from bisect import bisect_left, insort
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain
from operator import attrgetter, length_hint, methodcaller
from typing import Any, Self

import numpy as np

from aiodata.codec.values import register
from aiodata.contract import Operator
from aiodata.elements.stacking import end_to_end
from aiodata.elements.structure import PerDocument, detach
from aiodata.operators.documents import ADDED, Array, Fields
from aiodata.plan.node import Pass, State, Trait, regrouped_cardinality
from aiodata.plan.nodes.operator import WholeStates

Packed = dict[Any, Any]
#: An array for each field, each segment's length and per-document values, and how many segments.
Contents = tuple[list[Array], list[int], list[tuple[Any, ...]], int]
Placed = list[Packed | Callable[[], Packed]]  # rows, and calls that make one

_FEWEST_AT_ONCE = 8
_MOST_TOKENS_AT_ONCE = 1 << 20  # of one document
_room = attrgetter("room")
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


class Pack(WholeStates):
    kind = "pack"
    declares = Trait.READS_VALUES | Trait.SELF_CONTAINED
    length: int
    bins: int | None  # None for "concat"
    overlong: str
    padding_values: Any
    eos: int | None = None

    def cardinality(self) -> int:
        return regrouped_cardinality(self.input)

    def rows(self) -> int:
        return self.length

    def arguments(self) -> Mapping[str, Any]:
        return {
            "length": self.length,
            "method": "concat" if self.bins is None else "best_fit",
            "bins": self.bins,
            "overlong": self.overlong,
            "padding_values": self.padding_values or None,
            "eos": self.eos,
        }

    def operator(self, context: Pass) -> "Packer":
        return (Concatenating if self.bins is None else BestFitting)(self, context.tracking)

    def stored(self, state: PackState) -> State:
        return super().stored(state.plain())

    def state_that_flushes(self, outputs: list[Any]) -> PackState:
        return PackState.of_finished(outputs)


def checked_padding(given: Any) -> Any:
    is_dict = isinstance(given, Mapping)
    return {name: _number(value) for name, value in given.items()} if is_dict else _number(given)


def _number(value: Any) -> float:
    plain = value.item() if isinstance(value, np.generic) else value
    if not isinstance(plain, int | float):
        raise TypeError(f"padding_values must be a number or a dict of numbers, got {value!r}")
    return plain


class _RowsOnDemand(Sequence[Packed]):
    """All rows of a long document at once would take several times its memory."""

    def __init__(self, rows: Placed) -> None:
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        rows = self._rows[index]
        return list(map(_made, rows)) if isinstance(index, slice) else _made(rows)


def _made(row: Any) -> Any:
    return row if type(row) is dict else row()


class Packer(Operator[Any, Packed]):
    positional = False

    def __init__(self, node: Pack, tracks: bool) -> None:
        self.length, self._overlong, self._bins = node.length, node.overlong, node.bins or 1
        self.open: list[Row] = []
        self.fields = Fields(node.padding_values, node.eos)
        self.tracks = tracks
        self._ramp = np.arange(node.length, dtype=np.int32)

    def place(self, arrays: list[Array], size: int, values: Any, document: Any) -> Placed:
        """Puts a document into the open rows, and gives those that this finishes."""
        raise NotImplementedError

    def process(self, element: Any) -> list[Packed]:
        rows = self._take(element)
        return rows and list(map(_made, rows))  # type: ignore[return-value]

    def process_many(self, elements: Sequence[Any]) -> Sequence[Packed] | None:
        if self._overlong != "split" or _longest(elements) <= _MOST_TOKENS_AT_ONCE:
            return None
        trial = copy.copy(self.fields)
        try:
            for element in elements:
                trial.arrays_of(element)
        except (TypeError, ValueError):
            return None
        return _RowsOnDemand([row for element in elements for row in self._take(element)])

    def _take(self, element: Any) -> Placed:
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
        values = fields.per_document and tuple([element[name] for name in fields.per_document])
        return self.place(arrays, size, values, element) if size else []

    def whole_rows(self, arrays: list[Array], values: Any) -> tuple[Placed, list[Array]]:
        """The rows that a document fills alone, and its rest."""
        length, fields = self.length, copy.copy(self.fields)

        def whole_row(start: int) -> Packed:
            row = Row(length, fields)
            row.add([array[start : start + length] for array in arrays], length, values)
            return row.finished(fields, self._ramp)

        end = len(arrays[0]) // length * length
        return [partial(whole_row, at) for at in range(0, end, length)], [a[end:] for a in arrays]

    def finish(self, row: Row) -> Packed:
        if row.room:
            self.record("padding", row.room)
        return row.finished(self.fields, self._ramp)

    def flush(self) -> list[Packed]:
        rows, self.open = self.open, []
        return [self.finish(row) for row in rows]

    def held(self) -> list[Any]:
        return [document for row in self.open for document in row.documents]

    def get_state(self) -> PackState:
        fields = self.fields
        return PackState(fields.dtypes, fields.per_document, list(map(contents, self.open)))

    def set_state(self, state: Any) -> None:
        """Takes a state's `plain` form."""
        self.fields.restore(state["dtypes"], state.get("per_document", ()))
        self.open = [Row(self.length, self.fields, begun) for begun in state["rows"].rows]


def _longest(documents: Sequence[Any]) -> int:
    """About how long the longest is. It looks at every one, so it has no loop in Python."""
    kinds = set(map(type, documents))
    if all(issubclass(kind, Mapping) for kind in kinds):
        documents = [*chain.from_iterable(map(methodcaller("values"), documents))]
    return max(map(length_hint, documents), default=0)


class Concatenating(Packer):
    """Has at most one open row."""

    def place(self, arrays: list[Array], size: int, values: Any, document: Any) -> Placed:
        row = self.open.pop() if self.open else Row(self.length, self.fields)
        finished: Placed = []
        if size > (room := row.room):
            self.record("split")
            row.add([array[:room] for array in arrays], room, values)
            finished, arrays = [self.finish(row)], [array[room:] for array in arrays]
            if size - room >= self.length:
                whole, arrays = self.whole_rows(arrays, values)
                finished += whole
            if not (size := len(arrays[0])):
                return finished
            row = Row(self.length, self.fields)
        row.add(arrays, size, values)
        if not row.room:
            return [*finished, self.finish(row)]
        self.open.append(row)
        if self.tracks:
            row.documents.append(document)
        return finished

    def process_many(self, elements: Sequence[Any]) -> Sequence[Packed] | None:
        """Twice as fast as placing the documents one by one."""
        at_once = self._overlong == "split" and len(elements) >= _FEWEST_AT_ONCE
        found = self.fields.columns_of(list(elements)) if at_once else None
        if found is None or max(found[1]) > _MOST_TOKENS_AT_ONCE:
            return super().process_many(elements)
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
        rest, left = [stream[packed:] for stream in streams], sizes[count:].tolist()
        self.open = [Row(length, self.fields, (rest, left, [], len(left)))] if left else []

        starts, sizes, ramp = starts[:count], sizes[:count], self._ramp.data
        ids = np.arange(1, count + 1) - starts.searchsorted(starts - starts % length)
        streams.append(ids.astype(np.int32).repeat(sizes))
        streams.append(end_to_end([ramp[:size] for size in sizes.tolist()], self._ramp.dtype))
        names = [*self.fields.dtypes, *ADDED]
        rows = zip(*[stream[:packed].reshape(-1, length) for stream in streams], strict=True)
        return [dict(zip(names, arrays, strict=True)) for arrays in rows]


class BestFitting(Packer):
    """The open rows are sorted by their room. The fullest makes way when a new one is needed."""

    def place(self, arrays: list[Array], size: int, values: Any, document: Any) -> Placed:
        rows, length = self.open, self.length
        if size > length:
            self.record("split")
            whole, arrays = self.whole_rows(arrays, values)
            size = len(arrays[0])
            return whole + self.place(arrays, size, values, document) if size else whole
        tightest = bisect_left(rows, size, key=_room)
        row = rows.pop(tightest) if tightest < len(rows) else Row(length, self.fields)
        row.add(arrays, size, values)
        if self.tracks:
            row.documents.append(document)
        insort(rows, row, key=_room)
        return [self.finish(rows.pop(0))] if not row.room or len(rows) > self._bins else []
