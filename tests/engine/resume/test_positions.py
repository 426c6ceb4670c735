"""Options(checkpoint="positions"): the state as of the consumer."""

import random

import anyio
import numpy as np
import pytest

import aiodata.testing
from aiodata import AUTOTUNE, CheckpointError, Dataset, Options
from aiodata.engine.stages import positions as marks
from support.loops import on_every_loop, until
from support.streams import head

POSITIONS = Options(checkpoint="positions")


class Image:
    """Nothing that a checkpoint can store."""

    def __init__(self, number):
        self.number = number


async def decode_later(number):
    await anyio.lowlevel.checkpoint()
    return Image(number)


def numbers(images):
    return [image.number for image in images]


def images(count):
    return Dataset.range(count).map(Image)


READ_AHEAD = {
    "prefetch": lambda: images(60).prefetch(16),
    "tasks": lambda: Dataset.range(60).map(decode_later, 8),
    "threads": lambda: Dataset.range(60).map(Image, 4).prefetch(4).map(lambda x: x, AUTOTUNE),
    "interleave": lambda: Dataset.range(6).interleave(
        lambda n: Dataset.range(10 * n, 10 * n + 10).map(Image), 3, num_parallel_calls=3
    ),
    "zip": lambda: Dataset.zip(images(60).prefetch(5), images(60)).map(lambda a, b: a),
    "batch": lambda: images(60).prefetch(9).batch(1).map(lambda batch: batch[0], 2),
}


@on_every_loop
@pytest.mark.parametrize("name", READ_AHEAD)
async def test_elements_that_cannot_be_stored_are_made_again(name):
    def make():
        return READ_AHEAD[name]().with_options(POSITIONS)

    expected, states = [], []
    async with make().open() as it:
        async for image in it:
            expected.append(image.number)
            if len(expected) % 13 == 1:
                states.append((len(expected), await it.checkpoint()))
    assert sorted(expected) == list(range(60))
    for cut, state in states:
        assert numbers([x async for x in make().open(resume=state)]) == expected[cut:]


async def test_the_state_is_small_however_much_was_read_ahead():
    ds = Dataset.range(200).map(lambda n: np.full(10_000, n), 4).prefetch(100)
    async with ds.with_options(POSITIONS).open() as it:
        await anext(it)
        await until(lambda: it.stats().stages[1].elements > 100)
        assert len(await it.checkpoint()) < 1000


@on_every_loop
async def test_a_checkpoint_waits_for_no_call():
    class Hangs(aiodata.Operator):
        async def process(self, element):
            if element == 2:
                started.set()
                await anyio.sleep_forever()
            return [element]

        def get_state(self):
            return None

    started = anyio.Event()
    async with Dataset.range(9).through(Hangs).with_options(POSITIONS).open() as it:
        assert await anext(it) == 0
        await started.wait()
        with anyio.fail_after(20):
            assert await it.checkpoint()


async def test_a_state_resumes_in_the_other_mode_and_does_not_grow_with_each_resume():
    def make(mode):
        ds = Dataset.range(300).shuffle(7, seed=0).map(lambda x: [x], 3).flat_map(list).batch(2)
        return ds.map(np.ndarray.tolist).with_options(Options(checkpoint=mode))

    found, state, sizes = [], None, []
    for turn in range(60):
        async with make("values" if turn % 20 == 5 else "positions").open(resume=state) as it:
            found += [await anext(it) for _ in range(turn % 3)]
            sizes.append(len(state := await it.checkpoint()))
    found += [x async for x in make("positions").open(resume=state)]
    assert found == await make("values").to_list()
    assert max(sizes[40:]) < 3000


async def test_a_function_that_changes_its_input_does_not_reach_the_state():
    def make():
        rows = Dataset.range(50).map(lambda n: [n]).shuffle(10, seed=1)
        return rows.map(lambda row: row.append("seen") or row, 2).with_options(POSITIONS)

    await aiodata.testing.assert_resumable(make)


