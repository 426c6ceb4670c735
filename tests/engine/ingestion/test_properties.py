"""Random pipelines acknowledge nothing unfinished, and after a drain all that they read.

Each element is the set of messages that it was made from. A message is unfinished for certain
if an element made from it is in the consumer's hands, or turns up anywhere after its ack.
"""

import os
import random
from dataclasses import dataclass

import anyio
from hypothesis import given, note, settings
from hypothesis import strategies as st

from aiodata import AUTOTUNE, Dataset, OptimizationOptions, Options, Retry
from support.ingestion import virtual_options

EXAMPLES = int(os.environ.get("AIODATA_EXAMPLES", "60"))


@dataclass(frozen=True)
class Made:
    messages: frozenset


def union(elements):
    return Made(frozenset().union(*(element.messages for element in elements)))


class Boom(Exception):
    pass


class World:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.read, self.acked = {}, {}
        self.done = set()  # acknowledged
        self.in_hand = set()
        self.accounted = set()  # delivered, dropped on purpose, or buried
        self.faults = []

    def see(self, element):
        if early := element.messages & self.done:
            self.faults.append(f"{sorted(early)} were acknowledged before this turned up")
        return element

    async def pause(self):
        if delay := self.random.choice([0, 0, 0, 0.01, 0.3, 2]):
            await anyio.sleep(delay)

    def source(self, count, quiet):
        name = len(self.read)
        read, acked = self.read.setdefault(name, []), self.acked.setdefault(name, [])

        async def generate():
            for number in range(count):
                await self.pause()
                read.append((name, number))
                yield Made(frozenset([read[-1]]))
            if quiet:
                await anyio.sleep_forever()

        async def ack(elements):
            messages = [message for element in elements for message in element.messages]
            if early := self.in_hand.intersection(messages) | (set(messages) - self.accounted):
                self.faults.append(f"{sorted(early)} were acknowledged unfinished")
            self.done.update(messages)
            await self.pause()
            acked.extend(messages)

        return Dataset.from_generator(generate, ack=ack)

    async def slow(self, element):
        await self.pause()
        return self.see(element)

    async def flaky(self, element):
        await self.slow(element)
        if self.random.random() < 0.3:
            raise Boom
        return element

    async def bury(self, failure):
        self.accounted |= (await self.slow(failure.element)).messages

    def keeps(self, element):
        if not (kept := self.random.random() < 0.6):
            self.accounted |= self.see(element).messages
        return kept

    async def parts(self, element):
        return [element] * self.random.randint(1, 3) if self.keeps(element) else []

    async def slow_parts(self, element):
        for part in await self.parts(element):
            yield await self.slow(part)

    async def inner(self, element):
        return Dataset.range(2).map(lambda _: element).map(self.slow, 2)


def grouped(w, ds, n):
    def key(element):
        return w.random.randrange(3)

    return ds.group_by_window(key, lambda _, window: window.batch(n, collate=union), n)


STAGES = {
    "map": lambda w, ds, n: ds.map(w.see),
    "async map": lambda w, ds, n: ds.map(w.slow),
    "parallel": lambda w, ds, n: ds.map(w.slow, n),
    "tuned": lambda w, ds, n: ds.map(w.slow, AUTOTUNE),
    "unordered": lambda w, ds, n: ds.map(w.slow, n, deterministic=False),
    "dead letters": lambda w, ds, n: ds.map(
        w.flaky, n % 3 or None, retries=Retry(n % 2), timeout=1 if n > 3 else None
    ).ignore_errors(Boom, TimeoutError, on_error=w.bury),
    "filter": lambda w, ds, n: ds.filter(w.keeps),
    "flat_map": lambda w, ds, n: ds.flat_map(w.parts),
    "slow flat_map": lambda w, ds, n: ds.flat_map(w.slow_parts),
    "interleave": lambda w, ds, n: ds.interleave(w.inner, n),
    "parallel interleave": lambda w, ds, n: ds.interleave(w.inner, n + 1, 1, 2, n % 2 == 0),
    "batch": lambda w, ds, n: ds.batch(n, collate=union),
    "timed batch": lambda w, ds, n: ds.batch(n, timeout=0.5, collate=union),
    "unbatch": lambda w, ds, n: ds.batch(n).unbatch(),
    "groups": grouped,
    "shuffle": lambda w, ds, n: ds.shuffle(2 * n, seed=n, reshuffle_each_iteration=False),
    "prefetch": lambda w, ds, n: ds.prefetch(n),
    "rate_limit": lambda w, ds, n: ds.rate_limit(n),
    "scan": lambda w, ds, n: ds.scan(0, lambda count, x: (count + 1, w.see(x))),
    "enumerate": lambda w, ds, n: ds.enumerate().map(lambda _, x: x),
    "zip": lambda w, ds, n: Dataset.zip(Dataset.counter(), ds).map(lambda _, x: x),
    "merge": lambda w, ds, n: Dataset.merge(ds, w.source(2 * n, False)),
    "quiet merge": lambda w, ds, n: Dataset.merge(ds, w.source(2 * n, True)),
    "concatenate": lambda w, ds, n: w.source(n, False).concatenate(ds),
    "sample": lambda w, ds, n: Dataset.sample_from_datasets([ds, w.source(n, False)], seed=n),
}
WITH_LEFTOVERS = {
    "take": lambda w, ds, n: ds.take(2 * n),
    "drop_remainder": lambda w, ds, n: ds.batch(n, True, collate=union),
    "live zip": lambda w, ds, n: Dataset.zip(ds, w.source(2 * n, True)).map(union),
    "failure": lambda w, ds, n: ds.map(lambda x: x if w.random.random() < 0.9 else 1 / 0),
}


