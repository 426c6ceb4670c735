import os
import shutil

import fsspec
import pytest

from aiodata.formats.lines import Lines
from aiodata.storage.files import identity
from aiodata.storage.listing import list_paths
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


def test_a_folder_says_how_to_read_its_files(tmp_path):
    with pytest.raises(IsADirectoryError, match=r"\*"):
        read(tmp_path, Lines())


@pytest.mark.parametrize("size", [10, 3 << 20])
def test_identity_follows_the_content_not_the_place(tmp_path, size):
    data = os.urandom(size)
    (tmp_path / "a").write_bytes(data)
    shutil.copyfile(tmp_path / "a", tmp_path / "b")
    original = identity(str(tmp_path / "a"))
    assert identity(str(tmp_path / "b")) == identity((tmp_path / "b").as_uri()) == original
    (tmp_path / "b").write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    assert identity(str(tmp_path / "b")) != original
