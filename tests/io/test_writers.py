"""The writers inside a pipeline."""

import os
import stat
import sys

import anyio
import numpy as np
import pytest

import aiodata
from aiodata import Dataset
from support.loops import until

pytestmark = pytest.mark.anyio

ELEMENTS = {
    "lines": lambda i: f"é {i}",
    "jsonl": lambda i: {"i": [i, None]},
    "csv": lambda i: {"i": str(i), "text": 'a,"\r\n'},
    "parquet": lambda i: {"i": i, "blob": bytes(i)},
    "tfrecord": lambda i: b"%d" % i,
    "webdataset": lambda i: {"__key__": f"k{i}", "bin": bytes(i)},
}


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.mark.parametrize("kind", ELEMENTS)
async def test_a_set_reads_back_shards_by_file_and_resumes(tmp_path, kind):
    write, read = getattr(aiodata, f"write_{kind}"), getattr(aiodata, f"read_{kind}")
    paths = await write(
        Dataset.range(20).map(ELEMENTS[kind]), tmp_path / "t", 2, compression="gzip"
    )
    assert paths == [aiodata.sharded_filename(tmp_path / "t", i, 2) for i in range(2)]
    expected = [ELEMENTS[kind](i) for i in [*range(0, 20, 2), *range(1, 20, 2)]]
    ds = read(tmp_path / "t@2")
    assert await ds.auto_shard(2, 1).to_list() == expected[10:]
    async with ds.open() as it:
        seen = [await anext(it) for _ in range(13)]
        state = await it.checkpoint()
    async with ds.open(resume=state) as it:
        assert seen + [element async for element in it] == expected


@pytest.mark.parametrize("kind", ELEMENTS)
async def test_an_empty_dataset_gives_valid_empty_shards(tmp_path, kind):
    paths = await getattr(aiodata, f"write_{kind}")(Dataset.range(0), tmp_path / "t", 2)
    assert await getattr(aiodata, f"read_{kind}")(paths).to_list() == []


async def test_dicts_become_examples(tmp_path):
    ds = Dataset.from_tensor_slices({"x": np.arange(6, dtype=np.float32).reshape(3, 2)})
    records = await aiodata.read_tfrecord(
        await aiodata.write_tfrecord(ds, tmp_path / "t")
    ).to_list()
    parsed = aiodata.parse_example(records, {"x": aiodata.FixedLenFeature([2], np.float32)})
    assert parsed["x"].tolist() == [[0, 1], [2, 3], [4, 5]]


async def test_one_plain_file_takes_its_delimiter_from_its_name(tmp_path):
    rows = Dataset.from_sequence([{"a": 1, "b": "x,y"}])
    assert await aiodata.write_csv(rows, tmp_path / "t.tsv", None) == [str(tmp_path / "t.tsv")]
    assert (tmp_path / "t.tsv").read_bytes() == b"a\tb\r\n1\tx,y\r\n"


async def test_a_set_can_be_rewritten_from_itself(tmp_path):
    await aiodata.write_jsonl(Dataset.range(4), tmp_path / "t", 2)
    doubled = aiodata.read_jsonl(tmp_path / "t@2").map(lambda x: 2 * x)
    paths = await aiodata.write_jsonl(doubled, tmp_path / "t", 1, overwrite=True)
    assert await aiodata.read_jsonl(tmp_path / "t*").to_list() == [0, 4, 2, 6]
    assert os.listdir(tmp_path) == [os.path.basename(paths[0])]


async def test_a_failed_pipeline_leaves_no_file(tmp_path):
    with pytest.raises(ZeroDivisionError):
        await aiodata.write_lines(
            Dataset.range(-3, 3).map(lambda i: "x" * (1 << 21) + str(1 / i)), tmp_path / "t", 2
        )
    assert os.listdir(tmp_path) == []


async def test_a_cancelled_writer_leaves_no_file(tmp_path):
    async def source():
        yield "x" * (1 << 21)
        await anyio.sleep_forever()

    async with anyio.create_task_group() as group:
        group.start_soon(aiodata.write_lines, Dataset.from_generator(source), tmp_path / "t")
        while not list(tmp_path.glob(".*.tmp")):
            await anyio.sleep(0.001)
        group.cancel_scope.cancel()
    assert os.listdir(tmp_path) == []


async def test_a_source_is_acknowledged_only_after_the_commit(tmp_path):
    acknowledged = []

    def ack(elements):
        visible = os.path.exists(tmp_path / "t-00000-of-00001")
        acknowledged.extend((element, visible) for element in elements)

    await aiodata.write_jsonl(Dataset.from_generator(lambda: iter([1, 2]), ack=ack), tmp_path / "t")
    with pytest.raises(TypeError):
        bad = Dataset.from_generator(lambda: iter([3, object()]), ack=ack)
        await aiodata.write_jsonl(bad, tmp_path / "u")
    assert acknowledged == [(1, True), (2, True)]


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.mark.skipif(sys.platform == "win32", reason="needs modes")
@pytest.mark.parametrize("mode", [0o600, 0o440, 0o666])
@pytest.mark.parametrize(("scheme", "shards"), [("", None), ("", 3), ("file://", 2)])
async def test_a_set_that_is_replaced_keeps_its_mode_and_is_private_until_then(
    tmp_path, mode, scheme, shards
):
    async def source():
        for _ in range(shards or 1):
            yield "x" * (1 << 21)
        await until(lambda: list(tmp_path.glob(".*.tmp")))
        assert {mode_of(path) for path in tmp_path.glob(".*.tmp")} == {0o600}

    basename = f"{scheme}{tmp_path}/t"
    await aiodata.write_jsonl(Dataset.range(2), basename, shards and 2)
    for path in tmp_path.iterdir():
        path.chmod(mode)
    await aiodata.write_jsonl(Dataset.from_generator(source), basename, shards, overwrite=True)
    assert [mode_of(path) for path in tmp_path.iterdir()] == [mode] * (shards or 1)


@pytest.mark.skipif(sys.platform == "win32", reason="needs modes")
def test_a_checkpoint_keeps_its_mode_and_owner(tmp_path):
    aiodata.save_checkpoint(path := tmp_path / "state", b"first")
    (tmp_path / "usual").touch()
    assert mode_of(path) == mode_of(tmp_path / "usual")
    path.chmod(0o640)
    if os.geteuid() == 0:
        os.chown(path, 1234, 5678)
    before = path.stat().st_uid, path.stat().st_gid
    aiodata.save_checkpoint(path, b"second")
    assert (mode_of(path), path.stat().st_uid, path.stat().st_gid) == (0o640, *before)


@pytest.mark.skipif(sys.platform == "win32", reason="needs modes")
async def test_parts_that_are_replaced_keep_their_mode(tmp_path):
    options = {"roll": aiodata.Roll(rows=2), "overwrite": True}
    for path in await aiodata.write_jsonl(Dataset.range(3), tmp_path / "t", **options):
        os.chmod(path, 0o600)
    paths = await aiodata.write_jsonl(Dataset.range(5), tmp_path / "t", **options)
    assert list(map(mode_of, paths)) == [0o600] * 3
