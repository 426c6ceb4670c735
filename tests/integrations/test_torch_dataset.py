import copy
import io
import multiprocessing
import threading
import warnings
from collections.abc import Sized
from itertools import islice
from pathlib import Path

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


def epochs(count, ds=None):
    return [
        list((shuffled() if ds is None else ds).open_sync(epoch=epoch)) for epoch in range(count)
    ]


@pytest.mark.parametrize(
    ("workers", "start", "persistent"),
    [(0, None, False), (3, "fork", False), (3, "fork", True), (2, "spawn", True)],
)
def test_each_pass_is_the_next_epoch(workers, start, persistent):
    dataset = TorchDataset(shuffled())
    loader = load(dataset, workers, start=start, persistent_workers=persistent)
    passes = []
    for _ in range(3):
        torch.manual_seed(0)  # so that the workers' seeds cannot tell the passes apart
        passes.append(list(loader))
    assert [*passes, list(load(dataset, 2)), list(dataset)] == epochs(5)


def test_passes_are_counted_where_another_dataset_wraps_this_one():
    loader = load(torch.utils.data.ChainDataset([TorchDataset(shuffled())]), 2)
    assert [list(loader), list(loader)] == epochs(2)


@pytest.mark.parametrize("settings", [{}, {"persistent_workers": True}])
@pytest.mark.parametrize("steps", [5, None])
def test_counting_goes_on_from_a_resumed_epoch(steps, settings):
    first, second = (
        load(TorchDataset(shuffled()), 2, StatefulDataLoader, **settings) for _ in range(2)
    )
    found = [*first, *islice(first, steps)]
    second.load_state_dict(first.state_dict())
    found += [n for _ in range(3 if steps else 2) for n in second]
    assert found == [n for epoch in epochs(4) for n in epoch]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_pass_after_an_unfinished_one_needs_set_epoch_only_where_ranks_could_disagree(workers):
    numbers = Dataset.range(999)
    for ds in (numbers.shuffle(9, seed=0), numbers.auto_shard(2, 0).shuffle(9, seed=0)):
        loader = load(TorchDataset(ds), workers)
        assert list(islice(loader, 6)) != list(islice(loader, 6))
    loader = load(dataset := TorchDataset(shuffled(999), num_ranks=2, rank=0), workers)
    assert list(loader) != list(loader)
    next(iter(loader))
    with pytest.raises(ShardingError, match="Call set_epoch"):
        first_of(loader) if workers else iter(loader)
    dataset.set_epoch(0)
    assert list(loader) == epochs(1, shuffled(999))[0][::2]


def test_a_copy_has_an_epoch_of_its_own():
    original = TorchDataset(shuffled())
    twin = copy.deepcopy(original)
    loader = load(twin, 1, persistent_workers=True)
    assert list(loader) == list(original)
    twin.set_epoch(2)
    assert list(loader) == list(shuffled().open_sync(epoch=2))
    assert list(original) == list(shuffled().open_sync(epoch=1))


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
    with pytest.raises(CheckpointError, match="has version 3"):
        dataset.load_state_dict({"version": 3})
    with pytest.raises(CheckpointError, match="has the keys"):
        dataset.load_state_dict({"_num_yielded": 3})


def lines(folder, *lengths):
    for number, length in enumerate(lengths):
        (folder / f"{number}.txt").write_text("".join(f"{number}-{n}\n" for n in range(length)))
    return aiodata.read_lines(f"{folder}/*.txt")


def divided_otherwise_in_version_1(folder):
    return {
        "few files": lines(folder, 9, 6, 7),
        "blocks": lines(folder, 9, 6, 7).block_shuffle(seed=0),
        "a part": Dataset.range(60).shard(3, 1).shuffle(4, seed=0),
    }


@pytest.mark.filterwarnings("ignore::aiodata.AiodataWarning")
@pytest.mark.parametrize("kind", ["few files", "blocks", "a part"])
def test_a_pass_that_was_saved_in_version_1_ends_as_it_began(tmp_path, kind):
    state, rest = torch.load(Path(__file__).with_name("torch_states_1.pt"), weights_only=True)[kind]

    def resumed(state):
        dataset = TorchDataset(divided_otherwise_in_version_1(tmp_path)[kind], num_ranks=2, rank=1)
        loader = load(dataset, 2, StatefulDataLoader)
        loader.load_state_dict(state)
        return loader

    first = next(iter(loader := resumed(state)))
    assert [first, *resumed(loader.state_dict())] == rest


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
        (lambda: Dataset.range(9).auto_shard(2, 0).concatenate(Dataset.range(2)), "would repeat"),
        (
            lambda: Dataset.range(9).auto_shard().shuffle(9).enumerate(),
            "'enumerate'.* give it a seed",
        ),
    ],
)
def test_workers_refuse_what_they_cannot_share(make, message):
    with pytest.raises(AiodataError, match=message):
        first_of(load(TorchDataset(make()), 2))


