"""What real servers and fsspec's file systems do, and what readers and writers make of it."""

import asyncio
import email.utils
import errno
import gzip
import os
import subprocess
import sys
import threading
import time

import aiohttp
import anyio
import fsspec
import pytest
from fsspec.asyn import AsyncFileSystem
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

import aiodata
from aiodata import Dataset, Retry
from aiodata.storage.remote.stores import base
from support.loops import assert_nothing_left, on_every_loop, running, until
from support.web_server import web_server

QUICK = {"retry": Retry(2, backoff=0)}


@pytest.fixture
def server():
    with web_server() as server:
        server.files["/a"] = b"one\ntwo\n"
        yield server


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_waited_out(server, waits, as_date):
    server.statuses += [429]
    in_a_minute = email.utils.formatdate(time.time() + 60, usegmt=True)
    server.headers["Retry-After"] = in_a_minute if as_date else "60"
    assert list(aiodata.read_lines(f"{server.url}/a")) == ["one", "two"]
    assert len(waits) == 1 and 30 < waits[0] <= 60


def test_the_retry_policy_can_be_set(server, waits):
    def read(retry):
        return list(aiodata.read_lines(f"{server.url}/a", storage_options={"retry": retry}))

    server.statuses += [503] * 20
    assert read(Retry(20, backoff=1, max_backoff=2)) == ["one", "two"]
    assert len(waits) == 20 and 1 <= max(waits) <= 2
    for retry in (Retry(0), Retry(5, on=TimeoutError)):
        server.statuses += [503]
        with pytest.raises(aiohttp.ClientResponseError, match="503"):
            read(retry)


@pytest.mark.parametrize("path", ["/a%2Fb%3D?c=d%2Fe%2B%7e&f=g/h", "/é x%?y=é"])
def test_a_url_is_sent_as_it_was_signed(server, path):
    sent = path.replace("%?", "%25?").replace("é", "%C3%A9").replace(" ", "%20")
    server.files[sent] = b"found"
    assert list(aiodata.read_lines(server.url + path)) == ["found"]
    server.statuses += [302]
    server.headers["Location"] = sent
    assert list(aiodata.read_lines(f"{server.url}/a")) == ["found"]


