import base64
import json
import struct
from pathlib import Path

import numpy as np
import pytest

from aiodata.errors import DataLossError
from aiodata.formats.tfrecord import TFRecord, TFRecordEncoder, _checksum
from support.files import read, read_every_way, write

DATA = Path(__file__).parents[1] / "data" / "tfrecord"
RECORDED = json.loads((DATA / "expected.json").read_text())["files"]


@pytest.mark.parametrize("name", RECORDED)
def test_files_read_as_tensorflow_read_them_and_damaged_ones_raise(name):
    entry = RECORDED[name]
    expected = [base64.b64decode(record) for record in entry["records"]]
    for compression in ("infer", entry["compression"]):
        items = read_every_way(DATA / name, TFRecord(), compression=compression)
        if "damaged_copy_of" in entry:
            assert items[: len(expected)] == expected
            assert isinstance(items[len(expected)], DataLossError)
            assert items[len(expected)].path == str(DATA / name)
        else:
            assert items == expected


def test_we_write_the_bytes_that_tensorflow_wrote(tmp_path):
    write(tmp_path / "a", TFRecordEncoder(), read(DATA / "plain.tfrecord", TFRecord()))
    assert (tmp_path / "a").read_bytes() == (DATA / "plain.tfrecord").read_bytes()


def test_a_bad_payload_costs_one_record():
    good = read(DATA / "plain.tfrecord", TFRecord())
    first, damage, *rest = read(DATA / "bad_data_crc.tfrecord", TFRecord())
    assert [first, *rest] == [good[0], *good[2:]]
    assert damage.offset == 21


@pytest.mark.parametrize("length", [0x088B1F, 0x9C78, 0x0178])
def test_a_length_that_spells_a_compression_signature_is_a_length(tmp_path, length):
    write(tmp_path / "a", TFRecordEncoder(), [bytes(length)])
    assert read(tmp_path / "a", TFRecord()) == [bytes(length)]


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_record_above_the_limit_is_stepped_over(tmp_path, compression):
    write(
        tmp_path / "a", TFRecordEncoder(), [b"a", bytes(101), bytes(100)], compression=compression
    )
    first, damage, last = read_every_way(tmp_path / "a", TFRecord(max_record_bytes=100))
    assert (first, last, damage.offset) == (b"a", bytes(100), 17)
    assert "max_record_bytes" in str(damage)


@pytest.mark.parametrize("length", [2**40, 2**63, 2**64 - 1])
def test_an_absurd_length_with_a_good_checksum_is_refused_at_once(tmp_path, length):
    header = struct.pack("<Q", length)
    (tmp_path / "a").write_bytes(header + struct.pack("<I", _checksum(header)) + b"abc")
    too_large, cut = read_every_way(tmp_path / "a", TFRecord())
    assert "max_record_bytes" in str(too_large)
    assert "the file ends" in str(cut)


def test_many_small_records_of_many_lengths_come_back(tmp_path):
    records = [b"%d" % i * (i % 5) for i in range(20_000)]
    write(tmp_path / "a", TFRecordEncoder(), records)
    assert read(tmp_path / "a", TFRecord()) == records


@pytest.mark.parametrize("place", [0, 9, 14, 19])
def test_damage_among_records_of_one_length_is_found_in_its_place(tmp_path, place):
    records = [b"%03d\0\0" % i for i in range(900)]
    write(tmp_path / "a", TFRecordEncoder(), records)
    assert read(tmp_path / "a", TFRecord()) == records
    data = bytearray((tmp_path / "a").read_bytes())
    data[600 * 21 + place] ^= 1
    (tmp_path / "a").write_bytes(data)
    items = read_every_way(tmp_path / "a", TFRecord(), [1000])
    assert items.pop(600).offset == 600 * 21
    assert items == records[:600] + (records[601:] if place >= 12 else [])


@pytest.mark.parametrize(
    "value", [1_700_000_001.0, [0.5, 1_700_000_000.5], np.array([[-(2.0**24) - 1]])]
)
def test_a_float_that_would_lose_whole_units_is_refused(tmp_path, value):
    with pytest.raises(ValueError, match=r"'time' holds .* as float32.*np\.float32"):
        write(tmp_path / "a", TFRecordEncoder(), [{"time": value}])


def test_other_floats_are_rounded_without_a_word(tmp_path, caplog):
    row = {"a": 0.1, "b": np.float32(1_700_000_001), "c": [float("nan"), -np.inf, 2.0**40]}
    write(tmp_path / "a", TFRecordEncoder(), [row])
    assert len(read(tmp_path / "a", TFRecord())) == 1 and not caplog.records


@pytest.mark.parametrize("second", [None, 41, 99])
def test_any_changed_byte_among_records_of_one_length_costs_its_record(tmp_path, second):
    records = [b"%5d" % n for n in range(100)]
    write(tmp_path / "a", TFRecordEncoder(), records)
    sound = (tmp_path / "a").read_bytes()
    for byte in range(12, 21):  # The payload and its checksum.
        data, damaged = bytearray(sound), {40, second or 40}
        for record in damaged:  # The same change in two records must not cancel out.
            data[record * 21 + byte] ^= 1
        (tmp_path / "a").write_bytes(data)
        found = [getattr(item, "offset", item) for item in read(tmp_path / "a", TFRecord())]
        assert found == [n * 21 if n in damaged else records[n] for n in range(100)]
