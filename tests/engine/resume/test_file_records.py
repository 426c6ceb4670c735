"""A checkpoint's record of its files, for lists too long to name each."""

import os

import pytest

import aiodata
from aiodata import CheckpointError, Dataset
from aiodata.engine.checkpoint import file_records


def corpus(folder, count):
    folder.mkdir()
    for number in range(count):
        (folder / f"part-{number:05}.txt").write_text(f"{number}a\n{number}b\n")
    return str(folder / "*.txt")


async def after(ds, count):
    async with ds.open() as it:
        return [await anext(it) for _ in range(count)], await it.checkpoint()


async def rest(ds, state):
    return [x async for x in ds.open(resume=state)]


@pytest.mark.parametrize("shuffled", [False, True])
async def test_the_state_does_not_grow_with_the_list(tmp_path, shuffled):
    sizes = []
    for count in (128, 1280):
        names = Dataset.list_files(corpus(tmp_path / f"{count:04}", count), shuffled, seed=0)
        sizes.append(len((await after(aiodata.read_lines(names).auto_shard(1, 0), 3))[1]))
    assert sizes[1] < 1.2 * sizes[0] < 6000


@pytest.mark.parametrize("seed", [None, 0])
async def test_a_long_shuffled_list_resumes_in_another_folder_and_on_other_workers(tmp_path, seed):
    def share(folder, workers, index):
        names = Dataset.list_files(tmp_path / folder / "*.txt", shuffle=True, seed=seed)
        return aiodata.read_lines(names).auto_shard(workers, index)

    corpus(tmp_path / "old", 200)
    whole = await share("old", 1, 0).to_list()
    cuts = [await after(share("old", 2, index), 5 + 20 * index) for index in range(2)]
    os.rename(tmp_path / "old", tmp_path / "new")
    for workers in (2, 3):
        found = [x for given, _ in cuts for x in given]
        for index in range(workers):
            found += await rest(share("new", workers, index), [state for _, state in cuts])
        assert sorted(found) == sorted(whole)


async def test_a_worker_looks_only_at_its_own_files(tmp_path, monkeypatch):
    pattern, looked_at = corpus(tmp_path / "a", 100), set()
    monkeypatch.setattr(file_records, "stamp_of", looked_at.add)
    cuts = [await after(aiodata.read_lines(pattern).auto_shard(4, n), 1) for n in (0, 2, 3)]
    looked_at.clear()
    cuts.append(await after(aiodata.read_lines(pattern).auto_shard(4, 1), 1))
    assert {int(path[-9:-4]) for path in looked_at} == set(range(1, 100, 4))
    looked_at.clear()
    await rest(aiodata.read_lines(pattern).auto_shard(5, 2), [state for _, state in cuts])
    assert {int(path[-9:-4]) for path in looked_at} == set(range(2, 100, 5))


async def test_a_change_in_a_long_list_is_refused(tmp_path):
    pattern = corpus(tmp_path / "a", 300)
    _, state = await after(aiodata.read_lines(pattern), 1)
    (tmp_path / "a/part-00200.txt").write_text("other")
    with pytest.raises(CheckpointError, match="one of 3 files from .*00198.txt to .*00200.txt has"):
        await rest(aiodata.read_lines(pattern), state)
    (tmp_path / "a/part-00200.txt").rename(tmp_path / "a/renamed.txt")
    with pytest.raises(CheckpointError, match="have other names"):
        await rest(aiodata.read_lines(pattern), state)
    (tmp_path / "a/renamed.txt").unlink()
    with pytest.raises(CheckpointError, match="on 300 files, and there are 299 now"):
        await rest(aiodata.read_lines(pattern), state)
