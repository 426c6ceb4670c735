"""The readers inside a pipeline."""

import io
import threading

import anyio
import pytest

import aiodata
from aiodata.formats.lines import LinesEncoder
from aiodata.formats.tfrecord import TFRecordEncoder
from aiodata.io.reading import open_file as blocks
from support.files import write
from support.loops import until
from support.streams import until_error

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.mark.parametrize("num_parallel_reads", [None, 3])
@pytest.mark.parametrize(
    ("byte", "survivors"), [(96 + 12, 29), (96, 24)], ids=["payload", "length"]
)
async def test_damage_comes_after_the_good_records_and_costs_as_little_as_it_can(
    tmp_path, byte, survivors, num_parallel_reads
):
    records = [b"%8d" % i for i in range(30)]
    for index in range(3):
        write(tmp_path / f"f{index}", TFRecordEncoder(), records[10 * index : 10 * index + 10])
    data = bytearray((tmp_path / "f1").read_bytes())
    data[byte] ^= 1
    (tmp_path / "f1").write_bytes(data)
    ds = aiodata.read_tfrecord(tmp_path / "f*", num_parallel_reads=num_parallel_reads)
    elements, error = await until_error(ds, aiodata.DataLossError)
    assert elements == records[:14]
    assert (error.path, error.offset) == (str(tmp_path / "f1"), 96)
    assert error.path in str(error) and "offset 96" in str(error)
    assert await ds.ignore_errors().to_list() == records[:14] + records[14 + 30 - survivors :]


async def test_a_slow_disk_is_read_in_few_steps_and_off_the_loop(tmp_path, monkeypatch):
    lines = [f"line {i} " * 10 for i in range(10_000)]
    write(tmp_path / "a", LinesEncoder(), lines)
    reads = []

    class Slow(io.FileIO):
        def read(self, size):
            # Only the loop can end this wait, so it would never end on the loop's own thread.
            reads.append(threading.Event())
            assert reads[-1].wait(30)
            return super().read(size)

    async def heartbeat():
        while True:
            await anyio.sleep(0.001)
            for read in reads:
                read.set()

    monkeypatch.setattr(blocks, "open_stream", lambda path, options: Slow(path))
    async with anyio.create_task_group() as group:
        group.start_soon(heartbeat)
        assert await aiodata.read_lines(tmp_path / "a").to_list() == lines
        group.cancel_scope.cancel()
    assert 0 < len(reads) <= 32


async def test_ignore_errors_drops_bad_rows_but_not_a_file_that_was_misunderstood(tmp_path):
    (tmp_path / "a.CSV").write_text("a;b\n1;2,5\n2\n3;x\n4;\n")
    ds = aiodata.read_csv(tmp_path / "a.CSV", types={"b": float})
    assert await ds.ignore_errors().to_list() == [{"a": "1", "b": 2.5}, {"a": "4", "b": None}]
    (tmp_path / "b.csv").write_text("a,a\n1,2\n")
    with pytest.raises(ValueError, match="column_names="):
        await aiodata.read_csv(tmp_path / "b.csv").ignore_errors().to_list()


@pytest.mark.parametrize(
    ("reader", "arguments", "kind"),
    [
        ("lines", {"compression": "zip"}, ValueError),
        ("lines", {"encoding": "klingon"}, ValueError),
        ("jsonl", {"json_array": "yes"}, TypeError),
        ("tfrecord", {"max_record_bytes": 0}, ValueError),
        ("parquet", {"columns": "a"}, TypeError),
        ("fixed_length", {"record_bytes": 1.5}, TypeError),
        ("csv", {"types": [int]}, TypeError),
        ("csv", {"types": {"a": "int"}}, TypeError),
        ("csv", {"delimiter": "\\t"}, ValueError),
        ("csv", {"header": False}, ValueError),
        ("csv", {"null_values": "NA"}, TypeError),
    ],
)
def test_a_bad_argument_is_refused_at_the_call_by_name(reader, arguments, kind):
    with pytest.raises(kind, match=f"^{next(iter(arguments))}"):
        getattr(aiodata, f"read_{reader}")(__file__, **arguments)


async def test_a_large_tfrecord_file_resumes_and_ends_at_a_damaged_length(tmp_path):
    records = [b"%9d" % i * 1000 for i in range(1200)]
    (path,) = write(tmp_path / "a", TFRecordEncoder(), records)
    ds = aiodata.read_tfrecord([path, path])
    async with ds.open() as it:
        seen = [await anext(it) for _ in range(300)]
        state = await it.checkpoint()
    async with ds.open(resume=state) as it:
        assert seen + [record async for record in it] == records * 2
    with open(path, "r+b") as file:
        file.seek(9016 * 500)
        file.write(b"damage")
    assert await ds.ignore_errors().to_list() == records[:500] * 2


async def test_a_local_read_that_hangs_does_not_block_closing(tmp_path, monkeypatch):
    (path,) = write(tmp_path / "a", TFRecordEncoder(), [bytes(1 << 20)] * 5)
    hangs, release = threading.Event(), threading.Event()

    class Hanging(io.FileIO):
        def read(self, size):
            hangs.set()
            release.wait(100)
            return b""

    monkeypatch.setattr(blocks, "open_stream", lambda path, options: Hanging(path))
    async with anyio.create_task_group() as group:
        group.start_soon(aiodata.read_tfrecord(path).to_list)
        await until(hangs.is_set)
        group.cancel_scope.cancel()
    assert any(thread.name == "aiodata reader" for thread in threading.enumerate())
    release.set()


async def test_small_files_keep_their_order_their_errors_and_their_place(tmp_path):
    paths = [tmp_path / f"{n:03}" for n in range(200)]
    for number, path in enumerate(paths):
        path.write_text(f"{number}\n" * (40_000 if number == 50 else 2))
    paths[70].write_text("70\noops\n70\n")
    expected = [n for n in range(150) for _ in range(40_000 if n == 50 else 2)]
    ds = aiodata.read_jsonl(paths).ignore_errors()
    async with ds.open() as it:
        seen = [await anext(it) for _ in range(41)]
        state = await it.checkpoint()
    async with ds.open(resume=state) as it:
        assert (seen + [n async for n in it])[: len(expected)] == expected
    paths[150].unlink()
    assert (await until_error(ds, FileNotFoundError))[0] == expected
