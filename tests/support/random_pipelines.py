"""Random pipelines for the property tests. Every step turns whole numbers into whole numbers.

Set AIODATA_EXAMPLES to a factor, such as 50, to try more examples and new ones.
"""

import asyncio
import math
import os
import random
import warnings
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st

import aiodata
from aiodata import AUTOTUNE, SHARD_HINT, Dataset, Options, stateless

RULES = [name for name in aiodata.OptimizationOptions.__annotations__ if "default" not in name]


def examples(count):
    factor = int(os.environ.get("AIODATA_EXAMPLES", "0"))
    return settings(
        max_examples=count * (factor or 1),
        derandomize=not factor,
        deadline=None,
        database=None,
        phases=[Phase.explicit, Phase.generate],  # recipes are short, and shrinking takes minutes
        suppress_health_check=list(HealthCheck),
    )


@contextmanager
def advice_ignored():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", aiodata.AiodataWarning)
        yield


def policy(name):
    return Options(distribute=aiodata.DistributeOptions(auto_shard_policy=name))


def write_files(folder, lengths):
    """File n holds the numbers from 100 n on, one a line."""
    folder = Path(folder)
    if not folder.exists():
        folder.mkdir(parents=True)
        for number, length in enumerate(lengths):
            lines = (f"{100 * number + row}\n" for row in range(length))
            (folder / f"part-{number:02}.jsonl").write_text("".join(lines))
    return str(folder / "part-*.jsonl")


class Tuning:
    """Everything that may differ on resume. Seed 0 is sequential and not optimized."""

    def __init__(self, seed):
        self.plain = seed == 0
        self.random = random.Random(seed)

    def pick(self, *choices):
        return choices[0] if self.plain else self.random.choice(choices)

    def calls(self):
        return self.pick(None, None, 1, 3, AUTOTUNE)

    def buffered(self, ds):
        size = self.pick(None, None, None, 0, 1, 5, AUTOTUNE)
        return ds if size is None else ds.prefetch(size)

    def options(self):
        switches = {rule: self.pick(False, True, None, None) for rule in RULES}
        return Options(optimization=aiodata.OptimizationOptions(**switches))


async def late(x):
    for _ in range(x * 7 % 5):
        await asyncio.sleep(0)
    return x + 1


def picky(x):
    if x % 7 == 3:
        raise ValueError(x)
    return x


def twice(x):
    yield x
    yield x + 50_000


def mixed(*numbers):
    return hash(tuple(map(int, numbers))) % 1_000_003


def mixed_pair(pair):
    return mixed(*pair)


def inner(x, seed=0):
    return Dataset.range(x % 4).map(lambda y: 10 * x + y).shuffle(2, seed=seed)


def others(n):
    return Dataset.range(70_000, 70_000 + 2 * n)


def popped(numbers):
    while numbers:
        yield numbers.pop()


def boxed(ds, t):
    """Each number in a new dict, for a function to change."""
    return t.buffered(ds.map(lambda x: {"x": x, "key": x % 3, "rows": [x, x + 30_000, x + 1]}))


def unboxed(ds):
    return ds.map(lambda row: row["x"])


async def slow(x, salt=0):
    """Really waits, so it needs a virtual clock."""
    if seconds := (0, 0, 0.001, 0.02, 0.02, 1, 30)[mixed(x, salt) % 7]:
        await asyncio.sleep(seconds)
    return x


async def slow_popped(numbers):
    while numbers:
        yield await slow(numbers.pop())


async def slow_list(x):
    return [await slow(x)] * (x % 3)


async def slow_odd(x):
    return await slow(x) % 2


async def slow_sum(total, x):
    return (total + await slow(x),) * 2


async def slow_increment(row):
    row["x"] += 1
    await slow(row["x"])
    row["x"] += 1
    return row


def waits(ds, n, t):
    return ds.map(partial(slow, salt=n), t.pick(None, 2, 8, AUTOTUNE))


def samples(ds, n, t):
    return t.buffered(waits(t.buffered(ds.flat_map(lambda x: iter([x] * 3))), n, t))


