import asyncio
import gzip
import os
import shutil
import time
from pathlib import Path

import pytest

import aiodata
from aiodata import DataLossError, Dataset
from aiodata.io.reading import following
from support.loops import until

pytestmark = pytest.mark.usefixtures("no_leaks")


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(following, "_LOCAL_POLL_SECONDS", 0.002)
    monkeypatch.setattr(following, "_REMOTE_POLL_SECONDS", 0.002)
    monkeypatch.setattr(following, "_REST_PER_LISTING", 0)


@pytest.fixture
def looks(monkeypatch):
    """Awaiting this waits until the place has been listed a few times more."""
    count, original = [0], following.Places.list

    def listing(places):
        count[0] += 1
        return original(places)

    async def wait(it):
        reading, goal = asyncio.ensure_future(anext(it)), count[0] + 6
        while count[0] < goal and not reading.done():
            await asyncio.sleep(0.002)
        assert reading.cancel(), f"{reading.result()!r} came too early"

    monkeypatch.setattr(following.Places, "list", listing)
    return wait


def append(path, data, *, age=0):
    with open(path, "ab") as file:
        file.write(data if isinstance(data, bytes) else data.encode())
    if age:
        os.utime(path, (time.time() - age,) * 2)


async def take(it, count):
    async with asyncio.timeout(20):
        return [await anext(it) for _ in range(count)]


