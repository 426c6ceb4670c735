"""No password, signature or token gets into a checkpoint, a plan, a log or an error."""

import asyncio
import base64
import logging
import re
import socket
import traceback
import warnings
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import fsspec
import numpy as np
import pytest
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

import aiodata
from aiodata import Dataset, Options, Retry
from aiodata.codec import values
from aiodata.engine.checkpoint.manifest import read_checkpoint
from aiodata.errors import describe
from aiodata.urls import redacted, redacted_text, without_signature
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
        ("https://h/a?X-Amz-Date=1&X-Amz-Signature=2&versionId=3", "https://h/a?versionId=~"),
        ("https://h/a?sv=1&se=2&sp=r&sig=3", "https://h/a"),
        ("https://h/a?sp=1&access_token=2", "https://h/a?sp=~"),
        ("https://h/a?f00d&key=&b64==", "https://h/a?~&~&~"),
        ("zip://a::https://h/a.zip?key=1", "zip://a::https://h/a.zip?key=~"),
        ("s3://b/year=202?/month=1/t-?????", "s3://b/year=202?/month=1/t-?????"),
        ("zip://a@2::sftp://me:p@w@host/a.zip", "zip://a@2::sftp://me@host/a.zip"),
        ("hf://datasets/me/set@v1/a", "hf://datasets/me/set@v1/a"),
        ("local?token=1", "local?token=1"),
    ],
)
def test_only_the_secret_parts_of_a_url_go(url, public):
    assert re.sub("~[0-9a-f]{16}", "~", redacted(url)) == public
    assert redacted(redacted(url)) == redacted(without_signature(url)) == redacted(url)
    assert redacted_text(f"at {url}, and {url!r}.") == f"at {redacted(url)}, and {redacted(url)!r}."


def test_urls_that_differ_in_a_value_stay_distinct():
    assert len({redacted(f"https://h/get?key={number}") for number in range(1000)}) == 1000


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


@dataclass
class Job:
    url: str
    label: int


def signer(urls):
    async def sign(number):
        return urls[number]

    return sign


def numbers(urls):
    return Dataset.range(len(urls))


read = aiodata.read_lines
MADE = {
    "map": lambda urls: read(numbers(urls).map(urls.__getitem__)),
    "parallel": lambda urls: read(numbers(urls).map(signer(urls), 4), num_parallel_reads=3),
    "shuffle": lambda urls: read(numbers(urls).map(signer(urls)).shuffle(5, seed=0).prefetch(2)),
    "repeat": lambda urls: read(numbers(urls).map(signer(urls)).shuffle(5, seed=0).repeat(2)),
    "filter": lambda urls: read(
        numbers(urls).map(signer(urls)).shuffle(5, seed=0).filter(lambda url: "f3" not in url)
    ),
    "bytes": lambda urls: read(numbers(urls).map(lambda i: urls[i].encode()).shuffle(5, seed=0)),
    "batches": lambda urls: read(
        numbers(urls).batch(4).map(lambda some: np.array(urls)[some]).prefetch(2).unbatch()
    ),
    "lists": lambda urls: read(Dataset.range(2).flat_map(lambda half: urls[half::2])),
    "generator": lambda urls: read(Dataset.from_generator(lambda: iter(urls), replayable=True)),
    "interleave": lambda urls: numbers(urls).map(signer(urls)).prefetch(2).interleave(read, 3),
    "parallel interleave": lambda urls: (
        numbers(urls).map(signer(urls)).interleave(read, 3, num_parallel_calls=2)
    ),
    "records": lambda urls: (
        numbers(urls)
        .map(lambda i: Job(urls[i], i))
        .shuffle(5, seed=0)
        .flat_map(lambda job: read(job.url).map(lambda line: (line, job.label)))
    ),
    "inside": lambda urls: numbers(urls).interleave(lambda i: read(urls[i]), 3),
    "inner map": lambda urls: Dataset.range(2).interleave(
        lambda half: read(Dataset.range(half, 8, 2).map(signer(urls)).shuffle(3, seed=0)), 2
    ),
    "inner list": lambda urls: Dataset.range(2).flat_map(
        lambda half: Dataset.from_sequence(urls[half::2]).shuffle(3, seed=0).interleave(read, 2)
    ),
}


def has_no_secret(state, secret=SECRET):
    stored = values.encode(read_checkpoint(state, False))
    return secret.encode() not in stored and secret.encode("utf-32-le") not in stored