@pytest.mark.parametrize("ranges", [True, False])
def test_an_empty_file_and_one_with_a_content_encoding(ranges):
    with web_server(ranges=ranges) as server:
        data = os.urandom(3 << 20)
        server.files.update({"/empty": b"", "/z": gzip.compress(data, 1)})
        assert list(aiodata.read_lines(f"{server.url}/empty")) == []
        server.headers["Content-Encoding"] = "gzip"
        assert b"".join(aiodata.read_fixed_length(f"{server.url}/z", 1 << 20)) == data


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("layers", [1, 2], ids=["labelled", "compressed again"])
@pytest.mark.parametrize("count", [0, 60_000])
def test_a_gz_name_that_is_served_with_a_gzip_content_encoding(ranges, layers, count):
    lines = [os.urandom(20).hex() for _ in range(count)]
    data = "".join(f"{line}\n" for line in lines).encode()
    for _ in range(layers):
        data = gzip.compress(data, 1)
    with web_server(ranges=ranges) as server:
        server.files["/a.txt.gz"], server.headers["Content-Encoding"] = data, "gzip"
        ds = aiodata.read_lines(f"{server.url}/a.txt.gz")
        with ds.open_sync() as it:
            seen = [next(it) for _ in range(count // 2)]
            state = it.checkpoint()
        assert seen + list(ds.open_sync(resume=state)) == lines


@pytest.mark.parametrize(("remaining", "least", "most"), [(0, 200, 201), (5, 0, 1)])
def test_a_rate_limit_that_is_used_up_is_waited_out(server, waits, remaining, least, most):
    server.statuses += [429]
    server.headers["RateLimit"] = f'"resolvers";r={remaining};t=200'
    assert list(aiodata.read_lines(f"{server.url}/a")) == ["one", "two"]
    assert len(waits) == 1 and least < waits[0] <= most


def test_a_file_replaced_by_one_of_the_same_size_is_not_spliced(server):
    server.files["/a"] = bytes(3 << 20)

    def replace(handler):
        if len(server.requests) > 1:
            server.files["/a"] = b"\1" * (3 << 20)

    server.on_request = replace
    with pytest.raises(RuntimeError, match="replaced"):
        list(aiodata.read_fixed_length(f"{server.url}/a", 1024).ignore_errors())


def test_a_pattern_follows_the_links_of_an_index_page(server):
    server.files["/d/"] = b'<a href="b.txt">b</a> <a href="?C=N">sort</a> <a href="sub/">s</a>'
    assert list(Dataset.list_files(f"{server.url}/d/*")) == [f"{server.url}/d/b.txt"]


class Cloud(AsyncFileSystem):
    """An async file system that aiodata has no store for, with an account in its URLs."""

    protocol = "cloud"
    objects, generations, faults = {}, {}, {}
    after_read = None

    @classmethod
    def _strip_protocol(cls, path):
        return path.removeprefix("cloud://").replace("@account.example", "").rstrip("/")

    async def _info(self, path, **options):
        if path in self.objects:
            details = {"size": len(self.objects[path]), "generation": self.generations[path]}
            return {"name": path, "type": "file", **details}
        if any(name.startswith(f"{path}/") for name in self.objects):
            return {"name": path, "type": "directory", "size": 0}
        raise FileNotFoundError(path)

    async def _ls(self, path, detail=True, **options):
        if self.faults.get(path):
            raise self.faults[path].pop()
        below = {name[len(path) + 1 :] for name in self.objects if name.startswith(f"{path}/")}
        return [await self._info(f"{path}/{name}") for name in {n.split("/")[0] for n in below}]

    async def _cat_file(self, path, start=None, end=None):
        data = self.objects[path][start:end]
        if Cloud.after_read:
            Cloud.after_read()
        return data

    async def _pipe_file(self, path, value):
        put(path, value)

    async def _cp_file(self, old, new):
        put(new, self.objects[old])

    async def _rm_file(self, path):
        await self._info(path)
        del self.objects[path]


def put(path, data):
    Cloud.objects[path], Cloud.generations[path] = data, os.urandom(8)


@pytest.fixture
def cloud():
    fsspec.register_implementation("cloud", Cloud, clobber=True)
    for folder in "abc":
        put(f"data/d/{folder}/x.txt", folder.encode())
    yield "cloud://data@account.example"
    Cloud.objects.clear()
    Cloud.faults.clear()
    Cloud.after_read = None


@pytest.mark.parametrize("pattern", ["d/*/*.txt", "d/**/*.txt", "**", "d", "d/"])
def test_a_listing_keeps_the_account_and_loses_no_folder_to_a_fault(cloud, pattern):
    def listed():
        return list(Dataset.list_files(f"{cloud}/{pattern}", storage_options=QUICK))

    Cloud.faults["data/d/b"] = [OSError(errno.EBUSY, "Slow down")] * 2
    assert listed() == [f"{cloud}/d/{folder}/x.txt" for folder in "abc"]
    for faults in ([OSError(errno.EBUSY, "Slow down")] * 3, [OSError("Forbidden: b/data/o")]):
        Cloud.faults["data/d/b"] = faults
        with pytest.raises(OSError, match=r"Slow down|Forbidden"):
            listed()


def test_an_object_with_a_new_generation_is_not_spliced(cloud):
    put("data/big", bytes(3 << 20))
    ds = aiodata.read_fixed_length(f"{cloud}/big", 1 << 20)
    assert len(list(ds)) == 3
    Cloud.after_read = lambda: put("data/big", b"\1" * (3 << 20))
    with pytest.raises(RuntimeError, match="replaced"):
        list(ds)


async def test_an_async_file_system_is_written_and_holds_checkpoints(cloud):
    paths = await aiodata.write_jsonl(Dataset.range(4), f"{cloud}/out/t", 2)
    assert await aiodata.read_jsonl(f"{cloud}/out").to_list() == [0, 2, 1, 3]
    assert len([name for name in Cloud.objects if "/out/" in name]) == len(paths)


@pytest.mark.parametrize("scheme", ["cloud://data", "memory://"])
def test_a_checkpoint_is_stored_at_its_url(cloud, tmp_path, monkeypatch, scheme):
    monkeypatch.chdir(tmp_path)
    url = f"{scheme}/{tmp_path.name}/state"
    assert aiodata.load_checkpoint(url) is None
    for state in (b"first", b"", b"second"):
        aiodata.save_checkpoint(url, state)
        assert aiodata.load_checkpoint(url) == state
    fs, folder = fsspec.core.url_to_fs(url.removesuffix("/state"))
    assert len(fs.ls(folder)) == 1 and os.listdir() == []


def test_a_checkpoint_that_cannot_be_fetched_is_not_taken_for_none(server):
    assert aiodata.load_checkpoint(f"{server.url}/a") == b"one\ntwo\n"
    server.statuses += [503] * 3
    with pytest.raises(aiohttp.ClientResponseError, match="503"):
        aiodata.load_checkpoint(f"{server.url}/a", storage_options=QUICK)
    with pytest.raises(ValueError, match="reading only"):
        aiodata.save_checkpoint(f"{server.url}/a", b"")


class Rigid(MemoryFileSystem):
    protocol = "rigid"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("rigid://"))

    def cp_file(self, *paths):
        raise NotImplementedError


async def test_a_file_system_that_cannot_rename_is_refused_before_any_work(tmp_path):
    fsspec.register_implementation("rigid", Rigid, clobber=True)
    with pytest.raises(ValueError, match="neither rename nor copy"):
        await aiodata.write_jsonl(Dataset.range(1).map(pytest.fail), f"rigid://{tmp_path.name}/t")
    assert Rigid().ls(tmp_path.name) == []


class Share(MemoryFileSystem):
    """Renames as SMB does, which does not replace a file. It fails when `moves` runs out."""

    protocol = "share"
    moves = 0

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("share://"))

    def mv(self, old, new):
        if self.exists(new):
            raise FileExistsError(errno.EEXIST, "File exists")
        if (moves := Share.moves) == 0:
            raise PermissionError
        Share.moves = moves - 1
        super().mv(old, new)


