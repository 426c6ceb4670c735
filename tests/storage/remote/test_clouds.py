"""What must hold on each of S3, Azure and GCS: against SeaweedFS, Azurite and the GCS emulator."""

import gzip
import json
import os
import subprocess
import sys

import pytest

import aiodata
from aiodata import Dataset, Roll
from aiodata.storage.files import folder_of
from support.cloud_servers import with_generations

pytestmark = [pytest.mark.heavy, pytest.mark.parametrize("scheme", ["s3", "az", "gs"])]


@pytest.mark.parametrize(
    ("kind", "suffix", "make"),
    [
        ("lines", ".txt.gz", str),
        ("jsonl", ".jsonl.zst", lambda i: {"i": i}),
        ("csv", ".csv", lambda i: {"i": str(i), "b": "é"}),
        ("parquet", ".parquet", lambda i: {"i": i}),
        ("tfrecord", "", lambda i: b"%d" % i),
        ("webdataset", ".tar", lambda i: {"__key__": str(i), "txt": b"x"}),
    ],
)
async def test_every_format_is_written_listed_and_read(bucket, kind, suffix, make):
    folder, options = f"{bucket.url}/{kind} [1]", bucket.direct
    write, read = getattr(aiodata, f"write_{kind}"), getattr(aiodata, f"read_{kind}")
    paths = await write(Dataset.range(30).map(make), f"{folder}/t", 3, suffix=suffix, **options)
    expected = [make(i) for shard in range(3) for i in range(shard, 30, 3)]
    for files in (f"{folder}/t@3", f"{folder}/*", folder, paths):
        assert await read(files, **options).to_list() == expected


def test_folders_and_patterns_are_listed_and_an_empty_object_is_read(bucket):
    names = [f"k={i % 2}/{i}+ é.txt" for i in range(6)]
    for name in [*names, "_SUCCESS"]:
        bucket.fs.pipe_file(f"{bucket.path}/{name}", b"")
    expected = sorted(f"{bucket.url}/{name}" for name in names)
    for pattern in ("", "/", "/*/*.txt", "/k=*/[0-9]*", "/**/*.txt"):
        assert list(Dataset.list_files(bucket.url + pattern, **bucket.direct)) == expected
    assert list(aiodata.read_lines(expected[0], **bucket.direct)) == []
    with pytest.raises(FileNotFoundError, match="nothing"):
        list(aiodata.read_lines(f"{bucket.url}/nothing.txt", **bucket.direct).ignore_errors())


async def test_a_large_file_is_uploaded_in_parts_and_resumed_from_an_offset(bucket):
    records = [os.urandom(1 << 20) for _ in range(20)]
    ds = Dataset.from_sequence(records)
    paths = await aiodata.write_tfrecord(ds, f"{bucket.url}/t", **bucket.direct)
    ds = aiodata.read_tfrecord(paths, **bucket.direct)
    async with ds.open() as it:
        seen = [await anext(it) for _ in range(13)]
        state = await it.checkpoint()
    async with ds.open(resume=state) as it:
        assert seen + [record async for record in it] == records


async def test_of_a_parquet_file_only_the_chosen_column_is_fetched(bucket):
    rows = Dataset.range(64).map(lambda i: {"i": i, "blob": os.urandom(1 << 16)})
    paths = await aiodata.write_parquet(rows, f"{bucket.url}/t", **bucket.direct)
    sent = []

    def count(request):
        reply = request.ask_server()
        sent.append(len(reply.data))
        return reply

    bucket.proxy.answer = count
    ds = aiodata.read_parquet(paths, ["i"], **bucket.proxied)
    assert await ds.to_list() == [{"i": i} for i in range(64)]
    assert 0 < sum(sent) < 1 << 20


def test_a_range_is_one_request(bucket):
    bucket.fs.pipe_file(f"{bucket.path}/a.bin", data := os.urandom(6 << 20))
    ds = aiodata.read_fixed_length(f"{bucket.url}/a.bin", 1 << 16, **bucket.proxied)
    assert b"".join(ds) == data
    assert 1 < len(bucket.proxy.requests) <= 6


async def test_a_set_is_replaced_whole_or_not_at_all(bucket):
    base, options = f"{bucket.url}/t", bucket.direct
    old = await aiodata.write_jsonl(Dataset.range(3), base, 3, **options)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        await aiodata.write_jsonl(Dataset.range(9), base, 3, **options)
    with pytest.raises(ZeroDivisionError):
        failing = Dataset.range(-2, 2).map(lambda i: 1 / i)
        await aiodata.write_jsonl(failing, base, 3, overwrite=True, **options)
    assert bucket.names() == list(map(os.path.basename, old))
    new = await aiodata.write_jsonl(Dataset.range(5, 7), base, 2, overwrite=True, **options)
    assert bucket.names() == list(map(os.path.basename, new))
    assert await aiodata.read_jsonl(f"{base}@2", **options).to_list() == [5, 6]
    bucket.fs.rm(new[1])
    with pytest.raises(FileNotFoundError, match="t-00001-of-00002"):
        await aiodata.read_jsonl(f"{base}*", **options).to_list()