async def test_a_state_that_an_operator_changes_in_place_is_copied():
    def remember(seen, n):
        seen.append(n)
        return seen, sum(seen)

    ds = Dataset.range(30).scan([], remember).prefetch(8).with_options(POSITIONS)
    await aiodata.testing.assert_resumable(lambda: Dataset.mix({"a": ds}, {"a": 1}))
    await aiodata.testing.assert_resumable(lambda: ds)


async def test_ignored_failures_keep_the_place():
    def make():
        ds = Dataset.range(40).map(lambda n: n // (n % 3), 4).ignore_errors(ZeroDivisionError)
        return ds.with_options(POSITIONS)

    await aiodata.testing.assert_resumable(make)


async def test_functions_that_give_something_else_are_refused(monkeypatch):
    monkeypatch.setattr(marks, "_LEAST_SECONDS", 60)

    def make(keeps):
        return Dataset.range(100).filter(keeps).prefetch(4).with_options(POSITIONS)

    async with make(lambda n: True).open() as it:
        await anext(it)
        state = await it.checkpoint()
    with pytest.raises(CheckpointError, match="did not give the same element"):
        await anext(make(lambda n: n % 2).open(resume=state))
    with pytest.raises(CheckpointError, match="did not give the same again"):
        await anext(make(lambda n: False).open(resume=state))


async def test_what_it_cannot_do_is_refused_by_name():
    unordered = Dataset.range(9).map(random.Random, 2, deterministic=False)
    with pytest.raises(CheckpointError, match="needs the same order.*deterministic=False"):
        unordered.with_options(POSITIONS).open()
    with pytest.raises(ValueError, match='"values" or "positions"'):
        Options(checkpoint="position")

    def share(workers):
        return Dataset.range(9).auto_shard(workers, 0).with_options(POSITIONS)

    assert "needs auto_shard(virtual_shards=...)" in share(1).explain()
    async with share(1).open() as it:
        state = await it.checkpoint()
    with pytest.raises(CheckpointError, match="virtual_shards"):
        share(2).open(resume=[state])


def mixture(*names, **settings):
    sources = {name: Dataset.range(400).map(lambda n, name=name: f"{name}{n}") for name in names}
    return Dataset.mix(sources, dict.fromkeys(names, 1), **settings)


AFTER_A_MIX = {
    "nothing": lambda ds: ds,
    "shuffle": lambda ds: ds.shuffle(300, seed=0),
    "shuffle, repeat": lambda ds: ds.take(330).shuffle(100, seed=0).repeat(2),
    "unique": lambda ds: ds.unique(lambda text: text[1:]),
    "unique with a limit": lambda ds: ds.unique(lambda text: int(text[1:]) % 70, limit=50),
    "another mix": lambda ds: Dataset.mix({"x": ds, "y": mixture("z")}, {"x": 3, "y": 1}),
}


@pytest.mark.parametrize("cost", [None, len])
@pytest.mark.parametrize("name", AFTER_A_MIX)
async def test_after_a_mix_the_state_is_that_of_the_readers_own_place(name, cost):
    """Whatever was read ahead, a resume with other weights goes on as from a stage that was not."""

    def make(ahead, *names):
        ds = AFTER_A_MIX[name](mixture(*names, cost=cost))
        return ds.prefetch(ahead).with_options(POSITIONS)

    async def rest(state):
        return [x async for x in make(0, "a", "c").open(resume=state)]

    async with make(200, "a", "b").open() as ahead, make(0, "a", "b").open() as in_step:
        for count in (1, 150, 37, 140):
            for _ in range(count):
                assert await anext(ahead) == await anext(in_step)
            await anyio.wait_all_tasks_blocked()
            assert await rest(await ahead.checkpoint()) == await rest(await in_step.checkpoint())


async def test_a_mix_saves_nothing_that_it_has_read_early():
    ds = Dataset.mix({"a": Dataset.range(10**6), "b": Dataset.range(10**6)}, {"a": 1, "b": 1})
    async with ds.shuffle(3, seed=0).with_options(POSITIONS).open() as it:
        await head(it, 500)
        assert len(await it.checkpoint()) < 1500
