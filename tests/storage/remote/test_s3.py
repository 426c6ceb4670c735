"""What is particular to S3, against SeaweedFS, a real server, on loopback."""

import json
import os
import random
import subprocess
import sys
import time
import zlib
from collections import Counter
from contextlib import suppress

import fsspec
import pytest

import aiodata
from aiodata import Dataset
from aiodata.storage.remote import retrying
from aiodata.storage.remote.stores import base
from support.faulty_proxy import BUSY, Reply, faulty_proxy
from support.s3_server import KEY, SECRET, options_for

pytestmark = pytest.mark.heavy


@pytest.fixture
def scheme():
    return "s3"


@pytest.fixture
def port(port_of):
    return port_of("s3")


@pytest.fixture
def s3(port):
    return {"storage_options": options_for(port)}


def listing(s3, folder):
    fs = fsspec.filesystem("s3", **s3["storage_options"])
    return sorted(f"s3://{name}" for name in fs.ls(folder, refresh=True))


async def test_lasting_faults_are_raised_as_themselves_even_under_ignore_errors(
    s3, port, monkeypatch
):
    monkeypatch.setattr(retrying, "DEFAULT_RETRY", aiodata.Retry(1, backoff=0))
    with pytest.raises(FileNotFoundError):
        await aiodata.read_lines("s3://bucket/nothing", **s3).ignore_errors().to_list()
    with pytest.raises(PermissionError):
        wrong = options_for(port, "wrong")
        await aiodata.write_jsonl(Dataset.counter(), "s3://bucket/t", storage_options=wrong)
    ds = aiodata.read_lines("s3://bucket/ready", storage_options=options_for(port, "wrong"))
    with pytest.raises(PermissionError):
        await ds.ignore_errors().to_list()


def unfinished_uploads(s3, prefix):
    fs = fsspec.filesystem("s3", **s3["storage_options"])
    return fs.call_s3("list_multipart_uploads", Bucket="bucket", Prefix=prefix).get("Uploads", [])


KILLED_WRITER = """
import asyncio, json, os, sys, aiodata

async def records():
    for _ in range(12):
        yield os.urandom(1 << 20)
    await asyncio.Event().wait()

ds, options = aiodata.Dataset.from_generator(records), json.loads(sys.argv[1])
asyncio.run(aiodata.write_tfrecord(ds, "s3://bucket/killed/t", storage_options=options))
"""


async def test_parts_go_up_at_once_and_those_of_a_killed_writer_are_removed(s3):
    command = [sys.executable, "-c", KILLED_WRITER, json.dumps(s3["storage_options"])]
    with subprocess.Popen(command) as writer:
        try:
            while not unfinished_uploads(s3, "killed/"):
                assert writer.poll() is None
                time.sleep(0.1)
        finally:
            writer.kill()
    paths = await aiodata.write_tfrecord(
        Dataset.from_sequence([b"a"]), "s3://bucket/killed/t", **s3
    )
    assert listing(s3, "bucket/killed") == paths and unfinished_uploads(s3, "killed/") == []


KILLED_ROLLING_WRITER = """
import asyncio, json, sys, aiodata

async def record(number):
    await asyncio.sleep(3600 if number == 23 else 0)
    return bytes([number]) * 2**20

ds, options = aiodata.Dataset.range(24).map(record), json.loads(sys.argv[1])
roll = aiodata.Roll(rows=12)
asyncio.run(aiodata.write_tfrecord(ds, "s3://bucket/rolled/t", roll=roll, storage_options=options))
"""


async def test_a_rolling_part_goes_up_before_it_is_full_and_a_kill_leaves_none_of_it(s3):
    first, second = (f"s3://bucket/rolled/t-0000000{number}" for number in range(2))
    fs = fsspec.filesystem("s3", **s3["storage_options"], use_listings_cache=False)
    command = [sys.executable, "-c", KILLED_ROLLING_WRITER, json.dumps(s3["storage_options"])]
    with subprocess.Popen(command) as writer:
        try:
            while not (fs.exists(first) and unfinished_uploads(s3, "rolled/")):
                assert writer.poll() is None
                time.sleep(0.1)
        finally:
            writer.kill()
    ds = Dataset.range(24).map(lambda number: bytes([number]) * 2**20)
    paths = await aiodata.write_tfrecord(ds, "s3://bucket/rolled/t", roll=aiodata.Roll(12), **s3)
    assert await aiodata.read_tfrecord(paths, **s3).to_list() == await ds.to_list()
    assert listing(s3, "bucket/rolled") == ["s3://bucket/rolled/.t.aiodata-manifest", first, second]
    assert unfinished_uploads(s3, "rolled/") == []


