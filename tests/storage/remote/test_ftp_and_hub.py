"""fsspec's FTP client against a real server, and the Hub's client against a stand-in."""

import itertools
import json
import os
import re
import subprocess
import sys
from urllib.parse import unquote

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
    """Knows the few calls that listing and reading make. It redirects to `.cdn` for a large file,
    with a signature that holds until `.epoch` changes, and only for the range that was named."""
    contents = {"data/a.bin": os.urandom(9 << 20), "data/sub/b.bin": bytes(1024), "data/empty": b""}
    files = [{"type": "file", "path": p, "size": len(d), "oid": "0"} for p, d in contents.items()]
    tree = [*files, *({"type": "directory", "path": p, "oid": "0"} for p in ("data", "data/sub"))]

    def on_request(handler):
        assert handler.headers["Authorization"] == "Bearer hf_dummy"
        path, _, query = handler.path.replace("%2F", "/").partition("?")
        if path.startswith("/api/datasets/me/set"):
            answer = {"id": "me/set"}
            if "/tree/main" in path:
                folder = f"{path.partition('/tree/main')[2]}/".lstrip("/")
                answer = [entry for entry in tree if entry["path"].startswith(folder)]
                if "recursive=true" not in query.lower():
                    answer = [entry for entry in answer if "/" not in entry["path"][len(folder) :]]
            server.files[handler.path] = json.dumps(answer).encode()
        elif path.startswith("/api/"):
            return 404, {"X-Error-Code": "RepoNotFound"}
        elif server.refusals:
            server.refusals -= 1
            return 429, {"RateLimit": '"resolvers";r=0;t=240'}
        elif path.endswith("a.bin"):
            signed = f"/a?Signature={server.epoch}-{handler.headers.get('Range', 'any')}"
            return 302, {"Location": cdn.url + signed}
        return None

    def on_download(handler):
        server.tokens_at_cdn += "Authorization" in handler.headers
        epoch, _, span = unquote(handler.path).partition("=")[2].partition("-")
        cdn.files[handler.path] = contents["data/a.bin"]
        is_valid = int(epoch) == server.epoch and span in ("any", handler.headers["Range"])
        return None if is_valid else (403, {})

    with web_server() as server, web_server() as cdn:
        server.files.update({f"/datasets/me/set/resolve/main/{p}": d for p, d in contents.items()})
        server.on_request, cdn.on_request = on_request, on_download
        server.cdn, server.contents = cdn, contents
        server.epoch = server.refusals = server.tokens_at_cdn = 0
        server.options = {"storage_options": {"endpoint": server.url, "token": "hf_dummy"}}
        yield server


def read_hub(hub, path="data/a.bin"):
    return aiodata.read_fixed_length(f"hf://datasets/me/set/{path}", 1024, **hub.options)


def from_the_range(hub, number, action):
    """Calls `action` once, when the server of large files gets its request of that number."""
    answer, numbers = hub.cdn.on_request, itertools.count(1)
    hub.cdn.on_request = lambda handler: (next(numbers) == number and action(), answer(handler))[1]


def test_the_hub_is_listed_and_read(hub):
    data = hub.contents["data/a.bin"] + hub.contents["data/sub/b.bin"]
    assert b"".join(read_hub(hub, "data")) == data


def test_a_file_of_the_hub_is_read_in_one_version(hub):
    from_the_range(hub, 3, lambda: hub.contents.update({"data/a.bin": bytes(9 << 20)}))
    with pytest.raises(RuntimeError, match="replaced"):
        list(read_hub(hub))


def test_the_ranges_of_a_large_file_do_not_count_against_the_rate_limit(hub):
    assert b"".join(read_hub(hub)) == hub.contents["data/a.bin"]
    assert len(hub.cdn.requests) > 8 and hub.tokens_at_cdn == 0
    assert sum("/resolve/" in path for path, _ in hub.requests) == 2
    assert sum("/api/" in path for path, _ in hub.requests) == 1


def test_an_address_that_has_expired_is_asked_for_again(hub):
    from_the_range(hub, 4, lambda: setattr(hub, "epoch", 1))
    assert b"".join(read_hub(hub)) == hub.contents["data/a.bin"]


def test_the_hub_is_waited_for_as_long_as_it_says(hub, waits):
    hub.refusals = 1
    assert b"".join(read_hub(hub, "data/sub/b.bin")) == bytes(1024)
    assert waits == [241]


def test_a_mistyped_repository_is_not_taken_for_a_missing_checkpoint(hub):
    assert aiodata.load_checkpoint("hf://datasets/me/set/state", **hub.options) is None
    with pytest.raises(FileNotFoundError, match="repository not found"):
        aiodata.load_checkpoint("hf://datasets/me/mistyped/state", **hub.options)
