"""What is particular to Azure, against Azurite. A proxy adds what Azurite never does."""

import asyncio
import gzip
import os
import re
import threading
from urllib.parse import unquote

import pytest

import aiodata
from aiodata import Dataset, Roll
from aiodata.storage.remote.stores import base
from support.faulty_proxy import Reply
from support.loops import until

pytestmark = pytest.mark.heavy


@pytest.fixture
def scheme():
    return "az"


@pytest.fixture
def put(bucket):
    """Stores a blob under exactly this name, which adlfs would tidy."""
    from azure.storage.blob import BlobServiceClient

    address = bucket.direct["storage_options"]["connection_string"]
    with BlobServiceClient.from_connection_string(address) as service:

        def put(name, data=b"", **options):
            blob = service.get_blob_client(*f"{bucket.path}/{name}".split("/", 1))
            blob.upload_blob(data, overwrite=True, **options)

        yield put


MARKERS = {
    "slash": lambda name: (f"{name}/", {}),
    "hierarchical": lambda name: (name, {"hdi_isfolder": "true"}),
    "adlfs": lambda name: (name, {"is_directory": "true"}),
}


@pytest.mark.parametrize("marker", MARKERS.values(), ids=MARKERS)
def test_the_marker_of_a_folder_is_no_file(bucket, put, marker):
    for name, metadata in map(marker, ["a", "a/sub", "a/empty", "b"]):
        put(name, metadata=metadata)
    put("a/sub/1.txt", b"one")
    put("b/2.txt", b"two")
    for pattern in ("a", "a/", "a/**", "a/*/*.txt", "b/*.txt", "b/*"):
        url, name = f"{bucket.url}/{pattern}", "a/sub/1.txt" if pattern[0] == "a" else "b/2.txt"
        assert list(Dataset.list_files(url, **bucket.direct)) == [f"{bucket.url}/{name}"]
    folders = Dataset.from_sequence([f"{bucket.url}/a", f"{bucket.url}/b"])
    assert list(aiodata.read_lines(folders, **bucket.direct)) == ["one", "two"]


def test_a_blob_that_is_stored_with_a_gzip_content_encoding(bucket, put):
    from azure.storage.blob import ContentSettings

    lines = [os.urandom(20).hex() for _ in range(60_000)]
    data = gzip.compress("\n".join(lines).encode(), 1)
    for name in ("a.txt.gz", "a.txt"):
        put(name, data, content_settings=ContentSettings(content_encoding="gzip"))
        assert list(aiodata.read_lines(f"{bucket.url}/{name}", **bucket.direct)) == lines


class SlowCopies:
    """A copy to the name is pending until `ending` is set, and its target is empty until then."""

    def __init__(self, put, name):
        self.put, self.name, self.ending, self.looks = put, name, None, 0
        self.request, self.lock = None, threading.Lock()

    def __call__(self, request):
        if not unquote(request.path).endswith(self.name):
            return None
        with self.lock:
            if "x-ms-copy-source" in request.headers and self.ending != "success":
                self.request = request.path, dict(request.headers)
                self.put(self.name)
                return Reply(202, {"x-ms-copy-status": "pending", "x-ms-copy-id": "1"})
            if self.request is None or request.command not in ("HEAD", "GET"):
                return None
            self.looks += 1
            if self.ending == "success":
                (path, headers), self.request = self.request, None
                assert request.ask_server("PUT", path, headers).status == 202
                return None
            reply = request.ask_server()
            reply.headers["x-ms-copy-status"] = self.ending or "pending"
            return reply


@pytest.mark.parametrize("ending", ["success", "failed"])
@pytest.mark.parametrize("rolls", [False, True])
async def test_a_copy_that_is_pending_is_waited_for(bucket, put, ending, rolls):
    name = "t-00000000" if rolls else "t-00000-of-00001"
    copies = bucket.proxy.answer = SlowCopies(put, name)
    roll = {"roll": Roll(rows=1000)} if rolls else {}
    writing = aiodata.write_jsonl(Dataset.range(100), f"{bucket.url}/t", **roll, **bucket.proxied)
    task = asyncio.create_task(writing)
    await until(lambda: copies.looks or task.done())
    with pytest.raises(OSError, match="copy to this file is pending"):
        await aiodata.read_jsonl(f"{bucket.url}/{name}", **bucket.proxied).to_list()
    assert not task.done()
    copies.ending = ending
    if ending == "success":
        assert await aiodata.read_jsonl(await task, **bucket.direct).to_list() == list(range(100))
    else:
        with pytest.raises(OSError, match="The copy is failed"):
            await task
        assert not bucket.fs.exists(f"{bucket.path}/{name}")


async def test_a_copy_waits_for_one_that_was_under_way(bucket):
    refusals = [Reply(409, {"x-ms-error-code": "PendingCopyOperation"})]
    bucket.fs.pipe_file(f"{bucket.path}/t", b"")
    bucket.proxy.answer = lambda request: (
        refusals.pop()
        if refusals and request.command == "PUT" and request.path[-2:] == "/t"
        else None
    )
    url = f"{bucket.url}/t"
    await aiodata.write_jsonl(Dataset.range(2), url, None, overwrite=True, **bucket.proxied)
    assert not refusals and await aiodata.read_jsonl(url, **bucket.direct).to_list() == [0, 1]


async def test_a_blob_replaced_while_it_is_read_is_an_error(bucket, put):
    put("a.bin", bytes(3 << 20))

    def replace(request):
        if not re.match("bytes=0-", request.headers["x-ms-range"]):
            put("a.bin", b"\1" * (3 << 20))

    bucket.proxy.answer = replace
    with pytest.raises(RuntimeError, match="replaced"):
        await aiodata.read_fixed_length(f"{bucket.url}/a.bin", 1024, **bucket.proxied).to_list()


@pytest.mark.parametrize("seed", range(int(os.environ.get("AIODATA_FAULTY_RUNS", "3"))))
async def test_blocks_and_ranges_are_retried_through_a_faulty_proxy(bucket, monkeypatch, seed):
    monkeypatch.setattr(base, "PART_BYTES", 100_000)
    bucket.proxy.begin(seed, fault_rate=0.15)
    patient = {"retry": aiodata.Retry(20, backoff=0.001), "read_timeout": 2}
    options = {"storage_options": bucket.proxied["storage_options"] | patient}
    records = [os.urandom(1 << 16) for _ in range(40)]
    await aiodata.write_tfrecord(Dataset.from_sequence(records), f"{bucket.url}/t", **options)
    assert await aiodata.read_tfrecord(f"{bucket.url}/", **options).to_list() == records
    assert bucket.names() == ["t-00000-of-00001"]