def test_a_folder_of_more_than_one_page_and_an_empty_object(s3):
    fs = fsspec.filesystem("s3", **s3["storage_options"])
    names = [f"bucket/pages/k={i % 2}/{i:04}+ é.txt" for i in range(1010)]
    fs.pipe({**dict.fromkeys(names, b""), "bucket/pages/_SUCCESS": b""})
    expected = sorted(f"s3://{name}" for name in names)
    for pattern in ("s3://bucket/pages", "s3://bucket/pages/*/*.txt", "s3://bucket/pages/**/*.txt"):
        assert list(Dataset.list_files(pattern, **s3)) == expected
    assert list(aiodata.read_lines(expected[0], **s3)) == []


def busy(times, is_chosen):
    """For a proxy: answers 503 to that many of the chosen requests."""
    left = iter(range(times))
    return lambda request: (
        Reply(503, {}, BUSY) if is_chosen(request) and next(left, None) is not None else None
    )


@pytest.mark.parametrize("faults", [1, 1000])
async def test_a_rename_in_parts_is_retried_by_the_part_and_leaves_no_upload(bucket, s3, faults):
    bucket.proxy.answer = busy(
        faults, lambda request: request.headers.get("x-amz-copy-source-range", "")[6:7] > "0"
    )
    ds = Dataset.range(152).map(lambda number: bytes([number]) * 2**20)
    writing = aiodata.write_tfrecord(ds, f"{bucket.url}/t", **bucket.proxied)
    if faults == 1:
        sums = aiodata.read_tfrecord(await writing, **s3).map(zlib.crc32)
        assert await sums.to_list() == await ds.map(zlib.crc32).to_list()
    else:
        with pytest.raises(OSError, match="reduce your request rate"):
            await writing
    assert unfinished_uploads(s3, f"{bucket.path.partition('/')[2]}/") == []


SESSION = f"""<CreateSessionResult><Credentials><AccessKeyId>{KEY}</AccessKeyId>
<SecretAccessKey>{SECRET}</SecretAccessKey><SessionToken>dummy</SessionToken>
<Expiration>2999-01-01T00:00:00Z</Expiration></Credentials></CreateSessionResult>"""


def as_s3_express(request):
    if "session" in request.query:
        return Reply(200, {}, SESSION.encode())
    if request.query.get("prefix", "")[-1:] not in ("", "/"):
        return Reply(400, {}, b"<Error><Code>InvalidRequest</Code></Error>")
    return None


async def test_s3_express_is_asked_only_for_whole_folders(bucket):
    bucket.proxy.answer = as_s3_express
    fs = fsspec.filesystem("s3", **options_for(bucket.proxy.server_port))
    fs.call_s3("create_bucket", Bucket=(name := "data--usw2-az1--x-s3"))
    fs.call_s3("create_multipart_upload", Bucket=name, Key="d/.t@.aiodata-0123abcd-0.tmp")
    paths = await aiodata.write_jsonl(Dataset.range(2), f"s3://{name}/d/t", 2, **bucket.proxied)
    await aiodata.write_jsonl(Dataset.range(2), f"s3://{name}/d/u", 2, **bucket.proxied)
    for pattern in ("d/t@2", "d/t-*", "d*/t*"):
        assert (
            await Dataset.list_files(f"s3://{name}/{pattern}", **bucket.proxied).to_list() == paths
        )
    assert not fs.call_s3("list_multipart_uploads", Bucket=name).get("Uploads")


@pytest.mark.parametrize(("status", "times"), [(501, 1000), (409, 1)])
async def test_a_server_that_cannot_make_a_conditional_write_is_written_to(bucket, status, times):
    left = iter(range(times))
    bucket.proxy.answer = lambda request: (
        Reply(status, {}) if request.headers["If-None-Match"] and next(left, -1) >= 0 else None
    )
    await aiodata.write_jsonl(Dataset.range(2), f"{bucket.url}/t", **bucket.proxied)
    assert bucket.names() == ["t-00000-of-00001"]


async def test_an_object_replaced_while_it_is_read_is_an_error(s3):
    fs = fsspec.filesystem("s3", **s3["storage_options"])
    fs.pipe_file("bucket/changing", bytes(8 << 20))
    ds = aiodata.read_fixed_length("s3://bucket/changing", 1 << 16, **s3)
    with pytest.raises(RuntimeError, match="replaced"):
        async with ds.with_options(small_budget()).open() as it:
            await anext(it)
            fs.pipe_file("bucket/changing", b"\1" * (8 << 20))
            async for record in it:
                assert not any(record[:1])


def small_budget():
    return aiodata.Options(autotune=aiodata.AutotuneOptions(ram_budget=1 << 20))


