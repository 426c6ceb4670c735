"""The names of the files in a sharded set, and of those that are being replaced."""

import os
import re
from typing import NamedTuple

from aiodata import arguments
from aiodata.urls import split_chain

_SHARD_NAME = re.compile(r"(.*)-([0-9]{5,})-of-([0-9]{5,})([^/\\]*)", re.DOTALL)


class ShardName(NamedTuple):
    """The parts of `basename-00003-of-00008.suffix`."""

    basename: str
    shard: int
    num_shards: int
    suffix: str


def sharded_filename(basename: str | os.PathLike[str], shard: int, num_shards: int) -> str:
    """Return the name of one file of a sharded set.

    >>> sharded_filename("b", 3, 8)
    'b-00003-of-00008'
    """
    num_shards = arguments.integer("num_shards", num_shards, 1)
    shard = arguments.integer("shard", shard)
    if not 0 <= shard < num_shards:
        raise ValueError(f"shard must be from 0 to {num_shards - 1}, got {shard}")
    basename = arguments.path("basename", basename)
    return f"{basename}-{shard:0{_width(num_shards)}d}-of-{num_shards:05d}"


def sharded_filespec(basename: str | os.PathLike[str], num_shards: int) -> str:
    """Return a pattern that matches every file of a sharded set.

    >>> sharded_filespec("b", 8)
    'b-?????-of-00008'
    """
    num_shards = arguments.integer("num_shards", num_shards, 1)
    return f"{arguments.path('basename', basename)}-{'?' * _width(num_shards)}-of-{num_shards:05d}"


def parse_shard_name(path: str) -> ShardName | None:
    """Split a name that `sharded_filename` could have made, with any suffix."""
    match = _SHARD_NAME.fullmatch(path)
    if match is None:
        return None
    return ShardName(match[1], int(match[2]), int(match[3]), match[4])


def temporary_name(name: str) -> str:
    """A hidden name for a file that is to replace `name`."""
    return f".{name}.{os.urandom(6).hex()}.tmp"


def set_aside(url: str) -> str:
    """Where a file waits while it is replaced, on a server that takes two steps for that."""
    head, path, tail = split_chain(url)
    folder, slash, name = path.rpartition("/")
    return f"{head}{folder}{slash}.{name}.aiodata-replaced{tail}"


def _width(num_shards: int) -> int:
    # One width for the whole set, so that names sort in order and one pattern matches them all.
    return max(5, len(str(num_shards)))