@pytest.mark.parametrize("moves", [0, 1])
def test_a_checkpoint_that_is_replaced_in_two_steps_is_never_missing(tmp_path, moves):
    fsspec.register_implementation("share", Share, clobber=True)
    url, Share.moves = f"share://{tmp_path.name}/state", 1 + moves
    aiodata.save_checkpoint(url, b"old")
    with pytest.raises(PermissionError):
        aiodata.save_checkpoint(url, b"new")
    assert aiodata.load_checkpoint(url) == b"old"
    Share.moves = 9
    aiodata.save_checkpoint(url, b"new")
    assert aiodata.load_checkpoint(url) == b"new" and len(Share().ls(tmp_path.name)) == 1


class Disk(LocalFileSystem):
    """Takes the way of any remote file system, and shows its files as they grow."""

    protocol = "disk"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("disk://"))


fsspec.register_implementation("disk", Disk, clobber=True)


async def test_a_writer_uploads_as_it_goes(tmp_path, monkeypatch):
    monkeypatch.setattr(base, "PART_BYTES", 100_000)
    records = [os.urandom(1 << 16) for _ in range(100)]

    async def source():
        for record in records:
            yield record
        await until(lambda: sum(path.stat().st_size for path in tmp_path.iterdir()) > 3 << 20)

    ds = Dataset.from_generator(source)
    paths = await aiodata.write_tfrecord(ds, f"disk://{tmp_path}/t", 2)
    assert await aiodata.read_tfrecord(paths).to_list() == records[::2] + records[1::2]
    assert len(os.listdir(tmp_path)) == 2


def test_a_request_that_its_library_cancels_is_not_the_end_of_the_file(cloud):
    def cancel():
        raise asyncio.CancelledError

    Cloud.after_read = cancel
    with pytest.raises(ConnectionError, match="cancelled"):
        list(aiodata.read_lines(f"{cloud}/d/a/x.txt"))


FORKS_AND_EXITS = """
import os, sys, aiodata
assert list(aiodata.read_lines(sys.argv[1] + "/a")) == ["one", "two"]
if not os.fork():
    os._exit(list(aiodata.read_lines(sys.argv[1] + "/a")) != ["one", "two"])
assert os.wait()[1] == 0
lines = iter(aiodata.read_lines([sys.argv[1] + "/a", sys.argv[1] + "/hangs"], num_parallel_reads=2))
assert next(lines) == "one"
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_forked_process_reads_too_and_a_hung_request_does_not_block_exit(server):
    release = threading.Event()
    server.on_request = lambda handler: handler.path == "/hangs" and release.wait(100)
    command = [
        sys.executable,
        "-W",
        "ignore::DeprecationWarning",
        "-c",
        FORKS_AND_EXITS,
        server.url,
    ]
    result = subprocess.run(command, capture_output=True, text=True, timeout=90, check=False)
    release.set()
    assert (result.returncode, result.stderr) == (0, "")


@on_every_loop
@pytest.mark.parametrize("remote", [False, True])
async def test_a_cancelled_writer_leaves_no_part_task_or_thread(tmp_path, monkeypatch, remote):
    monkeypatch.setattr(base, "PART_BYTES", 100_000)
    ds, before = Dataset.counter().map(lambda i: bytes(1 << 14)), running()
    basename = f"disk://{tmp_path}/t" if remote else tmp_path / "t"
    async with anyio.create_task_group() as group:
        group.start_soon(aiodata.write_tfrecord, ds, basename)
        await until(lambda: any(path.stat().st_size for path in tmp_path.glob("*-0.tmp")))
        group.cancel_scope.cancel()
    assert os.listdir(tmp_path) == []
    await assert_nothing_left(before)