# By name: (dataset, a number from 1 to 5, tuning) -> dataset.
ANYWHERE = {
    "map": lambda ds, n, t: ds.map(lambda x: x + n, t.calls()),
    "stateless_map": lambda ds, n, t: ds.map(stateless(lambda x: x + n), t.calls()),
    "async_map": lambda ds, n, t: ds.map(late, t.calls()),
    "stateless_async_map": lambda ds, n, t: ds.map(stateless(partial(late)), t.pick(None, 3)),
    "filter": lambda ds, n, t: ds.filter(stateless(lambda x: x % (n + 1))),
    "shuffle": lambda ds, n, t: ds.shuffle(3 * n, seed=n),
    "fixed_shuffle": lambda ds, n, t: ds.shuffle(2 * n, seed=n, reshuffle_each_iteration=False),
    "repeat": lambda ds, n, t: ds.repeat(1 + n % 3),
    "shuffle_repeat": lambda ds, n, t: ds.shuffle(2 * n, seed=n).repeat(2),
    "cache": lambda ds, n, t: ds.cache(),
    "batches": lambda ds, n, t: t.buffered(ds.batch(n)).unbatch().map(int),
    "rebatch": lambda ds, n, t: ds.batch(n).rebatch(3).unbatch().map(int),
    "lists": lambda ds, n, t: ds.flat_map(lambda x: [x + 20_000] * (x % 3)),
    "generators": lambda ds, n, t: ds.flat_map(twice),
    "nested": lambda ds, n, t: ds.flat_map(inner),
    "interleave": lambda ds, n, t: ds.interleave(inner, 3, n, t.calls()),
    "doubly_nested": lambda ds, n, t: ds.interleave(lambda x: inner(x).flat_map(inner), 2),
    "groups": lambda ds, n, t: ds.group_by_window(lambda x: x % 3, lambda _, group: group, n),
    "ignored": lambda ds, n, t: ds.map(picky, t.calls()).ignore_errors(),
    "popping": lambda ds, n, t: boxed(ds, t).flat_map(lambda row: popped(row["rows"])),
    "popping_datasets": lambda ds, n, t: boxed(ds, t).interleave(
        lambda row: Dataset.from_sequence(row.pop("rows")), 3, n, t.calls()
    ),
    "popping_keys": lambda ds, n, t: boxed(ds, t).group_by_window(
        lambda row: row.pop("key"), lambda _, group: unboxed(group), n
    ),
    "keyed_split": lambda ds, n, t: ds.split([0.7, 0.3], key=int)[0],
}
BEFORE_THE_SHARD = {
    "take": lambda ds, n, t: ds.take(5 * n),
    "skip": lambda ds, n, t: ds.skip(n),
    "take_while": lambda ds, n, t: ds.take_while(lambda x: x % 23 != n + 9),
    "enumerate": lambda ds, n, t: ds.enumerate().map(lambda pair: mixed(*pair)),
    "zip": lambda ds, n, t: Dataset.zip(ds, Dataset.counter()).map(lambda pair: mixed(*pair)),
    "scan": lambda ds, n, t: ds.scan(0, lambda total, x: (total + x, total + x)),
    "unique": lambda ds, n, t: ds.map(lambda x: x // 2).unique(),
    "window": lambda ds, n, t: ds.window(n, 2).flat_map(lambda window: window),
    "split": lambda ds, n, t: ds.split([0.7, 0.3], seed=n)[0],
    "shard": lambda ds, n, t: ds.shard(2, n % 2),
    "concatenate": lambda ds, n, t: ds.concatenate(others(n)),
    "sample": lambda ds, n, t: Dataset.sample_from_datasets([ds, others(n)], seed=n),
    "choose": lambda ds, n, t: Dataset.choose_from_datasets(
        [ds, others(n)], Dataset.range(2).repeat(), stop_on_empty_dataset=False
    ),
}
# These give other values when a worker sees only its own files.
BY_DATA = {
    "sums": lambda ds, n, t: ds.batch(n, n % 2 == 0).map(stateless(lambda b: mixed(*b)), t.calls()),
    "random_map": lambda ds, n, t: ds.random_map(
        stateless(lambda x, rng: x + int(rng.integers(99))), n, t.calls()
    ),
    "resample": lambda ds, n, t: ds.rejection_resample(lambda x: x % 2, [0.6, 0.4], seed=n).map(
        lambda _, x: x
    ),
}
VARYING = {
    "unordered_map": lambda ds, n, t: ds.map(late, t.pick(4, 2), deterministic=False),
    "unordered_interleave": lambda ds, n, t: ds.interleave(twice, 3, 1, 2, deterministic=False),
    "unseeded_shuffle": lambda ds, n, t: ds.shuffle(3 * n),
    "unseeded_inside": lambda ds, n, t: ds.flat_map(lambda x: inner(x, seed=None)),
    "timed_batches": lambda ds, n, t: ds.batch(n, timeout=60).unbatch().map(int),
}
# The failure stays in the stream until the ignore_errors that ends the pipeline.
FAILING = {"failing": lambda ds, n, t: ds.map(stateless(picky), t.calls())}
# The tables from here on need a virtual clock.
WAITING = {
    "waits": waits,
    "waits_at_times": lambda ds, n, t: ds.map(lambda x: slow(x) if x % 2 else x, t.calls()),
    "waits_with_timeout": lambda ds, n, t: ds.map(slow, t.pick(None, 3), timeout=99, retries=1),
    "slow_filter": lambda ds, n, t: ds.filter(slow_odd),
    "slow_lists": lambda ds, n, t: ds.flat_map(slow_list),
    "slow_inner": lambda ds, n, t: ds.interleave(lambda x: waits(inner(x), n, t), 3, n, t.calls()),
    "slow_keys": lambda ds, n, t: ds.group_by_window(slow_odd, lambda _, group: group, n),
    "slow_failures": lambda ds, n, t: waits(ds, n, t).map(picky).ignore_errors(),
    "rate_limit": lambda ds, n, t: ds.rate_limit(n),
    "whole_batches": lambda ds, n, t: samples(ds, n, t).batch(3, collate=lambda b: mixed(*b)),
    "whole_groups": lambda ds, n, t: samples(ds, n, t).group_by_window(
        int, lambda _, group: group.batch(3, collate=sum), 3
    ),
}
# These change their inputs.
CHANGING = {
    "slow_popping": lambda ds, n, t: boxed(ds, t).interleave(
        lambda row: slow_popped(row.pop("rows")), 3, n, t.calls()
    ),
    "slow_increment": lambda ds, n, t: unboxed(boxed(ds, t).map(slow_increment, t.pick(None, 4))),
    "pops_then_waits": lambda ds, n, t: boxed(ds, t).map(lambda row: slow(row.pop("x")), t.calls()),
    "pops_and_may_wait": lambda ds, n, t: boxed(ds, t).map(
        lambda row: slow(x) if (x := row.pop("x")) % 2 else x, t.calls()
    ),
    "key_pops_and_may_wait": lambda ds, n, t: boxed(ds, t).group_by_window(
        lambda row: slow(key) if (key := row.pop("key")) else key, lambda _, g: unboxed(g), n
    ),
}
ENDING_EARLY = {
    "waits_then_take": lambda ds, n, t: t.buffered(waits(ds, n, t)).take(2 * n),
    "waits_then_take_while": lambda ds, n, t: waits(ds, n, t).take_while(lambda x: x % 7 != n),
    "waits_then_zip": lambda ds, n, t: Dataset.zip(waits(ds, n, t), others(n)).map(mixed_pair),
    "slow_scan": lambda ds, n, t: ds.scan(0, slow_sum),
}
ENDING_INSIDE = {
    "ends_inside": lambda ds, n, t: ds.flat_map(
        lambda x: waits(Dataset.range(x, x + 5), n, t).take(x % 3)
    ),
}
UNORDERED = {
    "unordered_waits": lambda ds, n, t: ds.map(slow, t.pick(4, 2, AUTOTUNE), deterministic=False),
    "timed_waits": lambda ds, n, t: ds.batch(n, timeout=0.5, collate=list).flat_map(list),
}
STEPS = ANYWHERE | BEFORE_THE_SHARD | BY_DATA | VARYING | FAILING
STEPS |= WAITING | CHANGING | ENDING_EARLY | ENDING_INSIDE | UNORDERED

FILE_SOURCES = {
    "reader": lambda files, t: aiodata.read_jsonl(files, num_parallel_reads=t.pick(None, 3)),
    "shuffled_names": lambda files, t: aiodata.read_jsonl(Dataset.list_files(files, True, 1)),
    "permuted_names": lambda files, t: aiodata.read_jsonl(
        Dataset.list_files(files).global_shuffle(1)
    ),
    "repeated_names": lambda files, t: aiodata.read_jsonl(Dataset.list_files(files).repeat(2)),
    "interleaved": lambda files, t: Dataset.list_files(files).interleave(
        aiodata.read_jsonl, 3, 2, t.calls()
    ),
    "two_readers": lambda files, t: aiodata.read_jsonl(files).concatenate(
        aiodata.read_jsonl(files).map(lambda x: x + 5000)
    ),
    "sampled_readers": lambda files, t: Dataset.sample_from_datasets(
        [aiodata.read_jsonl(files), aiodata.read_jsonl(files).map(lambda x: x + 5000)], seed=0
    ),
}
UNSEEDED_SOURCES = {
    "unseeded_names": lambda files, t: aiodata.read_jsonl(Dataset.list_files(files, True)),
    "unseeded_permutation": lambda files, t: aiodata.read_jsonl(
        Dataset.list_files(files).global_shuffle()
    ),
}
MEMORY_SOURCES = {
    "range": Dataset.range,
    "slices": lambda size: Dataset.from_tensor_slices(np.arange(size)).map(stateless(int)),
    "permuted": lambda size: Dataset.from_sequence(list(range(size))).global_shuffle(2),
    "generator": lambda size: Dataset.from_generator(range, (size,), replayable=True),
}
SLOW_SOURCES = {
    "slow_generator": lambda size: Dataset.from_generator(
        lambda: slow_popped(list(range(size))), replayable=True
    ),
    "one_shot": lambda size: Dataset.from_iterable(slow_popped(list(range(size)))),
}


@dataclass(frozen=True)
class Recipe:
    source: str
    lengths: tuple[int, ...]  # of the files; a source in memory has their sum
    before: tuple[tuple[str, int], ...]
    after: tuple[tuple[str, int], ...] = ()
    policy: str = "AUTO"
    even: str | None = None

    @property
    def names(self):
        return {self.source} | {name for name, _ in (*self.before, *self.after)}

    @property
    def varies(self):
        return not self.names.isdisjoint(VARYING | UNORDERED | UNSEEDED_SOURCES)

    @property
    def may_not_shard(self):
        """Refused for some workers: a dropped failure shifts positions, or `shard` is theirs."""
        return not {"ignored", "slow_failures", "failing", "shard"}.isdisjoint(dict(self.before))

    @property
    def splits_what_changes(self):
        """Refused: a split by position, after a step whose positions differ between epochs."""
        steps = (*self.before, ("the shard", 0), *self.after)
        names = [self.source, *(name for name, _ in steps)]
        changing = ("shuffle", "permut", "sample", "random", "unseeded", "unordered", "timed")
        splits = [index for index, name in enumerate(names) if name == "split"]
        return any(
            word in name and not (index == at - 1 and name in ("shuffle", "permuted"))
            for at in splits
            for index, name in enumerate(names[:at])
            for word in changing
        )

    def build(self, root, worker=None, tuning=0):
        """`worker` is (count, index), or None for no sharding."""
        t = Tuning(tuning)
        if make := (MEMORY_SOURCES | SLOW_SOURCES).get(self.source):
            ds = make(sum(self.lengths))
        else:
            files = write_files(root / "-".join(map(str, self.lengths)), self.lengths)
            ds = (FILE_SOURCES | UNSEEDED_SOURCES)[self.source](files, t)
        for name, n in self.before:
            ds = STEPS[name](t.buffered(ds), n, t)
        if worker and self.policy == "HINT":
            ds = t.buffered(ds).shard(SHARD_HINT, SHARD_HINT)
        elif worker:
            ds = t.buffered(ds).auto_shard(*worker, even=self.even)
        for name, n in self.after:
            ds = STEPS[name](t.buffered(ds), n, t)
        if worker and self.policy == "HINT":
            ds = ds.auto_shard(*worker, even=self.even)
        if "failing" in self.names:
            ds = ds.ignore_errors()
        return t.buffered(ds).with_options(t.options()).with_options(policy(self.policy))


def steps(table, most):
    step = st.tuples(st.sampled_from(list(table)), st.integers(1, 5))
    return st.lists(step, max_size=most).map(tuple)


def sources(*tables):
    return st.sampled_from([name for table in tables for name in table])


def is_small(recipe, most=160):
    """Steps that multiply the elements make slow examples, and no better ones."""
    growth = {"doubly_nested": 3, "interleave": 2, "nested": 2, "window": 2, "unseeded_inside": 2}
    growth |= dict.fromkeys(["repeat", "shuffle_repeat", "generators", "unordered_interleave"], 2)
    growth |= dict.fromkeys(["popping", "popping_datasets", "slow_popping", "slow_inner"], 3)
    factors = [growth.get(name, 1) for name, _ in recipe.before + recipe.after]
    return math.prod(factors) * sum(recipe.lengths) <= most


def _is_sound(recipe):
    return not recipe.may_not_shard


def recipes(*fields, **named):
    built = st.builds(Recipe, *fields, **named)
    return built.filter(lambda recipe: is_small(recipe) and not recipe.splits_what_changes)


lengths = st.lists(st.integers(0, 7), min_size=1, max_size=9).map(tuple)
tunings = st.integers(0, 10_000)
_steady = ANYWHERE | BEFORE_THE_SHARD | BY_DATA | FAILING
_pushed = {name: STEPS[name] for name in ("stateless_map", "stateless_async_map", "sums")}
_after = steps(ANYWHERE | VARYING | FAILING, 3)

# The order is fixed, or given up only where no later step depends on it.
unsharded = recipes(
    sources(FILE_SOURCES, MEMORY_SOURCES),
    lengths,
    steps(_steady, 4),
    st.just(()) | steps(ANYWHERE | VARYING, 2),
)
anything_for_auto = recipes(
    sources(FILE_SOURCES, UNSEEDED_SOURCES, MEMORY_SOURCES),
    lengths,
    steps(ANYWHERE | BEFORE_THE_SHARD | VARYING, 4) | steps(ANYWHERE | VARYING, 3),
).filter(_is_sound)
by_file = recipes(
    sources(FILE_SOURCES, ["unseeded_names"]),
    st.lists(st.integers(0, 5), min_size=8, max_size=10).map(tuple),
    steps(ANYWHERE | VARYING | FAILING, 3),
    _after,
    st.just("FILE"),
)
by_data = recipes(
    sources(FILE_SOURCES, MEMORY_SOURCES),
    lengths,
    st.builds(tuple.__add__, steps(_steady, 3), steps(_pushed, 3)),
    _after,
    st.sampled_from(["DATA", "HINT"]),
).filter(_is_sound)
by_auto = recipes(sources(FILE_SOURCES), lengths, steps(ANYWHERE | BEFORE_THE_SHARD, 2), _after)
sharded = by_data | by_file | by_auto.filter(_is_sound)
evened = recipes(
    sources(FILE_SOURCES, MEMORY_SOURCES),
    lengths,
    st.builds(tuple.__add__, steps(ANYWHERE | BEFORE_THE_SHARD | BY_DATA, 2), steps(_pushed, 3)),
    policy=st.sampled_from(["DATA", "HINT"]),
    even=st.sampled_from(["drop", "pad"]),
).filter(_is_sound)
