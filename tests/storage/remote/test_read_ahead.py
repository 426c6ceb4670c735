"""Remote files are fetched ahead, in order and within the limits."""

import gzip
import io
import os
import random
import threading
import time

import anyio
import pytest

import aiodata
from aiodata import AutotuneOptions, Dataset, Options
from support.loops import assert_nothing_left, on_every_loop, running, until
from support.web_server import web_server

MIB = 1 << 20


@pytest.fixture
def server():
    with web_server() as server:
        yield server


def serve(server, contents):
    server.files.update({f"/{i}": data for i, data in enumerate(contents)})
    return [f"{server.url}/{i}" for i in range(len(contents))]


def hold_until(server, count, *, after=0):
    """Answers no request past the first `after` until `count` of them wait together."""
    met, lock, waiting = threading.Event(), threading.Lock(), []
    server.most_at_once = 0

    def on_request(handler):
        if len(server.requests) <= after:
            return
        with lock:
            waiting.append(handler)
            server.most_at_once = max(server.most_at_once, len(waiting))
            if len(waiting) >= count:
                met.set()
        met.wait(30)
        with lock:
            waiting.remove(handler)

    server.on_request = on_request


@on_every_loop
@pytest.mark.parametrize("named_by", ["list", "function"])
async def test_num_parallel_reads_is_reached_and_not_passed(server, named_by):
    urls = serve(server, [b"%d" % i for i in range(60)])
    names = urls if named_by == "list" else Dataset.range(60).map(urls.__getitem__)
    hold_until(server, 20)
    ds = aiodata.read_lines(names, num_parallel_reads=20)
    assert await ds.to_list() == [str(i) for i in range(60)]
    assert server.most_at_once == 20 and len(server.requests) == 60


async def test_files_are_fetched_ahead_without_any_argument(server):
    urls = serve(server, [gzip.compress(b"%d" % i) if i % 3 else b"%d" % i for i in range(40)])
    hold_until(server, 8, after=1)
    assert await aiodata.read_lines(urls).to_list() == [str(i) for i in range(40)]
    assert server.most_at_once >= 8


async def test_a_function_that_makes_names_is_not_called_early(server):
    urls, called = serve(server, [b"a"] * 9), []
    names = Dataset.range(9).map(lambda i: called.append(i) or urls[i])
    assert await aiodata.read_lines(names).take(2).to_list() == ["a", "a"]
    assert called == [0, 1]


async def test_one_file_is_fetched_by_several_ranges_at_once_and_each_byte_once(server):
    data = os.urandom(12 * MIB)
    hold_until(server, 8, after=1)
    assert b"".join(await aiodata.read_fixed_length(serve(server, [data]), MIB).to_list()) == data
    assert server.most_at_once >= 8
    assert sum(end - start for _, start, end in server.sent) == len(data)


@pytest.mark.parametrize("files", [1, 8])
async def test_what_is_fetched_ahead_stays_within_ram_budget(server, files):
    ds = aiodata.read_fixed_length(serve(server, [bytes(24 * MIB // files)] * files), 1 << 16)
    ds = ds.with_options(Options(autotune=AutotuneOptions(ram_budget=4 * MIB)))
    taken = 0
    async for record in ds:
        taken += len(record)
        # Beside the budget, a decoder holds the block in use, two more, and the one that it reads.
        assert sum(end - start for _, start, end in server.sent) - taken <= 8 * MIB
    assert taken == 24 * MIB


async def test_the_fault_of_a_later_file_waits_its_turn(server):
    urls = serve(server, [b"%d" % i for i in range(9)])
    del server.files["/5"]
    seen = []
    with pytest.raises(FileNotFoundError, match="/5"):
        async for line in aiodata.read_lines(urls, num_parallel_reads=9):
            seen.append(line)
    assert seen == list("01234")


@pytest.mark.parametrize("ranges", [True, False])
async def test_interleave_over_more_files_than_aiohttps_connection_limit(ranges):
    with web_server(ranges=ranges) as server:
        urls = serve(server, [bytes(2 * MIB)] * 110)
        ds = Dataset.from_sequence(urls).interleave(
            lambda u: aiodata.read_fixed_length(u, 1024), 110
        )
        ds = ds.with_options(Options(autotune=AutotuneOptions(ram_budget=8 * MIB)))
        assert len(await ds.map(len).take(110).to_list()) == 110


@on_every_loop
async def test_a_server_that_hangs_blocks_neither_cancelling_nor_closing(server):
    release, before = threading.Event(), running()
    server.on_request = lambda handler: release.wait(60)
    ds = aiodata.read_lines(serve(server, [b"a"] * 3), num_parallel_reads=3)
    async with anyio.create_task_group() as group:
        group.start_soon(ds.to_list)
        await until(lambda: len(server.requests) == 3)
        group.cancel_scope.cancel()
    await assert_nothing_left(before)
    release.set()


async def test_a_resume_fetches_from_the_saved_offset(server):
    data = os.urandom(24 * MIB)
    ds = aiodata.read_fixed_length(serve(server, [data]), 1 << 16)
    async with ds.open() as it:
        seen = [await anext(it) for _ in range(320)]
        state = await it.checkpoint()
    time.sleep(0.1)
    server.sent.clear()
    async with ds.open(resume=state) as it:
        assert b"".join(seen + [record async for record in it]) == data
    assert sum(end - start for _, start, end in server.sent) < 10 * MIB


def parquet_file(rows, columns, **settings):
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng, file = random.Random(0), io.BytesIO()
    table = {f"c{i}": [rng.randbytes(1000) for _ in range(rows)] for i in range(columns)}
    pq.write_table(pa.table(table), file, **settings)
    return table, file.getvalue()


async def test_parquet_fetches_only_its_columns_and_joins_neighbours(server):
    table, data = parquet_file(1200, 10, row_group_size=200)
    ds = aiodata.read_parquet(serve(server, [data]), ["c3", "c4", "c8"])
    rows = await ds.to_list()
    assert [[row[name] for row in rows] for name in ("c3", "c8")] == [table["c3"], table["c8"]]
    assert sum(end - start for _, start, end in server.sent) < 0.33 * len(data)
    assert len(server.sent) <= 6 * 2 + 3  # two for each row group; the head and the index


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("compress", [bytes, lambda data: gzip.compress(data, 1)])
async def test_parquet_whose_row_group_is_larger_than_ram_budget(ranges, compress):
    table, data = parquet_file(1500, 2, use_dictionary=False)
    with web_server(ranges=ranges) as server:
        ds = aiodata.read_parquet(serve(server, [compress(data)] * 2))
        ds = ds.with_options(Options(autotune=AutotuneOptions(ram_budget=MIB // 2)))
        assert await ds.map(lambda row: row["c1"]).to_list() == table["c1"] * 2


async def test_a_damaged_parquet_index_reads_as_it_does_from_a_disk(server, tmp_path):
    _, data = parquet_file(90, 2, row_group_size=30, write_statistics=False)
    footer = int.from_bytes(data[-8:-4], "little")
    rng = random.Random(0)

    async def outcome(path):
        try:
            return await aiodata.read_parquet(path).ignore_errors().to_list()
        except ValueError:
            return "refused"

    for _ in range(20):
        damaged = bytearray(data)
        damaged[-9 - rng.randrange(footer)] = rng.randrange(256)
        (tmp_path / "a").write_bytes(damaged)
        assert await outcome(serve(server, [bytes(damaged)])) == await outcome(tmp_path / "a")
