"""Resuming a pipeline where it was."""

import asyncio
import dataclasses
import json
import os
import shutil
import subprocess
import sys
import threading
from typing import NamedTuple

import numpy as np
import pytest

import aiodata
from aiodata import Dataset, OptimizationOptions, Options
from aiodata.codec import values
from aiodata.engine.checkpoint import file_records
from aiodata.io.reading import open_file as reading
from aiodata.storage import files as storage
from aiodata.testing import assert_resumable
from support.random_pipelines import RULES, late, write_files
from support.streams import head, rest, saved_after

NEW_PROCESS = """
import json, sys
from aiodata import Dataset
states = map(bytes.fromhex, sys.argv[1:])
print([list(Dataset.range(12).shuffle(8, seed=1).open_sync(resume=state)) for state in states])
"""


async def test_a_new_process_gives_the_rest_of_a_shuffle_from_every_position():
    whole = await Dataset.range(12).shuffle(8, seed=1).to_list()
    states = [(await saved_after(Dataset.range(12).shuffle(8, seed=1), n))[1] for n in range(13)]
    output = subprocess.check_output([sys.executable, "-c", NEW_PROCESS, *map(bytes.hex, states)])
    assert json.loads(output) == [whole[n:] for n in range(13)]


async def test_a_resumed_pipeline_is_saved_again():
    ds = Dataset.range(-1, 99).map(late, 8).prefetch(16)
    _, first = await saved_after(ds, 10)
    found, second = await saved_after(ds, 30, resume=first)
    assert found == list(range(10, 40))
    assert await rest(ds, second) == list(range(40, 100))


async def test_a_row_that_is_being_changed_in_place_is_changed_once():
    changing, go_on = asyncio.Event(), asyncio.Event()

    async def halve(row):
        row /= 2
        changing.set()
        await go_on.wait()
        return row

    ds = Dataset.range(20).map(lambda x: np.full(2, 8.0 * x)).map(halve, 4)
    async with ds.open() as it:
        await changing.wait()
        saving = asyncio.create_task(it.checkpoint())
        for _ in range(20):
            await asyncio.sleep(0)
        assert not saving.done()
        go_on.set()
        state = await saving
    assert [row[0] for row in await rest(ds, state)] == [4.0 * x for x in range(20)]


@pytest.mark.parametrize("seed", [1, None])
async def test_later_epochs_go_on_as_they_would_have(seed):
    old, new = (Dataset.range(128).shuffle(50, seed).batch(2, collate=list) for _ in range(2))
    await old.to_list()
    async with old.open() as it:
        await head(it, 61)
        state = await it.checkpoint()
        expected = [await head(it, 99), await old.to_list(), await old.to_list()]
    async with new.open(resume=state) as it:
        assert it.epoch == 1
        found = [await head(it, 99), await new.to_list(), await new.to_list()]
    assert found == expected and [len(batches) for batches in found] == [3, 64, 64]


async def test_a_state_taken_after_the_end_resumes_as_an_empty_pass():
    ds = Dataset.range(3)
    _, state = await saved_after(ds, 9)
    assert (await rest(ds, state), await ds.to_list()) == ([], [0, 1, 2])


async def test_an_endless_repeat_of_nothing_ends_also_after_a_resume():
    ds = Dataset.range(3).filter(lambda _: False).repeat()
    assert await rest(ds, (await saved_after(ds, 0))[1]) == []


def record_calls(monkeypatch, module, name):
    calls, function = [], getattr(module, name)

    def recording(path, *args, **settings):
        calls.append((os.path.basename(path), settings.get("start")))
        return function(path, *args, **settings)

    monkeypatch.setattr(module, name, recording)
    return calls


