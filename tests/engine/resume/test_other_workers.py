"""Resuming on another number of workers."""

import itertools
import re
from functools import partial

import pytest

import aiodata
from aiodata import SHARD_HINT, AiodataWarning, CheckpointError, Dataset, stateless
from support.random_pipelines import late, policy, write_files
from support.streams import finished, head, pooled, rest, saved_after, stopped


@pytest.fixture
def rows(tmp_path):
    return aiodata.read_jsonl(write_files(tmp_path / "data", [24] * 4))


@pytest.mark.parametrize("name", ["FILE", "DATA", "HINT"])
@pytest.mark.parametrize("workers", [4, 3, 1])
async def test_two_workers_hand_exactly_the_unseen_rows_on(rows, name, workers):
    ds = rows.shuffle(16, seed=1)
    ds = (ds.shard(SHARD_HINT, SHARD_HINT) if name == "HINT" else ds).with_options(policy(name))
    seen, states = await stopped(ds.auto_shard, [12, 12])
    unseen = pooled(await finished(ds.auto_shard, workers, states[::-1]))
    assert len(unseen) == 72 and pooled([seen, unseen]) == await rows.to_list()


@pytest.mark.heavy
async def test_every_pair_of_worker_counts_up_to_eight():
    def make(workers, index):
        return (
            Dataset.range(60).global_shuffle(1).auto_shard(workers, index).prefetch(2).map(late, 2)
        )

    for old in range(1, 9):
        seen, states = await stopped(make, [3 * index % 7 for index in range(old)])
        for new in range(1, 9):
            assert pooled([seen, *await finished(make, new, states)]) == list(range(1, 61))


async def test_the_rest_is_spread_evenly():
    ds = Dataset.range(1000).prefetch(4)
    _, states = await stopped(ds.auto_shard, [100, 200])
    assert [len(part) for part in await finished(ds.auto_shard, 4, states)] == [175] * 4


async def test_partial_batches_buffers_and_calls_in_flight_survive_two_changes(rows):
    def make(workers, index):
        ds = rows.auto_shard(workers, index).shuffle(5).map(late, 4, deterministic=False)
        return ds.batch(7, collate=list).prefetch(1)

    first, states = await stopped(make, [1, 3])
    second, states = await stopped(make, [0, 1, 2, 0], states)
    last = itertools.chain(*await finished(make, 3, states))
    assert pooled([*first, *second, *last]) == [x + 1 for x in await rows.to_list()]


@pytest.mark.parametrize("drop_remainder", [False, True])
async def test_batches_that_were_made_before_auto_shard_stay_the_same_batches(drop_remainder):
    ds = Dataset.range(102).map(stateless(partial(late)), 3)
    ds = ds.batch(4, drop_remainder, collate=list).prefetch(1)
    assert "shard(block=4" in ds.auto_shard(2, 0).explain()
    for counts in ([1, 4, 2], [8, 7, 8], [0, 9, 6]):
        first, states = await stopped(ds.auto_shard, counts)
        second, states = await stopped(ds.auto_shard, [1, 0], states)
        assert pooled([first, second, *await finished(ds.auto_shard, 5, states)]) == list(ds)


async def test_more_workers_than_files_finish_the_pass_by_file_and_then_choose_again(rows):
    seen, states = await stopped(rows.prefetch(1).auto_shard, [5, 30])
    workers = [rows.auto_shard(6, index) for index in range(6)]
    with pytest.warns(AiodataWarning, match="4 files for 6 workers"):
        unseen = [await rest(ds, states) for ds in workers]
    assert pooled([seen, *unseen]) == await rows.to_list()
    assert [len(await ds.to_list()) for ds in workers] == [16] * 6


