"""global_shuffle and weighted_sample, over all that has random access."""

import random
from collections import Counter
from operator import itemgetter

import numpy as np
import pyarrow as pa
import pyarrow.feather as feather
import pytest

import aiodata
from aiodata import CheckpointError, Dataset, Options


def noisy(x, rng):
    return x + rng.random() / 2


def random_plan(rng, depth, ids):
    """A dataset, and the list that it stands for."""
    kind = rng.choice(["concatenate", "zip", "take", "skip", "map", "split"]) if depth else None
    if kind is None:
        items = [next(ids) for _ in range(rng.choice([0, 3, 40, 700]))]
        return Dataset.from_sequence(items), items
    ds, items = random_plan(rng, depth - 1, ids)
    if kind in ("concatenate", "zip"):
        other, others = random_plan(rng, depth - 1, ids)
        if kind == "zip":
            return Dataset.zip(ds, other), list(zip(items, others, strict=False))
        return ds.concatenate(other), items + others
    if kind == "map":
        return ds.map(lambda x: (x,), rng.choice([None, 3])), [(x,) for x in items]
    if kind == "split":
        return (part := ds.split([0.8, 0.2])[0]), list(part)
    count = rng.randrange(30)
    return (ds.take(count), items[:count]) if kind == "take" else (ds.skip(count), items[count:])


@pytest.mark.parametrize("seed", range(30))
async def test_any_mix_of_joins_and_slices_is_permuted_as_a_list_is_and_resumes(seed):
    rng = random.Random(seed)
    ds, items = random_plan(rng, 3, iter(range(10**6)))
    options = Options(checkpoint=rng.choice(["values", "positions"]))
    shuffled = ds.global_shuffle(seed).with_options(options)
    expected = await Dataset.from_sequence(items).global_shuffle(seed).to_list()
    assert shuffled.cardinality() == len(items)
    async with shuffled.open() as it:
        head = [await anext(it) for _ in range(rng.randint(0, len(items)))]
        state = await it.checkpoint()
    assert len(state) < 20_000
    assert head + [x async for x in shuffled.open(resume=state)] == expected


def joined(calls):
    first = Dataset.range(50).map(lambda x: calls.append(x) or x)
    inner = Dataset.range(50, 70).random_map(noisy, seed=1).concatenate(Dataset.range(70, 90))
    return first.concatenate(inner.random_map(noisy, seed=2))


def test_a_worker_looks_up_only_its_own_share_of_joined_sources():
    shares = []
    for index in range(3):
        shares.append(list(joined(calls := []).global_shuffle(0).auto_shard(3, index)))
        assert sorted(calls) == sorted(x for x in shares[-1] if x < 50)
    assert sorted(int(x) for share in shares for x in share) == list(range(90))
    noise = [x % 1 for share in shares for x in share if x >= 50]
    assert len(set(noise)) == 40


@pytest.mark.parametrize("batch", [None, 4])
def test_joined_sources_resume_with_the_same_noise_and_on_other_workers(batch):
    def make(workers, index):
        ds = joined([]).global_shuffle(0)
        return (ds.batch(batch) if batch else ds).auto_shard(workers, index)

    seen, states = [], []
    for index in range(2):
        with make(2, index).open_sync() as it:
            seen += [next(it) for _ in range(4 + index)]
            states.append(it.checkpoint())
            rest = np.hstack(list(it)).tolist()
        assert np.hstack(list(make(2, index).open_sync(resume=states[-1]))).tolist() == rest
    seen += [x for index in range(3) for x in make(3, index).open_sync(resume=states)]
    assert sorted(np.hstack(seen).astype(int)) == list(range(90))


