"""Stored checkpoints, which every later release must resume. Never make them again."""

import json
from pathlib import Path

import pytest

import aiodata
from aiodata import Dataset, stateless
from support.random_pipelines import policy
from support.streams import pooled, rest

SAMPLE = Path(__file__).parents[2] / "data" / "checkpoint-v1"


@stateless
async def number(row):
    return row["number"]


def pipeline(folder, name, workers, index):
    names = Dataset.list_files(f"{folder}/rows@4", shuffle=True, seed=1)
    rows = names.interleave(lambda path: aiodata.read_jsonl(path).map(dict), 2, 2)
    batches = rows.shuffle(6, seed=2).repeat(2).map(number, 2).batch(3).prefetch(1)
    return batches.auto_shard(workers, index).with_options(policy(name))


def stored(name):
    """Three workers read a little, then two took over from them, read a little and were saved."""
    states = [(SAMPLE / f"{name}-{index}.state").read_bytes() for index in range(2)]
    return states, json.loads((SAMPLE / "expected.json").read_text())[name]


@pytest.mark.parametrize("name", ["file", "data"])
async def test_each_stored_worker_goes_on_in_the_recorded_order(name):
    states, expected = stored(name)
    for index, state in enumerate(states):
        ds = pipeline(SAMPLE, name, 2, index)
        assert [batch.tolist() for batch in await rest(ds, state)] == expected["rest"][index]
        assert [batch.tolist() for batch in await ds.to_list()] == expected["next epoch"][index]


@pytest.mark.parametrize("name", ["file", "data"])
async def test_the_stored_workers_hand_over_to_four(name):
    states, expected = stored(name)
    found = [batch for i in range(4) for batch in await rest(pipeline(SAMPLE, name, 4, i), states)]
    assert pooled([expected["seen"], *found]) == sorted(2 * list(range(48)))


SAMPLE_2 = SAMPLE.with_name("checkpoint-v2")


def mixture(workers, index):
    rows = aiodata.read_jsonl(f"{SAMPLE}/rows@4").shuffle(6, seed=2).map(number, 2)
    mixed = Dataset.mix({"rows": rows, "more": Dataset.range(100, 140)}, {"rows": 2, "more": 1})
    return mixed.auto_shard(workers, index, virtual_shards=6).batch(6 // workers)


@pytest.mark.filterwarnings("ignore:every worker runs")
@pytest.mark.parametrize("workers", [1, 2, 3])
async def test_stored_positions_of_virtual_shards_go_on_with_the_recorded_steps(workers):
    states = [(SAMPLE_2 / f"mixture-{index}.state").read_bytes() for index in range(2)]
    shares = [await rest(mixture(workers, index), states) for index in range(workers)]
    steps = [pooled(step) for step in zip(*shares, strict=False)]
    assert steps[:10] == json.loads((SAMPLE_2 / "expected.json").read_text())
