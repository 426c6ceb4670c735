"""Reads and writes files through the synchronous layer, for the tests of formats and storage."""

import json
from contextlib import closing

from aiodata.formats.base.format import blocks_of
from aiodata.io.reading.open_file import read_steps
from aiodata.io.writing.files import ShardSet, Target
from aiodata.storage.calls import run_blocking


def read_blocks(path, file_format, **settings):
    with closing(read_steps(path, file_format, **settings)) as steps:
        for step in steps:
            yield from blocks_of(step)


def flatten(blocks):
    """The records of `blocks`, with each damage in its place among them."""
    items = []
    for block in blocks:
        items += block.records
        if block.damage is not None:
            items.append(block.damage)
    return items


def outline(items):
    """Items in a form that compares by value, even with errors and NaN among them."""
    return [("damage", x.offset) if isinstance(x, Exception) else repr(x) for x in items]


def read(path, file_format, **options):
    return flatten(read_blocks(str(path), file_format, **options))


def read_every_way(path, file_format, sizes=(1, 7, 64), **options):
    """Read `path`, and check that small blocks and resuming after each of them change nothing."""
    items = read(path, file_format, **options)
    for size in sizes:
        blocks = list(read_blocks(str(path), file_format, block_bytes=size, **options))
        assert outline(flatten(blocks)) == outline(items), f"with blocks of {size} bytes"
        for done in range(1, len(blocks) + 1, len(blocks) // 12 + 1):
            start = json.loads(json.dumps(blocks[done - 1].end))
            rest = read(path, file_format, start=start, **options)
            assert outline(rest) == outline(flatten(blocks[done:])), f"resumed at {start}"
    return items


def shard_set(basename, encoder, num_shards=None, **options):
    defaults = {"suffix": "", "compression": None, "overwrite": False, "storage_options": None}
    return ShardSet(Target(basename, num_shards, **defaults | options), encoder)


def write(basename, encoder, records, num_shards=None, **options):
    shards = shard_set(basename, encoder, num_shards, **options)
    try:
        run_blocking(shards.open())
        for first in range(0, len(records), 7):
            run_blocking(shards.write(records[first : first + 7]))
        run_blocking(shards.commit())
    finally:
        run_blocking(shards.close())
    return shards.paths