async def consume(w, ds, manual, drain_at, drain_timeout=None, break_after=None):
    async def drain():
        await anyio.sleep(drain_at)
        it.drain(drain_timeout)

    async with (
        ds.open(ack="manual" if manual else "auto") as it,
        anyio.create_task_group() as tasks,
    ):
        tasks.start_soon(drain)
        count = 0
        try:
            async for element in it:
                w.accounted |= w.see(element).messages
                w.in_hand |= element.messages
                await w.pause()
                if (count := count + 1) == break_after:
                    break
                if not manual or count % 2 == 0:
                    w.in_hand.clear()
                    if manual:
                        it.ack()
            else:
                w.in_hand.clear()
                it.ack()
        except ZeroDivisionError:
            pass
        tasks.cancel_scope.cancel()


def run(backend, stages, seed, count, quiet, max_unacked, optimize, **consumer):
    note(repr(locals()))
    w = World(seed)
    ds = w.source(count, quiet)
    for name, n in stages:
        ds = (STAGES | WITH_LEFTOVERS)[name](w, ds, n)
    fusion = OptimizationOptions(
        apply_default_optimizations=optimize, map_and_filter_fusion=optimize
    )
    ds = ds.with_options(Options(max_unacked=max_unacked, optimization=fusion))

    async def main():
        with anyio.fail_after(10**4):
            await consume(w, ds, **consumer)

    anyio.run(main, backend=backend, backend_options=virtual_options(backend))
    assert w.faults == []
    for acked in w.acked.values():
        assert acked == sorted(set(acked))
    return w


def pipeline(chance, stages):
    """Drawn evenly: Hypothesis's own lists are so short that few stages would ever meet."""
    names = chance.choices(list(stages), k=chance.randint(1, 5))
    return {
        "backend": chance.choice(["asyncio", "trio"]),
        "stages": [(name, chance.randint(1, 5)) for name in names],
        "seed": chance.randrange(2**16),
        "count": chance.choice([0, 3, 12, 12, 25]),
        "max_unacked": chance.choice([1, 2, 5, 1000]),
        "optimize": chance.random() < 0.5,
    }


def draining(chance):
    return {
        "quiet": chance.random() < 0.5,
        "manual": chance.random() < 0.3,
        "drain_at": chance.choice([0, 0.005, 0.3, 1, 2.3, 7, 15, 1000]),
    }


def for_random_cases(test):
    quick = settings(max_examples=EXAMPLES, derandomize=True, deadline=None, database=None)
    return quick(given(chance=st.randoms(use_true_random=True))(test))


@for_random_cases
def test_nothing_unfinished_is_acknowledged(chance):
    run(
        **pipeline(chance, STAGES | WITH_LEFTOVERS),
        **draining(chance),
        drain_timeout=chance.choice([None, 0, 0.2, 3]),
        break_after=chance.choice([None, None, 1, 4]),
    )


@for_random_cases
def test_after_a_drain_all_that_was_read_is_acknowledged(chance):
    w = run(**pipeline(chance, STAGES), **draining(chance))
    assert w.acked == w.read


@for_random_cases
def test_no_pipeline_deadlocks_at_max_unacked(chance):
    case = pipeline(chance, [name for name in STAGES if name != "quiet merge"])
    w = run(**case, quiet=False, manual=False, drain_at=10**5)
    assert w.acked == w.read
    assert len(w.read[0]) == case["count"]
