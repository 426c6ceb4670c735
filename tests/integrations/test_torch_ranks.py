"""Real ranks under torchrun, with gloo on loopback.

Starting ranks is slow, so one launch runs this file as a script: each rank plays every scenario,
and the tests look at what it reported.
"""

import asyncio
import contextlib
import json
import os
import re
import signal
import sys
import threading
from pathlib import Path

import pytest

from aiodata import INFINITE, AiodataError, Dataset, Inbox
from support.launching import torchrun

pytestmark = pytest.mark.heavy

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_ddp.py"
LENGTHS = (2, 5, 3)
SCENARIOS = []


@pytest.fixture(autouse=True)
def _imports():
    import_torch()


def import_torch():
    global torch, dist, TorchDataset, gather_checkpoints, lockstep, to_torch
    import torch
    import torch.distributed as dist

    from aiodata.integrations.torch import TorchDataset, gather_checkpoints, lockstep, to_torch


def scenario(play):
    SCENARIOS.append(play)
    return play


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """By scenario, what each of three ranks returned."""
    folder = tmp_path_factory.mktemp("ranks")
    with torchrun(3, __file__, folder) as process:
        assert process.wait(300) == 0
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(3)]
    return {play.__name__: [rank[play.__name__] for rank in ranks] for play in SCENARIOS}


def own(rank, lengths=LENGTHS):
    """Of unknown length."""
    return Dataset.range(10 * rank, 10 * rank + lengths[rank]).filter(lambda n: True)


def counts(steps):
    return [steps.steps, steps.dropped, steps.padded, steps.leftover]


async def outcome(awaitable):
    try:
        return await awaitable
    except Exception as error:
        return f"{type(error).__name__}: {error}"


async def listed(steps):
    return [step async for step in steps] if hasattr(steps, "__aiter__") else list(steps)


async def of_each_kind(ds, **settings):
    """Steps through a pipeline and a plain iterator, each async and sync."""

    async def generator():
        async for element in ds:
            yield element

    results = []
    for iterator in (ds.open(), ds.open_sync(), generator(), list(ds)):
        steps = lockstep(iterator, **settings)
        results.append([await listed(steps), *counts(steps)])
        assert await listed(steps) == []
    return results


@scenario
async def drop(rank):
    return await of_each_kind(own(rank), even="drop")


def test_drop_ends_with_the_shortest_rank_and_counts_all_that_is_dropped(reports):
    for rank, (kinds, length) in enumerate(zip(reports["drop"], LENGTHS, strict=True)):
        assert [kind[:4] for kind in kinds] == [[[10 * rank, 10 * rank + 1], 2, length - 2, 0]] * 4


@scenario
async def stop(rank):
    return await of_each_kind(own(rank), even="stop")


def test_stop_hands_back_the_element_that_a_plain_iterator_cannot_keep(reports):
    assert reports["stop"][0] == [[[0, 1], 2, 0, 0, []]] * 4
    assert reports["stop"][1] == [[[10, 11], 2, 0, 0, []]] * 2 + [[[10, 11], 2, 1, 0, [12]]] * 2


@scenario
async def pad(rank):
    return await of_each_kind(own(rank), even="pad")


def test_pad_repeats_the_last_element_with_a_flag(reports):
    for rank, (kinds, length) in enumerate(zip(reports["pad"], LENGTHS, strict=True)):
        steps = [[10 * rank + min(n, length - 1), n >= length] for n in range(5)]
        assert kinds == [[steps, 5, 0, 5 - length, []]] * 4


@scenario
async def empty_rank(rank):
    steps = lockstep(own(rank, (0, 3, 1)).batch(2).apply(to_torch()).open(), even="pad")
    borrowed = [(batch.tolist(), flag, steps.active_ranks) async for batch, flag in steps]
    given = list(lockstep(range(rank), even="pad", filler=-1))
    unsendable = lockstep([threading.Lock()] * rank, even="pad")
    return borrowed, given, await outcome(listed(unsendable)), list(lockstep([], even="pad"))