@pytest.mark.parametrize("new", [2, 3, 4])
async def test_workers_in_different_epochs_or_finished_complete_every_epoch(rows, new):
    ds = rows.shuffle(9, 1).with_options(policy("DATA"))
    seen, states = {epoch: [] for epoch in range(4)}, []
    for index, (last, count) in enumerate([(0, 5), (2, 7), (1, 99)]):
        share = ds.auto_shard(3, index)
        for epoch in range(last):
            seen[epoch] += await share.to_list()
        part, state = await saved_after(share, count)
        seen[last] += part
        states.append(state)
    for index in range(new):
        share = ds.auto_shard(new, index)
        async with share.open(resume=states) as it:
            seen[it.epoch] += await head(it, 999)
        for epoch in range(it.epoch + 1, 4):
            seen[epoch] += await share.to_list()
    assert [sorted(part) for part in seen.values()] == [await rows.to_list()] * 4


async def test_workers_whose_epochs_are_sharded_by_different_policies_are_dealt_out(tmp_path):
    ds = aiodata.read_jsonl(write_files(tmp_path / "data", [6, 6]))
    _, by_data = await stopped(ds.auto_shard, [0, 0, 0])
    ahead = ds.auto_shard(2, 0)
    first = await rest(ahead, by_data)
    second, by_file = await saved_after(ahead, 2)
    part, behind = await saved_after(ds.auto_shard(2, 1), 1, resume=by_data)
    alone = ds.auto_shard(1, 0)
    assert pooled([first, part, await rest(alone, [by_file, behind])]) == list(ds)
    assert pooled([second, await alone.to_list()]) == list(ds)


async def test_a_prefetch_does_not_change_where_a_shard_is_placed():
    mapped = Dataset.range(12).map(abs)
    seen, states = await stopped(mapped.batch(2, collate=list).auto_shard, [1, 1])
    unseen = await finished(mapped.prefetch(3).batch(2, collate=list).auto_shard, 3, states)
    assert pooled([seen, *unseen]) == list(mapped.batch(2, collate=list))


async def test_workers_in_different_passes_of_an_endless_repeat():
    def make(workers, index):
        share = Dataset.range(6).shuffle(6, 1).auto_shard(workers, index).repeat()
        return share.prefetch(1)

    seen, states = await stopped(make, [1, 8])
    (last, _) = await stopped(make, [60 - len(seen)], states)
    assert sorted(seen + last) == sorted(list(range(6)) * 10)


@pytest.mark.parametrize("workers", [2, 3])
async def test_a_shuffle_that_feeds_a_shard_keeps_its_buffer_size_until_the_pass_ends(workers):
    old, new = (Dataset.range(60).shuffle(size, 1).prefetch(1) for size in (8, 30))
    seen, states = await stopped(old.auto_shard, [3, 11])
    shares = [new.auto_shard(workers, index) for index in range(workers)]
    given = states if workers == 2 else [states] * 3
    unseen = [await rest(ds, state) for ds, state in zip(shares, given, strict=True)]
    assert pooled([seen, *unseen]) == list(range(60))
    assert await shares[0].to_list() == (await rest(new, None, epoch=1))[::workers]


async def test_a_cache_after_the_shard_is_filled_anew_for_the_new_share(rows):
    def make(workers, index):
        return rows.auto_shard(workers, index).cache().repeat(3).prefetch(1)

    seen, states = await stopped(make, [10, 60])
    assert pooled([seen, *await finished(make, 4, states)]) == sorted(await rows.to_list() * 3)


@pytest.mark.parametrize("even", ["drop", "pad"])
@pytest.mark.parametrize("workers", [3, 5])
@pytest.mark.parametrize(
    "then",
    [
        lambda ds: ds.prefetch(4),
        lambda ds: ds.shuffle(8, seed=0).map(abs, 3),
        lambda ds: ds.shuffle(5, seed=0).batch(2).prefetch(2),
        lambda ds: ds.shuffle(5, seed=0).repeat(2).batch(3, drop_remainder=True),
    ],
)
async def test_even_counts_hold(then, workers, even):
    def make(workers, index):
        return then(Dataset.range(101).auto_shard(workers, index, even=even))

    _, states = await stopped(make, [10, 10])
    parts = await finished(make, workers, states)
    assert len(set(map(len, parts))) == 1


