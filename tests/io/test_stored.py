import asyncio
import errno
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from aiodata import AiodataError, CheckpointError, DataLossError, Dataset
from aiodata.codec.envelope import seal
from aiodata.io.stored import file as stored_file
from aiodata.storage.files import LocalFolder


@dataclass(frozen=True)
class Row:
    number: int


class Opaque:
    def __init__(self, number):
        self.number = number


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(stored_file, "BLOCK_BYTES", 200)


@pytest.mark.parametrize("compression", [None, "gzip", "zlib", "bz2", "xz", "zstd"])
@pytest.mark.parametrize(("count", "shards"), [(0, 2), (25, 1), (25, 4)])
async def test_elements_load_in_their_order(tmp_path, compression, count, shards):
    folder = tmp_path / "my data [1]"
    elements = [{"x": np.full(2, i, "f2"), "pair": (Row(i), None)} for i in range(count)]
    await Dataset.from_sequence(elements).save(folder, num_shards=shards, compression=compression)
    loaded = Dataset.load(folder)
    assert loaded.cardinality() == count
    assert repr(await loaded.to_list()) == repr(elements)
    assert len(os.listdir(folder)) == shards


@pytest.mark.parametrize("sample", ["saved_v1", "saved_v2", "saved_v2_gzip"])
async def test_the_stored_sample_still_loads(sample):
    loaded = await Dataset.load(Path(__file__).parents[1] / "data" / sample).to_list()
    assert repr(loaded) == repr([(i, "x" * i, np.arange(i, dtype="<i2")) for i in range(5)])


async def test_more_shards_than_are_kept_open(tmp_path):
    await Dataset.range(600).save(tmp_path, num_shards=40)
    assert await Dataset.load(tmp_path).to_list() == list(range(600))


async def test_a_url_works_like_a_folder(tmp_path):
    url = f"memory://{tmp_path.name}"
    await Dataset.range(30).save(f"{url}/saved", num_shards=2)
    cached = Dataset.load(f"{url}/saved").snapshot(f"{url}/snapshots")
    assert await cached.to_list() == await cached.to_list() == list(range(30))


async def test_a_loaded_dataset_shuffles_globally_and_reshards(tmp_path):
    await Dataset.range(60).save(tmp_path, num_shards=3)

    def worker(count, index):
        return Dataset.load(tmp_path).global_shuffle(seed=1).auto_shard(count, index).prefetch(4)

    seen, states = [], []
    for index in range(2):
        async with worker(2, index).open() as it:
            seen += [await anext(it) for _ in range(7)]
            states.append(await it.checkpoint())
    for index in range(3):
        seen += [x async for x in worker(3, index).open(resume=states)]
    assert seen != sorted(seen) == list(range(60))


async def test_a_load_resumes_at_every_position_but_not_on_other_data(tmp_path):
    await Dataset.range(16).save(tmp_path, num_shards=2)
    async with Dataset.load(tmp_path).open() as it:
        for position in range(16):
            state = await it.checkpoint()
            rest = [x async for x in Dataset.load(tmp_path).open(resume=state)]
            assert rest == list(range(position, 16))
            await anext(it)
    await Dataset.from_sequence([*range(8), 0, *range(9, 16)]).save(
        tmp_path, num_shards=2, overwrite=True
    )
    with pytest.raises(CheckpointError, match="has changed"):
        await anext(Dataset.load(tmp_path).open(resume=state))


async def test_a_saved_dataset_is_replaced_only_on_request_and_never_unnoticed(tmp_path):
    await Dataset.range(3).save(tmp_path, num_shards=2)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        await Dataset.range(4).save(tmp_path)
    await Dataset.range(4).save(tmp_path, overwrite=True)
    earlier = Dataset.load(tmp_path)
    assert await earlier.to_list() == [0, 1, 2, 3]
    await Dataset.range(1, 5).save(tmp_path, overwrite=True)
    with pytest.raises(AiodataError, match="was replaced"):
        await earlier.to_list()


async def test_a_full_disk_leaves_the_earlier_data(tmp_path, monkeypatch):
    await Dataset.range(3).save(tmp_path)

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(LocalFolder, "store", full)
    with pytest.raises(OSError, match="No space"):
        await Dataset.range(50).save(tmp_path, overwrite=True)
    assert await Dataset.load(tmp_path).to_list() == [0, 1, 2]
    assert len(os.listdir(tmp_path)) == 1


