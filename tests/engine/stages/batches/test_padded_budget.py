"""padded_batch(cost=, sort_window=), and budgets that are floats."""

import numpy as np
import pytest

from aiodata import Dataset
from aiodata.testing import assert_resumable
from support.ingestion import Broker

LENGTHS = np.random.default_rng(0).lognormal(4, 0.7, 4000).clip(1, 1000).astype(int).tolist()
CLIPS = Dataset.from_sequence([np.full(n, number + 1) for number, n in enumerate(LENGTHS)])


def members(batches):
    return [batch[:, 0].tolist() for batch in batches]


def real_share(batches):
    return sum(map(np.count_nonzero, batches)) / sum(batch.size for batch in batches)


def test_each_batch_is_as_full_as_its_padded_size_allows():
    batches = list(CLIPS.padded_batch(2000, cost=len))
    assert np.concatenate(members(batches)).tolist() == list(range(1, 4001))
    for batch in batches[:-1]:
        following = LENGTHS[batch[-1, 0]]
        assert batch.size <= 2000 < (len(batch) + 1) * max(batch.shape[1], following)


def test_sorted_batches_of_log_normal_lengths_are_nine_tenths_real_data():
    batches = list(CLIPS.padded_batch(20.5, cost=lambda x: len(x) / 100, sort_window=1000, seed=0))
    assert max(batch.size for batch in batches) <= 2050
    assert sorted(np.concatenate(members(batches))) == list(range(1, 4001))
    assert real_share(batches) >= 0.9
    assert real_share(list(CLIPS.padded_batch(2050, cost=len))) < 0.6


def test_the_order_of_sorted_batches_follows_from_the_seed_and_the_epoch():
    def order(seed, epoch):
        batches = CLIPS.take(500).padded_batch(1000, cost=len, sort_window=500, seed=seed)
        with batches.open_sync(epoch=epoch) as it:
            return members(it)

    assert order(0, 0) == order(0, 0) != order(0, 1) != order(1, 1)
    assert sorted(order(0, 0)) == sorted(order(1, 1))


@pytest.mark.parametrize("settings", [{}, {"sort_window": 7, "seed": 0}])
async def test_it_resumes_exactly(settings):
    await assert_resumable(lambda: CLIPS.take(30).padded_batch(400, cost=len, **settings))


async def test_sorted_batches_resume_on_another_number_of_workers():
    def share(workers, index):
        return CLIPS.take(90).auto_shard(workers, index).padded_batch(400, cost=len, sort_window=9)

    seen, states = [], []
    for index in range(2):
        async with share(2, index).open() as it:
            seen += [await anext(it) for _ in range(4)]
            states.append(await it.checkpoint())
    for index in range(3):
        seen += [batch async for batch in share(3, index).open(resume=states)]
    assert sorted(np.concatenate(members(seen))) == list(range(1, 91))


async def test_only_the_elements_of_finished_batches_are_acknowledged():
    broker = Broker(range(1, 9))
    async with broker.dataset().padded_batch(16, cost=int, sort_window=8, seed=0).open() as it:
        seen = []
        async for batch in it:
            assert set(broker.acked) <= set(seen)
            seen += batch.tolist()
    assert sorted(broker.acked) == list(range(1, 9))


@pytest.mark.parametrize("settings", [{}, {"sort_window": 3}])
def test_an_element_over_the_budget_fails_alone(settings):
    batches = Dataset.from_sequence([[1], [2] * 5, [3]]).padded_batch(4, cost=len, **settings)
    with pytest.raises(ValueError, match="costs 5, which is more than batch_size=4"):
        list(batches)
    assert members(batches.ignore_errors(ValueError)) == [[1, 3]]


def test_the_budget_of_a_plain_batch_may_be_a_float():
    batches = Dataset.from_sequence([0.25, 0.25, 0.5]).batch(0.6, cost=float, collate=list)
    assert list(batches) == [[0.25, 0.25], [0.5]]


@pytest.mark.parametrize(
    ("size", "settings", "message"),
    [
        (2.5, {}, "must be an integer"),
        (float("inf"), {"cost": len}, "finite"),
        (4, {"cost": len, "drop_remainder": True}, "drop_remainder"),
        (4, {"sort_window": 4}, "sorts by cost"),
        (4, {"cost": len, "seed": 0}, "sort_window"),
        (4, {"cost": len, "sort_window": 0}, "at least 1"),
        (4, {"cost": len, "sort_window": 4, "timeout": 1}, "timeout"),
    ],
)
def test_settings_that_do_not_fit_are_refused(size, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        CLIPS.padded_batch(size, **settings)
