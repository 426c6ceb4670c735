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


def test_a_misnamed_plain_file_says_how_to_read_it(tmp_path):
    (tmp_path / "a.gz").write_bytes(b"one\n")
    (damage,) = read(tmp_path / "a.gz", Lines())
    assert "compression=None" in str(damage)
    assert read(tmp_path / "a.gz", Lines(), compression=None) == ["one"]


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
