"""What is particular to GCS, against its emulator. A proxy adds what the emulator never does."""

import gzip
import json
import os

import pytest

import aiodata
from aiodata import Dataset
from support.cloud_servers import with_generations
from support.faulty_proxy import Reply

pytestmark = pytest.mark.heavy


@pytest.fixture
def scheme():
    return "gs"


def test_an_object_with_a_new_generation_is_not_spliced(bucket):
    bucket.fs.pipe_file(path := f"{bucket.path}/a.bin", bytes(3 << 20))

    def replace(request):
        if len(bucket.proxy.requests) > 1:
            bucket.fs.pipe_file(path, b"\1" * (3 << 20))
        return with_generations(request, path)

    bucket.proxy.answer = replace
    with pytest.raises(RuntimeError, match="replaced"):
        list(aiodata.read_fixed_length(f"{bucket.url}/a.bin", 1024, **bucket.proxied))


@pytest.mark.parametrize(("name", "compression"), [("a.txt", None), ("a.txt.gz", "infer")])
def test_an_object_that_gcs_would_decompress_as_it_serves_it(bucket, name, compression):
    lines = [os.urandom(20).hex() for _ in range(60_000)]
    bucket.fs.pipe_file(
        f"{bucket.path}/{name}", gzip.compress(data := "\n".join(lines).encode(), 1)
    )

    def transcode(request):
        if request.query.get("alt") != "media":
            return None
        if "gzip" not in request.headers.get("Accept-Encoding", ""):
            return Reply(200, {}, data)
        reply = request.ask_server()
        reply.headers["content-encoding"] = "gzip"
        return reply

    bucket.proxy.answer = transcode
    ds = aiodata.read_lines(f"{bucket.url}/{name}", compression=compression, **bucket.proxied)
    assert list(ds) == lines


@pytest.mark.parametrize("pattern", ["", "/*.txt", "/**"])
def test_a_listing_has_every_page_and_no_marker_of_a_folder(bucket, pattern):
    for number in range(3):
        bucket.fs.pipe_file(f"{bucket.path}/{number}.txt", b"")
    marker = {"name": f"{bucket.path.partition('/')[2]}/", "size": "0", "kind": "storage#object"}

    def one_on_each_page(request):
        if not request.path.partition("?")[0].endswith("/o"):
            return None
        items = [marker, *json.loads(request.ask_server().data)["items"]]
        items = [item for item in items if item["name"].startswith(request.query["prefix"])]
        number = int(request.query.get("pageToken", 0))
        page = {"kind": "storage#objects", "items": items[number : number + 1]}
        page |= {"nextPageToken": str(number + 1)} if number + 1 < len(items) else {}
        return Reply(200, {}, json.dumps(page).encode())

    bucket.proxy.answer = one_on_each_page
    paths = list(Dataset.list_files(bucket.url + pattern, **bucket.proxied))
    assert paths == [f"{bucket.url}/{number}.txt" for number in range(3)]


def test_a_range_carries_the_login_and_the_payer_and_follows_our_retry_policy(bucket):
    bucket.fs.pipe_file(f"{bucket.path}/a.txt", b"one")
    replies, logins = [Reply(503, {})] * 3, set()

    def answer(request):
        logins.add((request.headers["Authorization"], request.query.get("userProject")))
        return replies.pop() if replies else None

    from google.oauth2.credentials import Credentials

    bucket.proxy.answer = answer
    login = {"token": Credentials("dummy-token"), "requester_pays": "payer"}
    options = bucket.proxied["storage_options"] | login
    assert list(aiodata.read_lines(f"{bucket.url}/a.txt", storage_options=options)) == ["one"]
    assert logins == {("Bearer dummy-token", "payer")} and len(bucket.proxy.requests) == 4


async def test_a_writer_that_fails_cancels_its_upload(bucket):
    cancelled = []

    def cancel(request):
        if request.command == "DELETE" and "upload_id" in request.query:
            cancelled.append(request.path)
            return Reply(499, {})
        return None

    bucket.proxy.answer = cancel
    ds = Dataset.range(-20, 1).map(lambda number: bytes(1 << 20) + b"%f" % (1 / number))
    with pytest.raises(ZeroDivisionError):
        await aiodata.write_tfrecord(ds, f"{bucket.url}/t", **bucket.proxied)
    assert len(cancelled) == 1 and bucket.fs.find(bucket.path) == []
