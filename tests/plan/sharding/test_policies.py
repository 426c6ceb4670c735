"""What each policy does, refuses and warns of."""

from collections import Counter

import numpy as np
import pytest

import aiodata
from aiodata import SHARD_HINT, AiodataWarning, Dataset, Options, ShardingError, stateless
from aiodata.io.reading import open_file as reading
from aiodata.testing import assert_partition
from support.random_pipelines import late, picky, policy, write_files
from support.streams import pooled, shares


@pytest.fixture
def files(tmp_path):
    return write_files(tmp_path / "data", [10] * 10)


@pytest.fixture
def opened(monkeypatch):
    paths, read_steps = [], reading.read_steps

    def recording(path, *args, **settings):
        paths.append(path[-8:-6])
        return read_steps(path, *args, **settings)

    monkeypatch.setattr(reading, "read_steps", recording)
    return paths


def hinted(ds):
    return ds.shard(SHARD_HINT, SHARD_HINT)


def chosen(ds, workers=2):
    return ds.auto_shard(workers, 0).explain().partition("AUTO chose ")[2].partition("]")[0]


def reader(folder, lengths):
    return aiodata.read_jsonl(write_files(folder / "data", lengths))


# What TensorFlow gets wrong without a word.


async def test_files_combined_with_a_range_are_sharded_once_by_data(files):
    zipped = Dataset.zip(aiodata.read_jsonl(files), Dataset.range(100))
    joined = aiodata.read_jsonl(files).concatenate(Dataset.range(5000, 5010))
    for ds, size in [(zipped, 100), (joined, 110)]:
        assert chosen(ds).startswith("DATA")
        found = pooled(await shares(ds, 2))
        assert found == sorted(await ds.to_list()) and len(found) == size


def test_an_unseeded_shuffle_is_refused_under_data():
    ds = Dataset.range(1000).shuffle(100).with_options(policy("DATA"))
    for index in range(4):
        with pytest.raises(ShardingError, match=r"'shuffle' \(created at .*give it a seed"):
            ds.auto_shard(4, index).open()


async def test_enumerated_shuffled_names_need_a_seed(files):
    def numbered(seed):
        return aiodata.read_jsonl(Dataset.list_files(files, True, seed)).enumerate()

    await assert_partition(numbered(1), 3)
    with pytest.raises(ShardingError, match="give it a seed"):
        numbered(None).auto_shard(3, 0).open()


async def test_held_out_files_stay_out_under_file(tmp_path):
    names = Dataset.list_files(write_files(tmp_path / "data", [1] * 100), True, 3)
    train = aiodata.read_jsonl(names.take(80)).with_options(policy("FILE"))
    found = pooled(await shares(train, 4))
    assert found == sorted(await train.to_list()) and len(set(found)) == 80


async def test_take_after_a_reader_counts_for_all_workers_together(files):
    ds = aiodata.read_jsonl(files).take(10)
    assert chosen(ds) == "DATA, since 'take' depends on position"
    assert pooled(await shares(ds, 2)) == list(range(10))


def test_hint_without_a_hint_is_refused():
    with pytest.raises(ShardingError, match=r"found no shard\(SHARD_HINT"):
        Dataset.range(100).with_options(policy("HINT")).auto_shard(4, 0).open()


async def test_fewer_files_than_workers_are_sharded_by_data(tmp_path):
    ds = reader(tmp_path, [5, 5])
    assert chosen(ds, 3) == "DATA, since 2 files are too few for 3 workers"
    await assert_partition(ds, 3)


# FILE and AUTO.


async def test_32_files_give_16_workers_200_rows_each(tmp_path):
    parts = await shares(reader(tmp_path, [100] * 32), 16)
    assert [len(part) for part in parts] == [200] * 16
    assert pooled(parts) == list(range(3200))


async def test_one_file_for_four_workers_under_each_policy(tmp_path):
    ds = reader(tmp_path, [10])
    assert [len(part) for part in await shares(ds, 4)] == [3, 3, 2, 2]
    assert await shares(ds.with_options(policy("OFF")), 4) == [list(range(10))] * 4
    for index in range(4):
        with pytest.raises(ShardingError, match="each of 4 workers, but there are only 1"):
            ds.with_options(policy("FILE")).auto_shard(4, index).open()


async def test_too_few_names_of_unknown_number_fail_on_every_worker_before_any_element(files):
    names = Dataset.list_files(files).filter(lambda name: name.endswith(("0.jsonl", "1.jsonl")))
    for index in range(3):
        ds = aiodata.read_jsonl(names).with_options(policy("FILE")).auto_shard(3, index)
        with pytest.raises(ShardingError, match="each of 3 workers, but there are only 2"):
            await anext(ds.open())
    assert chosen(aiodata.read_jsonl(names)) == "DATA, since the number of files is not known"