async def test_it_starts_on_an_empty_folder_and_gives_only_whole_lines(tmp_path, looks):
    async with aiodata.read_lines(tmp_path, follow=True).open() as it:
        await looks(it)
        append(tmp_path / "a.log", "one\ntw")
        append(tmp_path / "b.log.tmp", "unfinished\n")
        append(tmp_path / ".hidden", "hidden\n")
        assert await take(it, 1) == ["one"]
        await looks(it)
        append(tmp_path / "a.log", "o\nthr", age=3600)
        assert await take(it, 1) == ["two"]
        await looks(it)  # a log may rest for long in the middle of a line
        (tmp_path / "b.log.tmp").rename(tmp_path / "b.log")
        assert await take(it, 1) == ["unfinished"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("read", [aiodata.read_csv, aiodata.read_jsonl, aiodata.read_lines])
async def test_a_file_that_grows_by_a_few_bytes_reads_as_the_whole_does(
    tmp_path, looks, read, encoding
):
    text = '{"a": "é"}\r\n\r\n{"a": [1, 2]}\r\n'
    if read is aiodata.read_csv:
        text = 'name,note\r\né,"two\r\nlines"\r\nb,"x,y"\r\n'
    append(whole := tmp_path / "whole.txt", data := text.encode(encoding))
    expected = list(read(whole))
    async with read(tmp_path / "a.txt", follow=True).open() as it:
        reading = asyncio.ensure_future(take(it, len(expected)))
        for at in range(0, len(data), step := 1 + len(data) // 30):
            append(tmp_path / "a.txt", data[at : at + step])
            await asyncio.sleep(0.006)
        assert await reading == expected
        await looks(it)


async def test_a_last_line_without_an_end_comes_once_the_file_is_at_rest(tmp_path):
    append(tmp_path / "a.jsonl", '{"n": 1}\n{"n": 2}', age=2)
    async with aiodata.read_jsonl(tmp_path, follow=True).open() as it:
        assert await take(it, 2) == [{"n": 1}, {"n": 2}]
        append(tmp_path / "a.jsonl", '\n{"n": 3}\n')
        assert await take(it, 1) == [{"n": 3}]
    append(tmp_path / "b.txt", "last", age=60)
    async with aiodata.read_lines(tmp_path / "b.txt", follow=True).open() as it:
        assert await take(it, 1) == ["last"]
        append(tmp_path / "b.txt", "ly\n")
        with pytest.raises(DataLossError, match=r"b\.txt went on with a line"):
            await take(it, 1)


@pytest.mark.parametrize("kind", ["parquet", "tfrecord", "webdataset", "jsonl"])
async def test_a_file_that_is_still_being_copied_is_waited_for(tmp_path, looks, kind):
    rows = [{"__key__": f"k{n}", "txt": f"{n}" * 700} for n in range(9)]
    ds = Dataset.from_sequence([b"x" * 99] * 9 if kind == "tfrecord" else rows)
    settings = {"compression": "gzip"} if kind == "jsonl" else {}
    [path] = await getattr(aiodata, f"write_{kind}")(ds, tmp_path / "whole", **settings)
    read, data = getattr(aiodata, f"read_{kind}"), Path(path).read_bytes()
    (folder := tmp_path / "in").mkdir()
    append(folder / "a", data[: len(data) // 2], age=2)
    async with read(folder, follow=True).open() as it:
        reading = asyncio.ensure_future(take(it, 9))
        await asyncio.wait([reading], timeout=0.1)
        append(folder / "a", data[len(data) // 2 :], age=2)
        assert await reading == await read(path).to_list()
        await looks(it)


def by_renaming(log):
    for number in (3, 2, 1):
        for suffix in ("", ".gz"):
            if os.path.exists(name := f"{log}.{number}{suffix}"):
                os.rename(name, f"{log}.{number + 1}{suffix}")
    os.rename(log, f"{log}.1")


def by_copying(log):
    shutil.copy(log, f"{log}-{time.time_ns()}")
    os.truncate(log, 0)


def by_compressing(log):
    by_renaming(log)
    with open(f"{log}.1", "rb") as file:
        append(f"{log}.1.gz", gzip.compress(file.read()), age=5)
    os.remove(f"{log}.1")


@pytest.mark.parametrize("place", ["app.log", "*.log", ""])
@pytest.mark.parametrize("is_stopped", [False, True])
@pytest.mark.parametrize("rotate", [by_renaming, by_copying, by_compressing])
async def test_each_line_comes_once_across_rotations(tmp_path, looks, rotate, is_stopped, place):
    log, ds = tmp_path / "app.log", aiodata.read_lines(tmp_path / place, follow=True)
    append(log, "starting\n0\n")
    it = ds.open()
    assert await take(it, 2) == ["starting", "0"]
    if is_stopped:
        state = await it.checkpoint()
        await it.aclose()
    for number in (1, 3):
        append(log, f"{number}\n", age=9 - number)
        rotate(log)
        append(log, f"starting\n{number + 1}\n")
        if not is_stopped:
            assert await take(it, 3) == [f"{number}", "starting", f"{number + 1}"]
    async with ds.open(resume=state) if is_stopped else it as it:
        if is_stopped:
            assert await take(it, 6) == ["1", "starting", "2", "3", "starting", "4"]
        await looks(it)


async def test_a_log_is_followed_under_any_new_name_and_older_rotations_are_left(tmp_path, looks):
    append(tmp_path / "app.log.1", "history\n")
    append(log := tmp_path / "app.log", "a\n")
    async with aiodata.read_lines(log, follow=True).open() as it:
        assert await take(it, 1) == ["a"]
        log.rename(tmp_path / "app-2025.log")
        append(tmp_path / "app-2025.log", "b\n")
        assert await take(it, 1) == ["b"]
        await looks(it)


async def test_files_with_the_same_content_are_all_read(tmp_path, looks):
    async with aiodata.read_lines(tmp_path, follow=True).open() as it:
        for number in range(4):
            append(tmp_path / f"part-{number}", "same\n", age=9 - number)
            assert await take(it, 1) == ["same"]
            if number % 2:
                (tmp_path / f"part-{number}").unlink()  # the next may get its inode
        await looks(it)


async def test_a_bad_line_fails_alone_also_after_a_resume(tmp_path):
    append(tmp_path / "a.jsonl", "1\n2\n{oops\n3\n")
    failures = []
    ds = aiodata.read_jsonl(tmp_path, follow=True).ignore_errors(on_error=failures.append)
    async with ds.prefetch(0).open() as it:
        assert await take(it, 1) == [1]
        state = await it.checkpoint()
    async with ds.open(resume=state) as it:
        assert await take(it, 2) == [2, 3]
    assert "a.jsonl, line 3" in str(failures[-1].error)


async def test_a_file_that_is_deleted_half_read_is_an_error(tmp_path):
    append(tmp_path / "a", "a line of some length\n" * 100_000)
    ds = aiodata.read_lines(tmp_path, follow=True)
    async with ds.prefetch(0).open() as it:
        await take(it, 1)
        state = await it.checkpoint()
    (tmp_path / "a").unlink()
    with pytest.raises(DataLossError, match="deleted or replaced before"):
        async with ds.open(resume=state) as it:
            await take(it, 100_000)


async def test_the_state_is_flat_over_ten_times_as_many_files_that_have_gone(tmp_path, looks):
    sizes = []
    async with aiodata.read_lines(tmp_path, follow=True).open() as it:
        for turn in range(10):
            for number in range(50):
                append(tmp_path / f"{turn}-{number}.txt", f"{turn} {number}\n")
            assert len(set(await take(it, 50))) == 50
            for path in tmp_path.iterdir():
                path.unlink()
            await looks(it)
            sizes.append(len(await it.checkpoint()))
    assert sizes[-1] < 1.1 * sizes[0]


async def test_workers_share_the_records_and_partitions_are_columns(tmp_path):
    (tmp_path / "day=7").mkdir()
    append(tmp_path / "day=7/a.jsonl", "".join(f'{{"n": {n}}}\n' for n in range(40)))
    ds = aiodata.read_jsonl(tmp_path, follow=True, partitioning={"day": int})
    found = []

    async def work(index):
        async for row in ds.auto_shard(2, index):
            found.append((row["n"], row["day"], index))

    async with asyncio.timeout(20), asyncio.TaskGroup() as tasks:
        workers = [tasks.create_task(work(index)) for index in range(2)]
        while len(found) < 40:
            await asyncio.sleep(0.002)
        for worker in workers:
            worker.cancel()
    assert sorted(row[:2] for row in found) == [(n, 7) for n in range(40)]
    assert {row[2] for row in found} == {0, 1}


async def test_objects_of_a_store_are_followed_and_resumed(tmp_path, looks):
    import fsspec

    store, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    ds = aiodata.read_lines(url, follow=True)
    async with ds.open() as it:
        await looks(it)
        store.pipe(f"{url}/b.txt", b"one\ntwo")
        assert await take(it, 2) == ["one", "two"]
        state = await it.checkpoint()
    store.pipe(f"{url}/a.txt", b"three\n")
    async with ds.open(resume=state) as it:
        assert await take(it, 1) == ["three"]
        await looks(it)


@pytest.mark.parametrize("place", ["missing", "missing/a.log", "missing/*.log"])
def test_a_missing_folder_is_refused(tmp_path, place):
    with pytest.raises(FileNotFoundError, match="missing"):
        aiodata.read_lines(tmp_path / place, follow=True)


async def test_a_drain_that_comes_before_the_writer_has_begun_flushes_no_window(tmp_path):
    append(tmp_path / "a.log", "1\n2\n")
    times = aiodata.read_lines(tmp_path / "a.log", follow=True)
    counts = times.reduce_by_time(0, lambda n, _: n + 1, time=int, size=10).map(lambda w: w.value)

    async def serve(lines):
        async with counts.open() as it:
            roll = aiodata.Roll(rows=1)
            writing = asyncio.ensure_future(aiodata.write_jsonl(it, tmp_path / "out", roll=roll))
            await until(lambda: it.stats().stages[0].elements >= lines)
            it.drain()
            return await writing

    assert [await serve(lines) for lines in (0, 2, 0)] == [[], [], []]
    append(tmp_path / "a.log", "3\n11\n")
    assert await aiodata.read_jsonl(await serve(2)).to_list() == [3]
