"""Random pipelines, cut points, tunings and worker counts lose and repeat nothing."""

import asyncio
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import random_pipelines as pipelines
from support.random_pipelines import advice_ignored, examples, tunings
from support.streams import head

EPOCHS = 2
shares_of_the_way = st.floats(0, 1.1)
turns = st.sampled_from([0, 1, 3, 20])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("layouts")


async def advance(ds, state, count, idle_turns=0):
    """Reads `count` (epoch, element) pairs on from `state`, through epochs, and saves again."""
    found = []
    it = ds.open(resume=state)
    while True:
        async with it:
            found += [(it.epoch, x) for x in await head(it, count - len(found))]
            if len(found) == count or it.epoch == EPOCHS - 1:
                for _ in range(idle_turns):  # lets buffers fill and calls start
                    await asyncio.sleep(0)
                return found, await it.checkpoint()
        it = ds.open()


async def everything(ds, state=None):
    return (await advance(ds, state, 10**9))[0]


@examples(45)
@given(pipelines.unsharded, st.lists(st.tuples(shares_of_the_way, tunings, turns), max_size=3))
async def test_a_chain_of_resumes_gives_the_uninterrupted_stream(root, recipe, legs):
    with advice_ignored():
        expected = await everything(recipe.build(root))
        found, state = [], None
        for share, tuning, idle in legs:
            count = int(share * (len(expected) - len(found)))
            part, state = await advance(recipe.build(root, tuning=tuning), state, count, idle)
            found += part
        found += await everything(recipe.build(root, tuning=1), state)
    assert sorted(found) == sorted(expected) if recipe.varies else found == expected


def runs(most):
    worker = st.tuples(shares_of_the_way, turns)
    run = st.tuples(st.lists(worker, min_size=1, max_size=8), tunings)
    return st.lists(run, min_size=1, max_size=most)


async def through_changes(root, recipe, runs, last_workers, total):
    """What each run's workers got, where each run resumes from all states of the one before."""
    found, states = [], None
    for workers, tuning in [*runs, ([(None, 0)] * last_workers, 2)]:
        left = (total - len(found)) / len(workers)
        saved = []
        for index, (share, idle) in enumerate(workers):
            ds = recipe.build(root, (len(workers), index), tuning)
            count = 10**9 if share is None else int(share * left)
            part, state = await advance(ds, states, count, idle)
            found += part
            saved.append(state)
        states = saved
    return found


@examples(24)
@given(pipelines.sharded, runs(3), st.integers(1, 8))
async def test_changes_of_the_worker_count_give_each_element_once(root, recipe, runs, last_workers):
    with advice_ignored():
        expected = await everything(recipe.build(root, (1, 0)))
        found = await through_changes(root, recipe, runs, last_workers, len(expected))
    assert sorted(found) == sorted(expected)


@examples(8)
@given(pipelines.evened, runs(2), st.integers(1, 8))
async def test_even_counts_cost_less_than_a_round_for_each_run(root, recipe, runs, last_workers):
    with advice_ignored():
        expected = await everything(recipe.build(root, (1, 0)))
        found = await through_changes(root, recipe, runs, last_workers, len(expected))
    lost, added = Counter(expected) - Counter(found), Counter(found) - Counter(expected)
    allowed = EPOCHS * (sum(len(workers) - 1 for workers, _ in runs) + last_workers - 1)
    assert set(found) <= set(expected)
    assert lost.total() <= (allowed if recipe.even == "drop" else 0)
    assert added.total() <= (allowed if recipe.even == "pad" else 0)
