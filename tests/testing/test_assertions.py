"""The helpers pass on good pipelines, and fail on bad ones."""

import itertools
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest

from aiodata import CheckpointError, Dataset, ShardingError, stateless
from aiodata.testing import assert_optimizer_safe, assert_partition, assert_resumable
from support.random_pipelines import late, picky, policy


@dataclass
class Row:
    pixels: np.ndarray


class Plain:
    def __init__(self, x):
        self.x = x


ELEMENTS = [
    lambda x: {"a": np.full(2, x), "b": [float("nan"), None]},
    lambda x: Row(np.array([x, np.nan])),
    lambda x: (np.array([str(x)], object), {x}, np.float32(x)),
    Plain,
]


@pytest.mark.parametrize("make", ELEMENTS)
async def test_elements_are_compared_by_value(make):
    await assert_partition(Dataset.range(5).map(make), 2)
    await assert_resumable(lambda: Dataset.range(3).map(make), allow_pickle=True)
    with pytest.raises(AssertionError, match=r"2 lost .* and 2 repeated"):
        await assert_partition(lambda n, _: Dataset.range(4).shard(n, 0).map(make), 2)


async def test_partition_fails_where_sharding_is_off_or_a_function_counts():
    with pytest.raises(AssertionError, match="of 5 elements, 10 repeated"):
        await assert_partition(Dataset.range(5).with_options(policy("OFF")), 3)
    counter = itertools.count()
    with pytest.raises(AssertionError, match="4 unexpected"):
        await assert_partition(Dataset.range(4).map(lambda _: next(counter)), 2)
    with pytest.raises(ShardingError):
        await assert_partition(Dataset.range(5).shuffle(2), 2)


async def test_partition_compares_the_rows_of_batches():
    def batches(drop_remainder):
        return lambda n, i: Dataset.range(12).shard(n, i).batch(4, drop_remainder)

    await assert_partition(batches(False), 2)
    with pytest.raises(AssertionError, match="of 12 elements, 4 lost"):
        await assert_partition(batches(True), 2)


async def test_resumable_passes_on_unseeded_unordered_and_endless_pipelines():
    await assert_resumable(lambda: Dataset.range(4).shuffle(3).repeat(2))
    await assert_resumable(lambda: Dataset.range(3).flat_map(lambda _: Dataset.range(3).shuffle(3)))
    await assert_resumable(lambda: Dataset.range(9).map(late, 3, deterministic=False))
    await assert_resumable(Dataset.counter, limit=10)


async def test_resumable_fails_on_a_function_with_a_state_of_its_own():
    def numbered():
        counter = itertools.count()
        return Dataset.range(200).map(lambda x: (x, next(counter)), 1, window=1)

    with pytest.raises(AssertionError, match=r"resuming after \d+ elements changes the stream"):
        await assert_resumable(numbered)
    with pytest.raises(CheckpointError, match="replayable=True"):
        await assert_resumable(lambda: Dataset.from_generator(range, (3,)))


async def test_resumable_fails_on_a_source_that_changes_its_order():
    def make():
        numbers = [0, 1, 2][:: next(directions)]
        return Dataset.range(3).map(numbers.__getitem__).take(3).map(abs, 1, window=1)

    directions = itertools.chain([1, 1, 1], itertools.repeat(-1))
    with pytest.raises(AssertionError, match=r"after 0 elements .*(order differs|lost)"):
        await assert_resumable(make)


async def test_optimizer_safe_passes_with_errors_and_unseeded_shuffles():
    await assert_optimizer_safe(lambda: Dataset.range(9).shuffle(4).map(abs).map(picky).batch(2))
    await assert_optimizer_safe(
        lambda: Dataset.range(9).map(stateless(lambda x: 1 // x)).shard(2, 1)
    )


async def test_optimizer_safe_fails_on_a_function_that_is_wrongly_marked_stateless():
    def numbered():
        counter = itertools.count()
        return Dataset.range(8).map(stateless(lambda _: next(counter))).shard(2, 1)

    with pytest.raises(AssertionError, match="changes with shard_pushdown: of 4 elements, 2 lost"):
        await assert_optimizer_safe(numbered)


async def test_what_cannot_be_checked_is_refused():
    with pytest.raises(ValueError, match="a dataset that ends"):
        await assert_partition(Dataset.counter(), 2)
    with pytest.raises(TypeError, match="make_dataset must be a function"):
        await assert_resumable(Dataset.range(3))
    with pytest.raises(ValueError, match="only be compared as a whole"):
        await assert_optimizer_safe(lambda: Dataset.counter().map(late, 2, False), limit=5)


def test_importing_the_package_does_not_import_the_engine():
    program = "import sys, aiodata.testing; assert 'aiodata.dataset' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
