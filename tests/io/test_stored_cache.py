import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import aiodata
from aiodata import AiodataError, AiodataWarning, CheckpointError, Dataset, Inbox
from aiodata.io.stored import cache as stored_cache
from aiodata.io.stored import file as stored_file


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(stored_file, "BLOCK_BYTES", 200)
    monkeypatch.setattr(stored_cache, "_BYTES_A_WRITE", 500)


@pytest.fixture(params=["cache", "snapshot"])
def stored(request, tmp_path):
    return lambda ds, **options: getattr(ds, request.param)(tmp_path / "store/it", **options)


def files_in(folder):
    return sorted(path.name for path in (folder / "store").rglob("*") if path.is_file())


def counted(calls, count=20):
    return Dataset.range(count).map(lambda x: calls.append(x) or x)


def shards_in(folder, count=4):
    for i in range(count):
        (folder / f"{i}.txt").write_text("".join(f"{i * 10 + j}\n" for j in range(10)))
    return str(folder / "*.txt")


class Box:
    def __init__(self, items):
        self.items = items


SCRIPT = """
import os, signal, sys
import aiodata

reads = 0

def load(x):
    global reads
    reads += 1
    return bytes([x]) * 100_000 if x not in {"a", "b", "c"} else None

count = 0
for element in aiodata.Dataset.range(100).map(load).cache(sys.argv[1]):
    assert element[0] == count
    count += 1
    if count == int(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)
print(count, reads)
"""


def test_a_killed_pass_needs_no_clean_up_and_the_third_run_reads_no_source(tmp_path):
    def run(kill_at):
        command = [sys.executable, "-Werror", "-c", SCRIPT, tmp_path / "store/it", str(kill_at)]
        root = os.path.dirname(os.path.dirname(aiodata.__file__))
        return subprocess.run(command, capture_output=True, text=True, cwd=root, check=False)

    assert run(40).returncode == -signal.SIGKILL
    assert any(name.endswith(".tmp") for name in files_in(tmp_path))
    assert run(0).stdout == "100 100\n"
    assert run(0).stdout == "100 0\n"
    assert files_in(tmp_path) == ["it.aiodata"]


async def test_two_passes_at_once_both_get_everything(stored, tmp_path):
    calls = []
    async with stored(counted([], 100)).open() as a, stored(counted([], 100)).open() as b:
        pairs = [(x, await anext(b)) async for x in a]
        assert await anext(b, None) is None
    assert pairs == [(i, i) for i in range(100)]
    assert await stored(counted(calls, 100)).to_list() == list(range(100))
    assert (len(calls), len(files_in(tmp_path))) == (0, 1)


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_later_epochs_read_the_file(stored):
    calls = []
    assert await stored(counted(calls)).repeat(3).to_list() == list(range(20)) * 3
    assert calls == list(range(20))


async def test_an_unfinished_pass_leaves_nothing(stored, tmp_path):
    assert await stored(Dataset.range(100)).take(90).to_list() == list(range(90))
    with pytest.raises(ZeroDivisionError):
        await stored(Dataset.range(100).map(lambda x: 1 / (90 - x))).to_list()
    async with stored(Dataset.range(10**6)).open() as it:
        await anext(it)
        it.drain()
        assert len([x async for x in it]) < 10**6 - 1
    assert files_in(tmp_path) == []


@pytest.mark.parametrize("allow_pickle", [False, True])
async def test_later_changes_in_place_do_not_reach_the_cache(stored, allow_pickle):
    def grow(element):
        items = element.items if allow_pickle else element
        items += 1
        return int(items[0])

    source = Dataset.range(9).map(lambda x: Box(np.array([x])) if allow_pickle else np.array([x]))
    ds = stored(source, allow_pickle=allow_pickle).map(grow)
    assert await ds.to_list() == await ds.to_list() == list(range(1, 10))


async def test_other_objects_are_refused_at_the_first_element(stored):
    with pytest.raises(TypeError, match="Box.*allow_pickle=True"):
        await anext(stored(Dataset.range(9).map(Box)).open())


async def test_a_changed_pipeline_fills_a_cache_again_and_says_so(tmp_path):
    def make(factor):
        return Dataset.range(3).map(lambda x: x * factor).cache(tmp_path / "it")

    await make(2).to_list()
    with pytest.warns(AiodataWarning, match="stage 'map' has changed"):
        assert await make(3).to_list() == [0, 3, 6]
    assert await make(3).to_list() == [0, 3, 6]


