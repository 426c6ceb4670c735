"""Reading, listing and writing against SeaweedFS, a real S3 server, on loopback."""

import json
import os
import socket
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import fsspec
import pytest

import aiodata
from aiodata import Dataset
from aiodata.storage import retrying

pytestmark = pytest.mark.heavy

KEY, SECRET = "test-key", "test-secret"


def free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in sockets]


def options_for(port, secret=SECRET):
    return {
        "key": KEY,
        "secret": secret,
        "endpoint_url": f"http://127.0.0.1:{port}",
        "client_kwargs": {"region_name": "us-east-1"},
        "config_kwargs": {"retries": {"total_max_attempts": 1}},
    }


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seaweed")
    identity = {
        "name": "test",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [
        f"{part}.port{kind}"
        for part in ("s3", "master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = ["weed", "server", "-s3", f"-s3.config={folder}/s3.json", f"-dir={folder}"]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
    command += ["-s3.port.iceberg=0"]
    command += ["-master.volumeSizeLimitMB=128", "-volume.max=32", "-volume.minFreeSpace=0"]
    command += [f"-{name}={number}" for name, number in ports.items()]
    with (
        open(folder / "log", "wb") as log,
        subprocess.Popen(command, stdout=log, stderr=log, cwd=folder) as server,
    ):
        try:
            fs, deadline = (
                fsspec.filesystem("s3", **options_for(ports["s3.port"])),
                time.time() + 120,
            )
            while True:
                try:
                    fs.makedirs("bucket", exist_ok=True)
                    fs.pipe_file("bucket/ready", b"ready")
                    break
                except Exception:
                    alive = server.poll() is None and time.time() < deadline
                    assert alive, (folder / "log").read_text()[-3000:]
                    time.sleep(0.2)
            yield ports["s3.port"]
        finally:
            server.kill()
            for number in ports.values():
                for path in Path("/tmp").glob(f"seaweedfs-*-{number}.sock"):
                    path.unlink()


@pytest.fixture
def s3(port):
    return {"storage_options": options_for(port)}


def listing(s3, folder):
    fs = fsspec.filesystem("s3", **s3["storage_options"])
    return sorted(f"s3://{name}" for name in fs.ls(folder, refresh=True))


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
async def test_every_format_is_written_listed_and_read(s3, kind, suffix, make):
    folder = f"s3://bucket/{kind} [1]"
    write, read = getattr(aiodata, f"write_{kind}"), getattr(aiodata, f"read_{kind}")
    paths = await write(Dataset.range(30).map(make), f"{folder}/t", 3, suffix=suffix, **s3)
    assert listing(s3, folder) == paths
    expected = [make(i) for shard in range(3) for i in range(shard, 30, 3)]
    for files in (f"{folder}/t@3", f"{folder}/*", paths):
        assert await read(files, **s3).to_list() == expected


async def test_a_large_file_is_uploaded_in_parts_and_resumed_from_an_offset(s3):
    records = [os.urandom(1 << 20) for _ in range(60)]
    paths = await aiodata.write_tfrecord(Dataset.from_sequence(records), "s3://bucket/big/t", **s3)
    ds = aiodata.read_tfrecord(paths, **s3)
    async with ds.open() as it:
        seen = [await anext(it) for _ in range(40)]
        state = await it.checkpoint()
    async with ds.open(resume=state) as it:
        assert seen + [record async for record in it] == records


async def test_a_set_is_replaced_whole_or_not_at_all(s3):
    base = "s3://bucket/replace/t"
    old = await aiodata.write_jsonl(Dataset.range(3), base, 3, **s3)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        await aiodata.write_jsonl(Dataset.range(9), base, 3, **s3)
    with pytest.raises(ZeroDivisionError):
        failing = Dataset.range(-2, 2).map(lambda i: 1 / i)
        await aiodata.write_jsonl(failing, base, 3, overwrite=True, **s3)
    assert listing(s3, "bucket/replace") == old
    new = await aiodata.write_jsonl(Dataset.range(5, 7), base, 2, overwrite=True, **s3)
    assert listing(s3, "bucket/replace") == new
    assert await aiodata.read_jsonl(f"{base}@2", **s3).to_list() == [5, 6]
    fsspec.filesystem("s3", **s3["storage_options"]).rm_file(new[1])
    with pytest.raises(FileNotFoundError, match="t-00001-of-00002"):
        await aiodata.read_jsonl(f"{base}*", **s3).to_list()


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
