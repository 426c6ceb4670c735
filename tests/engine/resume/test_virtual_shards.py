"""auto_shard(virtual_shards=): the same steps on any number of workers."""

import os
import random
from contextlib import contextmanager
from itertools import zip_longest

import anyio
import pytest

import aiodata
from aiodata import AUTOTUNE, Dataset, Options, ShardingError

SHARDS, STEP = 6, 12
HINT = Options(distribute=aiodata.DistributeOptions(auto_shard_policy="hint"))


async def later(x):
    for _ in range(hash(str(x)) % 3):
        await anyio.lowlevel.checkpoint()
    return x


STAGES = [
    lambda ds: ds.filter(lambda x: sum(str(x).encode()) % 4),
    lambda ds: ds.map(later, 3),
    lambda ds: ds.map(later),
    lambda ds: ds.map(str, AUTOTUNE),
    lambda ds: ds.shuffle(5, seed=1),
    lambda ds: ds.random_map(lambda x, rng: f"{x}:{rng.integers(99)}", seed=2),
    lambda ds: ds.flat_map(lambda x: [f"{x}a", f"{x}b"]),
    lambda ds: ds.interleave(lambda x: Dataset.range(2).map(lambda n: f"{x}.{n}"), 2, 1, 2),
    lambda ds: ds.enumerate().map(lambda n, x: f"{n}-{x}"),
    lambda ds: ds.prefetch(3),
    lambda ds: ds.repeat(2),
    lambda ds: ds.window(2).map(lambda window: str(window._node.data)),
    lambda ds: Dataset.mix({"a": ds, "b": Dataset.range(70).map(str)}, {"a": 2, "b": 1}, cost=len),
]


def corpus(folder):
    for number in range(7):
        (folder / f"{number}.txt").write_text("".join(f"{number}/{n}\n" for n in range(9 + number)))
    return aiodata.read_lines(folder / "*.txt")


async def steps(make, workers, states=None, count=None):
    """What all workers together get in each step, and their states afterwards."""
    found, new_states = [], []
    for index in range(workers):
        ds = make(workers, index).batch(STEP // workers, collate=list)
        async with ds.open(resume=states) as it:
            own = []
            while len(own) != count and (batch := await anext(it, None)):
                own.append(batch)
            new_states.append(await it.checkpoint())
        found.append(own)
    rounds = zip_longest(*found, fillvalue=[])
    return [sorted(x for batch in step for x in batch) for step in rounds], new_states


@pytest.mark.filterwarnings("ignore:every worker runs")
@pytest.mark.parametrize("seed", range(int(os.environ.get("AIODATA_VIRTUAL_CASES", "6"))))
async def test_random_pipelines_give_the_same_steps_through_changes_of_workers(seed, tmp_path):
    rng = random.Random(seed)
    ds = corpus(tmp_path) if seed % 2 else Dataset.range(80).global_shuffle(seed).map(str)
    for stage in rng.sample(STAGES, rng.randint(1, 4)):
        ds = stage(ds)

    def make(workers, index):
        return ds.auto_shard(workers, index, virtual_shards=SHARDS)

    shards = [await ds.auto_shard(SHARDS, index).to_list() for index in range(SHARDS)]
    turns = STEP // SHARDS
    whole = min(map(len, shards)) // turns
    found, states = [], None
    for count in (rng.randint(0, 2), rng.randint(0, 3), rng.randint(1, 3), None):
        more, states = await steps(make, rng.choice([1, 2, 3, 6]), states, count)
        found += more
    for number, step in enumerate(found[:whole]):
        assert step == sorted(x for own in shards for x in own[turns * number :][:turns])
    assert sorted(x for step in found for x in step) == sorted(x for own in shards for x in own)


async def test_a_worker_takes_one_element_from_each_of_its_shards_in_turn():
    ds = Dataset.range(14).auto_shard(2, 1, virtual_shards=6)
    assert await ds.to_list() == [1, 3, 5, 7, 9, 11, 13]
    assert ds.cardinality() == 7
    assert "virtual_shards(virtual_shards=6, num_workers=2, index=1)" in ds.explain()


@pytest.mark.parametrize("key", [None, lambda x: x % 2])
async def test_the_shards_of_a_worker_share_its_limit_on_calls_and_its_resource(key):
    running, most, entered = 0, 0, []

    @contextmanager
    def connect():
        entered.append(True)
        yield None

    async def call(x, _):
        nonlocal running, most
        running += 1
        most = max(most, running)
        await anyio.sleep(0.001)
        running -= 1
        return 1 // (x % 50) * 0 + x

    ds = Dataset.range(120).shard(aiodata.SHARD_HINT, 0).map(call, 4, key=key, resource=connect)
    ds = ds.auto_shard(1, 0, virtual_shards=SHARDS).with_options(HINT).ignore_errors()
    assert sorted(await ds.to_list()) == [x for x in range(120) if x % 50]
    assert (most, entered) == (4 if key is None else 2, [True])


async def test_the_shards_of_a_worker_share_the_limit_of_an_interleave():
    running, most = 0, 0

    async def fetch(x):
        nonlocal running, most
        running += 1
        most = max(most, running)
        await anyio.sleep(0.001)
        running -= 1
        return [x]

    ds = Dataset.range(48).shard(aiodata.SHARD_HINT, 0).interleave(fetch, 3, num_parallel_calls=3)
    ds = ds.auto_shard(1, 0, virtual_shards=SHARDS).with_options(HINT)
    assert sorted(await ds.to_list()) == list(range(48))
    assert most == 3


async def test_the_shards_of_a_worker_share_its_processes():
    ds = Dataset.range(60).map(aiodata.stateless(lambda _: os.getpid()), 2, executor="process")
    assert len(set(await ds.auto_shard(1, 0, virtual_shards=SHARDS).to_list())) <= 2


async def test_with_values_each_element_still_comes_once():
    def make(workers, index):
        ds = Dataset.range(100).auto_shard(workers, index, virtual_shards=SHARDS)
        return ds.map(later, 4, deterministic=False)

    before, states = await steps(make, 2, count=2)
    after, _ = await steps(make, 3, states)
    assert sorted(x for step in before + after for x in step) == list(range(100))


async def test_a_cache_is_not_shared_between_worker_counts(tmp_path):
    def make(workers):
        return Dataset.range(12).auto_shard(workers, 0, virtual_shards=6).snapshot(tmp_path)

    assert await make(2).to_list() == [0, 2, 4, 6, 8, 10]
    assert await make(3).to_list() == [0, 3, 6, 9]


async def test_what_cannot_work_is_refused():
    with pytest.raises(ValueError, match=r"num_workers \(4\) must divide virtual_shards \(6\)"):
        Dataset.range(9).auto_shard(4, 0, virtual_shards=6)
    with pytest.raises(ShardingError, match="reads its input anew"):
        Dataset.from_iterable(iter("abc")).auto_shard(1, 0, virtual_shards=2).open()
    _, states = await steps(
        lambda *at: Dataset.range(99).auto_shard(*at, virtual_shards=6), 2, count=1
    )
    with pytest.raises(aiodata.CheckpointError, match="virtual_shards=6"):
        await steps(lambda *at: Dataset.range(99).auto_shard(*at, virtual_shards=12), 2, states)