IMPOSSIBLE = {
    "enumerate": lambda *worker: Dataset.range(9).auto_shard(*worker).enumerate(),
    "take": lambda *worker: Dataset.range(9).auto_shard(*worker).take(3),
    "scan": lambda *worker: Dataset.range(9).auto_shard(*worker).repeat(2).scan(0, lambda *x: x),
    "zip": lambda *worker: Dataset.zip(Dataset.range(9).auto_shard(*worker), Dataset.counter()),
    "range": lambda *worker: Dataset.range(9).auto_shard(*worker).with_options(policy("OFF")),
}


@pytest.mark.parametrize("name", IMPOSSIBLE)
async def test_a_stage_that_cannot_be_dealt_out_is_named(name):
    make = IMPOSSIBLE[name]
    _, states = await stopped(make, [1, 1])
    with pytest.raises(CheckpointError, match=f"number of workers: stage '{name}'") as raised:
        make(3, 0).open(resume=states)
    assert make(2, 0).explain().splitlines()[-1] == str(raised.value)
    assert await rest(make(2, 0), states) == list(make(2, 0))[1:]


@pytest.mark.parametrize(
    ("ds", "verdict"),
    [
        (Dataset.range(9).auto_shard(2, 0).repeat().batch(4), "^can resume on another number"),
        (Dataset.range(9).auto_shard(1, 0).repeat().batch(4).take(9), "^cannot .* stage 'take'"),
        (Dataset.from_generator(list).auto_shard(2, 0), "^cannot .* replayable=True"),
        (
            Dataset.range(9).auto_shard(2, 0).concatenate(Dataset.range(9).auto_shard(3, 0)),
            "^cannot .* disagree",
        ),
        (Dataset.range(9).take(3), "^prefetch"),
    ],
)
def test_explain_says_beforehand_whether_the_number_of_workers_can_change(ds, verdict):
    assert re.search(verdict, ds.explain().splitlines()[-1])


async def test_a_missing_repeated_or_foreign_workers_state_is_refused():
    ds = Dataset.range(30)
    _, (a, b, c) = await stopped(ds.auto_shard, [1, 1, 1])
    _, (_, of_two) = await stopped(ds.auto_shard, [1, 1])
    _, of_one = await stopped(ds.auto_shard, [4])
    _, (_, _, later) = await stopped(ds.auto_shard, [1, 1, 1], of_one)
    for resume, message in [
        ([a, c], "worker 1 of 3 is missing"),
        (b, "worker 0, 2 of 3 is missing"),
        ([a, None, c], r"resume\[1\] is None"),
        ([a, b, b, c], "worker 1 is repeated"),
        ([a, of_two, c], r"different runs, with \[2, 3\] workers"),
        ([a, b, later], "did not resume from the same list"),
        ([], "empty list"),
    ]:
        for workers in (3, 4):
            with pytest.raises(CheckpointError, match=message):
                ds.auto_shard(workers, 0).open(resume=resume)


async def test_workers_that_used_different_policies_are_refused(rows):
    def make(workers, index):
        return rows.auto_shard(workers, index).with_options(policy(["FILE", "DATA"][index]))

    _, states = await stopped(make, [1, 1])
    with pytest.raises(CheckpointError, match="placed their shards in different ways"):
        make(3, 0).open(resume=states)


async def test_the_saved_policy_finishes_the_pass(rows):
    seen, states = await stopped(rows.with_options(policy("DATA")).auto_shard, [3, 9])
    unseen = await finished(rows.with_options(policy("FILE")).auto_shard, 4, states)
    assert pooled([seen, *unseen]) == await rows.to_list()


def test_the_blocking_iterator_changes_workers_too():
    ds, seen, states = Dataset.range(20).shuffle(5, 1), [], []
    for index in range(2):
        with ds.auto_shard(2, index).open_sync() as it:
            seen.append(next(it))
            states.append(it.checkpoint())
    unseen = [list(ds.auto_shard(3, index).open_sync(resume=states)) for index in range(3)]
    assert pooled([seen, *unseen]) == list(range(20))
