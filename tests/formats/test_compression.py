import bz2
import gzip
import lzma
import os
import random
import sys
import zlib

import pytest

from aiodata.errors import DataLossError
from aiodata.formats.lines import Lines, LinesEncoder
from support.files import read, read_blocks, read_every_way, write

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MODULES = {"gzip": gzip, "zlib": zlib, "bz2": bz2, "xz": lzma, "zstd": zstd}
EXTENSIONS = {"gzip": ".GZ", "zlib": ".zz", "bz2": ".bz2", "xz": ".xz", "zstd": ".zst"}
each_codec = pytest.mark.parametrize("codec", MODULES)


@each_codec
@pytest.mark.parametrize("named", [True, False])
def test_members_end_to_end_are_found_from_the_name_or_the_content(tmp_path, codec, named):
    path = tmp_path / ("a" + EXTENSIONS[codec] * named)
    members = map(MODULES[codec].compress, [b"one\ntw", b"", b"o\nthree\n"])
    path.write_bytes(b"".join(members) + bytes(8))
    assert read_every_way(path, Lines()) == ["one", "two", "three"]


@each_codec
@pytest.mark.parametrize("lines", [[], ["a" * 999] * 2200])
def test_the_usual_library_reads_what_we_write(tmp_path, codec, lines):
    path = tmp_path / f"a{EXTENSIONS[codec]}"
    write(path, LinesEncoder(), lines)
    assert MODULES[codec].decompress(path.read_bytes()).decode().splitlines() == lines
    assert read(path, Lines()) == lines


@each_codec
def test_a_stream_cut_anywhere_gives_whole_lines_and_then_an_error(tmp_path, codec):
    lines = [f"line {i}" for i in range(20)]
    data = MODULES[codec].compress("\n".join(lines).encode())
    path = tmp_path / f"a{EXTENSIONS[codec]}"
    for size in range(len(data)):
        path.write_bytes(data[:size])
        *records, damage = read(path, Lines())
        assert records == lines[: len(records)]
        assert isinstance(damage, DataLossError) and damage.path == str(path)


def test_everything_before_the_damage_comes_out(tmp_path):
    rng = random.Random(0)
    lines = [rng.randbytes(50).hex() for _ in range(3000)]
    compressor = zlib.compressobj(wbits=31)
    good = compressor.compress("\n".join([*lines, ""]).encode()) + compressor.flush(
        zlib.Z_FULL_FLUSH
    )
    (tmp_path / "a").write_bytes(gzip.compress(b"first\n") + good + b"\xff" * 9)
    *records, damage = read(tmp_path / "a", Lines())
    assert records == ["first", *lines]
    assert damage.offset == 6 + 101 * 3000


def test_bytes_after_the_last_member_are_damage(tmp_path):
    (tmp_path / "a").write_bytes(gzip.compress(b"one\n") + b"two\n")
    one, damage = read_every_way(tmp_path / "a", Lines())
    assert (one, damage.offset) == ("one", 4)


@each_codec
def test_a_misnamed_plain_file_is_not_called_damaged(tmp_path, codec):
    path = tmp_path / f"a{EXTENSIONS[codec]}"
    path.write_bytes(b"a line of plain text\n")
    with pytest.raises(ValueError, match="pass compression=None"):
        read(path, Lines())
    assert read(path, Lines(), compression=None) == ["a line of plain text"]


@each_codec
def test_the_wrong_codec_is_not_called_damage(tmp_path, codec):
    (tmp_path / "a").write_bytes(MODULES[codec].compress(b"one\n"))
    with pytest.raises(ValueError, match=f"pass compression='{codec}'"):
        read(tmp_path / "a", Lines(), compression="xz" if codec == "gzip" else "gzip")


def test_a_long_zstd_window_is_read(tmp_path):
    frame = bytearray(zstd.ZstdCompressor().compress(b"one\n", zstd.ZstdCompressor.FLUSH_BLOCK))
    frame[5] = (31 - 10) << 3  # The window of `zstd --long=31`, without the memory to make it.
    (tmp_path / "a").write_bytes(frame + b"\x01\x00\x00")
    assert read(tmp_path / "a", Lines()) == ["one"]


def with_zstd_dictionary():
    samples = [b"line %d of the text\n" % i for i in range(999)]
    return zstd.compress(samples[0], zstd_dict=zstd.train_dict(samples, 1024))


def with_zlib_dictionary():
    compressor = zlib.compressobj(zdict=b"line")
    return compressor.compress(b"line\n") + compressor.flush()


def with_xz_header(offset, value):
    data = bytearray(lzma.compress(b"one\n"))
    data[offset] = value
    data[20:24] = zlib.crc32(data[12:20]).to_bytes(4, "little")
    return data


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("a.zst", with_zstd_dictionary),
        ("a.zz", with_zlib_dictionary),
        ("unknown-filter.xz", lambda: with_xz_header(14, 0x30)),
        ("huge-dictionary.xz", lambda: with_xz_header(16, 40)),
        ("a.lz4", lambda: b"\x04\x22\x4d\x18\x64\x40\xa7\x04\x00\x00\x80one\n"),
    ],
)
def test_a_sound_stream_that_cannot_be_read_is_not_called_damaged(tmp_path, name, make):
    (tmp_path / name).write_bytes(make())
    with pytest.raises(ValueError, match="unpack it") as caught:
        read(tmp_path / name, Lines())
    assert not isinstance(caught.value, DataLossError)


def test_a_bomb_is_refused_without_being_unpacked(tmp_path):
    (tmp_path / "a").write_bytes(gzip.compress(b"a" * (1 << 20)) * 20_000)
    blocks = read_blocks(str(tmp_path / "a"), Lines(max_record_bytes=1 << 21))
    assert "max_record_bytes" in str(next(blocks).damage)
    blocks.close()


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="needs paths for pipes")
def test_a_compressed_line_from_a_pipe_is_not_held_back():
    ours, theirs = os.pipe()
    with open(ours, "rb"), open(theirs, "wb") as pipe, gzip.open(pipe, "wb") as stream:
        stream.write(b"a\n")
        stream.flush()
        blocks = read_blocks(f"/dev/fd/{ours}", Lines())
        assert next(blocks).records == ["a"]
        blocks.close()


def test_a_suffix_that_contradicts_the_codec_is_refused(tmp_path):
    with pytest.raises(ValueError, match="compression must agree"):
        write(tmp_path / "a.gz", LinesEncoder(), [], compression="xz")
