"""Every format round-trips at tiny block sizes, and survives mutated bytes."""

import random
import tempfile
from pathlib import Path

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from aiodata.errors import DataLossError
from aiodata.formats.base.compression import CODECS
from aiodata.formats.csv.reader import Csv
from aiodata.formats.csv.writer import CsvEncoder
from aiodata.formats.fixed_length import FixedLength
from aiodata.formats.jsonl import Jsonl, JsonlEncoder
from aiodata.formats.lines import Lines, LinesEncoder
from aiodata.formats.tables.parquet_writer import ParquetEncoder
from aiodata.formats.tables.readers import Parquet
from aiodata.formats.tfrecord import TFRecord, TFRecordEncoder
from aiodata.formats.webdataset import WebDataset, WebDatasetEncoder
from support.files import read_every_way, write

EXAMPLES = 25
MUTATIONS = 60

text = st.text(st.sampled_from('ab1é😀 ,;\t|"\\\r\n\ufeff\0=[{'), max_size=6)
names = st.lists(text.filter(lambda n: n and n == n.strip()), min_size=1, max_size=3, unique=True)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | text,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(text, inner, max_size=3),
    max_leaves=5,
)


def few(elements):
    return st.lists(elements, max_size=6)


def keyed(samples):
    return [{"__key__": "é/" * 30 * i + str(i), **sample} for i, sample in enumerate(samples)]


CASES = {
    "lines": (
        Lines(),
        LinesEncoder,
        few(text.map(lambda t: t.replace("\r", "").replace("\n", ""))),
    ),
    "jsonl": (Jsonl(json_array=False), JsonlEncoder, few(json_values)),
    "csv": (
        Csv(),
        lambda: CsvEncoder(None, ",", escape_formulas=False),
        names.flatmap(
            lambda columns: few(st.tuples(*[text] * len(columns))).map(
                lambda rows: [dict(zip(columns, row, strict=True)) for row in rows]
            )
        ),
    ),
    "tfrecord": (TFRecord(), TFRecordEncoder, few(st.binary())),
    "webdataset": (
        WebDataset(),
        WebDatasetEncoder,
        few(st.dictionaries(st.sampled_from(["a", "b.c"]), st.binary(), min_size=1)).map(keyed),
    ),
    "parquet": (
        Parquet(),
        lambda: ParquetEncoder(None, None),
        few(st.tuples(st.none() | text, few(st.floats())).map(lambda t: {"a": t[0], "b": t[1]})),
    ),
}
seeded = settings(
    max_examples=EXAMPLES,
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate, Phase.shrink],
)


@pytest.mark.parametrize("name", CASES)
@seeded
@given(data=st.data(), shards=st.integers(1, 2), codec=st.sampled_from([None, None, *CODECS]))
def test_what_is_written_reads_back(name, data, shards, codec):
    file_format, encoder, strategy = CASES[name]
    records = data.draw(strategy)
    sizes = [data.draw(st.integers(1, 9)) * (40 if name == "webdataset" else 1)]
    with tempfile.TemporaryDirectory() as folder:
        paths = write(Path(folder, "a"), encoder(), records, shards, compression=codec)
        for shard, path in enumerate(paths):
            assert repr(read_every_way(path, file_format, sizes)) == repr(records[shard::shards])


@seeded
@given(st.integers(1, 5), st.binary(max_size=40), st.binary(max_size=4), st.binary(max_size=4))
def test_fixed_length_records_read_back(size, body, header, footer):
    records = [body[at : at + size] for at in range(0, len(body) - size + 1, size)]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "a").write_bytes(b"".join([header, *records, footer]))
        file_format = FixedLength(size, len(header), len(footer))
        assert read_every_way(Path(folder, "a"), file_format, [1, 3], compression=None) == records


def mutate(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) + 1)
        new = rng.choice(
            [rng.randbytes(1), rng.randbytes(4), b"", b'"', b"\r", b"[", b",", bytes(9)]
        )
        data[at : at + rng.choice([len(new)] * 6 + [0, 3, len(data)])] = new
    return data


ROWS = [{"a": f'é"\n{i}', "b": i / 4} for i in range(6)]
MUTATED = {
    "lines": (Lines(max_record_bytes=9), LinesEncoder, ["é", "", "line 3"] * 3),
    "jsonl": (Jsonl(), JsonlEncoder, ROWS),
    "json_array": (Jsonl(json_array=True, max_record_bytes=40), JsonlEncoder, [ROWS]),
    "csv": (Csv((("b", float),), max_record_bytes=30), CASES["csv"][1], ROWS),
    "tfrecord": (TFRecord(), TFRecordEncoder, [b"record %d" % i for i in range(6)]),
    "fixed_length": (FixedLength(4, 1, 3), LinesEncoder, ["abc"] * 6),
    "webdataset": (WebDataset(), WebDatasetEncoder, keyed([{"a": b"1", "b": b"2"}] * 3)),
    "parquet": (Parquet(), CASES["parquet"][1], ROWS),
}


@pytest.mark.parametrize(
    ("name", "codec"), [(name, None) for name in MUTATED] + [("tfrecord", c) for c in CODECS]
)
def test_mutated_bytes_give_records_or_a_clear_error(tmp_path, name, codec):
    file_format, encoder, records = MUTATED[name]
    path = tmp_path / "a"
    write(path, encoder(), records, compression=codec)
    clean, faults = path.read_bytes(), []
    for seed in range(MUTATIONS):
        rng = random.Random(seed)
        path.write_bytes(mutate(clean, rng))
        try:
            items = read_every_way(path, file_format, [rng.randint(1, 9) + len(clean) // 20])
        except ValueError as error:
            items = [error]
        else:
            assert all(isinstance(x, DataLossError) for x in items if isinstance(x, Exception))
        faults += [item for item in items if isinstance(item, Exception)]
        if name == "tfrecord":
            assert all(item in records for item in items if isinstance(item, bytes))
    assert faults and all(str(path) in str(fault) for fault in faults)
