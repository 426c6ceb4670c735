"""unique(key=, limit=, ttl=)."""

import os
import time
import tracemalloc

import anyio
import pytest

from aiodata import Dataset, ShardingError
from support.ingestion import Broker, at_times, virtual_clock  # noqa: F401

KEYS = int(os.environ.get("AIODATA_KEYS", "20000"))


@pytest.mark.anyio
async def test_the_key_may_be_async_and_need_not_be_hashable():
    async def key(name, _):
        return {"name": [name]}

    ds = Dataset.from_iterable([("a", 1), ("b", 2), ("a", 3)]).unique(key)
    assert await ds.to_list() == [("a", 1), ("b", 2)]


def test_past_the_limit_the_oldest_key_is_forgotten():
    with Dataset.from_iterable("abacab").unique(limit=2).open_sync() as it:
        assert "".join(it) == "abcab"
        assert it.stats().stages[1].counts == {"forgotten": 3}


@pytest.mark.anyio
async def test_a_key_is_forgotten_ttl_seconds_after_it_passed():
    ds = at_times(0, 1, 4, 8, 11, 12, 14).unique(lambda t: t % 2, ttl=9.5)
    assert await ds.to_list() == [0, 1, 11, 12]


@pytest.mark.anyio
async def test_repeats_are_acknowledged():
    broker = Broker("aab")
    assert [letter async for letter in broker.dataset().unique(limit=5, ttl=5)] == ["a", "b"]
    assert broker.acked == ["a", "a", "b"]


@pytest.mark.parametrize(("stopped_for", "rest"), [(0, []), (3601, ["a"])])
def test_time_passes_between_a_checkpoint_and_its_resume(stopped_for, rest, monkeypatch):
    ds = Dataset.from_iterable("aa").unique(ttl=3600).prefetch(0)
    with ds.open_sync() as it:
        _, state = next(it), it.checkpoint()
    later = time.time() + stopped_for
    monkeypatch.setattr(time, "time", lambda: later)
    assert list(ds.open_sync(resume=state)) == rest


def test_workers_cannot_share_out_what_is_forgotten_by_time():
    with pytest.raises(ShardingError, match="forgets by time"):
        list(Dataset.range(4).unique(ttl=1).auto_shard(2, 0))


@pytest.mark.parametrize(
    "stage",
    [
        lambda ds: ds.unique(limit=100),
        lambda ds: ds.batch(10, key=str, max_keys=100, collate=len),
    ],
    ids=["unique", "batch"],
)
def test_memory_does_not_grow_with_the_number_of_keys(stage):
    async def peak(keys):
        tracemalloc.start()
        try:
            assert (
                await stage(Dataset.range(keys)).prefetch(64).reduce(0, lambda n, _: n + 1) == keys
            )
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    few = anyio.run(peak, 1000)
    assert anyio.run(peak, KEYS) < few + 200_000
