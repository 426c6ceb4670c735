"""Random pipelines whose calls really wait, under consumers that give up reads and checkpoints.

For a long run, with its counts: AIODATA_EXAMPLES=100 pytest -s THIS_FILE --timeout 0
AIODATA_SEED sets the first pipeline's seed, to repeat a failure.
"""

import asyncio
import logging
import os
import random
import shutil
from collections import Counter
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import pytest

from aiodata import CheckpointError, Dataset, Options, Roll, write_jsonl
from aiodata.io.writing import consuming
from support import random_pipelines as p
from support.virtual_time import Hang, run_in_virtual_time

PIPELINES = 200 * int(os.environ.get("AIODATA_EXAMPLES", "1"))
FIRST_SEED = int(os.environ.get("AIODATA_SEED", "0"))
PATIENCES = (0, 0.0005, 0.01, 0.5, 10)
END = object()

SLOW = [p.WAITING, p.WAITING, p.CHANGING, p.ENDING_INSIDE]
ORDERLESS = [p.ANYWHERE, *SLOW]
POSITIONAL = [p.BEFORE_THE_SHARD, p.ENDING_EARLY, p.ENDING_EARLY]
# Each input counts once, whatever comes before or after it, and none fails.
ONCE = {
    name: step
    for name, step in (p.ANYWHERE | p.WAITING | p.CHANGING).items()
    if not any(word in name for word in ("repeat", "cache", "whole", "ignored", "failures"))
}
# Changes whose result cannot be known. Each refusal names what to write.
REFUSALS = (
    'with Options(checkpoint="positions") that needs auto_shard(virtual_shards',
    "has other weights or datasets than the checkpoint",
)


def draw_steps(draw, tables, most):
    count = draw.randint(0, most)
    return tuple((draw.choice(list(draw.choice(tables))), draw.randint(1, 5)) for _ in range(count))


def draw_recipe(draw, sharded):
    while True:
        source = draw.choice(["range", "range", "slices", "permuted", "slow_generator"])
        lengths = (draw.randint(2, 16),)
        if draw.random() < 0.1:
            source = draw.choice(["reader", "interleaved", "generator"])
            lengths = draw.choice([(3, 0, 4, 2), (2, 2, 2, 2, 2), (5, 1, 3)])
        elif not sharded and draw.random() < 0.15:
            source = "one_shot"
        before = draw_steps(draw, [*ORDERLESS, *POSITIONAL, p.BY_DATA], 1 if sharded else 2)
        if sharded and draw.random() < 0.15:
            after = draw_steps(draw, ORDERLESS, 1) + draw_steps(draw, POSITIONAL, 1)
        else:
            after = draw_steps(draw, [*ORDERLESS, p.UNORDERED], 2 if sharded else 1)
        recipe = p.Recipe(source, lengths, before, after)
        passes_twice = source == "one_shot" and recipe.names & {"repeat", "shuffle_repeat"}
        # With AUTO these may be sharded by file, which gives other values on each worker count.
        by_file = source in p.FILE_SOURCES and sharded and recipe.names & p.BY_DATA.keys()
        is_unsound = passes_twice or by_file or (sharded and recipe.may_not_shard)
        if (
            before + after
            and p.is_small(recipe, 24)
            and not (is_unsound or recipe.splits_what_changes)
        ):
            return recipe


