import copy
import io
import multiprocessing
import threading
import warnings
from collections.abc import Sized

import pytest

import aiodata
from aiodata import AiodataError, AiodataWarning, CheckpointError, Dataset, ShardingError

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),  # more workers than cores
    pytest.mark.filterwarnings("ignore:'set_vital' is deprecated"),  # torchdata 0.11 calls it
    pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning"),
]


@pytest.fixture(autouse=True)
def _imports():
    global torch, DataLoader, StatefulDataLoader, TorchDataset, to_torch
    import torch
    from torch.utils.data import DataLoader
    from torchdata.stateful_dataloader import StatefulDataLoader

    from aiodata.integrations.torch import TorchDataset, to_torch


def load(dataset, workers, kind=None, start="fork", **settings):
    context = start if workers else None
    settings |= {"num_workers": workers, "multiprocessing_context": context}
    return (kind or DataLoader)(dataset, **{"batch_size": None, **settings})


def first_of(loader):
    it = iter(loader)
    try:
        return next(it)
    finally:  # left to the garbage collector, as after an error, torch waits 5 s for each worker
        it._shutdown_workers()


def shuffled(count=24):
    return Dataset.range(count).shuffle(8, seed=1).map(lambda n: n + 0)


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("workers", [0, 1, 3])
@pytest.mark.parametrize("told_by", ["arguments", "launcher", "auto_shard", "early auto_shard"])
def test_each_element_goes_to_one_worker_of_one_rank(monkeypatch, told_by, workers):
    seen = []
    for rank in range(2):
        ds, given = shuffled(25), {}
        if told_by == "arguments":
            given = {"num_ranks": 2, "rank": rank}
        elif told_by == "auto_shard":
            ds = ds.auto_shard(2, rank).prefetch(2)
        else:
            ds = ds.auto_shard() if told_by == "early auto_shard" else ds
            monkeypatch.setenv("WORLD_SIZE", "2")
            monkeypatch.setenv("RANK", str(rank))
        seen.append(list(load(TorchDataset(ds, **given), workers)))
        monkeypatch.undo()
    whole = list(shuffled(25))
    assert seen == [whole[0::2], whole[1::2]]


@pytest.mark.parametrize("files", [2, 5])
def test_files_are_read_once_whether_or_not_each_worker_has_one(tmp_path, files):
    for number in range(files):
        (tmp_path / f"{number}.txt").write_text("".join(f"{number}-{n}\n" for n in range(3)))
    ds = aiodata.read_lines(f"{tmp_path}/*.txt")
    ranks = [load(TorchDataset(ds.auto_shard(2, rank)), 2) for rank in range(2)]
    assert sorted(line for rank in ranks for line in rank) == list(ds)


def test_even_gives_ranks_with_workers_the_same_length():
    ranks = [TorchDataset(Dataset.range(11).auto_shard(2, r, even="drop")) for r in range(2)]
    assert [list(load(rank, 2)) for rank in ranks] == [[0, 2, 4, 6], [1, 3, 5, 7]]


@pytest.mark.parametrize(
    ("workers", "start", "persistent"),
    [(0, None, False), (2, "fork", False), (2, "fork", True), (2, "spawn", True)],
)
def test_set_epoch_reaches_the_workers(workers, start, persistent):
    dataset = TorchDataset(shuffled())
    loader = load(dataset, workers, start=start, persistent_workers=persistent)
    assert list(loader) == list(shuffled().open_sync(epoch=0))
    for epoch in (3, 1, 1):
        dataset.set_epoch(epoch)
        next(iter(loader))
        assert list(loader) == list(shuffled().open_sync(epoch=epoch))


def test_a_copy_has_an_epoch_of_its_own():
    original = TorchDataset(shuffled())
    twin = copy.deepcopy(original)
    loader = load(twin, 1, persistent_workers=True)
    assert list(loader) == list(original)
    twin.set_epoch(2)
    assert list(loader) == list(shuffled().open_sync(epoch=2))
    assert list(original) == list(shuffled().open_sync(epoch=0))


def test_a_rank_that_inherits_the_dataset_has_an_epoch_of_its_own():
    dataset = TorchDataset(shuffled())

    def rank():
        loader = load(dataset, 1, persistent_workers=True)
        list(loader)
        dataset.set_epoch(2)
        assert list(loader) == list(shuffled().open_sync(epoch=2))

    process = multiprocessing.get_context("fork").Process(target=rank)
    process.start()
    process.join()
    assert process.exitcode == 0
    assert list(dataset) == list(shuffled().open_sync(epoch=0))