def test_an_ignored_failure_costs_one_pair_and_shifts_no_other():
    halves = Dataset.range(40).map(lambda x: x + 0 // (x % 10), 3)
    pairs = Dataset.zip({"a": halves, "b": Dataset.counter()}).global_shuffle(0).ignore_errors()
    expected = [{"a": x, "b": x} for x in Dataset.range(40).global_shuffle(0) if x % 10]
    assert list(pairs) == expected


def test_parts_that_reorder_or_wait_for_a_full_batch_still_answer():
    few = Dataset.range(5).map_batches(list, 64)
    many = Dataset.range(5, 2000).map(int, 4, deterministic=False)
    assert list(few.concatenate(many).global_shuffle(0)) == list(
        Dataset.range(2000).global_shuffle(0)
    )


def test_the_stage_without_random_access_is_named():
    ds = Dataset.range(5).concatenate(Dataset.range(5).filter(bool, name="culprit"))
    for call in (ds.global_shuffle, lambda: ds.weighted_sample([1] * 9)):
        with pytest.raises(ValueError, match="'culprit'"):
            call()


def test_draws_follow_the_weights_differ_by_epoch_and_are_shared_among_workers():
    def make():
        return Dataset.from_sequence("abcd").weighted_sample([1, 0, 3, 0], 8000, seed=0)

    first, second = list(ds := make()), list(ds)
    assert Counter(first) == {"a": pytest.approx(2000, 0.08), "c": pytest.approx(6000, 0.03)}
    assert first != second and list(make()) == first
    assert list(make().auto_shard(3, 1)) == first[1::3]
    assert Dataset.range(7).weighted_sample(np.ones(7, bool)).cardinality() == 7


@pytest.mark.parametrize(
    "weights", [[1, 1], [[1, 1, 1]], [0, 0, 0], [1, -1, 1], [1, np.nan, 1], ["1"] * 3, None]
)
def test_bad_weights_are_refused(weights):
    with pytest.raises((TypeError, ValueError), match="weights must"):
        Dataset.range(3).weighted_sample(weights)


def test_draws_refuse_other_weights_on_a_resume_and_a_split_that_would_leak():
    with (ds := Dataset.range(2).weighted_sample([1, 2], seed=0)).open_sync() as it:
        state = it.checkpoint()
    with pytest.raises(CheckpointError, match="weights"):
        list(Dataset.range(2).weighted_sample([2, 1], seed=0).open_sync(resume=state))
    with pytest.raises(ValueError, match="Split before it"):
        ds.split([0.5, 0.5])


@pytest.fixture
def arrow_files(tmp_path):
    def table(ids):
        kinds = pa.array([str(n % 3) for n in ids]).dictionary_encode()
        return pa.table({"id": ids, "tokens": [[n] * (n % 4) for n in ids], "kind": kinds})

    with pa.ipc.new_stream(tmp_path / "a.arrow", table([1]).schema) as writer:
        writer.write_table(table(list(range(300))), max_chunksize=7)
    more = table(list(range(300, 500))).append_column("extra", [[0.5] * 200])
    feather.write_feather(more, tmp_path / "b.arrow", compression="zstd", chunksize=50)
    return tmp_path


@pytest.mark.parametrize("settings", [{}, {"columns": ["id"], "values": "numpy"}, {"fill_null": 2}])
def test_arrow_rows_are_the_same_in_any_order(arrow_files, settings):
    rows = list(ds := aiodata.read_arrow(arrow_files, **settings))
    expected = list(Dataset.from_sequence(rows).global_shuffle(1))
    assert repr(list(ds.global_shuffle(1))) == repr(expected)
    assert list(ds.weighted_sample([0] * 499 + [1], 2)) == [rows[-1]] * 2


def test_a_shuffled_part_of_arrow_files_has_the_members_of_the_plain_one(arrow_files):
    train, held_out = aiodata.read_arrow(arrow_files).map(itemgetter("id")).split([0.8, 0.2])
    assert sorted(train.global_shuffle(0).distribute(1, shards=2)) == list(train)
    assert sorted([*train.global_shuffle(0), *held_out]) == list(range(500))


def test_arrow_files_without_random_access_say_what_to_use(tmp_path):
    (tmp_path / "a.arrow").write_bytes(b"\x1f\x8b and so on")
    for files in (tmp_path, "memory://a.arrow"):
        with pytest.raises(ValueError, match="block_shuffle"):
            aiodata.read_arrow(files).global_shuffle()
