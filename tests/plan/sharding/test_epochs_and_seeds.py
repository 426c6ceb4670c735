import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from aiodata import Dataset, Options, ShardingError
from aiodata.testing import assert_partition
from support.random_pipelines import late
from support.streams import head, pooled, rest, shares

SHUFFLES = {
    "buffer": lambda ds, *args: ds.shuffle(10_000, *args),
    "global": lambda ds, *args: ds.global_shuffle(*args),
}
both_shuffles = pytest.mark.parametrize("shuffle", SHUFFLES.values(), ids=SHUFFLES)


@both_shuffles
async def test_the_nth_opening_is_epoch_n_and_repeat_counts_on(shuffle):
    ds = shuffle(Dataset.range(20), 1)
    epochs = [await ds.to_list() for _ in range(3)]
    assert len({tuple(order) for order in epochs}) == 3
    assert await rest(ds, None, epoch=1) == epochs[1]
    assert await rest(ds.repeat(2), None, epoch=1) == epochs[1] + epochs[2]
    assert ds.open().epoch == 3


@both_shuffles
@pytest.mark.parametrize("seed", [1, None])
async def test_without_reshuffle_every_epoch_has_one_order(shuffle, seed):
    ds = shuffle(Dataset.range(20), seed, False)
    assert await ds.to_list() == await ds.to_list() != list(range(20))


@both_shuffles
async def test_one_shuffled_base_gives_a_partition_and_matching_pairs(shuffle):
    base = shuffle(Dataset.range(50), 1)
    await base.to_list()
    assert pooled(await shares(base, 4)) == list(range(50))
    for each in (base, shuffle(Dataset.range(50))):
        pairs = await Dataset.zip(each.map(lambda x: x + 1), each.map(lambda x: -x)).to_list()
        assert {a + b for a, b in pairs} == {1}


FED_BY_THE_EPOCH = {
    "shuffle": lambda ds: ds.shuffle(9, 1),
    "global_shuffle": lambda ds: ds.global_shuffle(1),
    "inner": lambda ds: ds.flat_map(lambda _: ds.shuffle(9, 1)),
    "random_filter": lambda ds: ds.random_map(lambda _, rng: rng.integers(3), 1).filter(bool),
}


@pytest.mark.parametrize("name", FED_BY_THE_EPOCH)
async def test_after_a_peek_a_reshuffle_that_feeds_a_shard_needs_the_epoch(name):
    ds, other = (FED_BY_THE_EPOCH[name](Dataset.range(20)).auto_shard(2, 0) for _ in range(2))
    async with ds.open() as it:
        await anext(it)
    for _ in range(2):  # a pass with epoch= does not bring the counts back in step
        with pytest.raises(ShardingError, match=r"not finished.*open\(epoch="):
            await ds.to_list()
        assert await rest(ds, None, epoch=0) == await rest(other, None, epoch=0)


async def test_a_peek_is_harmless_where_no_reshuffle_feeds_the_shard():
    ds = Dataset.range(20).random_map(lambda x, _: x, 1).auto_shard(2, 0).shuffle(9)
    async with ds.open() as it:
        await anext(it)
    assert sorted(await ds.to_list()) == list(range(0, 20, 2))


SEEDED = """[
    list(Dataset.range(9).shuffle(5, seed=7)),
    list(Dataset.range(10**6).global_shuffle(7, False).take(3)),
    list(Dataset.random(7).take(2)),
    list(Dataset.sample_from_datasets([Dataset.range(4), Dataset.range(4, 8)], seed=7)),
    list(Dataset.range(3).random_map(lambda _, rng: int(rng.integers(999)), 7)),
    list(Dataset.from_iterable("abcdefgh").split([0.5, 0.5], key=str)[0]),
    list(Dataset.range(9).split([0.5, 0.5])[0]),
]"""


def test_seeds_give_the_same_sequence_in_another_process():
    program = f"from aiodata import Dataset; print({SEEDED})"
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.strip() == str(eval(SEEDED))