async def test_a_map_that_opens_listed_files_opens_each_once(tmp_path):
    opens = []
    ds = Dataset.list_files(write_files(tmp_path / "data", [1] * 6)).map(opens.append)
    await shares(ds, 2)
    assert len(opens) == len(set(opens)) == 6


async def test_a_worker_opens_only_its_own_files(files, opened):
    await aiodata.read_jsonl(files, num_parallel_reads=2).auto_shard(4, 1).to_list()
    assert sorted(opened) == ["01", "05", "09"]


def test_file_refuses_a_branch_without_files(files):
    ds = aiodata.read_jsonl(files).concatenate(Dataset.range(3, name="extra"))
    for index in range(2):
        with pytest.raises(ShardingError, match=r"'extra'.* 0 files for 2 workers"):
            ds.with_options(policy("FILE")).auto_shard(2, index).open()


POSITIONAL = {
    "take": lambda ds: ds.take(50),
    "take_while": lambda ds: ds.take_while(lambda x: x < 500),
    "skip": lambda ds: ds.skip(3),
    "enumerate": lambda ds: ds.enumerate(),
    "zip": lambda ds: Dataset.zip(ds, ds),
    "window": lambda ds: ds.window(3),
    "scan": lambda ds: ds.scan(0, lambda total, x: (total + x, total)),
    "unique": lambda ds: ds.unique(),
    "choose_from_datasets": lambda ds: Dataset.choose_from_datasets([ds], ds.map(lambda _: 0)),
    "split": lambda ds: ds.split([0.5, 0.5])[0],
    "transform": lambda ds: ds.transform(lambda upstream: (x async for x in upstream)),
}


@pytest.mark.parametrize("name", POSITIONAL)
async def test_a_stage_that_depends_on_position_means_data_for_auto_and_a_warning_for_file(
    files, name
):
    ds = POSITIONAL[name](aiodata.read_jsonl(files))
    assert chosen(ds).startswith(f"DATA, since '{name}")
    await assert_partition(ds, 3)
    with pytest.warns(AiodataWarning, match=rf"'{name}.* applies to each worker's own"):
        ds.with_options(policy("FILE")).auto_shard(2, 0).explain()


async def test_batching_grouping_shuffling_and_keyed_splits_keep_file(files):
    ds = aiodata.read_jsonl(files).shuffle(7).split([0.5, 0.5], key=int)[0]
    ds = ds.group_by_window(lambda x: x % 2, lambda _, group: group, 3).batch(4)
    assert chosen(ds).startswith("FILE")
    await assert_partition(ds, 3)


async def test_drop_remainder_drops_on_each_worker(files):
    parts = await shares(aiodata.read_jsonl(files).batch(20, drop_remainder=True), 2)
    assert [len(part) for part in parts] == [2, 2]


async def test_an_unseeded_shuffle_of_names_moves_below_the_shard(files):
    ds = aiodata.read_jsonl(Dataset.list_files(files, shuffle=True))
    text = ds.auto_shard(3, 0).explain()
    assert text.index("shard(") < text.index("shuffle(")
    await assert_partition(ds, 3)


@pytest.mark.parametrize(
    "pick",
    [lambda names: names.shuffle(10, None, False).take(8), lambda names: names.global_shuffle()],
)
@pytest.mark.parametrize("name", ["AUTO", "FILE"])
def test_unseeded_names_are_refused_where_moving_the_shuffle_would_change_them(files, pick, name):
    ds = aiodata.read_jsonl(pick(Dataset.list_files(files))).with_options(policy(name))
    with pytest.raises(ShardingError, match="give it a seed"):
        ds.auto_shard(2, 0).open()


# DATA.


async def test_data_shards_the_final_elements_ahead_of_a_trailing_prefetch():
    ds = Dataset.range(6).filter(bool).batch(2).prefetch(3)
    assert [[b.tolist() for b in part] for part in await shares(ds, 2)] == [[[1, 2], [5]], [[3, 4]]]
    assert ds.auto_shard(2, 0).explain().splitlines()[-2].startswith("prefetch(buffer_size=3")


async def test_a_worker_may_get_nothing():
    assert await shares(Dataset.range(2), 3) == [[0], [1], []]


async def messages():
    yield 1


