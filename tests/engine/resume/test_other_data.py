"""A resume that meets other data, or a change that the manual allows, is exact or refused."""

import asyncio
import random
from collections import Counter

import numpy as np
import pytest

from aiodata import CheckpointError, Dataset, Options
from aiodata.engine.stages import positions as marks
from support.streams import head, rest, saved_after

NAMES = [f"img{n}.jpg" for n in range(1000)]


@pytest.mark.parametrize(
    "source",
    [
        Dataset.from_sequence,
        lambda names: Dataset.from_sequence([{"name": name} for name in names]).global_shuffle(0),
        lambda names: Dataset.from_tensor_slices({"size": np.array(list(map(len, names)))}),
    ],
)
async def test_data_in_another_order_is_refused(source):
    _, state = await saved_after(source(NAMES), 500)
    assert len(await rest(source(NAMES[:]), state)) == 500
    with pytest.raises(CheckpointError, match="another order"):
        source(NAMES[::-1]).open(resume=state)


@pytest.mark.parametrize(
    "reading",
    [
        lambda make: Dataset.range(1).flat_map(lambda _: make()),
        lambda make: Dataset.range(1).interleave(lambda _: make(), 1, 1, 1),
        lambda make: Dataset.from_generator(make, replayable=True),
    ],
)
async def test_a_generator_that_shuffles_is_refused(reading):
    draw = random.Random(0)
    ds = reading(lambda: (name for name in draw.sample(NAMES, len(NAMES))))
    _, state = await saved_after(ds, 100)
    with pytest.raises(CheckpointError, match="did not give the same elements"):
        await rest(ds, state)


async def test_noise_that_moves_no_element_resumes_by_position(monkeypatch):
    monkeypatch.setattr(marks, "_LEAST_SECONDS", 60)
    ds = Dataset.range(50).map(lambda n: n + random.random() / 2)
    ds = ds.with_options(Options(checkpoint="positions"))
    found, state = await saved_after(ds, 20)
    assert list(map(int, found + await rest(ds, state))) == list(range(50))


def mixed(weights, index, virtual):
    sources = {name: Dataset.range(1000 * n, 1000 * n + 200) for n, name in enumerate(weights)}
    return Dataset.mix(sources, weights).auto_shard(2, index, virtual_shards=virtual)


@pytest.mark.parametrize("virtual", [None, 4])
@pytest.mark.parametrize("weights", [{"a": 9, "b": 1}, {"a": 1, "b": 1, "c": 2}])
async def test_new_weights_of_a_mix_before_the_shard_give_each_element_once(weights, virtual):
    found, states = [], []
    for index, count in enumerate((10, 30)):
        part, state = await saved_after(mixed({"a": 1, "b": 1}, index, virtual).prefetch(2), count)
        found, states = found + part, [*states, state]
    with pytest.raises(CheckpointError, match="list of all workers' states"):
        mixed(weights, 0, virtual).open(resume=states[0])
    parts = [await rest(mixed(weights, index, virtual), states) for index in range(2)]
    assert sorted(found + parts[0] + parts[1]) == sorted(
        await Dataset.mix(
            {name: Dataset.range(1000 * n, 1000 * n + 200) for n, name in enumerate(weights)},
            weights,
        ).to_list()
    )
    share = Counter(x // 1000 for x in parts[1][10:60])[0] / 50
    assert share == pytest.approx(weights["a"] / sum(weights.values()), abs=0.2)


@pytest.mark.parametrize("virtual", [None, 4])
@pytest.mark.parametrize("counts", [(1000, 10), (3, 30)], ids=["one has ended", "one is behind"])
async def test_weights_change_twice_wherever_the_workers_are(counts, virtual):
    found, states = [], None
    for weights, taken in [({"a": 1, "b": 1}, counts), ({"a": 9, "b": 1}, (1, 20))]:
        earlier, states = states, []
        for index, count in enumerate(taken):
            async with mixed(weights, index, virtual).open(resume=earlier) as it:
                found += await head(it, count)
                states.append(await it.checkpoint())
    for index in range(2):
        found += await rest(mixed({"a": 1, "b": 5}, index, virtual), states)
    assert sorted(found) == [*range(200), *range(1000, 1200)]


async def test_weights_change_after_the_workers_have():
    def share(weights, workers, index):
        sources = {"a": Dataset.range(50), "b": Dataset.range(50, 100)}
        return Dataset.mix(sources, weights).auto_shard(workers, index)

    same = {"a": 1, "b": 1}
    (far, far_state), (near, near_state) = [
        await saved_after(share(same, 2, index), count) for index, count in enumerate((30, 2))
    ]
    async with share(same, 1, 0).open(resume=[far_state, near_state]) as it:
        state = await it.checkpoint()
    assert sorted(far + near + await rest(share({"a": 9, "b": 1}, 1, 0), state)) == [*range(100)]


async def test_work_taken_over_from_another_worker_keeps_its_progress_by_position():
    def groups(workers, index):
        prompts = Dataset.range(6).auto_shard(workers, index, virtual_shards=2)
        samples = prompts.flat_map(lambda x: Dataset.range(10 * x, 10 * x + 6).map(abs))
        pairs = samples.group_by_window(lambda x: x // 10, lambda _, group: group, 2)
        return pairs.with_options(Options(checkpoint="positions"))

    found, state = await saved_after(groups(1, 0), 1)
    for index in range(2):
        async with groups(2, index).open(resume=[state]) as it:
            found += await head(it, 2)
            own = await it.checkpoint()
        found += await rest(groups(2, index), own)
    assert sorted(found) == [10 * x + n for x in range(6) for n in range(6)]


@pytest.mark.parametrize(
    "then", [lambda ds: ds, lambda ds: ds.shuffle(3, seed=0).batch(2).unbatch().map(int, 2)]
)
async def test_a_dataset_added_to_a_mix_is_read_although_the_end_was_read_ahead(then):
    a, b = Dataset.range(9), Dataset.range(9, 20)
    async with then(Dataset.mix({"a": a}, {"a": 1})).prefetch(20).open() as it:
        found = await head(it, 3)
        while it.stats().stages[-1].elements < 9:
            await asyncio.sleep(0.001)
        state = await it.checkpoint()
    found += await rest(then(Dataset.mix({"a": a, "b": b}, {"a": 1, "b": 1})), state)
    assert sorted(found) == list(range(20))


async def test_a_shuffle_keeps_its_size_for_the_pass_that_resumes_by_position():
    def make(size):
        return Dataset.range(500).auto_shard(1, 0, virtual_shards=2).shuffle(size, seed=0)

    found, state = await saved_after(make(20), 100)
    assert found + await rest(make(80), state) == await make(20).to_list()


async def test_saved_batches_are_not_given_as_steps_of_another_size():
    def make(workers):
        rows = Dataset.range(99).auto_shard(workers, 0, virtual_shards=4).batch(8 // workers)
        return rows.with_options(Options(checkpoint="values"))

    _, state = await saved_after(make(1), 1)
    with pytest.raises(CheckpointError, match="cannot change its size"):
        make(2).open(resume=[state])