@pytest.mark.parametrize("kind", ["values", "positions"])
@pytest.mark.parametrize("make", MADE.values(), ids=MADE)
async def test_urls_that_the_pipeline_signs_are_signed_again_on_a_resume(server, make, kind):
    def opened(secret, state):
        ds = make(signed(server, 8, secret))
        return ds.with_options(Options(checkpoint=kind)).open(resume=state)

    expected = await make(signed(server, 8, SECRET)).to_list()
    seen, state = [], None
    for run, count in enumerate([4, 0, 7, 1]):  # each signature has expired by the next run
        async with opened(f"{SECRET}{run}", state) as it:
            seen += [await anext(it) for _ in range(count)]
            state = await it.checkpoint()
        assert has_no_secret(state)
    async with opened("fresh", state) as it:
        assert seen + [line async for line in it] == expected


@pytest.mark.parametrize("reads", [read, lambda urls: urls.interleave(read, 2)])
async def test_signed_urls_are_made_again_on_other_workers(server, reads):
    def worker(secret, count, index):
        urls = signed(server, 8, secret)
        return reads(numbers(urls).auto_shard(count, index).map(signer(urls)).shuffle(2, seed=0))

    expected = await worker(SECRET, 1, 0).to_list()
    seen, states = [], []
    for index in range(2):
        async with worker(SECRET, 2, index).open() as it:
            seen += [await anext(it) for _ in range(4)]
            states.append(await it.checkpoint())
    assert all(map(has_no_secret, states))
    for index in range(3):
        async with worker("fresh", 3, index).open(resume=states) as it:
            seen += [line async for line in it]
    assert sorted(seen) == sorted(expected)


async def test_signed_urls_from_a_file_are_read_from_it_again(server, tmp_path):
    (tmp_path / "urls.txt").write_text("\n".join(signed(server, 8, SECRET)))
    ds = read(read(tmp_path / "urls.txt").shuffle(9, seed=0))
    async with ds.open() as it:
        seen = [await anext(it) for _ in range(4)]
        state = await it.checkpoint()
    assert has_no_secret(state)
    async with ds.open(resume=state) as it:
        seen += [line async for line in it]
    assert len(seen) == len(set(seen)) == 24


async def test_a_url_that_is_not_made_again_is_refused_by_name(server):
    urls = signed(server, 4, SECRET)
    async with read(Dataset.range(2).map(signer(urls))).open() as it:
        await anext(it)
        state = await it.checkpoint()
    with pytest.raises(aiodata.CheckpointError, match=r"f0\.txt\?id=~\w+\. .* did not give"):
        async with read(Dataset.range(2).map(signer(urls[2:]))).open(resume=state) as it:
            [line async for line in it]


async def test_a_failing_signer_is_reported_once_for_each_name(server):
    urls, failures = signed(server, 4, SECRET), []
    del urls[3]
    names = Dataset.from_sequence([3, 0, 1, 3, 2]).map(signer(urls))
    ds = read(names).ignore_errors(on_error=failures.append)
    async with ds.open() as it:
        seen = [await anext(it) for _ in range(4)]
        state = await it.checkpoint()
    async with ds.open(resume=state) as it:
        assert len(seen + [line async for line in it]) == 9
    assert len(failures) == 2


async def test_signed_urls_in_the_data_are_kept(server, tmp_path):
    urls = signed(server, 6, SECRET)
    (tmp_path / "0.txt").write_text("\n".join(urls))
    paths = Dataset.range(1).map(lambda i: tmp_path / f"{i}.txt")
    ds = paths.interleave(lambda path: read(path).shuffle(9, seed=0), 1)
    async with ds.open() as it:
        first = await anext(it)
        state = await it.checkpoint()
    async with ds.open(resume=state) as it:
        assert sorted([first] + [url async for url in it]) == urls


async def test_an_interleave_that_has_opened_nothing_yet_holds_no_signature(server):
    urls, signing, go_on = signed(server, 4, SECRET), asyncio.Event(), asyncio.Event()

    async def sign(number):
        if number == 2:
            signing.set()
            await go_on.wait()
        return urls[number]

    ds = numbers(urls).map(sign, 2).shuffle(4, seed=0).interleave(read, 2)
    async with ds.open() as it:
        first = asyncio.ensure_future(anext(it))
        await signing.wait()
        state = await it.checkpoint(wait=False)
        go_on.set()
        expected = [await first] + [line async for line in it]
    assert has_no_secret(state)
    async with ds.open(resume=state) as it:
        assert [line async for line in it] == expected


