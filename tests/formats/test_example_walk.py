"""The NumPy parsers against protobuf, on records that are written here byte by byte."""

import random
import struct
from collections import Counter

import numpy as np
import pytest

from aiodata.formats.example import parsing as example
from aiodata.formats.example.messages import (
    BYTES,
    FLOAT,
    INT64,
    MISSING,
    columns_by_protobuf,
    encode_example,
)
from aiodata.formats.example.parsing import FixedLenFeature, VarLenFeature, parse_example
from aiodata.formats.example.walk import PADDING, Irregular, Layout, Walk

KINDS = {"a": INT64, "ab": FLOAT, "": BYTES, "é/long key name": INT64, "é/long key namf": BYTES}
DTYPES = {INT64: np.int64, FLOAT: np.float32, BYTES: bytes}


def varint(number, padding=0):
    groups = [number >> shift & 127 for shift in range(0, max(number.bit_length(), 1), 7)]
    groups += [0] * padding
    return bytes([group | 128 for group in groups[:-1]] + groups[-1:])


class Maker:
    """`form` decides a record's structure and `fill` its values; `odd` is the rate of oddities."""

    def __init__(self, form, fill, odd=0.0):
        self.form, self.fill, self.odd = form, fill, odd

    def oddly(self):
        return self.form.random() < self.odd

    def field(self, number, content):
        return varint(number << 3 | 2) + varint(len(content), self.oddly()) + content

    def join(self, parts):
        if self.oddly():
            unknown = self.form.choice([b"\x78\x05", b"\x22\x01x", b"\x2d1234", b"\x33\x34"])
            parts.insert(self.form.randint(0, len(parts)), unknown)
        return b"".join(parts)

    def value(self, kind):
        if kind == BYTES:
            return self.fill.randbytes(self.form.choice([0, 1, 3, 3, 3, 130] * 30 + [17_000]))
        if kind == FLOAT:
            return struct.pack("<f", self.fill.uniform(-9, 9))
        bits = self.form.choice([3, 3, 7, 8, 15, 40, 63, 64])
        return varint(1 << bits - 1 | self.fill.getrandbits(bits - 1))

    def feature(self, kind):
        if self.form.random() < 0.05:
            return b""
        count = self.form.choice([0, 1, 1, 1, 1, 1, 2, 5] * 10 + [300])
        values = [self.value(kind) for _ in range(count)]
        if kind == BYTES or self.oddly():
            parts = [self.field(1, value) for value in values]
        elif self.oddly():
            parts = [(b"\x0d" if kind == FLOAT else b"\x08") + value for value in values]
        else:
            parts = [self.field(1, b"".join(values))] if values else []
        return self.join([self.field(kind, self.join(parts))])

    def entry(self, name):
        kind = KINDS.get(name) or self.form.choice([BYTES, FLOAT, INT64])
        feature = self.feature(kind) + (self.feature(kind) if self.oddly() else b"")
        parts = [self.field(1, name.encode()), self.field(2, feature)]
        return self.field(1, b"".join(parts[::-1] if self.oddly() else parts))

    def record(self):
        names = self.form.choices([*KINDS, "a\0", "ключ", "x" * 140], k=self.form.randint(0, 6))
        if not names and self.form.random() < 0.5:
            return b""
        record = self.join([self.field(1, self.join([self.entry(name) for name in names]))])
        return record + self.record() if self.oddly() else record


def comparable(columns, count):
    return [
        (
            np.broadcast_to(counts, count).tolist(),
            values if isinstance(values, list) else (values.dtype, repr(values.tolist())),
        )
        for values, counts in columns
    ]


def by_protobuf(records, kinds=KINDS):
    try:
        return comparable(columns_by_protobuf(records, kinds), len(records))
    except ValueError:
        return None


def walk_of(records):
    return Walk(b"".join(records) + PADDING, np.array([len(record) for record in records]))


def by_walk(records, kinds=KINDS):
    try:
        return comparable(walk_of(records).columns(kinds), len(records))
    except Irregular:
        return None


