"""A cache or a finished job answers only for what it was made from, and is not made for nothing."""

import functools
import json
import os
import random
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import fsspec
import numpy as np
import pytest

import aiodata
from aiodata import CheckpointError, Dataset, Roll
from aiodata.io.provenance import files

pytestmark = pytest.mark.filterwarnings("ignore::aiodata.AiodataWarning")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


async def job(ds, rows=200, **options):
    paths = await aiodata.write_jsonl(ds, "out/p", roll=Roll(rows, **options))
    return await aiodata.read_jsonl(paths).to_list()


@pytest.fixture(params=["cache", "snapshot", "job"])
def result(request):
    """The elements of a dataset, through something that stores them. A job may refuse first."""

    async def of_job(ds):
        try:
            return await job(ds)
        except CheckpointError as error:
            if "overwrite=True" not in error.__notes__[-1]:
                raise
            await aiodata.write_jsonl(ds, "out/p", roll=Roll(200), overwrite=True)
            return await aiodata.read_jsonl("out").to_list()

    if request.param == "job":
        return of_job
    return lambda ds: getattr(ds, request.param)("out/it").to_list()


def stored_files():
    return {path: path.stat().st_mtime_ns for path in Path("out").rglob("*") if path.is_file()}


async def assert_kept(result, ds, elements):
    before = stored_files()
    assert before
    assert await result(ds) == elements
    assert stored_files() == before


async def test_other_data_and_other_functions(result):
    for words, change in [("ab", str.upper), ("cd", str.upper), ("cd", str.lower)]:
        ds = Dataset.from_sequence(list(words)).map(change)
        assert await result(ds) == list(change(words))
        await assert_kept(result, ds, list(change(words)))


@pytest.mark.parametrize(
    "value", [1.0, True, (1,), [1], np.ones(1, "i4"), np.ones(1, "u4"), {1: 1}, {"1": 1}]
)
async def test_one_value_among_many_rows(result, value):
    rows = [{"id": n, "value": 1} for n in range(300)]
    await result(Dataset.from_sequence(rows).map(repr))
    rows[150]["value"] = value
    assert await result(Dataset.from_sequence(rows).map(repr)) == list(map(repr, rows))


@pytest.mark.parametrize("hashed", [True, False])
async def test_an_edit_of_a_large_file_that_keeps_its_size(result, monkeypatch, hashed):
    monkeypatch.setattr(files, "_HASHED_BYTES", 1 << 30 if hashed else 0)
    for label, time in ((0, 1), (1, 1 if hashed else 2)):
        Path("in").write_text("".join(f"{label * (n == 1)}{' ' * 200_000}\n" for n in range(6)))
        os.utime("in", (time, time))
        assert sum(await result(aiodata.read_jsonl("in"))) == label


async def test_a_file_that_is_written_again_as_it_was_is_no_change(result):
    Path("in").write_text(text := f"1{' ' * 2_000_000}\n")
    await result(aiodata.read_jsonl("in"))
    Path("in").write_text(text)
    await assert_kept(result, aiodata.read_jsonl("in"), [1])


def load(name):
    return json.loads(Path(name).read_text())


def load_unseen(name):
    """As code in C does."""
    with files.watching(None):
        return load(name)


def names():
    return Dataset.range(1).map("data/{}.jsonl".format)


@pytest.mark.parametrize(
    "make",
    [
        lambda: names().interleave(aiodata.read_jsonl),
        lambda: aiodata.read_jsonl(names()),
        lambda: names().map(load),
        lambda: names().map(load, 2, executor="thread"),
        lambda: names().map(load).prefetch(2).cache("inner"),
        lambda: Dataset.from_sequence(["data/0.jsonl"]).map(load_unseen),
    ],
)
async def test_a_file_that_is_opened_by_name(result, make):
    os.mkdir("data")
    for value in (1, 2, 3):
        Path("data/0.jsonl").write_text(f"{value}\n")
        if value == 2:
            await make().to_list()  # An inner cache is then found full.
        assert await result(make()) == [value]
        await assert_kept(result, make(), [value])


async def test_a_file_that_appears_where_a_function_looks(result):
    def text_or_none(name):
        try:
            return Path(name).read_text()
        except FileNotFoundError:
            return None

    os.mkdir("data")
    for look, first, then in [
        (os.listdir, [], ["0"]),
        (lambda d: text_or_none(f"{d}/0"), None, ""),
    ]:
        Path("data/0").unlink(missing_ok=True)
        assert await result(Dataset.from_tensors("data").map(look)) == [first]
        Path("data/0").touch()
        assert await result(Dataset.from_tensors("data").map(look)) == [then]


async def test_what_a_function_writes_or_imports_is_no_input(result, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "imported_late", raising=False)
    Path("imported_late.py").touch()

    def call(x):
        __import__("imported_late")
        Path("scratch").write_text(str(x))
        return load("scratch")

    await result(Dataset.range(3).map(call))
    Path("scratch").write_text("other")
    Path("notes").touch()
    await assert_kept(result, Dataset.range(3).map(call), [0, 1, 2])


class Model:
    def __init__(self):
        self.weights, self.calls = np.ones(1), 0

    def __call__(self, x):
        self.calls += 1
        return x * int(self.weights[0])

    def step(self):
        self.weights = self.weights + 1


def in_a_model():
    return (model := Model()), model.step


def in_an_array():
    weights = np.ones(1)
    return lambda x: x * int(weights[0]), lambda: weights.fill(2)


def in_a_setting():
    config = SimpleNamespace(scale=1)
    return lambda x: x * config.scale, lambda: setattr(config, "scale", 2)