async def test_block_shuffle_resumes_under_fresh_signatures(server):
    def shuffled(secret):
        urls = signed(server, 4, secret)
        return read(numbers(urls).map(signer(urls))).block_shuffle(seed=0)

    expected = await shuffled(SECRET).to_list()
    async with shuffled(SECRET).open() as it:
        seen = [await anext(it) for _ in range(4)]
        state = await it.checkpoint()
    assert has_no_secret(state)
    async with shuffled("fresh").open(resume=state) as it:
        assert seen + [line async for line in it] == expected


def everything_about(error):
    return "".join(traceback.format_exception(error)) + repr(error) + repr(vars(error))


@pytest.mark.parametrize("fault", [403, 404, 503, "refused", "redirects", "damage", "garbage"])
@pytest.mark.parametrize("place", ["token", "key", "password", "header"])
async def test_errors_and_logs_have_none(server, caplog, fault, place):
    caplog.set_level(logging.DEBUG, "aiodata")
    path = f"/a?{place}={SECRET}" if place in ("token", "key") else "/a"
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
        options = {"headers": {"X-Tenant": SECRET}} if place == "header" else {}
        with pytest.raises(Exception, match="127.0.0.1") as caught:
            await aiodata.read_jsonl(url, storage_options={**QUICK, **options}).to_list()
    text = everything_about(caught.value) + caplog.text
    assert SECRET not in text and base64.b64encode(f"me:{SECRET}".encode()).decode() not in text


def test_a_plan_does_not_show_the_password_of_a_cache():
    assert SECRET not in Dataset.range(1).cache(f"ftp://me:{SECRET}@127.0.0.1/cache").explain()


def served(server, query):
    """Six files of three lines, at the addresses that `query` gives."""
    paths = [f"/{query(i)}" for i in range(6)]
    server.files = {path: b"%d a\n%d b\n%d c\n" % (i, i, i) for i, path in enumerate(paths)}
    return [server.url + path for path in paths]


SOURCES = {**PIPELINES, "made": MADE["shuffle"], "made inside": MADE["inside"]}


@pytest.mark.parametrize("name", ["key", "page_token"])
@pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)
async def test_urls_that_differ_only_in_a_secret_resume_as_themselves(server, make, name):
    urls = served(server, lambda i: f"get?{name}={SECRET}{i}")
    expected = await make(urls).to_list()
    async with (ds := make(urls)).open() as it:
        seen = [await anext(it) for _ in range(4)]
        state = await it.checkpoint()
        assert SECRET not in f"{ds.explain()} {ds!r} {it.stats()} {it.stats()!r}"
    assert has_no_secret(state)
    async with make(urls).open(resume=state) as it:
        assert seen + [line async for line in it] == expected


@pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)
async def test_a_fresh_token_for_the_same_address_resumes(server, make):
    expected = await make(urls := served(server, lambda i: f"{i}?token={SECRET}")).to_list()
    async with make(urls).open() as it:
        seen = [await anext(it) for _ in range(4)]
        state = await it.checkpoint()
    async with make(served(server, lambda i: f"{i}?token=fresh")).open(resume=state) as it:
        assert seen + [line async for line in it] == expected


async def test_fresh_tokens_that_alone_name_the_files_are_not_guessed_at(server):
    async with MADE["shuffle"](served(server, lambda i: f"get?token=a{i}")).open() as it:
        await anext(it)
        state = await it.checkpoint()
    ds = MADE["shuffle"](served(server, lambda i: f"get?token=b{i}"))
    with pytest.raises(aiodata.CheckpointError, match="did not give that URL again"):
        async with ds.open(resume=state) as it:
            [line async for line in it]


async def test_a_listed_url_among_other_texts_is_not_stored():
    ds = Dataset.from_sequence(["a", f"https://h/a?key={SECRET}", "b", "c"]).shuffle(9, seed=0)
    async with ds.repeat(9).open() as it:
        states = [(await anext(it), await it.checkpoint())[1] for _ in range(8)]
    assert all(map(has_no_secret, states))