class FaultyRun:
    """Each step gives the exact result, or an error that says that the attempts were used up."""

    def __init__(self, seed, s3, proxy, outcomes):
        self.rng, self.s3, self.outcomes = random.Random(seed), s3, outcomes
        self.folder = f"s3://bucket/faults/{seed}"
        self.has_parts = seed % 8 == 1
        proxy.begin(seed, fault_rate=self.rng.choice([0.05, 0.15, 0.3]))
        options = options_for(proxy.server_port)
        options["config_kwargs"]["read_timeout"] = 2
        options["retry"] = aiodata.Retry(self.rng.choice([1, 3, 8]), backoff=0.001)
        self.faulty = {"storage_options": options}

    async def attempt(self, step, action):
        try:
            await action()
        except Exception as error:
            notes = " ".join(getattr(error, "__notes__", ()))
            if f"gave up on {self.folder}" not in notes or SECRET in repr(error) + notes:
                raise
            self.outcomes[step, "error"] += 1
            return False
        self.outcomes[step, "exact"] += 1
        return True

    def records(self):
        count = self.rng.choice([3, 30])
        return [self.rng.randbytes(self.rng.randrange(50_000)) for _ in range(count)]

    async def write(self, records, shards, options):
        ds = Dataset.from_sequence(records)
        await aiodata.write_tfrecord(ds, f"{self.folder}/a/t", shards, overwrite=True, **options)

    async def stored(self):
        with suppress(FileNotFoundError):  # A member is missing, so no reader takes it for whole.
            return sorted(await aiodata.read_tfrecord(f"{self.folder}/a", **self.s3).to_list())

    async def run(self):
        old, new, shards = self.records(), self.records(), self.rng.randint(1, 3)
        if self.has_parts:
            new += [self.rng.randbytes(1 << 20) for _ in range(6 * shards)]
        await self.write(old, self.rng.randint(1, 2), self.s3)
        if not await self.attempt("write", lambda: self.write(new, shards, self.faulty)):
            assert await self.stored() in (sorted(old), sorted(new), None)
            await self.write(new, shards, self.s3)
            assert len(listing(self.s3, f"{self.folder}/a")) == shards
            assert unfinished_uploads(self.s3, f"faults/{self.folder.rpartition('/')[2]}/") == []
        assert await self.stored() == sorted(new)
        await aiodata.write_tfrecord(Dataset.from_sequence(old), f"{self.folder}/b/t", **self.s3)
        self.expected = [record for shard in range(shards) for record in new[shard::shards]] + old
        self.paths = [f"{self.folder}/a/t-{i:05}-of-{shards:05}" for i in range(shards)]
        self.paths.append(f"{self.folder}/b/t-00000-of-00001")
        for step in (self.list, self.read, self.resume):
            await self.attempt(step.__name__, step)

    async def list(self):
        pattern = self.folder + self.rng.choice(["", "/*/t-*", "/**"])
        assert await Dataset.list_files(pattern, **self.faulty).to_list() == self.paths

    def reader(self):
        reads = self.rng.choice([None, 1, 4])
        ds = aiodata.read_tfrecord(self.paths, num_parallel_reads=reads, **self.faulty)
        return ds.ignore_errors() if self.has_parts else ds.with_options(small_budget())

    async def read(self):
        assert await self.reader().to_list() == self.expected

    async def resume(self):
        url = f"{self.folder}/_state"
        async with self.reader().open() as it:
            seen = [await anext(it) for _ in range(self.rng.randrange(len(self.expected)))]
            aiodata.save_checkpoint(url, await it.checkpoint(), **self.faulty)
        async with self.reader().open(resume=aiodata.load_checkpoint(url, **self.faulty)) as it:
            assert seen + [record async for record in it] == self.expected


@pytest.mark.timeout(3600)
async def test_through_a_faulty_proxy_each_run_is_exact_or_a_clear_error(s3, port, monkeypatch):
    """AIODATA_FAULTY_RUNS sets the number of seeds."""
    monkeypatch.setattr(base, "PART_BYTES", 5 << 20)  # the least that S3 takes
    outcomes, runs = Counter(), int(os.environ.get("AIODATA_FAULTY_RUNS", "8"))
    with faulty_proxy(port) as proxy:
        for seed in range(runs):
            await FaultyRun(seed, s3, proxy, outcomes).run()
    print(sorted(outcomes.items()), dict(proxy.counts))
    assert outcomes.total() == 4 * runs
    assert all(outcomes[step, "exact"] for step in ("write", "list", "read", "resume"))


async def test_the_users_arguments_go_with_each_request_that_takes_them(bucket):
    seen = []
    bucket.proxy.answer = lambda request: seen.append((request.command, request.headers))
    own = {"requester_pays": True, "s3_additional_kwargs": {"CacheControl": "no-store"}}
    options = {"storage_options": bucket.proxied["storage_options"] | own}
    await aiodata.write_lines(Dataset.from_sequence(["one"]), f"{bucket.url}/t", **options)
    assert await aiodata.read_lines(f"{bucket.url}/t@1", **options).to_list() == ["one"]
    assert {h["Cache-Control"] for command, h in seen if command == "PUT"} == {"no-store"}
    assert {h["x-amz-request-payer"] for command, h in seen if command == "GET"} == {"requester"}
