"""No password, signature or token gets into a checkpoint, a plan, a log or an error."""

import base64
import logging
import socket
import traceback

import pytest

import aiodata
from aiodata import Dataset, Retry
from aiodata.codec import values
from aiodata.engine.checkpoint.stored import read_checkpoint
from aiodata.urls import redacted
from support.web_server import web_server

SECRET = "s3cr3t-f00d"
QUICK = {"retry": Retry(1, backoff=0)}


@pytest.fixture
def server():
    with web_server() as server:
        yield server


def signed(server, count, signature):
    paths = [
        f"/f{i}.txt?id={i}&Expires={len(signature)}&Signature={signature}" for i in range(count)
    ]
    server.files = {path: b"%d a\n%d b\n%d c\n" % (i, i, i) for i, path in enumerate(paths)}
    return [server.url + path for path in paths]


@pytest.mark.parametrize(
    ("url", "public"),
    [
        ("ftp://me:pw@host/a", "ftp://me@host/a"),
        ("https://token@host/a", "https://host/a"),
        ("abfss://data@acct.dfs.core.windows.net/a", "abfss://data@acct.dfs.core.windows.net/a"),
        ("https://h/a?X-Amz-Date=1&X-Amz-Signature=2&versionId=3", "https://h/a?versionId=3"),
        ("https://h/a?sv=1&se=2&sp=r&sig=3", "https://h/a"),
        ("https://h/a?sp=1&access_token=2", "https://h/a?sp=1"),
        ("zip://a@2::sftp://me:p@w@host/a.zip", "zip://a@2::sftp://me@host/a.zip"),
        ("hf://datasets/me/set@v1/a", "hf://datasets/me/set@v1/a"),
        ("local?token=1", "local?token=1"),
    ],
)
def test_only_the_secret_parts_of_a_url_go(url, public):
    assert redacted(url) == public


PIPELINES = {
    "list": aiodata.read_lines,
    "shuffled": lambda urls: aiodata.read_lines(Dataset.list_files(urls, shuffle=True, seed=0)),
    "sequence": lambda urls: aiodata.read_lines(Dataset.from_sequence(urls).shuffle(9, seed=0)),
    "interleave": lambda urls: Dataset.list_files(urls).interleave(aiodata.read_lines, 3),
    "slices": lambda urls: Dataset.from_tensor_slices(urls).interleave(aiodata.read_lines, 3),
}


@pytest.mark.parametrize("count", [5, 70])
@pytest.mark.parametrize("make", PIPELINES.values(), ids=PIPELINES)
async def test_a_checkpoint_has_no_signature_and_resumes_under_a_fresh_one(server, make, count):
    ds = make(signed(server, count, SECRET))
    expected = await make(signed(server, count, SECRET)).to_list()
    async with ds.open() as it:
        seen = [await anext(it) for _ in range(4)]
        state = await it.checkpoint()
        shown = f"{ds.explain()} {ds!r} {it.stats()}"
    assert SECRET.encode() not in values.encode(read_checkpoint(state, False))
    assert SECRET not in shown
    async with make(signed(server, count, "fresh")).open(resume=state) as it:
        assert seen + [line async for line in it] == expected


async def test_a_signature_that_only_a_function_knows_is_kept_with_a_warning(server, caplog):
    urls = signed(server, 2, SECRET)
    ds = aiodata.read_lines(Dataset.range(2).map(urls.__getitem__))
    async with ds.open() as it:
        await anext(it)
        state = await it.checkpoint()
    assert "holds the signed URLs" in caplog.text and SECRET not in caplog.text
    async with ds.open(resume=state) as it:
        assert len([line async for line in it]) == 5


def everything_about(error):
    return "".join(traceback.format_exception(error)) + repr(error) + repr(vars(error))


@pytest.mark.parametrize("fault", [403, 404, 503, "refused", "redirects", "damage", "garbage"])
@pytest.mark.parametrize("place", ["query", "password", "header"])
async def test_errors_and_logs_have_none(server, caplog, fault, place):
    caplog.set_level(logging.DEBUG, "aiodata")
    path = f"/a?token={SECRET}" if place == "query" else "/a"
    server.files[path], url = b"{", server.url + path
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        if fault == "refused":
            url = f"http://127.0.0.1:{closed.getsockname()[1]}{path}"
        elif fault == "redirects":
            server.statuses += [302] * 99
            server.headers["Location"] = f"/b?Signature={SECRET}"
        elif fault == "garbage":
            server.on_request = lambda handler: handler.wfile.write(b"garbage\r\n\r\n")
        elif fault != "damage":
            server.statuses += [fault] * 9
        if place == "password":
            url = url.replace("//", f"//me:{SECRET}@")
        options = {"headers": {"Authorization": f"Bearer {SECRET}"}} if place == "header" else {}
        with pytest.raises(Exception, match="127.0.0.1") as caught:
            await aiodata.read_jsonl(url, storage_options={**QUICK, **options}).to_list()
    text = everything_about(caught.value) + caplog.text
    assert SECRET not in text and base64.b64encode(f"me:{SECRET}".encode()).decode() not in text


def test_a_plan_does_not_show_the_password_of_a_cache():
    assert SECRET not in Dataset.range(1).cache(f"ftp://me:{SECRET}@127.0.0.1/cache").explain()
