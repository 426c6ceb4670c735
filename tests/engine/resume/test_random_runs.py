"""Random pipelines whose calls really wait, under consumers that give up reads and checkpoints.

For a long run, with its counts: AIODATA_EXAMPLES=125 pytest -s THIS_FILE --timeout 0
AIODATA_SEED sets the first pipeline's seed, to repeat a failure.
"""

import asyncio
import os
import random
from collections import Counter

import pytest

from aiodata import CheckpointError, Dataset, Options
from support import random_pipelines as p
from support.virtual_time import Hang, run_in_virtual_time

PIPELINES = 160 * int(os.environ.get("AIODATA_EXAMPLES", "1"))
FIRST_SEED = int(os.environ.get("AIODATA_SEED", "0"))
PATIENCES = (0, 0.0005, 0.01, 0.5, 10)
END = object()

SLOW = [p.WAITING, p.WAITING, p.CHANGING, p.ENDING_INSIDE]
ORDERLESS = [p.ANYWHERE, *SLOW]
POSITIONAL = [p.BEFORE_THE_SHARD, p.ENDING_EARLY, p.ENDING_EARLY]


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
        if before + after and p.is_small(recipe, 24) and not (passes_twice or by_file):
            return recipe


class Run:
    """One pipeline, read in several legs. Each leg resumes from the checkpoints of the last."""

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
        may_skip_calls = self.recipe.names.isdisjoint(p.CHANGING) and self.draw.random() < 0.2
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


def test_checkpoints_by_position_give_the_same_stream(tmp_path):
    for seed in range(FIRST_SEED, FIRST_SEED + PIPELINES // 5):
        run = PositionsRun(seed, tmp_path, Counter())
        try:
            with p.advice_ignored():
                run_in_virtual_time(run.check())
        except (Exception, Hang) as error:
            error.add_note(f"seed {seed}: {run.recipe}, mixes={run.mixes}")
            raise


def test_nothing_is_lost_or_repeated_and_nothing_hangs(tmp_path):
    counts, failures = Counter(), []
    for seed in range(FIRST_SEED, FIRST_SEED + PIPELINES):
        run = (Run if seed % 40 else StuckRun)(seed, tmp_path, counts)
        try:
            with p.advice_ignored():
                run_in_virtual_time(run.check())
        except (Exception, Hang, pytest.fail.Exception) as error:
            counts[f"failed with {type(error).__name__}"] += 1
            failures.append(f"seed {seed}: {run.recipe}, sharded={run.sharded}: {error!r:.200}")
        counts["pipelines"] += 1
    print(dict(sorted(counts.items())))
    assert not failures, "\n".join(failures[:20])
    assert counts["cancelled reads"] and counts["cancelled checkpoints"]
