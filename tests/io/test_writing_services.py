"""Writers at the end of a service: open iterators, acknowledgement, time and routes."""

import os
from functools import partial

import anyio
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import aiodata
from aiodata import AiodataError, Dataset, Inbox, Options, Roll
from support.ingestion import Broker, both_backends  # noqa: F401

pytestmark = pytest.mark.anyio


def stored(folder, name="p"):
    paths = sorted(folder.glob(f"{name}-*"))
    return [[int(line) for line in path.read_text().split()] for path in paths]


async def until(condition):
    while not condition():
        await anyio.sleep(0.002)


async def drained(ds, write, when, **opening):
    async def drain():
        await until(when)
        it.drain()

    async with ds.open(**opening) as it, anyio.create_task_group() as tasks:
        tasks.start_soon(drain)
        return await write(it)


@pytest.mark.parametrize("roll", [None, Roll(rows=2)])
@pytest.mark.parametrize(
    ("kind", "make"),
    [
        ("lines", str),
        ("jsonl", lambda i: i),
        ("csv", lambda i: {"i": str(i)}),
        ("parquet", lambda i: {"i": i}),
        ("tfrecord", lambda i: b"%d" % i),
        ("webdataset", lambda i: {"__key__": str(i), "txt": b"x"}),
    ],
)
async def test_every_writer_takes_an_open_iterator_that_is_drained(tmp_path, kind, make, roll):
    broker = Broker(5, quiet=True)
    write = partial(getattr(aiodata, f"write_{kind}"), basename=tmp_path / "p", roll=roll)
    paths = await drained(broker.dataset().map(make), write, lambda: len(broker.read) == 5)
    assert await getattr(aiodata, f"read_{kind}")(paths).to_list() == [make(i) for i in range(5)]
    assert broker.acked == list(range(5))


@pytest.mark.parametrize("opening", [{}, {"ack": "manual"}, {"background": True}])
@pytest.mark.parametrize("roll", [None, Roll(rows=3)])
async def test_an_element_is_acknowledged_only_once_its_file_is_there(tmp_path, roll, opening):
    acked = []

    def ack(numbers):
        assert set(numbers) <= {number for part in stored(tmp_path) for number in part}
        acked.extend(numbers)

    ds = Dataset.from_generator(Broker(10).generate, ack=ack)
    await aiodata.write_jsonl(ds.open(**opening), tmp_path / "p", roll=roll)
    assert acked == list(range(10))


async def test_an_iterator_that_is_closed_under_the_writer_leaves_no_set(tmp_path):
    broker = Broker(5, quiet=True)

    async def close():
        await until(lambda: len(broker.read) == 5)
        await it.aclose()

    async with broker.dataset().open() as it, anyio.create_task_group() as tasks:
        tasks.start_soon(close)
        with pytest.raises(AiodataError, match=r"closed before.*drain\(\)"):
            await aiodata.write_jsonl(it, tmp_path / "p")
    assert (os.listdir(tmp_path), broker.acked) == ([], [])


async def test_a_writer_acknowledges_nothing_that_the_user_still_holds(tmp_path):
    broker = Broker(3)
    async with broker.dataset().open(ack="manual") as it:
        await anext(it)
        with pytest.raises(AiodataError, match=r"Call its ack\(\)"):
            await aiodata.write_jsonl(it, tmp_path / "p")
        assert broker.acked == []
        it.ack()
        await aiodata.write_jsonl(it, tmp_path / "p")
    assert (stored(tmp_path), broker.acked) == ([[1, 2]], [0, 1, 2])


async def test_rows_from_an_open_iterator_keep_their_parquet_types(tmp_path):
    table = pa.table({"x": pa.array([1, 2], pa.int8())})
    pq.write_table(table, tmp_path / "in")
    (path,) = await aiodata.write_parquet(
        aiodata.read_parquet(tmp_path / "in").open(), tmp_path / "p"
    )
    assert pq.read_table(path) == table


async def test_a_quiet_source_gets_its_part_after_the_seconds(tmp_path):
    broker = Broker(1, quiet=True)
    write = partial(aiodata.write_jsonl, basename=tmp_path / "p", roll=Roll(100, seconds=0.01))
    await drained(broker.dataset(), write, lambda: broker.acked)
    assert stored(tmp_path) == [[0]]


async def test_a_part_ends_early_at_max_unacked(tmp_path, caplog):
    broker = Broker(10)
    await aiodata.write_jsonl(broker.dataset(4), tmp_path / "p", roll=Roll(rows=100))
    assert [number for part in stored(tmp_path) for number in part] == broker.acked == [*range(10)]
    assert broker.most_unacked == 4
    assert caplog.text.count("Options.max_unacked") == 1


async def test_a_restarted_service_adds_parts_also_if_earlier_ones_were_taken_away(tmp_path):
    write = partial(aiodata.write_jsonl, basename=tmp_path / "p", roll=Roll(rows=2))
    first, second = await write(Broker(3).dataset())
    os.remove(first)
    inbox = Inbox(2)
    await inbox.put(7)
    inbox.close()
    assert await write(inbox.dataset()) == [second, str(tmp_path / "p-00000002")]
    assert stored(tmp_path) == [[2], [7]]


async def test_rolling_branches_acknowledge_together_and_a_rare_one_holds_nothing_up(tmp_path):
    acked = []

    def key(number):
        return ["all", "rare"] if number % 15 == 0 else "all"

    def ack(numbers):
        for name in ("all", "rare"):
            written = {number for part in stored(tmp_path, name) for number in part}
            assert {number for number in numbers if name in key(number)} <= written
        acked.extend(numbers)

    ds = Dataset.from_generator(Broker(30).generate, ack=ack).with_options(Options(max_unacked=8))
    branches = {
        name: partial(aiodata.write_jsonl, basename=tmp_path / name, roll=Roll(rows=5))
        for name in ("all", "rare")
    }
    await aiodata.route(ds, branches, key=key)
    assert acked == list(range(30))
    assert stored(tmp_path, "rare") == [[0], [15]]