class Run:
    """One pipeline, read in several legs. Each leg resumes from the checkpoints of the last."""

    reached_the_end = False

    def __init__(self, seed, root, counts):
        self.draw = random.Random(seed)
        self.root, self.counts = root, counts
        self.sharded = self.draw.random() < 0.35
        self.recipe = draw_recipe(self.draw, self.sharded)

    def build(self, workers, index, tuning=0):
        return self.recipe.build(self.root, (workers, index) if self.sharded else None, tuning)

    async def within(self, what, call):
        """The result, or None if this consumer gave up waiting for it."""
        try:
            async with asyncio.timeout(self.draw.choice(PATIENCES)):
                return await call
        except TimeoutError:
            self.counts[f"cancelled {what}"] += 1

    async def checkpoint(self, it):
        may_skip_calls = self.draw.random() < 0.3
        try:
            state = await (it.checkpoint(wait=False) if may_skip_calls else it.checkpoint())
        except CheckpointError:
            assert self.recipe.source == "one_shot"
            self.counts["refused checkpoints"] += 1
            return None
        self.counts["checkpoints"] += 1
        return state

    async def read(self, it, most):
        found = []
        while len(found) < most:
            chance = self.draw.random()
            if chance < 0.05:
                await self.within("checkpoints", self.checkpoint(it))
            elif chance < 0.2:
                await asyncio.sleep(self.draw.choice(PATIENCES))
            read = anext(it, END)
            if (element := await (self.within("reads", read) if chance > 0.7 else read)) is END:
                self.reached_the_end = True
                break
            found += [] if element is None else [element]
        return found

    async def leg(self, workers, states, most):
        """`most` is None for the last leg."""
        found, saved, tuning = [], [], self.draw.randint(1, 10_000)
        for index in range(workers):
            async with self.build(workers, index, tuning).open(resume=states) as it:
                found += await self.read(it, 10**9 if most is None else self.draw.randint(0, most))
                if most is not None:
                    await asyncio.sleep(self.draw.choice(PATIENCES))
                    saved.append(await self.checkpoint(it))
        return found, saved

    def next_workers(self, workers, states):
        """A change is refused exactly when explain() has said so."""
        wanted = self.draw.randint(1, 3) if self.sharded else 1
        if wanted == workers:
            return workers
        ds = self.build(wanted, 0)
        if "cannot resume" not in ds.explain():
            self.counts["changes of workers"] += 1
            return wanted
        with pytest.raises(CheckpointError, match="cannot resume on another number of workers"):
            ds.open(resume=states)
        self.counts["refused changes of workers"] += 1
        return workers

    async def check(self):
        workers = self.draw.randint(1, 3) if self.sharded else 1
        expected = [x for i in range(workers) for x in await self.build(workers, i).to_list()]
        found, states = [], None
        for _ in range(0 if self.recipe.source == "one_shot" else self.draw.choice([1, 1, 1, 2])):
            part, states = await self.leg(workers, states, (len(expected) - len(found)) // workers)
            found += part
            workers = self.next_workers(workers, states)
            self.counts["resumes"] += workers
        found += (await self.leg(workers, states, None))[0]
        if self.sharded or self.recipe.varies:
            found, expected = sorted(found), sorted(expected)
        assert found == expected
        self.counts["elements"] += len(found)


class StuckRun(Run):
    """One call never ends, so every checkpoint is given up. The other elements must still come."""

    async def check(self):
        size = self.draw.randint(5, 40)

        async def call(x):
            return await (p.slow(x) if x else asyncio.Event().wait())

        self.recipe = p.Recipe("range", (size,), (("slow_increment", 1),))
        ds = Dataset.range(size).map(call, self.draw.randint(2, 5), deterministic=False)
        async with p.Tuning(size).buffered(ds).open() as it:
            found = [await anext(it)]
            assert await self.within("checkpoints", it.checkpoint()) is None
            found += await self.read(it, size - 2)
        assert sorted(found) == list(range(1, size))
        self.counts["elements"] += len(found)


class PositionsRun(Run):
    """Checkpoints by position, over a mix half of the time, which makes every mark exact."""

    def __init__(self, seed, root, counts):
        super().__init__(seed, root, counts)
        self.sharded, self.mixes = False, self.draw.random() < 0.5
        while self.recipe.varies or self.recipe.source == "one_shot":
            self.recipe = draw_recipe(self.draw, sharded=False)

    def build(self, workers, index, tuning=0):
        ds = super().build(workers, index, tuning)
        if self.mixes:
            ds = Dataset.mix({"a": ds, "b": Dataset.range(3)}, {"a": 3, "b": 1}).map(p.slow, 3)
        return ds.with_options(Options(checkpoint="positions"))


class MixtureRun(Run):
    """A mix whose weights, datasets, workers and kind of checkpoint change from leg to leg."""

    def __init__(self, seed, root, counts):
        self.draw = draw = random.Random(seed)
        self.root, self.counts, self.sharded = root, counts, True
        self.sources = {
            name: p.Recipe(
                draw.choice(["range", "slices", "permuted"]),
                (draw.choice([0, 1, 3, 9, 14]),),  # some shares are empty
                draw_steps(draw, [ONCE], 1),
            )
            for name in "abc"
        }
        self.recipe = p.Recipe("range", (), (), draw_steps(draw, [ONCE], 2))
        self.layout = draw.choice(["each", "whole", "virtual", "virtual"])
        self.weights = {"a": 1, "b": 1}
        self.kind = draw.choice(["values", "positions"])
        self.has_resource = draw.random() < 0.3
        self.entered, self.running = 0, Counter()

    @asynccontextmanager
    async def resource(self):
        self.entered += 1
        try:
            yield await asyncio.sleep(0.01)
        finally:
            self.entered -= 1

    async def keyed_call(self, x, _):
        self.running[x % 3] += 1
        try:
            assert self.running[x % 3] == 1 and self.running.total() <= 2
            return await p.slow(x)
        finally:
            self.running[x % 3] -= 1

    def build(self, workers, index, tuning=0):
        t, parts = p.Tuning(tuning), {}
        for number, name in enumerate(self.weights):
            ds = self.sources[name].build(self.root, None, tuning)
            ds = ds.map(lambda x, number=number: x + 100_000 * number)
            parts[name] = ds.auto_shard(workers, index) if self.layout == "each" else ds
        ds = t.buffered(Dataset.mix(parts, self.weights))
        if self.has_resource and self.layout == "virtual":
            ds = ds.map(self.keyed_call, 2, key=lambda x: x % 3, resource=self.resource)
        if self.layout != "each":
            ds = ds.auto_shard(
                workers, index, virtual_shards=6 if self.layout == "virtual" else None
            )
        if self.has_resource and self.layout != "virtual":
            ds = ds.map(self.keyed_call, 2, key=lambda x: x % 3, resource=self.resource)
        for name, n in self.recipe.after:
            ds = p.STEPS[name](t.buffered(ds), n, t)
        return t.buffered(ds).with_options(t.options()).with_options(Options(checkpoint=self.kind))

    async def check(self):
        draw, found, states = self.draw, [], None
        workers, ended = draw.randint(1, 3), False
        for _ in range(draw.choice([1, 1, 2])):
            part, states = await self.leg(workers, states, 4)
            found += part
            ended = ended or self.reached_the_end
            was = self.weights, self.kind, workers
            names = "abc" if "c" in self.weights or (draw.random() < 0.3 and not ended) else "ab"
            if draw.random() < 0.6:
                self.weights = {name: draw.randint(1, 5) for name in names}
            self.kind, workers = draw.choice(["values", "positions"]), draw.randint(1, 3)
            try:
                await self.build(workers, 0).open(resume=states).aclose()
                self.counts["changes of weights"] += self.weights != was[0]
                self.counts["changes of workers"] += workers != was[2]
            except CheckpointError as error:
                if not (reason := next(filter(str(error).__contains__, REFUSALS), None)):
                    raise
                self.counts[f"refused: {reason}"] += 1
                self.weights, self.kind, workers = was
            self.counts["resumes"] += workers
        found += (await self.leg(workers, states, None))[0]
        expected = Counter(await self.build(1, 0).to_list())
        assert Counter(found) == expected, (expected - Counter(found), Counter(found) - expected)
        assert not self.entered
        self.counts["elements"] += len(found)


class EndlessRun(Run):
    """However little a shard has, it goes on for ever, and in the same way after a resume."""

    async def check(self):
        draw = self.draw
        size, shards = draw.randint(1, 4), draw.choice([2, 3, 6])
        self.recipe = p.Recipe("range", (size,), (), draw_steps(draw, [ONCE], 1))
        rows = (
            Dataset.range(size).shuffle(size, seed=0)
            if draw.random() < 0.5
            else Dataset.range(size)
        )
        index, virtual = draw.randrange(shards), draw.choice([None, 6])
        ds = rows.auto_shard(shards, index, virtual_shards=virtual).repeat().map(p.slow, 2).take(12)
        async with ds.open(epoch=0) as it:
            found = await self.read(it, draw.randint(0, 11))
            state = await self.checkpoint(it)
        found += [x async for x in ds.open(resume=state)]
        assert len(found) == 12 and found == [x async for x in ds.open(epoch=0)]
        self.counts["elements"] += len(found)


class RollingRun(Run):
    """A rolling job that is cancelled at random moments, and run again."""

    def __init__(self, seed, root, counts):
        super().__init__(seed, root, counts)
        self.sharded, self.base = False, root / f"rolling-{seed}" / "part"
        while self.recipe.source == "one_shot":
            self.recipe = draw_recipe(self.draw, sharded=False)

    async def check(self):
        roll = Roll(rows=self.draw.randint(2, 6), seconds=self.draw.choice([None, 5]), version=1)
        for patience in (*self.draw.choices([0.01, 1, 30, 60], k=2), None):
            ds = self.build(1, 0, self.draw.randint(1, 10_000))
            with anyio.move_on_after(patience) as scope:
                paths = await write_jsonl(ds, self.base, roll=roll)
                break
            self.counts["cancelled writers"] += scope.cancelled_caught
        found = [int(line) for path in paths for line in Path(path).read_text().split()]
        expected = await self.build(1, 0).to_list()
        assert sorted(found) == sorted(expected) and (self.recipe.varies or found == expected)
        self.counts["elements"] += len(found)
        shutil.rmtree(self.base.parent)


KINDS = [
    StuckRun,
    EndlessRun,
    *[RollingRun] * 3,
    *[PositionsRun] * 5,
    *[MixtureRun] * 12,
    *[Run] * 18,
]


def test_nothing_is_lost_or_repeated_and_nothing_hangs(tmp_path, monkeypatch, caplog):
    # In virtual time that would pass before a thread has unlocked the files.
    monkeypatch.setattr(consuming, "_CLOSE_SECONDS", None)
    counts, failures = Counter(), []
    caplog.set_level(logging.ERROR, "aiodata")  # thousands of ignored failures
    for seed in range(FIRST_SEED, FIRST_SEED + PIPELINES):
        run = KINDS[seed % len(KINDS)](seed, tmp_path, counts)
        try:
            with p.advice_ignored():
                run_in_virtual_time(run.check())
        except (Exception, Hang, pytest.fail.Exception) as error:
            counts[f"failed with {type(error).__name__}"] += 1
            failures.append(f"seed {seed}, {type(run).__name__}: {run.recipe}: {error!r:.300}")
        counts[type(run).__name__] += 1
    print(dict(sorted(counts.items())))
    assert not failures, "\n".join(failures[:20])
    assert counts["cancelled reads"] and counts["cancelled checkpoints"]