async def test_a_second_writer_is_refused(tmp_path):
    started, go_on = asyncio.Event(), asyncio.Event()

    async def wait(x):
        started.set()
        await go_on.wait()
        return x

    first = asyncio.create_task(Dataset.range(3).map(wait).save(tmp_path))
    await started.wait()
    with pytest.raises(FileExistsError, match="Another writer"):
        await Dataset.range(9).save(tmp_path)
    with pytest.raises(FileNotFoundError, match="No finished dataset"):
        Dataset.load(tmp_path)
    go_on.set()
    await first
    assert await Dataset.load(tmp_path).to_list() == [0, 1, 2]


async def test_a_missing_shard_is_named(tmp_path):
    await Dataset.range(30).save(tmp_path, num_shards=3)
    (tmp_path / "data-00001-of-00003.aiodata").unlink()
    with pytest.raises(FileNotFoundError, match="data-00001-of-00003"):
        Dataset.load(tmp_path)


async def test_damage_costs_only_its_elements(tmp_path):
    await Dataset.range(21).save(tmp_path)
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes().replace(bytes([7, 8, 9]), bytes(3)))
    seen = []
    with pytest.raises(DataLossError) as caught:
        async for x in Dataset.load(tmp_path):
            seen.append(x)
    assert (seen, caught.value.path) == (list(range(7)), str(path))
    kept = await Dataset.load(tmp_path).enumerate().ignore_errors().to_list()
    assert kept == [(i, i) for i in [*range(7), *range(10, 21)]]


@pytest.mark.parametrize("shards", [1, 3])
async def test_a_full_shuffle_gives_the_same_elements_and_meets_the_same_damage(
    tmp_path, monkeypatch, shards
):
    monkeypatch.setattr(stored_file, "BLOCK_BYTES", 1 << 19)
    rows = [{"id": n, "ids": np.arange(n % 90), "text": f"row {n}."} for n in range(9000)]
    rows[5] = {"id": 5, "large": (Row(5), bytes(20_000))}
    await Dataset.from_sequence(rows).save(tmp_path, num_shards=shards)
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes().replace(b"row 7.", b"row 8."))
    loaded = await Dataset.load(tmp_path).global_shuffle(seed=0).ignore_errors().to_list()
    order = await Dataset.range(9000).global_shuffle(seed=0).to_list()
    assert [row["id"] for row in loaded] == [n for n in order if n != 7]
    for row in loaded:
        if "ids" in (saved := rows[row["id"]]):
            assert (row["text"], row["ids"].tobytes()) == (saved["text"], saved["ids"].tobytes())
        else:
            assert row == saved


async def test_a_file_that_is_cut_while_it_is_shuffled_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(stored_file, "BLOCK_BYTES", 1 << 18)
    await Dataset.range(100_000).save(tmp_path)
    (path,) = tmp_path.iterdir()
    async with Dataset.load(tmp_path).global_shuffle(seed=0).prefetch(0).open() as it:
        await anext(it)
        os.truncate(path, 100)
        with pytest.raises(DataLossError, match="cut short"):
            async for _ in it:
                pass


async def test_a_compressed_block_is_damaged_as_a_whole(tmp_path):
    await Dataset.range(600).save(tmp_path, compression="gzip")
    (path,) = tmp_path.iterdir()
    data = bytearray(path.read_bytes())
    data[100] ^= 1
    path.write_bytes(data)
    kept = await Dataset.load(tmp_path).ignore_errors().to_list()
    assert 0 < kept[0] < 599
    assert kept == list(range(kept[0], 600))


async def test_no_changed_or_missing_byte_goes_unnoticed(tmp_path):
    await Dataset.range(9).save(tmp_path)
    (path,) = tmp_path.iterdir()
    data = path.read_bytes()
    for at in range(0, len(data), 3):
        for changed in (data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]):
            path.write_bytes(changed)
            with pytest.raises(AiodataError, match=path.name):
                await Dataset.load(tmp_path).to_list()


def test_a_newer_version_is_refused(tmp_path):
    (tmp_path / "data-00000-of-00001.aiodata").write_bytes(seal(b"dataset", 99, b"") + bytes(99))
    with pytest.raises(AiodataError, match="newer version"):
        Dataset.load(tmp_path)


async def test_pickle_is_used_only_on_request(tmp_path):
    ds = Dataset.range(3).map(Opaque)
    with pytest.raises(TypeError, match="Opaque.*allow_pickle=True"):
        await ds.save(tmp_path)
    await ds.save(tmp_path, allow_pickle=True)
    with pytest.raises(ValueError, match="allow_pickle=True"):
        await Dataset.load(tmp_path).to_list()
    assert [x.number async for x in Dataset.load(tmp_path, allow_pickle=True)] == [0, 1, 2]