async def test_finished_files_are_not_read_and_finished_calls_not_made_again(tmp_path, monkeypatch):
    monkeypatch.setattr(file_records, "_CLOCK_TICK_NS", 0)
    monkeypatch.setattr(file_records, "_COARSE_CLOCK_TICK_NS", 0)
    calls = []
    files = write_files(tmp_path / "data", [1000] * 10)
    ds = aiodata.read_jsonl(files).map(lambda x: calls.append(x) or x).prefetch(4)
    _, state = await saved_after(ds, 9500)
    calls.clear()
    read = record_calls(monkeypatch, reading, "read_steps")
    identified = record_calls(monkeypatch, storage, "identity")
    assert await rest(ds, state) == list(range(1400, 1900))
    assert [name for name, _ in read] == ["part-09.jsonl"] and not identified
    assert len(calls) <= 500


async def test_a_reader_seeks_within_a_large_file(tmp_path, monkeypatch):
    (path := tmp_path / "large.txt").write_text("".join(f"{n:999}\n" for n in range(5000)))
    _, state = await saved_after(aiodata.read_lines(path).prefetch(2), 4900)
    read = record_calls(monkeypatch, reading, "read_steps")
    assert list(map(int, await rest(aiodata.read_lines(path), state))) == list(range(4900, 5000))
    assert read[0][1] is not None and len(state) < 5000


@pytest.mark.parametrize(
    ("kind", "row"),
    [
        ("lines", str),
        ("jsonl", lambda n: {"n": n}),
        ("csv", lambda n: {"n": n}),
        ("tfrecord", lambda n: b"%d" % n),
        ("webdataset", lambda n: {"__key__": str(n), "txt": b"x"}),
        pytest.param("parquet", lambda n: {"n": n}, marks=pytest.mark.heavy),
    ],
)
async def test_every_reader_resumes_at_every_position(tmp_path, kind, row):
    for compression in [None] if kind == "parquet" else [None, "gzip"]:
        write, read = getattr(aiodata, f"write_{kind}"), getattr(aiodata, f"read_{kind}")
        rows = Dataset.range(5).map(row)
        paths = await write(rows, tmp_path / str(compression), 2, compression=compression)
        await assert_resumable(lambda: read(paths).map(lambda x: [x], 1, window=1))


async def test_a_damaged_record_is_ignored_once_whatever_the_position(tmp_path):
    (path := tmp_path / "rows.jsonl").write_text("0\n1\n{\n2\n{\n3\n")
    await assert_resumable(lambda: aiodata.read_jsonl(path).ignore_errors(limit=2))


async def test_a_call_that_had_failed_is_made_again_and_the_finished_ones_are_not():
    calls, broken = [], {2, 3, 5}

    async def fetch(x):
        calls.append(x)
        if x in broken:
            raise ConnectionError
        return x

    ds = Dataset.range(8).map(fetch, 8)
    _, state = await saved_after(ds, 1)
    done = set(calls) - broken
    calls.clear()
    broken.clear()
    found, state = await saved_after(ds, 2, resume=state)
    assert found + await rest(ds, state) == list(range(1, 8))
    assert sorted(calls) == sorted(set(range(8)) - done)


def add_one(x):
    return x + 1


def everything(on):
    return Options(optimization=OptimizationOptions(**dict.fromkeys(RULES, on)))


async def test_a_state_resumes_under_other_executors_buffers_and_options():
    def make(calls, executor, buffer, optimized):
        ds = Dataset.range(40).map(add_one, calls, executor=executor).map(add_one).filter(bool)
        ds = ds.shuffle(6, 1).repeat(2).map(add_one).batch(3, collate=list).prefetch(buffer)
        return ds.with_options(everything(optimized))

    whole, found, state = await make(None, None, 0, False).to_list(), [], None
    for settings in [(4, "thread", 2, True), (None, None, 0, True), (2, "process", 1, False)]:
        part, state = await saved_after(make(*settings), 5, resume=state)
        found += part
    assert found + await rest(make(None, None, 9, True), state) == whole


@pytest.mark.parametrize("size", [1, 3, 50])
async def test_another_shuffle_buffer_gives_the_same_elements(size):
    found, state = await saved_after(Dataset.range(40).shuffle(10, 1).prefetch(1), 7)
    assert sorted(found + await rest(Dataset.range(40).shuffle(size, 1), state)) == list(range(40))