VARYING = {
    "shuffle": (lambda: Dataset.range(9).shuffle(3), "give it a seed"),
    "global_shuffle": (lambda: Dataset.range(9).global_shuffle(), "give it a seed"),
    "random": (lambda: Dataset.random().take(3), "give it a seed"),
    "random_map": (lambda: Dataset.range(9).random_map(lambda x, rng: x), "give it a seed"),
    "sample_from": (lambda: Dataset.sample_from_datasets([Dataset.range(9)] * 2), "give it a seed"),
    "map": (lambda: Dataset.range(9).map(late, 2, False), "keep the order"),
    "interleave": (lambda: Dataset.range(9).interleave(range, 2, 1, 2, False), "keep the order"),
    "batch": (lambda: Dataset.range(9).batch(2, timeout=1), "batch after the shard"),
    "merge": (lambda: Dataset.merge(Dataset.range(9), Dataset.range(9)), "shard its inputs"),
    "inbox": (lambda: aiodata.Inbox(4).dataset(name="inbox"), ""),
    "from_generator": (lambda: Dataset.from_generator(messages, ack=print), ""),
}


@pytest.mark.parametrize("name", VARYING)
def test_a_sequence_that_differs_between_workers_is_refused(name):
    make, fix = VARYING[name]
    for ds in (make(), hinted(make()).with_options(policy("HINT"))):
        with pytest.raises(ShardingError, match=rf"stage '{name}.*created at .*{fix}"):
            ds.auto_shard(2, 0).open()
        ds.auto_shard(1, 0).explain()
    with pytest.raises(ShardingError, match=rf"would lose and repeat elements: stage '{name}"):
        make().shard(2, 0).explain()


def test_options_that_give_up_the_order_count_even_after_auto_shard():
    ds = Dataset.range(9).map(late, 2).auto_shard(2, 0).with_options(Options(deterministic=False))
    with pytest.raises(ShardingError, match="deterministic=False"):
        ds.open()


async def test_an_inner_dataset_that_differs_between_workers_is_refused():
    ds = Dataset.range(4).flat_map(lambda _: Dataset.range(9).shuffle(9, name="inside"))
    with pytest.raises(ShardingError, match=r"'inside'.*give it a seed"):
        await ds.auto_shard(2, 0).ignore_errors().to_list()
    with pytest.raises(ShardingError, match="would lose and repeat"):
        await ds.shard(2, 0).to_list()
    assert len(await ds.auto_shard(1, 0).to_list()) == 36


def test_a_parallel_map_that_every_worker_repeats_is_warned_of():
    with pytest.warns(AiodataWarning, match=r"every worker runs stage 'map.*stateless.*SHARD_HINT"):
        Dataset.range(9).map(lambda x: -x, 2).auto_shard(2, 0).explain()
    Dataset.range(9).map(stateless(lambda x: -x), 2).auto_shard(2, 0).explain()


async def test_a_failure_on_one_worker_does_not_shift_positions_if_ignored_after_the_shard():
    steady, flaky = (Dataset.range(8).map(fn) for fn in (int, picky))
    assert await steady.auto_shard(2, 0).ignore_errors().to_list() == [0, 2, 4, 6]
    assert await flaky.auto_shard(2, 1).ignore_errors().to_list() == [1, 5, 7]


class Touched(list):
    def __len__(self):
        return 12

    def __getitem__(self, position):
        self.append(position)
        return position


@pytest.mark.parametrize("shuffled", [False, True])
async def test_a_shard_over_a_random_access_source_touches_only_its_own_elements(shuffled):
    source = Touched()
    ds = Dataset.from_sequence(source)
    unoptimized = Options(optimization=aiodata.OptimizationOptions(shard_pushdown=False))
    ds = (ds.global_shuffle(1) if shuffled else ds).auto_shard(4, 1).with_options(unoptimized)
    found = await ds.to_list()
    assert found == [*iter(source)] and len(found) == 3


