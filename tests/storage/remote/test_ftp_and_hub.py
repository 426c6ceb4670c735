"""fsspec's FTP client against a real server, and the Hub's client against a stand-in."""

import json
import os
import re
import subprocess
import sys

import pytest

import aiodata
from aiodata import Dataset
from aiodata.storage.remote.stores import base
from support.web_server import web_server

pytestmark = pytest.mark.heavy


@pytest.fixture
def ftp(tmp_path):
    (root := tmp_path / "root").mkdir()
    command = [sys.executable, "-m", "pyftpdlib", "-i", "127.0.0.1", "-p", "0", "-d", root]
    command += ["-w", "-u", "me", "-P", "pass-w0rd"]
    with open(tmp_path / "log", "w") as log, subprocess.Popen(command, stderr=log) as server:
        try:
            while not (port := re.search(r"127.0.0.1:(\d+)", (tmp_path / "log").read_text())):
                assert server.poll() is None
            yield f"ftp://me:pass-w0rd@127.0.0.1:{port[1]}", root
        finally:
            server.kill()


async def test_ftp_which_cannot_copy_is_written_replaced_and_read(ftp, monkeypatch):
    monkeypatch.setattr(base, "PART_BYTES", 100_000)
    url, root = ftp
    await aiodata.write_jsonl(Dataset.range(9), f"{url}/d/e/t", 3)
    rows = [os.urandom(500).hex() for _ in range(600)]
    paths = await aiodata.write_lines(
        Dataset.from_sequence(rows), f"{url}/d/e/t", 2, overwrite=True
    )
    assert sorted(os.listdir(root / "d/e")) == [path.rpartition("/")[2] for path in paths]
    ds = aiodata.read_lines(f"{url}/d", num_parallel_reads=2)
    async with ds.open() as it:
        seen = [await anext(it) for _ in range(100)]
        state = await it.checkpoint()
    assert b"pass-w0rd" not in state
    assert aiodata.load_checkpoint(f"{url}/state") is None
    for _ in range(2):
        aiodata.save_checkpoint(f"{url}/state", state)
    async with ds.open(resume=aiodata.load_checkpoint(f"{url}/state")) as it:
        assert seen + [row async for row in it] == rows[::2] + rows[1::2]


@pytest.fixture
def hub():
    """Knows the few calls that listing and reading make."""
    contents = {"data/a.bin": os.urandom(3 << 20), "data/sub/b.bin": bytes(1024), "data/empty": b""}
    files = [{"type": "file", "path": p, "size": len(d), "oid": "0"} for p, d in contents.items()]
    tree = [*files, *({"type": "directory", "path": p, "oid": "0"} for p in ("data", "data/sub"))]

    def on_request(handler):
        assert handler.headers["Authorization"] == "Bearer hf_dummy"
        path, _, query = handler.path.replace("%2F", "/").partition("?")
        if path.startswith("/api/"):
            answer = {"id": "me/set"}
            if "/tree/main" in path:
                folder = f"{path.partition('/tree/main')[2]}/".lstrip("/")
                answer = [entry for entry in tree if entry["path"].startswith(folder)]
                if "recursive=true" not in query.lower():
                    answer = [entry for entry in answer if "/" not in entry["path"][len(folder) :]]
            server.files[handler.path] = json.dumps(answer).encode()

    with web_server() as server:
        server.files.update({f"/datasets/me/set/resolve/main/{p}": d for p, d in contents.items()})
        server.on_request = on_request
        yield server, contents


def test_the_hub_is_listed_and_read_by_ranges_of_one_version(hub):
    server, contents = hub
    options = {"endpoint": server.url, "token": "hf_dummy"}
    ds = aiodata.read_fixed_length("hf://datasets/me/set/data", 1024, storage_options=options)
    assert b"".join(ds) == contents["data/a.bin"] + contents["data/sub/b.bin"]
    path, answer_api = "/datasets/me/set/resolve/main/data/a.bin", server.on_request

    def replace(handler):
        answer_api(handler)
        if server.requests[-1][1]:
            server.files[path] = bytes(3 << 20)

    server.on_request = replace
    with pytest.raises(RuntimeError, match="replaced"):
        list(ds)