async def test_a_rolling_job_goes_on_after_a_failure(bucket):
    failing = {7}

    def check(number):
        assert number not in failing
        return number

    def write():
        ds = Dataset.range(10).map(check)
        return aiodata.write_jsonl(ds, f"{bucket.url}/t", roll=Roll(rows=3), **bucket.direct)

    with pytest.raises(AssertionError):
        await write()
    failing = {0}
    paths = await write()
    assert len(paths) == 4
    assert await aiodata.read_jsonl(bucket.url, **bucket.direct).to_list() == list(range(10))


def test_a_checkpoint_is_stored_and_a_mistyped_bucket_is_not_taken_for_none(bucket):
    url = f"{bucket.url}/state"
    assert aiodata.load_checkpoint(url, **bucket.direct) is None
    for state in (os.urandom(9 << 20), b"small", b""):
        aiodata.save_checkpoint(url, state, **bucket.direct)
        assert aiodata.load_checkpoint(url, **bucket.direct) == state
    with pytest.raises(FileNotFoundError, match="no bucket or container 'mistyped'"):
        aiodata.load_checkpoint(url.replace("bucket", "mistyped"), **bucket.direct)


def test_a_gz_name_that_is_labelled_with_a_gzip_content_encoding(bucket):
    lines = [os.urandom(20).hex() for _ in range(60_000)]
    bucket.fs.pipe_file(f"{bucket.path}/a.gz", gzip.compress("\n".join(lines).encode(), 1))

    def label(request):
        reply = request.ask_server()
        if reply.status < 300 and "a.gz" in request.path:
            reply.headers["content-encoding"] = "gzip"
        return reply

    bucket.proxy.answer = label
    assert list(aiodata.read_lines(f"{bucket.url}/a.gz", **bucket.proxied)) == lines


RANK = """
import asyncio, json, sys, aiodata

def rows():
    print("begun", flush=True)
    sys.stdin.readline()
    yield from range(0, 20, 2)

ds, options = aiodata.Dataset.from_generator(rows), json.loads(sys.argv[2])
asyncio.run(aiodata.write_jsonl(ds, sys.argv[1], 2, overwrite=True, storage_options=options))
"""


@pytest.mark.parametrize("is_killed", [False, True])
async def test_a_writer_in_another_process_keeps_a_second_out_while_it_lives(bucket, is_killed):
    def write():
        ds = Dataset.range(1, 20, 2)
        return aiodata.write_jsonl(ds, f"{bucket.url}/t", 2, overwrite=True, **bucket.direct)

    options = json.dumps(bucket.direct["storage_options"])
    command = [sys.executable, "-c", RANK, f"{bucket.url}/t", options]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as rank:
        assert rank.stdout.readline() == b"begun\n"
        if is_killed:
            rank.kill()
            rank.wait()
            await write()
        else:
            with pytest.raises(FileExistsError, match="Another writer"):
                await write()
    rows = await aiodata.read_jsonl(bucket.url, **bucket.direct).to_list()
    assert sorted(rows) == list(range(is_killed, 20, 2))
    assert len(bucket.names()) == 2


@pytest.mark.parametrize("old", [None, b"old"])
async def test_a_swap_is_refused_by_the_server_if_another_came_between(bucket, old):
    path = f"{bucket.path}/state"
    if old:
        bucket.fs.pipe_file(path, old)

    def come_between(request):
        if request.command in ("PUT", "POST"):
            bucket.fs.pipe_file(path, b"another's")
        return with_generations(request, path) if bucket.scheme == "gs" else None

    bucket.proxy.answer = come_between
    folder, name = folder_of(f"{bucket.url}/state", **bucket.proxied)
    try:
        assert not await folder.swap(name, old, b"ours")
        bucket.proxy.answer = lambda request: None
        assert await folder.swap(name, b"another's", b"ours")
        assert await folder.get(name) == b"ours"
    finally:
        await folder.close()


async def test_options_that_were_made_for_fsspecs_async_calls_work(bucket):
    options = {"storage_options": bucket.direct["storage_options"] | {"asynchronous": True}}
    rows = [os.urandom(1 << 20) for _ in range(9)]
    await aiodata.write_tfrecord(Dataset.from_sequence(rows), f"{bucket.url}/t", **options)
    assert await aiodata.read_tfrecord(f"{bucket.url}/*", **options).to_list() == rows