async def test_pushdown_keeps_the_order_of_errors_within_a_batch():
    ds = Dataset.range(8).map(lambda x: x // (x - 2)).map(stateless(lambda x: 1 // x)).batch(4)
    with pytest.raises(ZeroDivisionError) as caught:
        await ds.map(stateless(sum), name="last").shard(2, 0).to_list()
    with pytest.raises(ZeroDivisionError) as unsharded:
        await ds.to_list()
    assert caught.traceback[-1].frame.code == unsharded.traceback[-1].frame.code


# HINT, one worker, and manual shards.


async def test_hints_are_filled_in_every_branch():
    ds = Dataset.zip(hinted(Dataset.range(4)), hinted(Dataset.range(4, 8)))
    found = await shares(ds.with_options(policy("HINT")), 2)
    assert found == [[(0, 4), (2, 6)], [(1, 5), (3, 7)]]


def test_two_hints_on_a_path_or_a_branch_without_one_are_refused():
    base = Dataset.range(9).with_options(policy("HINT"))
    with pytest.raises(ShardingError, match="both have SHARD_HINT"):
        hinted(hinted(base)).auto_shard(2, 0).open()
    with pytest.raises(ShardingError, match="found no shard"):
        hinted(base).concatenate(base).auto_shard(2, 0).open()


def test_a_hint_left_unfilled_is_an_error_on_iteration():
    for ds in (hinted(Dataset.range(9)), hinted(Dataset.range(9)).auto_shard(2, 0)):
        with pytest.raises(ShardingError, match="only auto_shard"):
            ds.open()


@pytest.mark.parametrize("name", ["AUTO", "FILE", "DATA", "HINT", "OFF"])
async def test_with_one_worker_nothing_is_refused_or_changed(name):
    ds = Dataset.range(9).shuffle(3).map(late, 2).with_options(policy(name))
    assert pooled(await shares(ds, 1)) == list(range(1, 10))


async def test_options_after_auto_shard_count():
    assert await Dataset.range(3).auto_shard(2, 0).with_options(policy("OFF")).to_list() == [
        0,
        1,
        2,
    ]


def test_auto_shard_over_the_same_manual_shard_or_over_itself_is_refused():
    assert list(Dataset.range(9).shard(3, 0).auto_shard(2, 0)) == [0, 6]
    with pytest.raises(ShardingError, match="would divide that again"):
        Dataset.range(9).shard(2, 0).auto_shard(2, 0).explain()
    with pytest.raises(ShardingError, match="after another auto_shard"):
        Dataset.range(9).auto_shard(2, 0).auto_shard(2, 0).open()


async def test_require_non_empty_fails_on_every_worker():
    for index in range(3):
        with pytest.raises(ShardingError, match="2 elements are too few for 3 shards"):
            await anext(Dataset.range(2).shard(3, index, require_non_empty=True).open())
    assert await Dataset.range(3).shard(3, 2, require_non_empty=True).to_list() == [2]


async def test_workers_in_one_process_have_their_own_part_of_a_cache(files):
    ds = aiodata.read_jsonl(files).cache()
    for workers in (2, 2, 3):
        await assert_partition(ds, workers)
    cached = aiodata.read_jsonl(files).auto_shard(2, 0).cache()
    assert (await cached.to_list())[:2] == [0, 1]
    assert (await cached.with_options(policy("DATA")).to_list())[:2] == [0, 2]


# even=


@pytest.mark.parametrize(
    ("even", "expected", "counts"),
    [
        (None, [[1, 3, 5], [2, 4]], {}),
        ("drop", [[1, 3], [2, 4]], {"dropped": 1}),
        ("pad", [[1, 3, 5], [2, 4, 1]], {"padded": 1}),
    ],
)
async def test_five_elements_for_two_workers(even, expected, counts):
    counted = Counter()
    for index in range(2):
        async with Dataset.range(1, 6).auto_shard(2, index, even=even).open() as it:
            assert [x async for x in it] == expected[index]
            for stage in it.stats().stages:
                counted.update(stage.counts)
    assert counted == counts


async def test_padding_is_a_whole_batch_and_not_joined_to_a_dropped_remainder():
    parts = await shares(Dataset.range(14).batch(4, drop_remainder=True), 2, even="pad")
    assert np.array(parts)[:, :, 0].tolist() == [[0, 8], [4, 0]]


def test_even_means_data_for_auto_and_is_refused_by_file(files):
    ds = aiodata.read_jsonl(files).auto_shard(2, 0, even="drop")
    assert "chose DATA, since even= needs equal counts" in ds.explain()
    with pytest.raises(ShardingError, match="cannot give even='drop'"):
        ds.with_options(policy("FILE")).open()


def fails_on_the_first_worker(index):
    return Dataset.range(20).map(lambda n: n if index or n != 3 else 1 / 0)


@pytest.mark.parametrize("between", [lambda ds: ds, lambda ds: ds.map(abs, 2).prefetch(2)])
def test_a_failure_on_one_worker_before_the_shard_costs_no_other_element(between):
    shares = [between(fails_on_the_first_worker(i).ignore_errors()).shard(3, i) for i in range(3)]
    assert sorted(x for share in shares for x in share) == [n for n in range(20) if n != 3]


def test_an_ignored_failure_whose_position_cannot_be_kept_for_the_shard_is_refused():
    failing = fails_on_the_first_worker(0)
    with pytest.raises(ShardingError, match="Shard before ignore_errors"):
        failing.ignore_errors().batch(2).auto_shard(2, 0).open()
    with pytest.raises(ShardingError, match="Shard before the stage that fails"):
        list(failing.filter(bool).ignore_errors().auto_shard(2, 0))
