"""Stored checkpoints of `distribute` go on. Those of version 2 were taken on Ray."""

import json
from pathlib import Path

import numpy as np
import pytest

from aiodata import Dataset
from aiodata.distribute.node import distributed
from aiodata.engine.calls.pool.processes import Processes

DATA = Path(__file__).parents[1] / "data"
numbers = Dataset.range(120)
PIPELINES = {
    "replayed": lambda spread: spread(numbers.auto_shard(1, 0).shuffle(9, seed=0).batch(2), 2),
    "filtered": lambda spread: spread(numbers.auto_shard(1, 0).filter(lambda x: x % 3), 3),
    "rank": lambda spread: spread(numbers.auto_shard(2, 1).map(abs), 2).batch(2),
    "virtual": lambda spread: spread(numbers.auto_shard(1, 0, virtual_shards=6), 2).batch(3),
}


def as_on_ray(ds, workers):
    return Dataset(distributed(ds._node, workers, Processes(), None, None, None, balances=False))


def plain(elements):
    return [np.asarray(element).tolist() for element in elements]


@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.parametrize(
    ("folder", "spread"), [("distribute-v2", as_on_ray), ("checkpoint-v3", Dataset.distribute)]
)
def test_the_sequence_is_the_recorded_one_from_the_start_and_from_the_state(name, folder, spread):
    first, rest = json.loads((DATA / folder / "expected.json").read_text())[name]
    state = (DATA / folder / f"{name}.state").read_bytes()
    assert plain(PIPELINES[name](spread)) == first + rest
    assert plain(PIPELINES[name](spread).open_sync(resume=state)) == rest