async def test_random_map_draws_anew_for_each_element_epoch_and_shard_but_not_for_parallelism():
    def draws(index, calls=None):
        share = Dataset.range(20).auto_shard(2, index)
        return share.random_map(lambda _, rng: rng.random(), 1, calls).repeat(2).to_list()

    assert len({*await draws(0), *await draws(1)}) == 40
    assert await draws(0, 3) == await draws(0)


async def test_random_map_unpacks_a_tuple_for_a_function_that_takes_its_parts():
    pairs = Dataset.range(2).enumerate(5)
    assert await pairs.random_map(lambda i, x, rng: i + x).to_list() == [5, 7]
    assert await pairs.random_map(lambda pair, rng: pair).to_list() == [(5, 0), (6, 1)]


async def test_a_prefetch_does_not_change_the_members_of_a_split():
    shuffled = Dataset.range(30).shuffle(9, 1)
    plain, buffered = (ds.split([0.5, 0.5])[0] for ds in (shuffled, shuffled.prefetch(2)))
    assert await plain.to_list() == await buffered.to_list()


@pytest.mark.parametrize("key", [None, str])
@pytest.mark.parametrize("shuffle_first", [False, True])
async def test_a_split_holds_out_the_same_rows_in_every_epoch(key, shuffle_first):
    rows = Dataset.range(100)
    parts = (rows.shuffle(100) if shuffle_first else rows).split([0.8, 0.2], key=key)
    train, test = parts if shuffle_first else (part.shuffle(100) for part in parts)
    epochs = [(await train.to_list(), await test.to_list()) for _ in range(3)]
    assert len({frozenset(held_out) for _, held_out in epochs}) == 1
    assert len({tuple(seen) for seen, _ in epochs}) == 3
    assert all(pooled(epoch) == list(range(100)) for epoch in epochs)
    assert len(epochs[0][1]) == 20 if key is None else 10 <= len(epochs[0][1]) <= 30


async def test_a_split_by_position_refuses_an_order_that_may_change():
    with pytest.raises(ValueError, match="split needs key="):
        Dataset.range(9).shuffle(3).map(str).split([0.5, 0.5])
    part, _ = Dataset.range(9).map(late, 2).split([0.5, 0.5])
    with pytest.raises(ValueError, match="split needs key="):
        await part.with_options(Options(deterministic=False)).to_list()


async def test_a_global_shuffle_of_a_billion_starts_in_constant_memory():
    ds = Dataset.range(10**9).global_shuffle(0).auto_shard(8, 3)
    await head(ds.open(epoch=0), 1)  # imports
    tracemalloc.start()
    try:
        async with ds.open(epoch=0) as it:
            found = await head(it, 1000)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(set(found)) == 1000 and 0.4e9 < np.mean(found) < 0.6e9
    assert peak < 5 * 2**20


@pytest.mark.parametrize("size", [0, 1, 2, 4096, 4097, 16_385])
async def test_a_global_shuffle_is_a_permutation_of_any_size(size):
    ds = Dataset.range(size).global_shuffle(size)
    assert sorted(await ds.to_list()) == list(range(size))
    if size < 5000:
        await assert_partition(ds, 3)


def is_plausible(counts, expected, freedom):
    """Chi-squared lies within five standard deviations of its mean."""
    statistic = ((counts - expected) ** 2 / expected).sum()
    return abs(statistic - freedom) < 5 * (2 * freedom) ** 0.5


def pair_counts(first, second, bins):
    return np.histogram2d(first, second, bins)[0]


@both_shuffles
async def test_over_many_epochs_each_element_comes_at_each_place_equally_often(shuffle):
    found = await shuffle(Dataset.range(10), 5).repeat(600).to_list()
    assert is_plausible(pair_counts(np.arange(6000) % 10, found, 10), 60, 81)


