"""One row for every stage, and the promises that each row must keep on every loop."""

import inspect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from contextvars import Context
from dataclasses import dataclass
from itertools import accumulate, pairwise
from operator import add, itemgetter

import anyio
import anyio.lowlevel
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import aiodata
from aiodata import AUTOTUNE, Dataset, OptimizationOptions, Options, RateLimit
from aiodata.testing import assert_contract
from support.loops import assert_nothing_left, on_every_loop, running

N = list(range(9))
RULES = [name for name in OptimizationOptions.__annotations__ if not name.startswith("apply")]
ALL_ON = Options(optimization=OptimizationOptions(**dict.fromkeys(RULES, True)))
ALL_OFF = Options(optimization=OptimizationOptions(apply_default_optimizations=False))


def double(x):
    return 2 * x


def double_all(xs):
    return [2 * x for x in xs]


async def double_later(x):
    for _ in range(3 - x % 3):
        await anyio.lowlevel.checkpoint()
    return 2 * x


async def double_all_later(xs):
    return [await double_later(x) for x in xs]


async def pair_later(x):
    for element in (x, -x):
        await anyio.lowlevel.checkpoint()
        yield element


async def negate(upstream):
    async for x in upstream:
        yield -x


def not_four(x):
    if x == 4:
        raise KeyError(x)
    return x


def pair(x):
    return Dataset.from_iterable([x, -x]).map(lambda y: y + 0)


def hundreds():
    return Dataset.range(100, 104)


class Pairs(aiodata.Operator):
    def __init__(self):
        self.waiting = []

    def process(self, element):
        self.waiting.append(element)
        return self.flush() if len(self.waiting) == 2 else None

    def flush(self):
        pair, self.waiting = self.waiting, []
        return [pair] if pair else []

    def held(self):
        return self.waiting

    get_state = held

    def set_state(self, state):
        self.waiting = state


class Mirror(aiodata.Operator):
    def process(self, element):
        return pair_later(element)

    def get_state(self):
        return None

    def set_state(self, state):
        assert state is None


class Pages(aiodata.Source):
    page = 0

    async def read(self):
        await anyio.lowlevel.checkpoint()
        self.page += 1
        return N[4 * self.page - 4 : 4 * self.page] or None

    def get_state(self):
        return self.page

    def set_state(self, state):
        self.page = state


@dataclass
class Row:
    build: Callable
    expect: list | None  # None where a seed decides; the run with no rules is then the reference
    any_order: bool = False
    varies: bool = False  # the order differs from run to run
    resumes: bool = True
    reads_all: bool = True


DOUBLED = [2 * x for x in N]
PAIRS = [y for x in N for y in (x, -x)]
BY_TWOS = [y for a, b in [(0, 1), (2, 3), (4, 5), (6, 7)] for y in (a, b, -a, -b)] + [8, -8]
BY_FOURS = [[0, 1, 2, 3], [4, 5, 6, 7], [8]]
BY_PARITY = [[0, 2], [1, 3], [4, 6], [5, 7], [8]]

