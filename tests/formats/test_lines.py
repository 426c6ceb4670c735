import codecs
import os
import threading

import pytest

import aiodata
from aiodata.formats.lines import Lines, LinesEncoder
from support.files import read, read_blocks, read_every_way, write

LINES = ["é✓ 😀", "", " two\x0c\u2028\x85 ", "three"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.txt"


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("last_end", [True, False])
def test_marks_and_line_ends_do_not_change_the_lines(path, end, encoding, last_end):
    path.write_bytes(("\ufeff" + end.join(LINES) + end * last_end).encode(encoding))
    assert read_every_way(path, Lines()) == LINES


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-be", "cp037", "utf-7", "utf-8-sig"])
def test_a_named_encoding_is_used(path, encoding):
    path.write_bytes("café\nthé\n".encode(encoding))
    assert read_every_way(path, Lines(encoding)) == ["café", "thé"]


def test_an_undecodable_line_is_named_and_costs_only_itself(path):
    path.write_bytes(b"one\r\ncaf\xe9\r\nthree")
    one, damage, three = read_every_way(path, Lines())
    assert (one, three, damage.offset) == ("one", "three", 5)
    assert isinstance(damage, ValueError)
    assert f"{path}, line 2" in str(damage) and "encoding=" in str(damage)


def test_broken_utf16_costs_only_its_line(path):
    path.write_bytes(codecs.BOM_UTF16_LE + b"a\0\n\0\x00\xd8\n\0c\0\n\0d")
    a, lone_surrogate, c, odd_byte = read_every_way(path, Lines())
    assert (a, c) == ("a", "c")
    assert "line 2" in str(lone_surrogate) and "line 4" in str(odd_byte)


def test_utf16_without_a_mark_is_refused(path):
    path.write_bytes("one\ntwo\n".encode("utf-16-le"))
    with pytest.raises(ValueError, match="not UTF-8 text; pass its encoding="):
        read(path, Lines())


@pytest.mark.parametrize("order", ["le", "be"])
@pytest.mark.parametrize("encoding", ["utf-16", "utf-32"])
def test_a_named_encoding_needs_no_mark(path, encoding, order):
    path.write_bytes("one\ntwo\n".encode(f"{encoding}-{order}"))
    assert read_every_way(path, Lines(encoding)) == ["one", "two"]


@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r"])
def test_a_line_above_the_limit_costs_only_itself(path, end):
    path.write_bytes(end.join([b"12345", b"123456", b"x" * 99, b"ok", b"\xff", b"123456"]))
    items = read_every_way(path, Lines(max_record_bytes=5), sizes=range(1, 9))
    assert [items[0], items[3]] == ["12345", "ok"]
    faults = [str(item).split(", ")[1][:6] for item in items if isinstance(item, Exception)]
    assert faults == ["line 2", "line 3", "line 5", "line 6"]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_line_from_a_pipe_is_not_held_back(path):
    os.mkfifo(path)
    received = threading.Event()

    def produce():
        with open(path, "wb", buffering=0) as pipe:
            pipe.write(b"a\nb")
            received.wait()

    producer = threading.Thread(target=produce, daemon=True)
    producer.start()
    blocks = read_blocks(str(path), Lines())
    assert next(blocks).records == ["a"]
    received.set()
    assert [block.records for block in blocks] == [["b"]]
    producer.join()


@pytest.mark.parametrize("record", ["a\nb", "a\r", 3])
def test_what_would_not_read_back_as_one_line_is_refused(path, record):
    with pytest.raises((ValueError, TypeError), match="line"):
        write(path, LinesEncoder(), ["fine", record])
    assert os.listdir(path.parent) == []


@pytest.mark.parametrize("first", ["\ufeffa", "a\0b\0", "PK\x03\x04", "x^2", "BZh9"])
def test_a_first_line_that_looks_like_a_signature_comes_back(path, first):
    write(path, LinesEncoder(), [first, "b"])
    assert read_every_way(path, Lines()) == [first, "b"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_named_line_end_is_the_only_one(path, newline, encoding):
    text = "a\rb\nc\r\nd\r\r\n\ne\r"
    path.write_bytes(text.encode(encoding))
    lines = text.removesuffix(newline).split(newline)
    assert read_every_way(path, Lines(newline=newline), sizes=range(1, 6)) == lines


@pytest.mark.parametrize(("newline", "other"), [("\n", "\r"), ("\r\n", "\n"), ("\r", "\n")])
def test_faults_cost_one_line_under_a_named_line_end(path, newline, other):
    lines = [f"a{other}cde", f"a{other}cdef", f"\xff{other}x", "z"]
    path.write_bytes(newline.join(lines).encode("latin-1"))
    first, long, bad, last = read_every_way(path, Lines(None, 5, newline), sizes=range(1, 9))
    assert (first, last) == (lines[0], "z")
    assert "line 2" in str(long) and "line 3" in str(bad)


@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize("before", [0, 3000])
def test_a_cr_inside_a_line_is_text(path, end, before):
    lines = ["line"] * before + ["two\rhalves", "b", "c"]
    path.write_bytes(end.join([*lines, ""]).encode())
    assert read_every_way(path, Lines(), sizes=[7, 64]) == lines
    assert len(list(aiodata.read_lines(path, newline="any"))) == len(lines) + 1


def test_a_range_that_starts_among_crs_takes_them_for_text(path):
    lines = ["plain"] * 3000 + ["a\r" * 500 + "z"] * 1200
    path.write_bytes("\n".join(lines).encode())
    assert sorted(aiodata.read_lines(path).block_shuffle(0)) == sorted(lines)


@pytest.mark.parametrize("data", [b"a\rb\rc\n", b"line\r" * 500_000 + b"\n"], ids=["short", "long"])
def test_a_file_that_mostly_has_crs_and_also_lfs_is_refused(path, data):
    path.write_bytes(data)
    with pytest.raises(ValueError, match=r"newline='\\n'.*newline='any'"):
        list(aiodata.read_lines(path).ignore_errors())


@pytest.mark.parametrize("data", [b"a\rb\r", b"a\r\nb\n"])
def test_line_ends_that_cannot_be_text_are_not_warned_of(path, data, caplog):
    path.write_bytes(data)
    assert read_every_way(path, Lines()) == ["a", "b"]
    assert not caplog.records
