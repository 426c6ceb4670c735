"""Every CheckpointError comes before any element, and says why."""

import os
import threading

import pytest

import aiodata
from aiodata import CheckpointError, Dataset
from aiodata.codec.envelope import seal, unseal
from aiodata.engine.checkpoint import file_records
from support.random_pipelines import write_files
from support.streams import rest, saved_after


def shuffled(size=20, seed=1):
    return Dataset.range(size).shuffle(5, seed).prefetch(1)


async def refused(ds, state, message, **settings):
    with pytest.raises(CheckpointError, match=message):
        async with ds.open(resume=state, **settings) as it:
            await anext(it)


async def test_a_state_cut_or_damaged_at_any_byte_is_refused():
    _, state = await saved_after(shuffled(), 3)
    for at in range(len(state)):
        await refused(shuffled(), state[:at], "cut short")
        damaged = state[:at] + bytes([state[at] ^ 4]) + state[at + 1 :]
        await refused(shuffled(), damaged, "damaged|not this kind of data")


async def test_a_newer_version_or_something_else_is_refused():
    _, state = await saved_after(shuffled(), 3)
    _, payload = unseal(b"checkpoint", 3, state)
    await refused(shuffled(), seal(b"checkpoint", 4, payload), "newer version.*upgrade aiodata")
    await refused(shuffled(), b"PK\x03\x04", "not this kind of data")
    with pytest.raises(TypeError, match="bytes of a checkpoint"):
        shuffled().open(resume="state.bin")


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: shuffled(size=21), r"had range\(start=0, stop=20\), this one has .*stop=21"),
        (lambda: shuffled(seed=2), r"had shuffle\(seed=1\), this one has shuffle\(seed=2\) at "),
        (lambda: shuffled().batch(2), "had no more stages, this one has batch"),
        (lambda: Dataset.range(20), "this one has no more stages"),
        (lambda: shuffled().shard(2, 1), "this one has shard"),
    ],
)
async def test_another_pipeline_is_refused(other, message):
    await refused(other(), (await saved_after(shuffled(), 3))[1], "another pipeline.*" + message)


async def test_another_epoch_is_refused():
    _, state = await saved_after(shuffled(), 3, epoch=4)
    await refused(shuffled(), state, "of epoch 4, but epoch=5", epoch=5)
    assert len(await rest(shuffled(), state, epoch=4)) == 17


@pytest.mark.parametrize("number", range(4))
@pytest.mark.parametrize("trusts_stamps", [False, True])
async def test_a_replaced_file_is_named(tmp_path, monkeypatch, number, trusts_stamps):
    monkeypatch.setattr(file_records, "_CLOCK_TICK_NS", 0 if trusts_stamps else 10**12)
    files = write_files(tmp_path / "data", [5] * 4)
    _, state = await saved_after(aiodata.read_jsonl(files).prefetch(1), 7)
    path = tmp_path / "data" / f"part-0{number}.jsonl"
    (other := tmp_path / "other").write_text(path.read_text().replace("4", "7"))
    os.utime(other, ns=(path.stat().st_atime_ns, path.stat().st_mtime_ns))
    other.replace(path)
    await refused(aiodata.read_jsonl(files), state, f"part-0{number}.jsonl has changed")


async def test_a_file_more_or_less_is_named(tmp_path):
    files = write_files(tmp_path / "data", [5] * 4)
    _, state = await saved_after(aiodata.read_jsonl(files), 7)
    (tmp_path / "data" / "part-09.jsonl").touch()
    await refused(aiodata.read_jsonl(files), state, "4 files, and there are 5 now.*09.jsonl is new")
    (tmp_path / "data" / "part-02.jsonl").unlink()
    await refused(aiodata.read_jsonl(files), state, "part-03.jsonl differs from .*part-02.jsonl")
    (tmp_path / "data" / "part-09.jsonl").unlink()
    await refused(aiodata.read_jsonl(files), state, "part-02.jsonl is gone")


async def test_the_open_file_of_computed_names_is_checked_when_it_is_opened(tmp_path):
    (path := tmp_path / "a.txt").write_text("a\n" * 50)
    ds = aiodata.read_lines(Dataset.from_tensors(str(path))).prefetch(1)
    _, state = await saved_after(ds, 2)
    path.write_text("b\n" * 50)
    with pytest.raises(CheckpointError, match=r"a\.txt has changed"):
        await rest(ds, state)


