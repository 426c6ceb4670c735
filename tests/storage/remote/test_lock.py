"""Two writers of one remote set. tests/storage/remote/test_clouds.py has the real servers."""

import asyncio
import itertools
import subprocess
import sys
import threading

import fsspec
import pytest

import aiodata
from aiodata import Dataset
from aiodata.storage.files import folder_of
from aiodata.storage.remote import folder as lock
from support.loops import until

memory = fsspec.filesystem("memory")


@pytest.fixture
def folder(tmp_path):
    return f"memory://{tmp_path.name}"


@pytest.fixture
def strangers(monkeypatch):
    """As on two machines: no writer can tell whether the other's process is alive."""
    monkeypatch.setattr(lock, "_is_alive", lambda claim: None)
    monkeypatch.setattr(lock, "CHECK_SECONDS", 0.01)


async def paused_writer(basename, numbers):
    """A writer that has begun, and the event that lets it end."""
    has_begun, may_end = asyncio.Event(), asyncio.Event()

    async def source():
        has_begun.set()
        await may_end.wait()
        for number in numbers:
            yield number

    ds = Dataset.from_generator(source)
    task = asyncio.create_task(aiodata.write_jsonl(ds, basename, 2, overwrite=True))
    await has_begun.wait()
    return task, may_end


@pytest.mark.parametrize("apart", [False, True])
async def test_the_second_writer_is_refused_before_it_reads(folder, apart, request):
    if apart:
        request.getfixturevalue("strangers")
    first, may_end = await paused_writer(f"{folder}/t", range(4))
    with pytest.raises(FileExistsError, match="Another writer"):
        await aiodata.write_jsonl(Dataset.range(1).map(pytest.fail), f"{folder}/t", overwrite=True)
    await aiodata.write_jsonl(Dataset.range(0), f"{folder}/other")
    may_end.set()
    assert await aiodata.read_jsonl(await first).to_list() == [0, 2, 1, 3]
    assert len(memory.ls(folder)) == 3


async def test_of_writers_that_start_together_one_succeeds(folder):
    may_end = asyncio.Event()

    async def rows(rank):
        await may_end.wait()
        yield rank

    shares = [Dataset.from_generator(rows, (rank,)) for rank in range(4)]
    tasks = [asyncio.create_task(aiodata.write_jsonl(ds, f"{folder}/t")) for ds in shares]
    await until(lambda: sum(task.done() for task in tasks) == 3)
    may_end.set()
    results = await asyncio.gather(*tasks, return_exceptions=True)
    (winner,) = [rank for rank, result in enumerate(results) if type(result) is not FileExistsError]
    assert await aiodata.read_jsonl(f"{folder}/").to_list() == [winner]


async def test_a_writer_that_does_not_answer_is_replaced_and_publishes_nothing(
    folder, strangers, monkeypatch
):
    monkeypatch.setattr(lock, "CHECK_SECONDS", 3600)
    monkeypatch.setattr(lock, "ANSWER_SECONDS", 0.02)
    stalled, may_end = await paused_writer(f"{folder}/t", range(4))
    paths = await aiodata.write_jsonl(Dataset.range(7, 9), f"{folder}/t", 2)
    may_end.set()
    with pytest.raises(FileExistsError, match="Another writer"):
        await stalled
    assert await aiodata.read_jsonl(paths).to_list() == [7, 8]
    assert len(memory.ls(folder)) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
async def test_a_writer_that_died_on_this_machine_is_not_waited_for(folder, monkeypatch):
    monkeypatch.setattr(lock, "ANSWER_SECONDS", 3600)
    with subprocess.Popen([sys.executable, "-c", ""]) as dead:
        memory.pipe_file(f"{folder}/.t@.aiodata-lock", f"{lock._machine()} {dead.pid} 0".encode())
    await aiodata.write_jsonl(Dataset.range(1), f"{folder}/t")
    assert len(memory.ls(folder)) == 1


async def test_a_pass_reads_on_while_another_fills_its_remote_cache(folder):
    ds = Dataset.range(5000).cache(f"{folder}/cache")
    async with ds.open() as first:
        await anext(first)
        assert await ds.to_list() == list(range(5000))
        assert [number async for number in first] == list(range(1, 5000))


@pytest.mark.parametrize("remote", [False, True])
async def test_a_file_is_swapped_only_while_it_holds_what_was_seen(folder, tmp_path, remote):
    files, name = folder_of(f"{folder if remote else tmp_path}/state", None)
    steps = [(b"a", b"x"), (None, b"a"), (None, b"x"), (b"a", b"b"), (b"a", b"x")]
    try:
        assert [await files.swap(name, *step) for step in steps] == [0, 1, 0, 1, 0]
        assert await files.get(name) == b"b"
    finally:
        await files.close()


@pytest.mark.parametrize("step", range(4))
async def test_a_writer_that_is_cancelled_as_it_opens_leaves_nothing(folder, monkeypatch, step):
    steps, has_come, may_go = itertools.count(), threading.Event(), threading.Event()

    def held_up(method):
        def call(*args, **options):
            if next(steps) == step:
                has_come.set()
                may_go.wait()
            return method(*args, **options)

        return call

    for name in ("pipe_file", "cp_file"):
        monkeypatch.setattr(type(memory), name, held_up(getattr(type(memory), name)))
    writer = asyncio.create_task(aiodata.write_jsonl(Dataset.counter(), f"{folder}/t"))
    await until(has_come.is_set)
    writer.cancel()
    asyncio.get_running_loop().call_soon(may_go.set)
    await asyncio.wait([writer])
    assert memory.find(folder) == []
