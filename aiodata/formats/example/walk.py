"""Walks all the Examples of a batch through the wire format together, with NumPy.

It reads the form that protobuf's own writers give, with keys in any order:

    Example  = 0A len { 0A len entry }
    entry    = 0A len key  12 len [ (0A | 12 | 1A) len list ]
    list     = [ 0A len payload ], repeated for bytes

Every byte is accounted for, in the features that nobody asked for too. Anything else raises
`Irregular`, and protobuf then decides whether it is valid and what it means.
"""

import functools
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
    parse_message,
)

Positions = NDArray[np.intp]

_FIRST_FIELD, _SECOND_FIELD = 0x0A, 0x12
_KIND_OF_TAG = np.zeros(256, np.int8)
_KIND_OF_TAG[[0x0A, 0x12, 0x1A]] = BYTES, FLOAT, INT64
_LONGEST_VARINT = 10
_LONG_SPAN = 96  # From here, slicing span by span beats an index for every item.
_FEW_BYTES = 2048  # Below this, copying a value twice costs less than a Python slice.
_LONGEST_KEY = 512
_MAX_CHECKED_BYTES = 1 << 16  # of a layout
PADDING = bytes(_LONGEST_KEY + 8)  # After the records, so that a key can be read in whole words.


class Irregular(Exception):
    """The records are broken, or valid in a way that the walk does not read."""


def _require(conditions: NDArray[Any]) -> None:
    if np.count_nonzero(conditions) != conditions.size:
        raise Irregular


def _windows(data: bytes, width: int) -> NDArray[Any]:
    """The `width` bytes at each position of the data, as one item each."""
    return np.ndarray(len(data) - width + 1, f"V{width}", data, strides=(1,))


def _spread(starts: Positions, counts: Positions, step: int = 1) -> Positions:
    """The positions of `counts[i]` items from each `starts[i]`."""
    positions: Positions = (starts - (counts.cumsum() - counts) * step).repeat(counts)
    return positions + np.arange(0, len(positions) * step, step)