def test_a_rank_without_elements_borrows_its_filler(reports):
    borrowed, given, unsendable, all_empty = zip(*reports["empty_rank"], strict=True)
    assert borrowed[0] == [[[10, 11], True, 2], [[10, 11], True, 1]]
    assert given[:2] == ([[-1, True], [-1, True]], [[0, False], [-1, True]])
    assert all(re.match("WorkerError: rank 0 .* filler=", error) for error in unsendable)
    assert all_empty == ([], [], [])


@scenario
async def endless(rank):
    steps = lockstep(own(rank).repeat(None if rank else 1).open(), even="drop")
    return len(await listed(steps)), steps.dropped


def test_drop_does_not_count_through_an_endless_pipeline(reports):
    assert reports["endless"] == [[2, 0], [2, INFINITE], [2, INFINITE]]


@scenario
async def failure(rank):
    ds = own(rank).map(lambda n: 1 // (n != 11))
    iterators = (ds.open(), ds.open_sync())
    return [await outcome(listed(lockstep(it, even="pad"))) for it in iterators]


def test_when_one_rank_fails_all_raise(reports):
    first, failed, third = reports["failure"]
    assert all(error.startswith("ZeroDivisionError") for error in failed)
    assert all("WorkerError: the input of rank 1 failed after 1 " in e for e in first + third)


@scenario
async def resume_after_stop(rank):
    def make(workers, index):
        numbers = Dataset.range(60).auto_shard(workers, index)
        return numbers.filter(lambda n: n % 3 or n < 9).batch(2).apply(to_torch("cpu"))

    async with make(3, rank).open() as it:
        stepped = await listed(lockstep(it, even="stop"))
        states = await gather_checkpoints(it)
    with make(3, rank).open_sync() as it:
        list(lockstep(it, even="stop"))
        sync_states = gather_checkpoints(it)
    rests = [make(2, rank).open_sync(resume=s) if rank < 2 else () for s in (states, sync_states)]
    return [[n for batch in (*stepped, *rest) for n in batch.tolist()] for rest in rests]


def test_a_checkpoint_after_stop_has_the_element_that_was_fetched_in_vain(reports):
    for ranks in zip(*reports["resume_after_stop"], strict=True):
        assert len(ranks[2]) == 4
        assert sorted(n for rank in ranks for n in rank) == [n for n in range(60) if n % 3 or n < 9]


@scenario
async def cancelled_read(rank):
    ds = own(rank, (3, 3, 3))
    async with ds.open() as it:
        steps, rest = lockstep(it, even="stop"), None
        if rank == 0:  # the others vote only after the barrier, so this read must wait
            for _ in range(3):
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(anext(steps), 0.05)
            rest = list(ds.open_sync(resume=await it.checkpoint()))
        dist.barrier()
        return rest, await listed(steps)


def test_a_read_that_waits_for_other_ranks_leaves_the_loop_free_and_can_be_cancelled(reports):
    assert reports["cancelled_read"] == [
        [[0, 1, 2], [0, 1, 2]],
        [None, [10, 11, 12]],
        [None, [20, 21, 22]],
    ]


@scenario
async def acknowledged(rank):
    acked = []
    async with Dataset.from_generator(range, (LENGTHS[rank],), ack=acked.extend).open() as it:
        await listed(lockstep(it, even="stop"))
    return acked


def test_only_elements_that_were_stepped_on_are_acknowledged(reports):
    assert reports["acknowledged"] == [[0, 1]] * 3


@scenario
async def no_checkpoint(rank):
    async with (Dataset.from_generator(range, (3,)) if rank == 2 else own(rank)).open() as it:
        return await outcome(gather_checkpoints(it))


def test_when_one_rank_has_no_checkpoint_all_raise(reports):
    *others, cause = reports["no_checkpoint"]
    assert re.match("CheckpointError: stage .* cannot be resumed", cause)
    assert all(error.startswith("CheckpointError: rank 2 could not take") for error in others)


@scenario
async def subgroup(rank):
    group = dist.new_group([1, 2], backend="gloo")
    if rank == 0:
        return None
    with own(rank, (0, 0, 2)).open_sync() as it:
        steps = list(lockstep(it, even="pad", group=group))
        return steps, len(gather_checkpoints(it, group=group))


def test_a_group_keeps_step_without_the_other_ranks(reports):
    assert reports["subgroup"][1:] == [[[[20, True]] * 2, 2], [[[20, False], [21, False]], 2]]


@scenario
async def loader(rank):
    with pytest.MonkeyPatch.context() as patch:  # as after torch.multiprocessing.spawn
        patch.delenv("RANK")
        patch.delenv("WORLD_SIZE")
        dataset = TorchDataset(Dataset.range(10).auto_shard())
        start = "spawn" if rank == 1 else "fork"
        settings = {"num_workers": 2 if rank == 0 else 1, "multiprocessing_context": start}
        batches = torch.utils.data.DataLoader(dataset, batch_size=None, **settings)
        return [n for n, is_filler in lockstep(batches, even="pad") if not is_filler]


def test_loader_workers_learn_their_rank_from_the_process_group(reports):
    assert reports["loader"] == [[0, 3, 6, 9], [1, 4, 7], [2, 5, 8]]


@scenario
async def unequal_workers(rank):
    dataset = TorchDataset(Dataset.range(12).auto_shard(virtual_shards=6))
    found = None
    for turn in range(3):
        if turn == rank:
            batches = torch.utils.data.DataLoader(dataset, None, num_workers=(0, 1, 2)[rank])
            found = await outcome(listed(batches))
        dist.barrier()
    return found


def test_virtual_shards_refuse_a_rank_with_another_number_of_workers(reports):
    *alike, other = reports["unequal_workers"]
    assert alike == [[0, 3, 6, 9], [1, 4, 7, 10]]
    assert "virtual_shards= " in other and "this rank has 2 and another has 1" in other


async def test_one_process_needs_no_process_group():
    async with Dataset.range(3).open() as it:
        assert await listed(lockstep(it, even="stop")) == [0, 1, 2]
        assert len(await gather_checkpoints(it)) == 1


def test_ranks_without_a_process_group_are_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    with pytest.raises(AiodataError, match="init_process_group"):
        lockstep([1], even="stop")


def test_drop_refuses_a_live_source():
    with pytest.raises(AiodataError, match='Use even="pad" or "stop"'):
        lockstep(Inbox(1).dataset().open_sync(), even="drop")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lockstep(Dataset.range(1), even="stop"), r"pass ds.open\(\)"),
        (lambda: lockstep(3, even="stop"), "must be a sync or async iterable"),
        (lambda: lockstep([], even="fill"), "even must be"),
        (lambda: lockstep([]), 'even must be "pad", to go on'),
        (lambda: lockstep([], even="stop", filler=0), 'filler needs even="pad"'),
        (lambda: gather_checkpoints(iter([])), r"what open\(\) or open_sync\(\) returned"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_the_trainer_learns_on_two_ranks_is_killed_and_finishes_on_three(tmp_path):
    with torchrun(2, EXAMPLE, tmp_path, "--epochs=2", "--save-every=300") as process:
        output = ""
        while "Saved step 300" not in output:
            output += (line := process.stdout.readline())
            assert line, output
        os.kill(int(re.search(r"Rank 1 of 2 is process (\d+)", output)[1]), signal.SIGKILL)
        assert process.wait(60) != 0
    assert float(re.search(r"Epoch 0: test accuracy ([\d.]+)%", output)[1]) >= 80
    killed = torch.load(tmp_path / "checkpoint.pt", weights_only=True)
    assert (killed["epoch"], killed["step"], len(killed["data"])) == (1, 300, 2)
    assert killed["seen"].unique().tolist() == [1, 2]

    with torchrun(3, EXAMPLE, tmp_path, "--epochs=2") as process:
        output = process.communicate(timeout=300)[0]
    assert process.returncode == 0
    assert "Resuming epoch 1 after step 300" in output
    assert max(map(int, re.findall(r"padded (\d+)", output))) > 0
    assert (
        torch.load(tmp_path / "checkpoint.pt", weights_only=True)["seen"].tolist() == [2] * 60_000
    )
    assert float(re.search(r"Epoch 1: test accuracy ([\d.]+)%", output)[1]) >= 80


async def play_all(folder):
    rank = dist.get_rank()
    report = {play.__name__: await play(rank) for play in SCENARIOS}
    (folder / f"{rank}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    import_torch()
    dist.init_process_group("gloo")
    asyncio.run(play_all(Path(sys.argv[1])))
    dist.destroy_process_group()