def mutated(record, rng, keep_length=False):
    changed = bytearray(record or b"\0")
    at = rng.randrange(min(len(changed), rng.choice([30, 10**6])))
    match 0 if keep_length else rng.randrange(5):
        case 0 | 1 | 2:
            changed[at] = rng.choice([changed[at] ^ 1 << rng.randrange(8), 0, 0x0A, 0x80, 0xFF])
        case 3:
            del changed[at:]
        case 4:
            changed.insert(at, rng.randrange(256))
    return bytes(changed)


def test_the_walk_reads_every_usual_record_as_protobuf_does():
    rng = random.Random(1)
    for _ in range(60):
        records = [Maker(rng, rng).record() for _ in range(12)]
        kinds = dict(rng.sample(list(KINDS.items()), rng.randint(1, len(KINDS))))
        expected = by_protobuf(records, kinds)
        assert expected is not None
        assert by_walk(records, kinds) == expected


def test_the_walk_never_disagrees_with_protobuf_on_odd_or_damaged_records():
    rng = random.Random(2)
    neighbours = [Maker(rng, rng).record() for _ in range(3)]
    outcomes = Counter()
    for turn in range(1200):
        record = Maker(rng, rng, odd=0.04 * (turn % 2)).record()
        records = neighbours.copy()
        records.insert(turn % 4, record if turn % 3 == 0 else mutated(record, rng))
        kinds = KINDS if turn % 5 else {"a": INT64}
        expected, found = by_protobuf(records, kinds), by_walk(records, kinds)
        assert found is None or found == expected
        outcomes[expected is not None, found is not None] += 1
    assert min(outcomes[True, True], outcomes[True, False], outcomes[False, False]) > 80


def test_a_layout_holds_exactly_for_the_records_that_protobuf_reads_alike():
    rng = random.Random(3)
    outcomes = Counter()
    for seed in range(80):
        records = [Maker(random.Random(seed), rng).record() for _ in range(3)]
        layout = by_walk(records) and Layout.of_first_record(walk_of(records), len(records[0]))
        if not layout:
            continue
        assert comparable(layout.columns(b"".join(records), 3, KINDS), 3) == by_protobuf(records)
        for _ in range(20):
            changed = [*records[:2], mutated(records[2], rng, keep_length=True)]
            found = layout.columns(b"".join(changed), 3, KINDS)
            assert found is None or comparable(found, 3) == by_protobuf(changed)
            outcomes[found is None] += 1
    assert min(outcomes[True], outcomes[False]) > 100


@pytest.mark.parametrize("payload", [b"\x80", b"\xff" * 10 + b"\x01", b"\x01\xff"])
@pytest.mark.parametrize("name", [b"a", b"unwanted"])
def test_broken_integers_are_refused_even_where_nobody_asked_for_them(payload, name):
    field = Maker(random.Random(0), None).field
    record = field(1, field(1, field(1, name) + field(2, field(INT64, field(1, payload)))))
    with pytest.raises(ValueError, match="record 0 is not a valid Example"):
        parse_example([record] * 40, {"a": VarLenFeature(np.int64)})


@pytest.mark.parametrize("odd", [0, 0.002, 0.2])
def test_parse_example_gives_protobufs_values_for_any_valid_batch(odd):
    rng = random.Random(4)
    features = {name: VarLenFeature(DTYPES[kind]) for name, kind in KINDS.items()}
    for seed in range(8):
        forms = [random.Random(seed) if seed % 2 else rng for _ in range(32)]
        records = [Maker(form, rng, odd).record() for form in forms]
        expected = columns_by_protobuf(records, KINDS)
        for _ in range(2):  # The second time, a layout may be known.
            batch = parse_example(records, features)
            for rows, (values, counts) in zip(batch.values(), expected, strict=True):
                lengths = np.broadcast_to(counts, 32)
                assert list(map(len, rows)) == [0 if n == MISSING else n for n in lengths]
                assert [value for row in rows for value in row] == list(values)


def test_records_of_one_form_are_walked_only_once(monkeypatch):
    records = [encode_example({"id": 1000 + i, "x": [i / 2]}) for i in range(64)]
    features = {"id": FixedLenFeature([], np.int64), "x": VarLenFeature(np.float32)}
    parse_example(records[:32], features)
    monkeypatch.setattr(example, "Walk", None)
    batch = parse_example(records[32:], features)
    assert batch["id"].tolist() == list(range(1032, 1064))
    assert batch["x"][-1].tolist() == [31.5]
    assert batch["x"][-1].flags.writeable
