import fnmatch
from pathlib import Path

import pytest

from aiodata.storage.shard_names import parse_shard_name, sharded_filename, sharded_filespec


def test_names_are_tensorflows():
    assert sharded_filename(Path("b"), 3, 8) == "b-00003-of-00008"
    assert sharded_filespec("b", 8) == "b-?????-of-00008"


@pytest.mark.parametrize("count", [1, 99_999, 100_000, 100_001, 12_345_678])
def test_the_filespec_matches_every_name_and_names_sort_in_order(count):
    shards = sorted({0, count // 2, count - 1})
    names = [sharded_filename("b", shard, count) for shard in shards]
    assert fnmatch.filter(names, sharded_filespec("b", count)) == names == sorted(names)
    assert [parse_shard_name(name + ".gz") for name in names] == [
        ("b", shard, count, ".gz") for shard in shards
    ]


@pytest.mark.parametrize(
    ("args", "kind", "named"),
    [
        (("b", 8, 8), ValueError, "shard"),
        (("b", -1, 8), ValueError, "shard"),
        (("b", 0, 0), ValueError, "num_shards"),
        (("b", 1.0, 8), TypeError, "shard"),
        ((3, 1, 8), TypeError, "basename"),
    ],
)
def test_a_bad_argument_is_named(args, kind, named):
    with pytest.raises(kind, match=f"^{named} must"):
        sharded_filename(*args)