def test_auto_shards_that_disagree_are_refused():
    with pytest.raises(ShardingError, match="the same worker"):
        TorchDataset(Dataset.zip(*(Dataset.range(4).auto_shard(2, rank) for rank in range(2))))


AFTER_THE_SHARD = {
    "skip": lambda ds: ds.skip(5),
    "take": lambda ds: ds.take(7).batch(2, collate=list).unbatch(),
    "enumerate": lambda ds: ds.enumerate().map(aiodata.stateless(lambda n, x: f"{n} {x}")),
    "a declared length": lambda ds: ds.assert_cardinality(13),
    "a shard": lambda ds: ds.shard(3, 1),
    "a shuffle and split": lambda ds: ds.shuffle(9, 0, False).split([0.5, 0.5], seed=0)[0],
}


@pytest.mark.parametrize("kind", AFTER_THE_SHARD)
def test_a_stage_that_depends_on_position_applies_to_the_rank_as_a_whole(tmp_path, kind):
    ds = AFTER_THE_SHARD[kind](lines(tmp_path, 3, 1, 10, 2).auto_shard(2, 0))
    found = list(load(TorchDataset(ds), 2))
    assert sorted(found) == sorted(ds.open_sync(epoch=0)) != []


def test_workers_share_the_work_of_an_endless_pipeline_that_take_ends():
    def worker(_):
        return torch.utils.data.get_worker_info().id

    ds = Dataset.range(9).auto_shard().shuffle(4).repeat().map(worker).take(7)
    loader = load(TorchDataset(ds), 3)
    assert (len(loader), list(loader)) == (7, [0, 1, 2, 0, 1, 2, 0])


def test_a_map_that_every_worker_repeats_before_skip_gives_advice(caplog):
    dataset = TorchDataset(Dataset.range(6).auto_shard().map(abs).skip(1))
    loader = load(dataset, 2, collate_fn=lambda n: (n, caplog.text))
    found, logs = zip(*loader, strict=True)
    assert found == (1, 2, 3, 4, 5) and "only after stage 'skip'" in logs[0]


@pytest.mark.parametrize("workers", [(1, 2), (3, 0)])
@pytest.mark.parametrize("kind", ["files", "few files", "blocks", "batches"])
def test_ranks_may_have_different_numbers_of_workers(tmp_path, kind, workers):
    ds = lines(tmp_path, *[5, 7, 4, 6, 3, 8][: 6 if kind == "files" else 3])
    whole = list(ds)
    if kind == "blocks":
        ds = ds.block_shuffle(seed=0)
    elif kind == "batches":
        ds = Dataset.from_sequence(whole).batch(3, collate=list)
    ranks = [load(TorchDataset(ds, num_ranks=2, rank=r), n) for r, n in enumerate(workers)]
    found = [each for rank in ranks for each in rank]
    assert sorted(sum(found, []) if kind == "batches" else found) == whole  # noqa: RUF017


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "after", [lambda ds: ds.shuffle(4, seed=0), lambda ds: ds.global_shuffle(0), Dataset.cache]
)
def test_a_rank_s_own_shard_is_its_share(monkeypatch, after, workers):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in range(2):
        monkeypatch.setenv("RANK", str(rank))
        loader = load(TorchDataset(after(Dataset.range(25).shard(2, rank))), workers)
        assert sorted(loader) == list(range(rank, 25, 2))
        assert len(loader) == 13 - rank


@pytest.mark.parametrize(("ranks", "rank"), [(2, 1), (4, 0)])
def test_a_shard_that_may_or_may_not_be_the_rank_s_own_is_refused(ranks, rank):
    with pytest.raises(ShardingError, match="num_ranks=2 and rank=0"):
        iter(TorchDataset(Dataset.range(9).shard(2, 0), num_ranks=ranks, rank=rank))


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
