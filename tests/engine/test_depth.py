"""Long chains of stages run, up to the stated limit."""

import pickle
import sys

import pytest

from aiodata import AiodataError, Dataset
from support.streams import finished, pooled, stopped


@pytest.fixture(autouse=True)
def default_recursion_limit():
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(1000)
    yield
    sys.setrecursionlimit(limit)


async def same(x):
    return x


STEPS = {
    "map": lambda ds: ds.map(abs),
    "async map": lambda ds: ds.map(same),
    "flat_map": lambda ds: ds.flat_map(lambda x: [x]),
    "shuffle": lambda ds: ds.shuffle(1, 0),
    "prefetch": lambda ds: ds.prefetch(1),
}


def chain(ds, step, length):
    for _ in range(length):
        ds = STEPS[step](ds)
    return ds


@pytest.mark.parametrize(("step", "length"), [("flat_map", 498), *((step, 130) for step in STEPS)])
async def test_a_long_chain_runs_explains_itself_and_changes_workers(step, length):
    def make(*worker):
        return chain(Dataset.range(6).auto_shard(*worker), step, length)

    assert make(2, 0).explain().count("\n") > length
    seen, states = await stopped(make, [1])
    assert pooled([seen, *await finished(make, 2, states)]) == list(range(6))


def test_a_long_chain_is_pickled_and_gives_statistics():
    pickled = pickle.dumps(chain(Dataset.range(3), "map", 499))
    sys.setrecursionlimit(1000)
    with pickle.loads(pickled).open_sync() as it:
        assert list(it) == [0, 1, 2]
    assert len(str(it.stats()).splitlines()) > 500


def test_a_longer_chain_is_refused_as_it_is_written():
    with pytest.raises(AiodataError, match="500 stages in a row"):
        chain(Dataset.range(3), "map", 500)


async def test_inner_datasets_count_towards_the_limit():
    def nested(levels):
        return Dataset.range(1).flat_map(lambda _: nested(levels - 1) if levels else [7])

    assert await nested(120).to_list() == [7]
    with pytest.raises(AiodataError, match="500 stages in a row"):
        await nested(10**6).to_list()