class _KeyTable:
    """Tells which of the wanted names each key is, by a hash that is then checked."""

    def __init__(self, names: tuple[str, ...]) -> None:
        keys = [name.encode() for name in names]
        self.width = max(map(len, keys), default=0) // 8 * 8 + 8
        if not keys or self.width > _LONGEST_KEY:
            raise Irregular
        self.lengths = np.array([len(key) for key in keys])
        self.words = self._as_words([key.ljust(self.width, b"\0") for key in keys])
        self.masks = self._as_words(
            [(b"\xff" * length).ljust(self.width, b"\0") for length in range(self.width + 1)]
        )
        self.factors = np.full(self.width // 8, 0x9E3779B97F4A7C15, np.uint64).cumprod()
        hashes = self.words @ self.factors
        self.order = hashes.argsort()
        self.hashes = hashes[self.order]
        _require(self.hashes[1:] != self.hashes[:-1])

    def _as_words(self, rows: list[bytes]) -> NDArray[np.uint64]:
        return np.frombuffer(b"".join(rows), np.uint64).reshape(len(rows), -1)

    def identify(self, data: bytes, starts: Positions, lengths: Positions) -> tuple[Any, Any]:
        """For each key, the index of a name, and whether it is that name."""
        words = _windows(data, self.width)[starts].view(np.uint64).reshape(len(starts), -1)
        words &= self.masks.take(lengths, axis=0, mode="clip")
        names = self.order.take(self.hashes.searchsorted(words @ self.factors), mode="clip")
        same = self.lengths.take(names) == lengths
        for column in (self.words.take(names, axis=0) == words).T:
            same &= column
        return names, same


_key_table = functools.lru_cache(maxsize=64)(_KeyTable)


class Walk:
    """The entries of all records: where each one's key and values lie in `data`.

    `data` is the records back to back, then PADDING. A record's entries keep their order.
    """

    def __init__(self, data: bytes, sizes: Positions) -> None:
        self.data = data
        self.bytes = np.frombuffer(data, np.uint8)
        self.records = len(sizes)
        self.owners, starts, ends = self._find_entries(sizes)
        self.key_starts, self.key_ends = self._field(starts, _FIRST_FIELD)
        features, feature_ends = self._field(self.key_ends, _SECOND_FIELD)
        _require(feature_ends == ends)

        self.ends = ends
        self.kinds, lists = self._find_lists(features, ends)
        filled = lists != ends
        # An empty list has no payload: it starts and ends where its entry does.
        self.starts, first_ends = ends.copy(), ends.copy()
        chosen: Any = slice(None) if filled.all() else filled
        self.starts[chosen], first_ends[chosen] = self._field(lists[chosen], _FIRST_FIELD)
        self.counts = filled.astype(np.intp)
        self.long_lists = self._read_long_lists(lists, (first_ends != ends).nonzero()[0])
        self._count_floats()
        self._read_integers()

    def _span(self, tags: Positions) -> tuple[Positions, Positions]:
        """Where the content of the length-delimited field at each position starts and ends."""
        first = self.bytes[1:].take(tags, mode="clip")
        two_bytes = first >> 7
        if not np.count_nonzero(two_bytes):
            starts = tags + 2
            return starts, starts + first
        second = self.bytes[2:].take(tags, mode="clip") * two_bytes
        starts = tags + (two_bytes + 2)
        lengths = (second.astype(np.intp) << 7) + (first & 127)
        longer = (second > 127).nonzero()[0]
        shift = 14
        while len(longer):
            if shift > 21:
                raise Irregular
            at = starts[longer]
            byte = self.bytes.take(at, mode="clip")
            # The minus one takes back the continuation bit of the byte before.
            lengths[longer] += (byte.astype(np.intp) - 1) << shift
            starts[longer] = at + 1
            longer = longer[byte > 127]
            shift += 7
        return starts, starts + lengths

    def _field(self, tags: Positions, expected: int) -> tuple[Positions, Positions]:
        _require(self.bytes.take(tags, mode="clip") == expected)
        return self._span(tags)

    def _find_entries(self, sizes: Positions) -> tuple[Positions, Positions, Positions]:
        owners = sizes.nonzero()[0]
        limits = sizes.cumsum()[owners]
        at, ends = self._field(limits - sizes[owners], _FIRST_FIELD)
        _require(ends == limits)
        steps: list[tuple[Positions, Positions, Positions]] = []
        while True:
            going = at < limits
            if np.count_nonzero(going) != len(going):
                _require(at <= limits)
                owners, at, limits = owners[going], at[going], limits[going]
            if not len(at):
                break
            if len(steps) > 4 * self.records:  # Too few records to pay for so many steps.
                raise Irregular
            starts, at = self._field(at, _FIRST_FIELD)
            steps.append((owners, starts, at))
        if not steps:
            raise Irregular
        owners, starts, ends = map(np.concatenate, zip(*steps, strict=True))
        return owners, starts, ends

    def _find_lists(self, features: Positions, ends: Positions) -> tuple[Any, Positions]:
        kinds = np.zeros(len(ends), np.int8)
        lists = ends.copy()
        present = features != ends
        chosen: Any = slice(None) if present.all() else present
        tags = features[chosen]
        kinds[chosen] = found = _KIND_OF_TAG.take(self.bytes.take(tags))
        lists[chosen], list_ends = self._span(tags)
        _require(found)
        _require(list_ends == ends[chosen])
        return kinds, lists

    def _read_long_lists(self, starts: Positions, entries: Positions) -> dict[int, list[bytes]]:
        """Lists with more than one field: fine for bytes, which protobuf then splits."""
        if not len(entries):
            return {}
        _require(self.kinds[entries] == BYTES)
        spans = zip(starts[entries].tolist(), self.ends[entries].tolist(), strict=True)
        try:
            lists = [parse_message("BytesList", self.data[a:b]).value[:] for a, b in spans]
        except ValueError:
            raise Irregular from None
        self.counts[entries] = list(map(len, lists))
        return dict(zip(entries.tolist(), lists, strict=True))

    def _count_floats(self) -> None:
        entries = (self.kinds == FLOAT).nonzero()[0]
        sizes = self.ends[entries] - self.starts[entries]
        _require(sizes & 3 == 0)
        self.counts[entries] = sizes >> 2

    def _read_integers(self) -> None:
        """Decodes the varints of all entries into `integers`, each entry's from `offsets`."""
        entries = (self.kinds == INT64).nonzero()[0]
        starts = self.starts[entries]
        sizes = self.ends[entries] - starts
        packed = self._gather(starts, sizes, np.dtype(np.uint8))
        bounds = sizes.cumsum()
        last = (packed < 128).nonzero()[0]
        values = packed.take(last).astype(np.int64)
        counts = sizes
        if len(last) != len(packed):
            _require(packed.take(bounds[sizes > 0] - 1) < 128)
            bounds = last.searchsorted(bounds)
            counts = bounds.copy()
            counts[1:] -= bounds[:-1]
            _add_earlier_bytes(values, packed, last)
        self.integers = values
        self.counts[entries] = counts
        self.offsets = np.empty_like(self.counts)
        self.offsets[entries] = bounds - counts

    def _gather(self, starts: Positions, counts: Positions, dtype: np.dtype[Any]) -> NDArray[Any]:
        """`counts[i]` items from each `starts[i]` of the data, in one new array."""
        size = dtype.itemsize
        total = int(counts.sum())
        if total and total == int(counts.max()) * len(counts):
            return _windows(self.data, total // len(counts) * size)[starts].view(dtype)
        if total > _LONG_SPAN * len(counts):
            spans = self._slices(starts, starts + counts * size)
            return np.frombuffer(bytearray().join(spans), dtype)
        return _windows(self.data, size)[_spread(starts, counts, size)].view(dtype)

    def _slices(self, starts: Positions, ends: Positions) -> list[bytes]:
        data = self.data
        sizes = ends - starts
        if len(sizes) and 0 < sizes[0] < _FEW_BYTES and not np.count_nonzero(sizes - sizes[0]):
            slices: list[bytes] = _windows(data, int(sizes[0]))[starts].tolist()
            return slices
        return [data[a:b] for a, b in zip(starts.tolist(), ends.tolist(), strict=True)]

    def columns(self, kinds: Mapping[str, int]) -> list[Column]:
        """The wanted features."""
        key_lengths = self.key_ends - self.key_starts
        names, wanted = _key_table(tuple(kinds)).identify(self.data, self.key_starts, key_lengths)
        entries = wanted.nonzero()[0]
        if len(entries) != len(wanted):
            self._check_keys(self.key_starts[~wanted], key_lengths[~wanted])
        table = np.full((len(kinds), self.records), MISSING)
        table[names[entries], self.owners[entries]] = entries  # Of two alike, the last one stays.
        return [self._column(row, kind) for row, kind in zip(table, kinds.values(), strict=True)]

    def _check_keys(self, starts: Positions, lengths: Positions) -> None:
        try:  # Each with the tag after it, so that two broken keys cannot mend each other.
            self._gather(starts, lengths + 1, np.dtype(np.uint8)).tobytes().decode()
        except UnicodeDecodeError:
            raise Irregular from None

    def _column(self, entries: Positions, kind: int) -> Column:
        found = self.kinds.take(entries)
        present = (entries != MISSING) & (found != NO_KIND)
        counts = all_counts = self.counts.take(entries)
        if np.count_nonzero(present) != len(present):
            all_counts = np.where(present, counts, MISSING)
            entries, found, counts = entries[present], found[present], counts[present]
        _require(found == kind)
        values: Any
        if kind == FLOAT:
            values = self._gather(self.starts.take(entries), counts, np.dtype("<f4"))
        elif kind == INT64:
            offsets = self.offsets.take(entries)
            single = np.count_nonzero(counts == 1) == len(counts)
            values = self.integers.take(offsets if single else _spread(offsets, counts))
        else:
            values = self._byte_strings(entries[counts > 0])
        return Column(values, all_counts)

    def _byte_strings(self, entries: Positions) -> list[bytes]:
        singles = self._slices(self.starts.take(entries), self.ends.take(entries))
        if not self.long_lists:
            return singles
        values: list[bytes] = []
        for entry, single in zip(entries.tolist(), singles, strict=True):
            values += self.long_lists.get(entry) or [single]
        return values


def _add_earlier_bytes(values: NDArray[np.int64], packed: NDArray[Any], last: Positions) -> None:
    """Completes varints from their last byte, the most significant, backwards."""
    # Before the first varint, index -1 wraps round to a last byte, which ends it.
    which = (packed.take(last - 1) > 127).nonzero()[0]
    at = last.take(which) - 1
    byte = packed.take(at)
    for length in range(2, _LONGEST_VARINT + 1):
        if length == _LONGEST_VARINT:
            _require(packed.take(last.take(which)) <= 1)
        values[which] = (values.take(which) << 7) | (byte & 127)
        at -= 1
        byte = packed.take(at)
        longer = (byte > 127).nonzero()[0]
        if not len(longer):
            return
        which, at, byte = which.take(longer), at.take(longer), byte.take(longer)
    raise Irregular


class _Place(NamedTuple):
    kind: int
    values: int
    start: int
    end: int
    # For integers of several bytes: where each starts, and how far each byte is shifted.
    varints: tuple[NDArray[np.intp], NDArray[np.int64]] | None


class Layout:
    """The fastest way through a batch: where the features lie in records of one length and form.

    Such records form a matrix whose columns are the features. A layout is learned from a record
    that the walk has read, and holds for another only if every bit that is not part of a value is
    the same.
    """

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