@pytest.mark.parametrize("kind", ["lines", "jsonl", "csv", "tfrecord", "parquet", "webdataset"])
@pytest.mark.parametrize("content", [None, b"\x1f\x8b\x08" + bytes(99)])
def test_no_reader_shows_a_key_for_a_missing_or_damaged_file(server, kind, content):
    server.files[f"/a?key={SECRET}"] = content
    with pytest.raises(Exception, match=r"/a\?key=~") as caught:
        list(getattr(aiodata, f"read_{kind}")(f"{server.url}/a?key={SECRET}"))
    assert SECRET not in everything_about(caught.value)


def failed_request():
    url = URL(f"https://h/v1?key={SECRET}")
    headers = CIMultiDictProxy(CIMultiDict({"X-Tenant": SECRET, "Other": f"it's {SECRET}"}))
    return aiohttp.ClientResponseError(aiohttp.RequestInfo(url, "GET", headers), (), status=503)


@dataclass
class Refused(Exception):
    password: str

    def __str__(self):
        return "503"


ERRORS = {
    "aiohttp": failed_request(),
    "as an argument": RuntimeError("failed", failed_request()),
    "as text": RuntimeError(f"failed: {failed_request()!r}"),
    "in a group": ExceptionGroup("some", [ValueError(), failed_request()]),
    "in a field": Refused(SECRET),
    "path alone": OSError(f"Max retries exceeded with url: /v1?q=1&k={SECRET} (Caused by 503)"),
    "dict": OSError(503, {"headers": {"a": "b", "X-Tenant": SECRET}}),
    "bad header": ValueError(f"503: Invalid header value b'{SECRET}\\n'"),
    "bearer": OSError(f"503 for Bearer {SECRET}"),
}


@pytest.mark.parametrize("error", ERRORS.values(), ids=ERRORS)
def test_an_error_is_described_and_logged_without_what_its_request_held(error, caplog):
    logger = logging.getLogger("aiodata")
    logger.warning("%r, %s, %d times", error, error, 2)
    logger.warning(error)
    logger.warning("failed", exc_info=error)
    for text in (describe(error), *(caplog.handler.format(each) for each in caplog.records[:2])):
        assert "503" in text
    assert SECRET not in describe(error) + caplog.text + repr([*map(vars, caplog.records)])
    assert describe(error).startswith(type(error).__name__)


@pytest.mark.parametrize("name", ["Signature", "key"])
async def test_a_cache_holds_no_secret_and_a_fresh_signature_finds_it(server, tmp_path, name):
    def cached(secret):
        return read(served(server, lambda i: f"{i}?{name}={secret}")).cache(tmp_path / "cache")

    expected = await cached(SECRET).to_list()
    (file,) = tmp_path.iterdir()
    before = file.stat().st_ino
    assert SECRET.encode() not in file.read_bytes()
    assert await cached("fresh" if name == "Signature" else SECRET).to_list() == expected
    assert file.stat().st_ino == before


def test_a_cache_notices_a_change_of_a_url_that_was_opened_as_it_ran(server, tmp_path):
    def cached():
        urls = Dataset.from_sequence([server.url])
        return urls.flat_map(lambda url: read(f"{url}/a")).cache(tmp_path / "cache")

    server.files["/a"] = b"old"
    assert list(cached()) == ["old"]
    server.files["/a"] = b"new"
    with warnings.catch_warnings(action="ignore"):
        assert list(cached()) == ["new"]


SAMPLES = Path(__file__).parent.parent / "data" / "urls-v2"


def sample(name, signature):
    """The pipelines of those checkpoints. Each was taken after four lines, on signature "old"."""
    urls = [f"memory://urls/{i}.txt?id={i}&Signature={signature}" for i in range(70)]
    for number, url in enumerate(urls):
        fsspec.filesystem("memory").pipe_file(url, b"%d a\n%d b\n%d c\n" % ((number,) * 3))
    if name == "made":
        return read(Dataset.range(8).map(lambda i: urls[i]).shuffle(5, seed=0))
    return read(Dataset.list_files(urls[: 70 if name == "long" else 8], shuffle=True, seed=0))


@pytest.mark.parametrize("name", ["short", "made", "long"])
def test_a_released_checkpoint_that_shows_query_values_resumes(name):
    state = (SAMPLES / f"{name}.state").read_bytes()
    assert list(sample(name, "fresh").open_sync(resume=state)) == list(sample(name, "fresh"))[4:]