def test_workers_fork_while_the_parent_has_a_pass_open():
    async def same(n):
        return n

    ds = Dataset.range(12).map(same, num_parallel_calls=4).map(abs, num_parallel_calls=2)
    dataset = TorchDataset(ds)
    own = iter(dataset)
    assert next(own) == 0
    assert list(load(dataset, 1)) == list(range(12))
    assert list(own) == list(range(1, 12))


@pytest.mark.parametrize(
    ("workers", "start", "settings", "counts"),
    [
        (0, None, {}, range(8)),
        (2, "fork", {}, (0, 1, 4, 6, 7)),
        (2, "fork", {"persistent_workers": True, "snapshot_every_n_steps": 3}, (2, 4)),
        (1, "spawn", {"persistent_workers": True}, (3,)),
    ],
)
def test_a_stateful_loader_finishes_the_saved_pass_and_goes_on(workers, start, settings, counts):
    def make(start="fork"):
        ds = shuffled(28).batch(2).apply(to_torch())
        dataset = TorchDataset(ds, num_ranks=2, rank=1)
        dataset.set_epoch(4)
        return dataset, load(dataset, workers, StatefulDataLoader, start, **settings)

    def share(epoch):
        return [batch.tolist() for batch in shuffled(28).batch(2).open_sync(epoch=epoch)][1::2]

    for count in counts:
        _, first = make()
        it = iter(first)
        before = [next(it) for _ in range(count)]
        dataset, second = make(start)
        second.load_state_dict(through_a_file(first.state_dict()))
        assert [batch.tolist() for batch in before + list(second)] == share(4)
        dataset.set_epoch(5)
        assert [batch.tolist() for batch in second] == share(5)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_saved_after_its_epoch_starts_the_next(workers):
    first = load(TorchDataset(shuffled()), workers, StatefulDataLoader)
    list(first)
    second = load(dataset := TorchDataset(shuffled()), workers, StatefulDataLoader)
    second.load_state_dict(first.state_dict())
    dataset.set_epoch(1)
    assert list(second) == list(shuffled().open_sync(epoch=1))


def test_the_state_of_another_rank_is_refused():
    first, second = (TorchDataset(shuffled(), num_ranks=2, rank=rank) for rank in range(2))
    it = iter(first)
    next(it)
    second.load_state_dict(first.state_dict())
    with pytest.raises(CheckpointError, match="state of worker 1 of 2 is missing"):
        iter(second)


def test_a_stored_state_of_version_1_is_read():
    dataset = TorchDataset(shuffled())
    dataset.load_state_dict({"version": 1, "epoch": 3, "checkpoint": None})
    assert list(dataset) == list(shuffled().open_sync(epoch=3))
    with pytest.raises(CheckpointError, match="has version 2"):
        dataset.load_state_dict({"version": 2})
    with pytest.raises(CheckpointError, match="has the keys"):
        dataset.load_state_dict({"_num_yielded": 3})


def test_a_plain_loader_with_workers_refuses_to_save_or_resume():
    dataset = TorchDataset(shuffled())
    state = dataset.state_dict()
    list(load(dataset, 1))
    with pytest.raises(CheckpointError, match="StatefulDataLoader"):
        dataset.state_dict()
    dataset.load_state_dict(state)
    with pytest.raises(CheckpointError, match="StatefulDataLoader"):
        first_of(load(dataset, 1))


def test_break_closes_the_pipeline():
    dataset, before = TorchDataset(Dataset.counter()), set(threading.enumerate())
    for _ in load(dataset, 0):
        break
    assert set(threading.enumerate()) <= before
    with pytest.raises(CheckpointError, match="inside the loop"):
        dataset.state_dict()


def test_an_acknowledging_source_is_refused():
    with pytest.raises(AiodataError, match="acknowledges them"):
        TorchDataset(Dataset.from_generator(range, (3,), ack=print).batch(2))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Dataset.range(9).shuffle(9), "give it a seed"),
        (lambda: aiodata.Inbox(1).dataset(), "would receive nothing"),
        (lambda: Dataset.range(9).apply(to_torch("cuda")), "cannot deliver to cuda"),
        (lambda: Dataset.range(9).auto_shard().concatenate(Dataset.range(2)), "would repeat"),
    ],
)
def test_workers_refuse_what_they_cannot_share(make, message):
    with pytest.raises(AiodataError, match=message):
        first_of(load(TorchDataset(make()), 2))