SOURCES = {
    "reader": aiodata.read_jsonl,
    "shuffled": lambda files: aiodata.read_jsonl(Dataset.list_files(files, True, 1)),
    "inner": lambda files: Dataset.list_files(files).interleave(aiodata.read_jsonl, 2),
    "derived_names": lambda files: Dataset.range(4).flat_map(
        lambda n: aiodata.read_jsonl(files.replace("*", f"{n:02}"))
    ),
}


@pytest.mark.parametrize("name", SOURCES)
async def test_data_that_has_moved_to_another_folder_resumes(tmp_path, name):
    files = write_files(tmp_path / "old", [400] * 4)
    whole = await SOURCES[name](files).to_list()
    found, state = await saved_after(SOURCES[name](files).prefetch(1), 7)
    shutil.copytree(tmp_path / "old", tmp_path / "new")
    shutil.rmtree(tmp_path / "old")
    assert found + await rest(SOURCES[name](str(tmp_path / "new" / "part-*.jsonl")), state) == whole


class Pair(NamedTuple):
    number: np.int16
    text: str


@dataclasses.dataclass
class Row:
    pair: Pair
    pixels: np.ndarray


async def test_buffers_keep_the_types_of_their_elements():
    ds = Dataset.range(4).map(lambda n: Row(Pair(np.int16(n), "é"), np.ones(2, "f2"))).shuffle(4, 1)
    _, state = await saved_after(ds, 1)
    for row in await rest(ds, state):
        assert (type(row), type(row.pair), type(row.pair.number)) == (Row, Pair, np.int16)
        assert row.pixels.dtype == "f2"


@pytest.mark.heavy
async def test_buffers_hold_tensors():
    import torch

    await assert_resumable(lambda: Dataset.range(5).map(torch.tensor).shuffle(3, 1).batch(2))


async def test_a_billion_shuffled_positions_have_a_state_under_a_kilobyte():
    ds = Dataset.range(10**9).global_shuffle(0).auto_shard(8, 3).prefetch(2)
    async with ds.open() as it:
        await head(it, 1000)
        state, following = await it.checkpoint(), await head(it, 5)
    assert len(state) < 1000
    assert await head(ds.open(resume=state), 5) == following


async def test_a_state_is_encoded_off_the_loop(monkeypatch):
    loop, encode, loop_has_run = asyncio.get_running_loop(), values.encode, threading.Event()

    def waiting(*args, **settings):
        loop.call_soon_threadsafe(loop_has_run.set)
        assert loop_has_run.wait(10)
        return encode(*args, **settings)

    monkeypatch.setattr(values, "encode", waiting)
    await saved_after(Dataset.range(9).shuffle(5), 1)
    assert loop_has_run.is_set()


def test_a_state_file_is_replaced_whole_or_not_at_all(tmp_path, monkeypatch):
    path = tmp_path / "run" / "state"
    assert aiodata.load_checkpoint(path) is None
    aiodata.save_checkpoint(path, b"old")

    def full_disk(_):
        raise OSError("no space")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        aiodata.save_checkpoint(path, b"new")
    assert aiodata.load_checkpoint(path) == b"old" and os.listdir(path.parent) == ["state"]
    with pytest.raises(TypeError, match="bytes that checkpoint"):
        aiodata.save_checkpoint(path, None)


def test_saving_removes_what_a_killed_save_left_long_ago(tmp_path):
    old, recent, foreign = ".state.0123456789ab.tmp", ".state.ba9876543210.tmp", ".state.tmp"
    for name in (old, recent, foreign):
        (tmp_path / name).touch()
    for name in (old, foreign):
        os.utime(tmp_path / name, (0, 0))
    aiodata.save_checkpoint(tmp_path / "state", b"new")
    assert set(os.listdir(tmp_path)) == {"state", recent, foreign}
