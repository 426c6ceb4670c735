import errno
import os
import shutil

import fsspec
import pytest

import aiodata
from aiodata.formats.lines import Lines
from aiodata.storage.files import identity
from aiodata.storage.paths import list_paths
from aiodata.storage.shard_names import sharded_filespec
from support.files import read


@pytest.fixture(params=["local", "memory"])
def root(request, tmp_path):
    if request.param == "local":
        yield str(tmp_path)
        return
    yield f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").rm(tmp_path.name, recursive=True)


def make(root, *names):
    for name in names:
        with fsspec.filesystem("memory" if "://" in root else "file", auto_mkdir=True).open(
            f"{root}/{name}", "wb"
        ) as file:
            file.write(name.encode())
    return tuple(f"{root}/{name}" for name in names)


def shards(stem, count, suffix=""):
    return [f"{stem}-{index:05d}-of-{count:05d}{suffix}" for index in range(count)]


def test_matches_are_sorted_and_a_list_keeps_its_order(root):
    b2, b1, a, _, deep = make(root, "b2", "b1", "a", ".hidden", "bdir/deep")
    assert list_paths([f"{root}/b*", a]) == (b1, b2, a)
    assert list_paths([f"{root}/b*", a], sort=True) == list_paths(f"{root}/*") == (a, b1, b2)
    assert list_paths(f"{root}/**/de?p") == (deep,)
    assert read(deep, Lines()) == ["bdir/deep"]


def test_brackets_and_spaces_are_part_of_a_name_before_they_are_a_pattern(root):
    literal, one, two = make(root, "my [1]/a[1].txt", "my [1]/a1.txt", "my [1]/a2.txt")
    make(root, "my 1/a1.txt")
    assert list_paths(literal) == list_paths(f"{root}/my [1]/a[1].*") == (literal,)
    assert list_paths(f"{root}/my [1]/a[12].txt") == (one, two)
    members = make(root, *shards("my [1]/s [2]", 2))
    assert list_paths(f"{root}/my [1]/s [2]@2") == members


@pytest.mark.parametrize("suffix", ["", ".jsonl.gz"])
def test_a_set_is_found_by_every_spelling_and_a_missing_member_is_named(root, suffix):
    spellings = [
        f"{root}/t@3",
        f"{root}/t@3{suffix}",
        sharded_filespec(f"{root}/t", 3) + suffix,
        f"{root}/t-*",
        f"{root}/*@3{suffix}",
    ]
    first, second, third = shards("t", 3, suffix)
    make(root, first, third)
    for spelling in spellings:
        with pytest.raises(FileNotFoundError, match=second):
            list_paths(spelling)
    members = make(root, first, second, third)
    assert {list_paths(spelling) for spelling in spellings} == {members}


def test_a_pattern_may_ask_for_part_of_a_set(root):
    members = make(root, *shards("t", 4)[:2])
    assert list_paths(f"{root}/t-0000[01]-of-*") == members


def test_sets_that_count_from_one_or_end_in_hashes_are_whole(root):
    assert len(make(root, "a-00001-of-00002", "a-00002-of-00002")) == len(list_paths(f"{root}/a*"))
    members = make(root, "b-00000-of-00002-f00d.parquet", "b-00001-of-00002-beef.parquet")
    assert list_paths(f"{root}/b*") == members


def test_two_sets_with_one_name_must_be_told_apart(root):
    make(root, *shards("t", 1, ".csv"), *shards("t", 1, ".tsv"))
    with pytest.raises(ValueError, match=r"t@1\.csv' or .*t@1\.tsv'"):
        list_paths(f"{root}/t@1")


def test_a_range_names_every_file(root):
    members = make(root, "s-008.tar", "s-009.tar", "s-010.tar")
    assert list_paths(f"{root}/s-{{008..010}}.tar") == members


def test_a_name_with_an_at_sign_is_a_name(root):
    members = make(root, "icon@2.png")
    assert list_paths(members) == members


@pytest.mark.parametrize("name", ["nothing", "nothing*", "nothing@2", "nothing{1..2}"])
def test_no_match_is_an_error_that_names_it(tmp_path, name):
    with pytest.raises(FileNotFoundError, match="nothing"):
        list_paths(tmp_path / name)


def test_a_folder_is_its_data_files_at_any_depth(root):
    make(root, "d/_SUCCESS", "d/.a.crc", "d/_temporary/0/x", "d/k=1/.hidden/y", "d2/other")
    files = make(root, "d/a.txt", "d/k=1/j=2/b.txt", "d/k=2/a_b.txt", "d/z")
    assert list_paths(f"{root}/d") == list_paths(f"{root}/d/") == files
    assert tuple(aiodata.Dataset.list_files(f"{root}/d")) == files
    assert list(aiodata.read_lines(f"{root}/d/k=1")) == ["d/k=1/j=2/b.txt"]


def test_a_folder_is_also_found_when_it_is_opened(root):
    names = ["out.csv/part-0", "out.csv/part-1", "last.csv"]
    make(root, "out.csv/_SUCCESS", *names)
    given = [f"{root}/out.csv", f"{root}/last.csv"]
    for files in (given, aiodata.Dataset.from_sequence(given)):
        for reads in (None, 2):
            assert list(aiodata.read_lines(files, num_parallel_reads=reads)) == names


def test_a_folder_without_data_or_with_part_of_a_set_is_an_error(root):
    make(root, "empty/_SUCCESS", "part/t-00000-of-00002")
    with pytest.raises(FileNotFoundError, match="No data file"):
        list_paths(f"{root}/empty")
    with pytest.raises(FileNotFoundError, match="t-00001-of-00002"):
        list_paths(f"{root}/part")


def test_a_link_back_up_is_followed_once(tmp_path):
    files = make(str(tmp_path), "d/a")
    (tmp_path / "d" / "up").symlink_to(tmp_path)
    assert list_paths(tmp_path) == files


@pytest.mark.parametrize("pattern", ["", "*/*.txt", "**/*.txt", "**", "*/x.t?t"])
def test_a_local_folder_that_cannot_be_listed_is_an_error(tmp_path, monkeypatch, pattern):
    make(str(tmp_path), "a/x.txt", "b/x.txt")
    scandir = os.scandir

    def refusing(path):
        if os.path.basename(os.path.normpath(path)) == "b":
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
    with pytest.raises(PermissionError):
        list_paths(tmp_path / pattern)


@pytest.mark.parametrize("size", [10, 3 << 20])
def test_identity_follows_the_content_not_the_place(tmp_path, size):
    data = os.urandom(size)
    (tmp_path / "a").write_bytes(data)
    shutil.copyfile(tmp_path / "a", tmp_path / "b")
    original = identity(str(tmp_path / "a"))
    assert identity(str(tmp_path / "b")) == identity((tmp_path / "b").as_uri()) == original
    (tmp_path / "b").write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    assert identity(str(tmp_path / "b")) != original