def test_auto_shards_that_disagree_are_refused():
    with pytest.raises(ShardingError, match="the same worker"):
        TorchDataset(Dataset.zip(*(Dataset.range(4).auto_shard(2, rank) for rank in range(2))))


def test_take_after_auto_shard_warns_that_it_applies_to_each_worker():
    with pytest.raises(AiodataWarning, match="each of the DataLoader's 2 workers"):
        first_of(load(TorchDataset(Dataset.range(9).auto_shard().take(2)), 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: TorchDataset([1]), "ds must be a Dataset"),
        (lambda: TorchDataset(shuffled(), rank=1), "both num_ranks and rank"),
        (lambda: TorchDataset(shuffled(), num_ranks=2, rank=2), "rank must be below num_ranks"),
        (lambda: TorchDataset(shuffled()).set_epoch(-1), "epoch must be at least 0"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_len_is_the_share_of_this_rank():
    ds = Dataset.range(23).global_shuffle(seed=0).batch(2)
    ranks = [TorchDataset(ds, num_ranks=5, rank=rank) for rank in range(5)]
    assert [len(rank) for rank in ranks] == [len(list(rank)) for rank in ranks] == [3, 3, 2, 2, 2]
    assert len(copy.deepcopy(ranks[0])) == 3
    empty = TorchDataset(Dataset.range(0))
    assert empty and len(empty) == 0


@pytest.mark.parametrize(
    ("ds", "settings"),
    [
        (Dataset.range(20), {"batch_size": 4}),
        (Dataset.range(20), {"batch_size": 4, "drop_last": True}),
        (Dataset.range(20).auto_shard().batch(4), {}),
        (Dataset.range(21).auto_shard(even="pad"), {}),
    ],
)
def test_the_len_of_a_loader_counts_the_short_batches_of_each_worker(ds, settings):
    loader = load(TorchDataset(ds), 2, **settings)
    assert len(loader) == sum(1 for _ in loader)


@pytest.mark.parametrize("ds", [Dataset.range(3).filter(lambda n: True), Dataset.counter()])
def test_a_dataset_of_unknown_or_endless_length_has_no_len(ds):
    dataset = TorchDataset(ds)
    assert dataset and not isinstance(dataset, Sized) and not hasattr(dataset, "__len__")
    with pytest.raises(TypeError, match="has no len"):
        len(load(dataset, 0))
    assert list(TorchDataset(ds.take(3))) == [0, 1, 2]


def warnings_of(passes):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        passes()
    return [str(each.message) for each in caught if each.category is AiodataWarning]


def test_a_second_pass_without_set_epoch_warns_once_that_the_order_repeats():
    dataset = TorchDataset(Dataset.range(9).global_shuffle(seed=0))
    assert warnings_of(lambda: list(dataset)) == []
    (message,) = warnings_of(lambda: [list(dataset) for _ in range(3)])
    assert "set_epoch has not been called, so stage 'global_shuffle'" in message


def test_repeated_passes_are_quiet_where_one_order_is_meant_or_none_repeats():
    numbers = Dataset.range(9)
    fixed = numbers.shuffle(9, seed=0, reshuffle_each_iteration=False)
    datasets = [TorchDataset(ds) for ds in (shuffled(), numbers, fixed, numbers.shuffle(9))]
    datasets[0].set_epoch(0)
    assert warnings_of(lambda: [list(dataset) for dataset in datasets * 2]) == []


def test_a_map_that_every_rank_repeats_warns_and_each_fix_ends_that():
    calls = []

    def decode(number):
        calls.append(number)
        return number

    def outcome(ds):
        calls.clear()
        return warnings_of(lambda: list(TorchDataset(ds.batch(10), num_ranks=4, rank=1))), len(
            calls
        )

    source = Dataset.range(1000)
    (message,), count = outcome(source.map(decode))
    assert "each of 4 workers runs stage 'map(decode)'" in message and count == 1000
    assert outcome(source.auto_shard().map(decode)) == ([], 250)
    assert outcome(source.map(aiodata.stateless(decode))) == ([], 250)


def test_a_declared_length_counts(tmp_path):
    for number in range(2):
        (tmp_path / f"{number}.txt").write_text("line\n" * (2 + 3 * number))
    lines = aiodata.read_lines(f"{tmp_path}/*.txt").assert_cardinality(7)
    ranks = [TorchDataset(lines, num_ranks=2, rank=rank) for rank in range(2)]
    assert [len(rank) for rank in ranks] == [len(list(rank)) for rank in ranks] == [4, 3]