@both_shuffles
async def test_a_large_shuffle_relates_an_element_neither_to_its_place_nor_to_its_neighbour(
    shuffle,
):
    ds = shuffle(Dataset.range(10_000), 5)
    first, second = np.array(await ds.to_list()), np.array(await ds.to_list())
    places = np.arange(10_000)
    pairs = [
        (places, first),
        (places % 10, first % 10),
        (first, np.roll(first, 1)),
        (first, second),
    ]
    for a, b in pairs:
        assert is_plausible(pair_counts(a, b, 10), 100, 81)
    assert not is_plausible(pair_counts(places, places, 10), 100, 81)


async def test_a_small_buffer_holds_an_element_for_a_geometric_time():
    found = np.array(await Dataset.range(20_000).shuffle(10, seed=5).to_list())
    waits = np.minimum(np.arange(20_000) - found + 9, 30)[100:-100]
    chances = np.append(0.1 * 0.9 ** np.arange(30), 0.9**30)
    assert is_plausible(np.bincount(waits), chances * len(waits), 30)


async def test_sampling_keeps_its_weights_also_after_an_input_has_ended():
    sources = [Dataset.from_tensors(n).repeat(count) for n, count in enumerate([50, None, None])]
    ds = Dataset.sample_from_datasets([*sources, Dataset.range(9, 99)], [5, 1, 3, 0], seed=5)
    async with ds.open() as it:
        counts = np.bincount(await head(it, 4050))
    assert len(counts) == 3 and counts[0] == 50
    assert is_plausible(counts[1:], np.array([1000, 3000]), 1)


@both_shuffles
@pytest.mark.parametrize("between", [lambda ds: ds, lambda ds: ds.map(abs).batch(2)])
def test_take_and_skip_at_one_place_after_a_reshuffle_are_refused(shuffle, between):
    ds = between(shuffle(Dataset.range(9), 1))
    ds.take(3), ds.skip(2).take(2)
    with pytest.raises(ValueError, match=r"Use split\(\)"):
        ds.skip(3)


@pytest.mark.parametrize("size", [20, 5000])
@pytest.mark.parametrize(
    "shuffle",
    [
        lambda ds, again: ds.global_shuffle(3, again),
        lambda ds, again: ds.skip(1).global_shuffle(3, again).map(abs),
        lambda ds, again: ds.shuffle(10, 3, again).map(abs),
    ],
)
def test_the_parts_of_a_split_keep_their_members_and_change_their_order(shuffle, size):
    numbers = Dataset.from_sequence(list(range(size)))
    parts, fixed = (shuffle(numbers, again).split([0.5, 0.5]) for again in (True, False))
    for part, members in zip(parts, fixed, strict=True):
        first, second = list(part), list(part)
        assert first != second and sorted(first) == sorted(second) == sorted(members)


def test_noise_before_a_split_is_new_in_each_epoch():
    part, _ = Dataset.range(9).random_map(lambda x, rng: x + rng.random(), 0).split([0.5, 0.5])
    first, second = list(part), list(part)
    assert first != second and list(map(int, first)) == list(map(int, second))


@pytest.mark.parametrize(
    "moving",
    [
        lambda ds: ds.shuffle(4, seed=0).batch(2),
        lambda ds: ds.random_map(lambda x, rng: rng.random(), 0).filter(lambda x: x < 0.5),
    ],
)
def test_a_split_of_positions_that_move_in_each_epoch_is_refused(moving):
    with pytest.raises(ValueError, match="Split before it, or pass key="):
        moving(Dataset.range(9)).split([0.5, 0.5])


@pytest.mark.parametrize("passes", [lambda ds: ds, lambda ds: ds.shuffle(3, seed=0)])
async def test_an_endless_repeat_goes_on_where_a_share_is_empty(passes):
    ds = passes(Dataset.range(2)).auto_shard(4, 3).repeat()
    async with ds.open() as it:
        found = [await anext(it) for _ in range(5)]
        state = await it.checkpoint()
    async with ds.open(resume=state) as it:
        found += [await anext(it) for _ in range(5)]
    assert sorted(found) == [0] * 5 + [1] * 5
    assert await passes(Dataset.range(2)).auto_shard(4, 3).filter(callable).repeat().to_list() == []