TRANSFORMS = {
    "map": Row(lambda ds: ds.map(double), DOUBLED),
    "map async": Row(lambda ds: ds.map(double_later), DOUBLED),
    "map tasks": Row(lambda ds: ds.map(double_later, 3), DOUBLED),
    "map threads": Row(lambda ds: ds.map(double, 3), DOUBLED),
    "map coroutine lambda": Row(lambda ds: ds.map(lambda x: double_later(x + 0), 3), DOUBLED),
    "map unordered": Row(lambda ds: ds.map(double_later, 3, False), DOUBLED, True, True),
    "map autotune": Row(lambda ds: ds.map(double, AUTOTUNE), DOUBLED),
    "map stateless": Row(lambda ds: ds.map(aiodata.stateless(double)), DOUBLED),
    "map key": Row(lambda ds: ds.map(double, 4, key=lambda x: x % 3, window=16), DOUBLED),
    "map limits": Row(lambda ds: ds.map(double, 2, limits=[RateLimit(1000, 0.001)]), DOUBLED),
    "map resource": Row(lambda ds: ds.map(lambda x, _: double(x), resource=nullcontext), DOUBLED),
    "map retries": Row(lambda ds: ds.map(double, 2, retries=1, timeout=30), DOUBLED),
    "map filter batch": Row(
        lambda ds: ds.map(double).filter(lambda x: x % 3).map(double_later).batch(4),
        [[4, 8, 16, 20], [28, 32]],
    ),
    "map_batches": Row(lambda ds: ds.map_batches(double_all, 4, max_wait=0.01), DOUBLED),
    "map_batches threads": Row(lambda ds: ds.map_batches(double_all, 2, 3, max_wait=0), DOUBLED),
    "map_batches unordered": Row(
        lambda ds: ds.map_batches(
            lambda xs: double_all_later(xs[:]), 9, 2, cost=int, max_wait=0, deterministic=False
        ),
        DOUBLED,
        True,
        True,
    ),
    "map_batches failing": Row(
        lambda ds: ds.map_batches(lambda xs: [*map(not_four, xs)], 3, max_wait=0.01).ignore_errors(
            KeyError
        ),
        N[:4] + N[5:],
    ),
    "random_map": Row(lambda ds: ds.random_map(lambda x, rng: x + rng.random(), seed=1), None),
    "filter": Row(lambda ds: ds.filter(lambda x: x % 2), [1, 3, 5, 7]),
    "filter expression": Row(
        lambda ds: ds.map(lambda x: {"x": x}).filter(pc.field("x") != 3).map(itemgetter("x")),
        N[:3] + N[4:],
    ),
    "flat_map": Row(lambda ds: ds.flat_map(pair), PAIRS),
    "flat_map lists": Row(lambda ds: ds.flat_map(lambda x: [x, -x]), PAIRS),
    "flat_map generators": Row(lambda ds: ds.flat_map(lambda x: (y for y in (x, -x))), PAIRS),
    "flat_map async generators": Row(lambda ds: ds.flat_map(pair_later), PAIRS),
    "interleave": Row(lambda ds: ds.interleave(pair, 2), BY_TWOS),
    "interleave parallel": Row(lambda ds: ds.interleave(pair, 2, 1, 2), BY_TWOS),
    "interleave limited": Row(lambda ds: ds.interleave(pair_later, 2, 1, 1), BY_TWOS),
    "interleave unordered": Row(lambda ds: ds.interleave(pair, 3, 1, 3, False), PAIRS, True, True),
    "batch": Row(lambda ds: ds.batch(4), BY_FOURS),
    "batch timeout": Row(lambda ds: ds.batch(4, timeout=60), BY_FOURS),
    "batch by key": Row(lambda ds: ds.batch(2, key=lambda x: x % 2), BY_PARITY),
    "batch by cost": Row(
        lambda ds: ds.batch(18, cost=double_later), [[0, 1, 2, 3], [4, 5], [6], [7], [8]]
    ),
    "batch what is ready": Row(lambda ds: ds.batch(4, timeout=0).unbatch(), N),
    "padded_batch": Row(
        lambda ds: ds.map(lambda x: [x] * (1 + x % 2)).padded_batch(2, drop_remainder=True),
        [[[x, 0], [x + 1, x + 1]] for x in (0, 2, 4, 6)],
    ),
    "padded_batch by cost": Row(
        lambda ds: ds.padded_batch(12.5, cost=lambda x: x), [[0, 1, 2, 3], [4, 5], [6], [7], [8]]
    ),
    "padded_batch sorted": Row(
        lambda ds: ds.padded_batch(18, cost=double_later, sort_window=4, seed=1),
        [[3, 2, 1], [0], [7], [6], [5], [4], [8]],
        any_order=True,
    ),
    "pack": Row(
        lambda ds: ds.map(lambda x: [x, x]).pack(5).map(lambda row: row["tokens"]),
        [[0, 0, 1, 1, 2], [2, 3, 3, 4, 4], [5, 5, 6, 6, 7], [7, 8, 8, 0, 0]],
    ),
    "pack best_fit": Row(
        lambda ds: (
            ds.map(lambda x: [x, x]).pack(5, "best_fit", bins=2).map(lambda row: row["tokens"])
        ),
        [[0, 0, 1, 1, 0], [2, 2, 3, 3, 0], [4, 4, 5, 5, 0], [6, 6, 7, 7, 0], [8, 8, 0, 0, 0]],
    ),
    "unbatch": Row(lambda ds: ds.batch(4).unbatch(), N),
    "batch arrow": Row(
        lambda ds: ds.map(lambda x: {"x": x}).batch(4, collate="arrow").rebatch(2).unbatch(),
        [{"x": x} for x in N],
    ),
    "assert_cardinality": Row(lambda ds: ds.filter(bool).assert_cardinality(8), N[1:]),
    "rebatch": Row(lambda ds: ds.batch(2).rebatch([1, 3]), [[0], [1, 2, 3], [4], [5, 6, 7], [8]]),
    "window": Row(lambda ds: ds.window(2, 1, 1, True), [list(p) for p in pairwise(N)]),
    "group_by_window": Row(
        lambda ds: ds.group_by_window(lambda x: x % 2, lambda _, w: w.batch(2), 2), BY_PARITY
    ),
    "bucket_by_sequence_length": Row(
        lambda ds: ds.bucket_by_sequence_length(lambda x: x % 2, [1], [2, 2]), BY_PARITY
    ),
    "shuffle": Row(lambda ds: ds.shuffle(4, seed=1), N, any_order=True),
    "shuffle repeat": Row(lambda ds: ds.shuffle(4, seed=1).repeat(2), N * 2, any_order=True),
    "repeat": Row(lambda ds: ds.repeat(2), N * 2),
    "take": Row(lambda ds: ds.take(8), N[:8], reads_all=False),
    "take_while": Row(lambda ds: ds.take_while(lambda x: x < 8), N[:8], reads_all=False),
    "skip": Row(lambda ds: ds.skip(3), N[3:]),
    "enumerate": Row(lambda ds: ds.enumerate(5), [[x + 5, x] for x in N]),
    "scan": Row(lambda ds: ds.scan(0, lambda s, x: (s + x, s + x)), list(accumulate(N))),
    "scan by key": Row(
        lambda ds: ds.scan(0, lambda s, x: (s + x, s + x), key=lambda x: x % 2, ttl=3600),
        [0, 1, 2, 4, 6, 9, 12, 16, 20],
    ),
    "reduce_by_time": Row(
        lambda ds: ds.reduce_by_time(0, add, time=int, size=4, key=lambda x: x % 2),
        [[0, 0, 4, 2], [1, 0, 4, 4], [0, 4, 8, 10], [1, 4, 8, 12], [0, 8, 12, 8]],
    ),
    "reduce_by_time sessions": Row(
        lambda ds: ds.reduce_by_time(0, add, time=lambda x: x + x // 3, gap=2),
        [[None, 0, 4, 3], [None, 4, 8, 12], [None, 8, 12, 21]],
    ),
    "unique": Row(lambda ds: ds.map(lambda x: x // 2).unique(), [0, 1, 2, 3, 4]),
    "unique bounded": Row(lambda ds: ds.unique(lambda x: x % 3 > 0, limit=1), [0, 1, 3, 4, 6, 7]),
    "unique for a time": Row(lambda ds: ds.unique(lambda x: x // 2, ttl=3600), [0, 2, 4, 6, 8]),
    "rejection_resample": Row(
        lambda ds: ds.rejection_resample(lambda x: x % 2, [0.7, 0.3], seed=2), None
    ),
    "split": Row(lambda ds: ds.split([0.7, 0.3], key=str)[0], None),
    "shard": Row(lambda ds: ds.shard(2, 1, require_non_empty=True), [1, 3, 5, 7]),
    "auto_shard": Row(lambda ds: ds.auto_shard(2, 1, even="pad"), [1, 3, 5, 7, 0]),
    "prefetch": Row(lambda ds: ds.prefetch(3), N),
    "cache": Row(lambda ds: ds.cache().repeat(2), N * 2),
    "ignore_errors": Row(lambda ds: ds.map(not_four).ignore_errors(KeyError), N[:4] + N[5:]),
    "ignore_errors parallel": Row(
        lambda ds: ds.map(not_four, 3).ignore_errors(KeyError), N[:4] + N[5:]
    ),
    "rate_limit cost": Row(lambda ds: ds.rate_limit(1000, 0.001, cost=lambda _: 2), N),
    "rate_limit": Row(lambda ds: ds.rate_limit(1000, 0.001), N),
    "progress": Row(lambda ds: ds.progress(), N),
    "transform": Row(lambda ds: ds.transform(negate), [-x for x in N], resumes=False),
    "through": Row(lambda ds: ds.through(Pairs), [[0, 1], [2, 3], [4, 5], [6, 7], [8]]),
    "through async": Row(lambda ds: ds.through(Mirror), PAIRS),
    "apply": Row(lambda ds: ds.apply(lambda given: given.map(double)), DOUBLED),
    "with_options": Row(lambda ds: ds.with_options(Options(deterministic=True)), N),
    "concatenate": Row(lambda ds: ds.concatenate(hundreds()), [*N, 100, 101, 102, 103]),
    "zip": Row(lambda ds: Dataset.zip(ds, Dataset.counter(5)), [[x, x + 5] for x in N]),
    "choose_from_datasets": Row(
        lambda ds: Dataset.choose_from_datasets([ds, hundreds()], Dataset.range(2).repeat(), False),
        [0, 100, 1, 101, 2, 102, 3, 103, 4, 5, 6, 7, 8],
    ),
    "sample_from_datasets": Row(
        lambda ds: Dataset.sample_from_datasets([ds, hundreds()], seed=3),
        [*N, 100, 101, 102, 103],
        any_order=True,
    ),
    "mix": Row(
        lambda ds: Dataset.mix({"a": ds, "b": hundreds()}, {"a": 2, "b": 1}, cost=lambda x: x % 3),
        [*N, 100, 101, 102, 103],
        any_order=True,
    ),
    "with_options positions": Row(
        lambda ds: ds.map(double, 3).with_options(Options(checkpoint="positions")), DOUBLED
    ),
    "merge": Row(lambda ds: Dataset.merge(ds, hundreds()), [*N, 100, 101, 102, 103], True, True),
}


class Squares:
    def __len__(self):
        return 5

    def __getitem__(self, position):
        return position**2


async def count_later():
    for x in N:
        await anyio.lowlevel.checkpoint()
        yield x


def text_files(folder):
    for number in range(3):
        if not (path := folder / f"{number}.txt").exists():
            path.write_text(f"{number}a\n{number}b\n")
    return folder / "*.txt"


def arrow_file(folder):
    if not (path := folder / "a.arrow").exists():
        table = pa.table({"x": N})
        with pa.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table, max_chunksize=4)
    return path


def filled_inbox():
    inbox = aiodata.Inbox(9)
    for x in N:
        inbox.put_nowait(x)
    inbox.close()
    return inbox.dataset()


def saved_and_loaded(folder):
    if not (path := folder / "saved").exists():
        with ThreadPoolExecutor(1) as thread:
            # Without the GIL a thread inherits the context, in which anyio sees a running loop.
            thread.submit(Context().run, anyio.run, Dataset.range(9).save, path).result()
    return Dataset.load(path)


LINES = ["0a", "0b", "1a", "1b", "2a", "2b"]

# These take a scratch folder instead of an input.
SOURCES = {
    "range": Row(lambda _: Dataset.range(2, 9, 3), [2, 5, 8]),
    "counter": Row(lambda _: Dataset.counter(1, 2).take(4), [1, 3, 5, 7]),
    "random": Row(lambda _: Dataset.random(4).take(4), None),
    "from_tensors": Row(lambda _: Dataset.from_tensors([1, 2]), [[1, 2]]),
    "from_tensor_slices": Row(
        lambda _: Dataset.from_tensor_slices((np.eye(2), "x y".split())),  # noqa: SIM905
        [[[1, 0], "x"], [[0, 1], "y"]],
    ),
    "from_sequence": Row(lambda _: Dataset.from_sequence(Squares()), [0, 1, 4, 9, 16]),
    "from_iterable": Row(lambda _: Dataset.from_iterable(iter(N)), N, resumes=False),
    "from_generator": Row(lambda _: Dataset.from_generator(iter, (N,), replayable=True), N),
    "from_generator async": Row(lambda _: Dataset.from_generator(count_later, replayable=True), N),
    "from_source": Row(lambda _: Dataset.from_source(Pages), N),
    "auto_shard virtual": Row(
        lambda _: Dataset.range(9).auto_shard(2, 0, virtual_shards=4), [0, 2, 4, 6, 8]
    ),
    "global_shuffle": Row(lambda _: Dataset.range(9).global_shuffle(1), N, any_order=True),
    "global_shuffle of several": Row(
        lambda _: Dataset.range(5).concatenate(Dataset.range(5, 9).map(int, 2)).global_shuffle(1),
        N,
        any_order=True,
    ),
    "global_shuffle of pairs": Row(
        lambda _: Dataset.zip(Dataset.range(9).map(double), Dataset.counter()).global_shuffle(1),
        [[2 * x, x] for x in N],
        any_order=True,
    ),
    "global_shuffle of columns": Row(
        lambda folder: (
            aiodata.read_arrow(arrow_file(folder)).global_shuffle(1).map(itemgetter("x"))
        ),
        N,
        any_order=True,
    ),
    "weighted_sample": Row(lambda _: Dataset.range(9).weighted_sample(N, 7, seed=1), None),
    "read_files": Row(
        lambda folder: aiodata.read_files(text_files(folder)).map(itemgetter("data")),
        [b"0a\n0b\n", b"1a\n1b\n", b"2a\n2b\n"],
    ),
    "split by position": Row(lambda _: Dataset.range(9).split([0.7, 0.3])[0], None),
    "list_files": Row(
        lambda folder: Dataset.list_files(text_files(folder)).map(lambda path: path[-5:]),
        ["0.txt", "1.txt", "2.txt"],
    ),
    "reader": Row(lambda folder: aiodata.read_lines(text_files(folder)), LINES),
    "reader parallel": Row(
        lambda folder: aiodata.read_lines(text_files(folder), num_parallel_reads=2), LINES
    ),
    "reader following": Row(
        lambda folder: aiodata.read_lines(text_files(folder), follow=True).take(6), LINES
    ),
    "reader of columns": Row(
        lambda folder: (
            aiodata.read_arrow(arrow_file(folder)).shuffle(4, 1).batch(2).map(itemgetter("x"))
        ),
        None,
    ),
    "reader with an expression": Row(
        lambda folder: aiodata.read_arrow(arrow_file(folder)).filter(pc.field("x") > 2),
        [{"x": x} for x in N[3:]],
    ),
    "block_shuffle": Row(
        lambda folder: aiodata.read_lines(text_files(folder)).block_shuffle(1, blocks=2),
        LINES,
        any_order=True,
    ),
    "inbox": Row(lambda _: filled_inbox(), N, resumes=False),
    "map processes": Row(lambda _: Dataset.range(3).map(double, 1, executor="process"), [0, 2, 4]),
    "distribute": Row(lambda _: Dataset.range(3).map(double).distribute(1), [0, 2, 4]),
    "cache on disk": Row(lambda folder: Dataset.range(9).cache(folder / "cache"), N),
    "load": Row(saved_and_loaded, N),
    "snapshot": Row(lambda folder: Dataset.range(9).snapshot(folder / "snapshot"), N),
}

NOT_STAGES = {
    *("cardinality", "explain", "options", "open", "open_sync"),
    *("to_list", "reduce", "get_single_element", "count", "save"),
}


def test_every_stage_has_a_row():
    methods = {name for name, _ in inspect.getmembers(Dataset) if not name.startswith("_")}
    assert methods - NOT_STAGES - {name.split()[0] for name in TRANSFORMS | SOURCES} == set()


def plain(value):
    if isinstance(value, Dataset):
        return list(value._node.data)
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def maker(name, folder):
    if name in SOURCES:
        return SOURCES[name], lambda: SOURCES[name].build(folder)
    return TRANSFORMS[name], lambda: TRANSFORMS[name].build(Dataset.range(9))


def same(row, found, reference):
    return sorted(found) == sorted(reference) if row.varies else found == reference


async def read(iterable):
    return [plain(element) async for element in iterable]


@on_every_loop
@pytest.mark.filterwarnings("ignore:.*an Inbox accepted:aiodata.AiodataWarning")
@pytest.mark.parametrize("name", [*TRANSFORMS, *SOURCES])
async def test_gives_one_sequence_however_it_is_run_stopped_and_resumed(name, tmp_path):
    row, make = maker(name, tmp_path)
    before = running()
    reference = await read(make().with_options(ALL_OFF))
    assert reference
    if row.expect is not None:
        assert sorted(reference) == sorted(row.expect) if row.any_order else reference == row.expect
    assert make().cardinality() in (len(reference), aiodata.UNKNOWN)
    assert same(row, await read(make().with_options(ALL_ON)), reference)
    assert same(row, await read(make().open(background=True)), reference)

    async with make().open() as it:  # every read is cancelled once before it is let through
        found = []
        for _ in reference:
            with anyio.CancelScope() as scope:
                scope.cancel()
                found.append(plain(await anext(it)))
            if scope.cancelled_caught:
                found.append(plain(await anext(it)))
        assert same(row, found + await read(it), reference)

    async for _ in make():
        break
    await assert_nothing_left(before)

    async with make().open() as it:
        if not row.resumes:
            with pytest.raises(aiodata.CheckpointError, match="cannot be resumed"):
                await it.checkpoint()
            return
        found, states = [], [await it.checkpoint()]
        async for element in it:
            found.append(plain(element))
            states.append(await it.checkpoint())
    assert same(row, found, reference)
    for position, state in enumerate(states):
        resumed = make().with_options((ALL_ON, ALL_OFF, Options())[position % 3])
        assert same(row, await read(resumed.open(resume=state)), found[position:]), position
    await assert_nothing_left(before)


@pytest.mark.filterwarnings("ignore:.*an Inbox accepted:aiodata.AiodataWarning")
@pytest.mark.parametrize("name", [*TRANSFORMS, *SOURCES])
async def test_passes_the_check_that_users_run(name, tmp_path):
    row, make = maker(name, tmp_path)
    await assert_contract(make, resumes=row.resumes)


@on_every_loop
@pytest.mark.parametrize("name", TRANSFORMS)
async def test_keeps_the_promises_over_a_failing_a_quiet_and_an_endless_source(name):
    row = TRANSFORMS[name]
    before = running()
    whole = await read(row.build(Dataset.range(9)))
    error = ZeroDivisionError("seven")

    def fails_on_seven(x):
        if x == 7:
            raise error
        return x

    outcomes = []
    for options in (ALL_OFF, ALL_ON):
        source = Dataset.range(9).map(fails_on_seven, name="faulty")
        found = []
        async with row.build(source).with_options(options).open() as it:
            with pytest.raises(ZeroDivisionError) as raised:
                async for element in it:
                    found.append(plain(element))
            with pytest.raises(ZeroDivisionError):
                await anext(it)
        assert raised.value is error
        assert f"'faulty' (created at {__file__}" in error.__notes__[0]
        assert all(x in whole for x in found) if row.varies else found == whole[: len(found)]
        outcomes.append(found)
    assert row.varies or outcomes[0] == outcomes[1]

    closed = []

    async def goes_quiet():
        try:
            for x in range(7):
                yield x
            await anyio.sleep_forever()
        finally:
            closed.append(True)

    # What came before the error is ready, so it must also come before the silence.
    async with row.build(Dataset.from_generator(goes_quiet)).open() as it:
        with anyio.fail_after(20):
            found = [plain(await anext(it)) for _ in range(7 if row.varies else len(outcomes[0]))]
        assert row.varies or found == outcomes[0]
    assert closed == [True]

    if row.reads_all:
        calls, turns = [], 0

        async def heartbeat():
            nonlocal turns
            while True:
                await anyio.lowlevel.checkpoint()
                turns += 1

        endless = row.build(Dataset.counter().map(lambda x: calls.append(x) or x))
        async with endless.with_options(ALL_OFF).open() as it:
            await anext(it)
            for _ in range(200):
                await anyio.lowlevel.checkpoint()
            assert len(calls) <= 70
        async with anyio.create_task_group() as group, endless.open() as it:
            group.start_soon(heartbeat)
            while turns < 5:
                await anext(it)
            group.cancel_scope.cancel()
    await assert_nothing_left(before)