async def test_after_a_refused_state_a_fresh_start_is_a_whole_first_epoch(tmp_path):
    files = write_files(tmp_path / "data", [5] * 4)
    old = aiodata.read_jsonl(files)
    states = [(await saved_after(old.auto_shard(2, i), 3, epoch=i))[1] for i in range(2)]
    (tmp_path / "data" / "part-00.jsonl").write_text("1\n" * 5)
    ds = aiodata.read_jsonl(files).auto_shard(1, 0)
    await refused(ds, states, "has changed")
    async with ds.open() as it:
        assert it.epoch == 0
    assert len(await ds.to_list()) == 20


async def numbers():
    for number in range(5):
        yield number


UNRESUMABLE = {
    "from_generator.*replayable=True": lambda: Dataset.from_generator(numbers),
    "from_iterable": lambda: Dataset.from_iterable(iter(range(5))),
    "transform.*scan or flat_map": lambda: Dataset.range(5).transform(lambda _: numbers()),
    "sends again": lambda: Dataset.from_generator(numbers, ack=len),
    "'inside'": lambda: (
        Dataset.range(5)
        .flat_map(lambda _: Dataset.from_generator(numbers, name="inside"))
        .prefetch(1)
    ),
}


@pytest.mark.parametrize("message", UNRESUMABLE)
async def test_a_stage_that_cannot_resume_is_named_and_the_stream_goes_on(message):
    async with UNRESUMABLE[message]().open() as it:
        assert await anext(it) == 0
        with pytest.raises(CheckpointError, match=message):
            await it.checkpoint()
        assert await anext(it) == 1


async def test_a_generator_resumes_only_if_it_is_replayable_and_gives_as_much_again():
    def make(count, replayable=True):
        return Dataset.from_generator(range, (count,), replayable=replayable).prefetch(0)

    _, state = await saved_after(make(9).map(abs, 1, window=1), 4)
    assert await rest(make(9).map(abs), state) == [4, 5, 6, 7, 8]
    await refused(make(9, replayable=False).map(abs), state, "cannot be resumed")
    with pytest.raises(CheckpointError, match="only 2 this time"):
        await rest(make(2).map(abs), state)


class Opaque:
    def __init__(self, number):
        self.number = number


@pytest.mark.parametrize("count", [1, 4, 9])
async def test_an_object_that_needs_pickle_is_named_whatever_the_buffers_hold(count):
    ds = Dataset.range(10).map(Opaque, name="wrap").batch(1, collate=list).map(len)
    with pytest.raises(CheckpointError, match=r"'wrap'.*Opaque.*allow_pickle=True"):
        await saved_after(ds, count)


async def test_an_object_that_only_passes_between_two_maps_needs_no_pickle():
    ds = Dataset.range(10).map(Opaque).map(lambda each: each.number)
    found, state = await saved_after(ds, 3)
    assert found + await rest(ds, state) == list(range(10))


async def test_pickle_must_be_allowed_on_both_sides():
    ds = Dataset.range(6).map(Opaque).shuffle(4, 1)
    found, state = await saved_after(ds, 2, allow_pickle=True)
    await refused(ds, state, "allow_pickle")
    found += await rest(ds, state, allow_pickle=True)
    assert sorted(each.number for each in found) == list(range(6))


async def test_a_state_of_a_stage_that_cannot_be_stored_names_the_stage():
    ds = Dataset.counter().scan(None, lambda _, x: (threading.Lock(), x), name="locks")
    with pytest.raises(CheckpointError, match=r"'locks'.*lock.*allow_pickle=True"):
        await saved_after(ds, 2)
    with pytest.raises(CheckpointError, match="cannot store what stage 'locks'"):
        await saved_after(ds, 2, allow_pickle=True)


async def test_a_closed_or_drained_iterator_has_no_state():
    async with shuffled().open() as it:
        await anext(it)
    with pytest.raises(CheckpointError, match="closed or has failed"):
        await it.checkpoint()
    async with shuffled().open() as it:
        it.drain()
        with pytest.raises(CheckpointError, match="before drain"):
            await it.checkpoint()
