"""Elements made from one input stay together when the number of workers changes."""

from collections import Counter

import anyio
import numpy as np
import pytest

import aiodata
from aiodata import Dataset
from support.random_pipelines import write_files
from support.streams import finished, stopped


async def same(x):
    await anyio.lowlevel.checkpoint()
    return x


def generated(x):
    yield from [x] * 4


EXPANDING = {
    "list": lambda ds: ds.flat_map(lambda x: [x] * 4),
    "generator": lambda ds: ds.flat_map(generated),
    "dataset": lambda ds: ds.flat_map(lambda x: Dataset.from_tensors(x).repeat(4)),
    "unbatch": lambda ds: ds.map(lambda x: np.full(4, x)).unbatch().map(int),
    "twice": lambda ds: ds.flat_map(lambda x: [x, x]).prefetch(3).flat_map(lambda x: [x, x]),
}


def by_key(ds):
    return ds.group_by_window(lambda x: x, lambda _, group: group.batch(4, collate=list), 4)


async def groups_after_changes(make, *worker_counts):
    found, states = [], None
    for workers in worker_counts[:-1]:
        part, states = await stopped(make, [1] * workers, states)
        found += part
    return sorted(sum(await finished(make, worker_counts[-1], states), found))


@pytest.mark.parametrize("worker_counts", [(2, 3), (3, 2), (2, 3, 1)])
@pytest.mark.parametrize("group", [by_key, lambda ds: ds.batch(4, collate=list)])
@pytest.mark.parametrize("expand", EXPANDING)
async def test_a_group_is_whole_after_a_change_of_workers(expand, group, worker_counts):
    def make(*worker):
        samples = EXPANDING[expand](Dataset.range(40).auto_shard(*worker))
        return group(samples.prefetch(2).map(same, 3, window=3)).prefetch(1)

    assert await groups_after_changes(make, *worker_counts) == [[x] * 4 for x in range(40)]


BETWEEN = {
    "shuffle": lambda ds: ds.shuffle(7, 0),
    "unordered": lambda ds: ds.map(same, 5, deterministic=False),
    "random_map": lambda ds: ds.random_map(lambda x, _: x, 0, 3),
    "batches": lambda ds: ds.batch(3, collate=list).prefetch(2).flat_map(list),
    "cache": lambda ds: ds.cache().prefetch(5),
    "repeat": lambda ds: ds.prefetch(3).repeat(2).prefetch(3),
}


@pytest.mark.parametrize("worker_counts", [(2, 3), (3, 2)])
@pytest.mark.parametrize("between", BETWEEN)
async def test_groups_by_key_are_whole_whatever_lies_between(between, worker_counts):
    def make(*worker):
        samples = Dataset.range(40).auto_shard(*worker).interleave(generated, 3)
        return by_key(BETWEEN[between](samples)).prefetch(1)

    found = await groups_after_changes(make, *worker_counts)
    assert Counter(map(len, found)) == {4: 80 if between == "repeat" else 40}


async def test_rows_of_one_file_are_grouped_by_the_worker_that_goes_on_with_the_file(tmp_path):
    rows = aiodata.read_jsonl(write_files(tmp_path / "data", [12] * 6))

    def make(*worker):
        return by_key(rows.auto_shard(*worker).map(lambda x: x // 4).prefetch(5)).prefetch(1)

    assert Counter(map(len, await groups_after_changes(make, 2, 3))) == {4: 18}