async def test_a_changed_input_file_is_noticed_by_the_same_dataset(tmp_path):
    ds = aiodata.read_lines(shards_in(tmp_path, 2)).cache(tmp_path / "it")
    await ds.to_list()
    (tmp_path / "1.txt").write_text("new\n")
    with pytest.warns(AiodataWarning, match="1.txt has changed"):
        assert (await ds.to_list())[10:] == ["new"]


async def test_a_snapshot_keeps_every_version(tmp_path):
    calls = []
    for count in (2, 3, 2, 3):
        assert await counted(calls, count).snapshot(tmp_path).to_list() == list(range(count))
    assert calls == [0, 1, 0, 1, 2]


async def test_a_pass_that_ignored_errors_does_not_hide_them_from_another(tmp_path):
    ds = Dataset.range(3).map(lambda x: 2 // x).snapshot(tmp_path)
    assert await ds.ignore_errors().to_list() == [2, 1]
    with pytest.raises(ZeroDivisionError):
        await ds.to_list()


async def test_a_cut_cache_is_filled_again_and_a_strangers_file_is_left_alone(tmp_path):
    ds = Dataset.range(20).cache(tmp_path / "it")
    await ds.to_list()
    path = tmp_path / "it.aiodata"
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.warns(AiodataWarning, match="cut short"):
        assert await ds.to_list() == list(range(20))
    path.write_text("notes")
    with pytest.raises(AiodataError, match="not this kind of data"):
        await ds.to_list()
    assert path.read_text() == "notes"


def test_a_live_source_is_refused(stored):
    with pytest.raises(ValueError, match="other elements in each run"):
        stored(Inbox(1).dataset())


@pytest.mark.parametrize("filled", [False, True])
async def test_a_pass_resumes_at_every_position(stored, filled):
    def make():
        source = Dataset.range(12).shuffle(4, seed=0).prefetch(2)
        return stored(source).repeat(2).prefetch(3)

    if filled:
        await make().to_list()
    seen, states = [], []
    async with make().open() as it:
        for _ in range(24):
            states.append(await it.checkpoint())
            seen.append(await anext(it))
    assert seen[:12] == seen[12:]
    assert sorted(seen[:12]) == list(range(12))
    for position, state in enumerate(states):
        assert [x async for x in make().open(resume=state)] == seen[position:]


async def test_a_resumed_pass_does_not_pass_for_a_whole_one(stored, tmp_path):
    async with stored(Dataset.range(9)).prefetch(1).open() as it:
        await anext(it)
        state = await it.checkpoint()
    assert [x async for x in stored(Dataset.range(9)).open(resume=state)] == list(range(1, 9))
    assert files_in(tmp_path) == []


async def test_a_resume_needs_the_cache_that_it_was_reading(tmp_path):
    ds = Dataset.range(9).cache(tmp_path / "it").prefetch(1)
    await ds.to_list()
    async with ds.open() as it:
        await anext(it)
        state = await it.checkpoint()
    (tmp_path / "it.aiodata").rename(tmp_path / "moved.aiodata")
    with pytest.raises(CheckpointError, match="it.aiodata"):
        ds.open(resume=state)
    moved = Dataset.range(9).cache(tmp_path / "moved")
    assert [x async for x in moved.open(resume=state)] == list(range(1, 9))


@pytest.mark.parametrize("files", [1, 4], ids=["by data", "by file"])
async def test_workers_never_see_each_others_elements(stored, tmp_path, files):
    pattern = shards_in(tmp_path, files)
    for count in (2, 2, 3, 1):
        ds = stored(aiodata.read_lines(pattern).map(int))
        shares = [await ds.auto_shard(count, index).to_list() for index in range(count)]
        assert sorted(x for share in shares for x in share) == list(range(10 * files))


@pytest.mark.parametrize("files", [1, 4], ids=["by data", "by file"])
@pytest.mark.parametrize("filled", [(), (0,), (0, 1)])
async def test_a_pass_resumes_on_other_worker_counts(stored, tmp_path, files, filled):
    pattern = shards_in(tmp_path, files)

    def worker(count, index):
        return stored(aiodata.read_lines(pattern).map(int)).auto_shard(count, index).prefetch(1)

    for index in filled:
        await worker(2, index).to_list()
    seen, states = [], None
    for count, steps in ((2, 2), (3, 1)):
        taken = []
        for index in range(count):
            async with worker(count, index).open(resume=states) as it:
                seen += [await anext(it) for _ in range(steps)]
                taken.append(await it.checkpoint())
        states = taken
    for index in range(4):
        seen += [x async for x in worker(4, index).open(resume=states)]
    assert sorted(seen) == list(range(10 * files))
    shares = [await worker(4, index).to_list() for index in range(4)]
    assert sorted(x for share in shares for x in share) == list(range(10 * files))
