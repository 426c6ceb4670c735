import asyncio
import random
from collections import Counter

import pytest

from aiodata import CheckpointError, Dataset
from aiodata.operators.keyed import KeyedState
from support.ingestion import at_times, rest
from support.virtual_time import run_in_virtual_time


def count(seen, _):
    return seen + 1, seen + 1


def test_each_key_starts_from_a_copy_of_its_own():
    def gather(seen, word):
        seen.append(word)
        return seen, "".join(seen)

    words = Dataset.from_iterable("aAbaB")
    assert list(words.scan([], gather, key=lambda c: [c.lower()])) == ["a", "aA", "b", "aAa", "bB"]


def test_a_state_starts_anew_after_ttl_seconds_without_an_element():
    ds = at_times(0, 1, 8, 16, 17, 27).scan(0, count, key=lambda time: time % 2, ttl=9)
    assert run_in_virtual_time(rest(ds)) == [1, 1, 2, 3, 1, 1]


def test_checkpoints_are_flat_over_ten_times_as_many_expired_keys():
    async def tick(number):
        await asyncio.sleep(1)
        return number

    async def main():
        ds = Dataset.counter().map(tick).scan(0, count, key=int, ttl=100).prefetch(0)
        async with ds.open() as it:
            sizes = []
            for _ in range(10):
                for _ in range(600):
                    await anext(it)
                sizes.append(len(await it.checkpoint()))
        return sizes

    assert max(run_in_virtual_time(main())) < 25_000  # all keys would take 80,000


@pytest.mark.parametrize("ttl", [None, 3600])
async def test_counts_survive_many_resumes(ttl):
    keys = random.Random(0).choices(range(6000), k=15_000)
    ds = Dataset.from_sequence(keys).scan(0, count, key=str, ttl=ttl)
    found, state = [], None
    for _ in range(5):
        async with ds.open(resume=state) as it:
            for _ in range(3):
                found += [await anext(it) for _ in range(1000)]
                state = await it.checkpoint(wait=False)
    seen = Counter()
    assert found == [seen.update([key]) or seen[key] for key in keys]


class Tally:
    count = 0


def test_a_state_that_needs_pickle_is_stored_and_loaded_only_where_that_is_allowed():
    def add(tally, _):
        tally.count += 1
        return tally, tally.count

    ds = Dataset.range(4).scan(Tally(), add, key=lambda n: n % 2).prefetch(0)
    with ds.open_sync() as it:
        assert [next(it), next(it)] == [1, 1]
        with pytest.raises(CheckpointError, match=r"scan.*Tally.*allow_pickle"):
            it.checkpoint()
        state = it.checkpoint(allow_pickle=True)
    with pytest.raises(CheckpointError, match="allow_pickle"):
        ds.open_sync(resume=state)
    assert list(ds.open_sync(resume=state, allow_pickle=True)) == [2, 2]


def test_the_log_stays_short_and_a_checkpoint_encodes_about_what_has_changed():
    draw, state, before = random.Random(1), KeyedState(), set()
    for key in range(20_000):
        state.put(key, "x" * 20)
    whole = sum(map(len, state.stored()))
    for turn in range(60):
        before = set(state.stored())
        for key in draw.sample(range(20_000), 1000):
            if key in state.entries and key % 10 == 0:
                state.remove(key)
            else:
                state.put(key, f"{turn:20}")
        stored = state.stored()
        assert sum(len(each) for each in stored if each not in before) < whole / 3
        assert sum(map(len, stored)) < 2.5 * whole
    (twin := KeyedState()).restore(stored)
    assert twin.entries == state.entries