def in_a_library():
    from sklearn.linear_model import LinearRegression

    model = LinearRegression().fit([[0], [1]], [0, 1])
    return lambda x: round(model.predict([[x]])[0]), lambda: model.fit([[0], [1]], [0, 2])


WEIGHTS = pytest.mark.parametrize("make", [in_a_model, in_an_array, in_a_setting, in_a_library])


@WEIGHTS
@pytest.mark.parametrize("method", ["cache", "snapshot"])
async def test_weights_that_change_between_the_passes_of_one_dataset(method, make):
    score, train = make()
    ds = getattr(Dataset.range(3).map(score), method)("out/it")
    assert await ds.to_list() == [0, 1, 2]
    train()
    assert await ds.to_list() == [0, 2, 4]
    await assert_kept(Dataset.to_list, ds, [0, 2, 4])


@WEIGHTS
async def test_weights_that_change_during_the_pass_that_fills_a_cache(make):
    score, train = make()
    async with Dataset.range(3).map(score).cache("it").prefetch(0).open() as it:
        await anext(it)
        train()
        assert [x async for x in it] == [2, 4]
    assert await Dataset.range(3).map(make()[0]).cache("it").to_list() == [0, 1, 2]
    assert await Dataset.range(3).map(score).cache("it").to_list() == [0, 2, 4]


async def test_weights_that_change_while_a_job_runs():
    score, train = in_an_array()
    state = []

    class Training(aiodata.Sink):
        async def open(self):
            return state[-1] if state else None

        async def write(self, elements):
            train()

        async def commit(self, new):
            state.append(new)

    await aiodata.write(Dataset.range(3).map(score), Training)
    for fn in (score, in_an_array()[0]):
        with pytest.raises(CheckpointError, match="'map' has changed during the pass"):
            await aiodata.write(Dataset.range(3).map(fn), Training)


def tally(x, seen):
    seen[x] += 1
    return x


class Memo:
    def __init__(self):
        self.known = {}

    @functools.cached_property
    def table(self):
        return list(range(3))

    def look_up(self, x):
        if x not in self.known:
            self.known[x] = self.table[x]
        return self.known[x]

    def __call__(self, x):
        return self.look_up(x)


def with_a_default():
    return lambda x, log=[]: log.append(x) or x


@pytest.mark.parametrize(
    "make", [Model, Memo, with_a_default, lambda: functools.partial(tally, seen=Counter())]
)
async def test_counters_logs_and_memos_are_no_change(result, make):
    used = make()
    await result(Dataset.range(3).map(used))
    for fn in (used, make()):
        await assert_kept(result, Dataset.range(3).map(fn), [0, 1, 2])


async def test_a_random_generator_that_a_later_stage_shares_is_no_change():
    rng = random.Random(0)
    cached = Dataset.range(3).map(lambda _: rng.random()).cache("out/it")
    first = await cached.to_list()
    await cached.map(lambda x: x + rng.random()).to_list()
    await assert_kept(Dataset.to_list, cached, first)


async def test_an_iterator_that_has_moved_on_is_other_data():
    numbers = iter(range(4))
    for expected in ([0, 1], [2, 3]):
        assert await Dataset.range(2).map(lambda _: next(numbers)).cache("it").to_list() == expected


def failing(x):
    return 1 // (x - 4) * 0 + x


async def test_an_unfinished_job_goes_on_after_a_fix_but_not_after_an_edit_of_its_input():
    def write_input(first):
        Path("in").write_text("".join(f"{n}{' ' * 200_000}\n" for n in [0, first, 2, 3, 4, 5]))

    write_input(1)
    with pytest.raises(ZeroDivisionError):
        await job(aiodata.read_jsonl("in").map(failing), 2)
    write_input(9)
    with pytest.raises(CheckpointError, match="in has changed"):
        await job(aiodata.read_jsonl("in").map(abs))
    write_input(1)
    for _ in range(2):
        assert await job(aiodata.read_jsonl("in").map(abs)) == list(range(6))


async def test_a_finished_job_knows_the_files_that_its_earlier_runs_opened():
    for n in range(6):
        Path(str(n)).write_text(str(n))
    numbers = Dataset.range(6).map(str).map(load).prefetch(0)
    with pytest.raises(ZeroDivisionError):
        await job(numbers.map(failing), 2)
    await job(numbers.map(abs))
    Path("0").write_text("7")
    with pytest.raises(CheckpointError, match="0 has changed"):
        await job(numbers.map(abs))


async def test_a_version_stands_for_a_jobs_code():
    assert await job(Dataset.range(3).map(abs), version=1) == [0, 1, 2]
    assert await job(Dataset.range(3).map(lambda x: -x), version=1) == [0, 1, 2]
    with pytest.raises(CheckpointError, match="the version has changed"):
        await job(Dataset.range(3).map(lambda x: -x), version=2)


async def test_an_edit_of_a_large_remote_file_that_keeps_its_size(result, tmp_path):
    for label in (0, 1):
        Path("in").write_text("".join(f"{label * (n == 1)}{' ' * 200_000}\n" for n in range(6)))
        os.utime("in", (label + 1, label + 1))
        assert sum(await result(aiodata.read_jsonl(f"local://{tmp_path}/in"))) == label


async def test_a_remote_file_that_is_opened_by_name(result, tmp_path):
    rows = Dataset.from_tensors(url := f"memory://{tmp_path.name}").interleave(aiodata.read_jsonl)
    for value in (1, 2):
        fsspec.filesystem("memory").pipe(url, b"%d" % value)
        assert await result(rows) == [value]
        await assert_kept(result, rows, [value])
