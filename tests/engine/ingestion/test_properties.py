"""Random pipelines acknowledge nothing unfinished, and after a drain all that they read.

Each element is the set of messages that it was made from. A message is unfinished for certain
if an element made from it is in the consumer's hands, or turns up anywhere after its ack.
Each branch of a route keeps its own account, and must have settled all that it was given.
A rolling writer has an element in hand until it can be read from a part.
"""

import contextlib
import copy
import os
import random
import tempfile
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest.mock import patch

import anyio
from hypothesis import given, note, settings
from hypothesis import strategies as st

from aiodata import (
    AUTOTUNE,
    AiodataError,
    Dataset,
    Operator,
    OptimizationOptions,
    Options,
    Retry,
    Roll,
    Source,
    route,
    write_jsonl,
)
from aiodata.storage.calls import DaemonThread
from support.ingestion import virtual_options

EXAMPLES = int(os.environ.get("AIODATA_EXAMPLES", "100"))


@dataclass(frozen=True)
class Made:
    messages: frozenset


def union(elements):
    return Made(frozenset().union(*(element.messages for element in elements)))


class Boom(Exception):
    pass


ORDERS = {"source": lambda number: 0, "any": lambda number: number, "keys": lambda n: n % 3}


class World:
    def __init__(self, seed, order):
        self.order = order
        self.branches = []
        self.random = random.Random(seed)
        self.read, self.acked = {}, {}
        self.done = set()  # acknowledged
        self.in_hand = set()
        self.accounted = set()  # delivered, dropped on purpose, or buried
        self.faults = []
        self.parts_in = None  # the folder of its writer
        self.written = []  # the messages of each row that went to the writer

    def branch(self):
        branch = copy.copy(self)
        branch.branches, branch.in_hand, branch.accounted, branch.given = [], set(), set(), set()
        branch.parts_in, branch.written = None, []
        self.branches.append(branch)
        return branch

    def as_row(self, element):
        self.accounted |= self.see(element).messages
        self.written.append(element.messages)
        return len(self.written) - 1

    def uncommitted(self):
        parts = self.parts_in.glob("part-*") if self.written else ()
        rows = {int(line) for part in parts for line in part.read_text().split()}
        return set().union(*(each for row, each in enumerate(self.written) if row not in rows))

    def unfinished(self, messages):
        found = (self.in_hand | self.uncommitted()) & messages | (messages - self.accounted)
        return found.union(*(each.unfinished(messages & each.given) for each in self.branches))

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
            if early := self.unfinished(set(messages)):
                self.faults.append(f"{sorted(early)} were acknowledged unfinished")
            self.done.update(messages)
            await self.pause()
            acked.extend(messages)

        def key(element):
            return ORDERS["keys"](min(element.messages)[1])

        order = key if self.order == "keys" else self.order
        if self.random.random() < 0.5:
            return Dataset.from_generator(generate, ack=ack, ack_order=order)

        async def read_some():
            await self.pause()
            numbers = range(len(read), count)[: self.random.randint(1, 6)]
            if not numbers:
                return await anyio.sleep_forever() if quiet else None
            read.extend((name, number) for number in numbers)
            return [Made(frozenset([(name, number)])) for number in numbers]

        methods = {"read": read_some, "ack": ack, "ack_order": order}
        methods = {name: staticmethod(method) for name, method in methods.items()}
        return Dataset.from_source(type("Chunks", (Source,), methods))

    async def slow(self, element):
        await self.pause()
        return self.see(element)

    async def flaky(self, element):
        await self.slow(element)
        if self.random.random() < 0.3:
            raise Boom
        return element

    async def bury(self, failure):
        if not failure.element.messages <= union(failure.sources).messages:
            self.faults.append(f"{failure.element} was not made from {failure.sources}")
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


class Gathering(Operator):
    """Holds elements, and now and then joins some of them, in no order."""

    def __init__(self, w, most):
        self.w, self.most, self.waiting = w, most, []

    async def process(self, element):
        self.waiting.append(await self.w.slow(element))
        if len(self.waiting) >= self.most:
            self.w.random.shuffle(self.waiting)
            keep = self.w.random.randrange(self.most)
            parts, self.waiting = self.waiting[keep:], self.waiting[:keep]
            return [self.w.see(union(parts))]
        return None

    def flush(self):
        parts, self.waiting = self.waiting, []
        return parts

    def held(self):
        return self.waiting


def deduplicated(w, ds, n):
    seen = set()

    def key(element):
        if (key := w.random.randrange(4 * n)) in seen:
            w.accounted |= w.see(element).messages
        seen.add(key)
        return key

    return ds.unique(key, limit=100, ttl=10**6)


def any_key(w):
    return lambda _: w.random.randrange(3)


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
    "ready batch": lambda w, ds, n: ds.batch(n, timeout=0, collate=union),
    "keyed batch": lambda w, ds, n: ds.batch(n, key=any_key(w), max_keys=n, collate=union),
    "timed keys": lambda w, ds, n: ds.batch(n, key=any_key(w), timeout=n % 2, collate=union),
    "weighted batch": lambda w, ds, n: ds.batch(n + 1, cost=any_key(w), collate=union),
    "keyed map": lambda w, ds, n: ds.map(w.slow, n, n % 2 == 0, key=any_key(w)),
    "unique": deduplicated,
    "holding operator": lambda w, ds, n: ds.through(partial(Gathering, w, n)),
    "unbatch": lambda w, ds, n: ds.batch(n).unbatch(),
    "groups": grouped,
    "shuffle": lambda w, ds, n: ds.shuffle(2 * n, seed=n, reshuffle_each_iteration=False),
    "prefetch": lambda w, ds, n: ds.prefetch(n),
    "rate_limit": lambda w, ds, n: ds.rate_limit(n),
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


async def consume(w, ds, manual, break_after):
    async with ds.open(ack="manual" if manual else "auto") if isinstance(ds, Dataset) else ds as it:
        count = 0
        async for element in it:
            w.accounted |= w.see(element).messages
            w.in_hand |= element.messages
            await w.pause()
            if (count := count + 1) == break_after:
                return
            if not manual or count % 2 == 0:
                w.in_hand.clear()
                if manual:
                    it.ack()
        w.in_hand.clear()
        it.ack()


async def write(w, rows, folder, roll):
    w.parts_in = Path(tempfile.mkdtemp(dir=folder))
    await write_jsonl(rows, w.parts_in / "part", roll=roll)
    assert not w.uncommitted()


def at_once(_, call, *args, **kwargs):
    """In place of a writer's thread, past whose work the virtual clock would jump."""
    future = Future()
    try:
        future.set_result(call(*args, **kwargs))
    except Exception as error:
        future.set_exception(error)
    return future


async def consume_in_branches(w, it, branches, rolls, folder, **consumer):
    worlds = [w.branch() for _ in branches]

    def key(element):
        w.accounted |= w.see(element).messages
        names = w.random.sample(range(len(worlds)), w.random.randint(0, len(worlds)))
        for name in names:
            worlds[name].given |= element.messages
        return names

    def branch(name, ds):
        own, roll = worlds[name], rolls[name]
        ds = built(own, ds, branches[name])
        return (
            write(own, ds.map(own.as_row), folder, roll) if roll else consume(own, ds, **consumer)
        )

    await route(it, {name: partial(branch, name) for name in range(len(worlds))}, key=key)


def built(w, ds, stages):
    for name, n in stages:
        ds = (STAGES | WITH_LEFTOVERS)[name](w, ds, n)
    return ds


def run(
    backend, stages, branches, rolls, order, seed, count, quiet, max_unacked, optimize,
    manual, drain_at, drain_timeout=None, break_after=None, may_fail=(),
):  # fmt: skip
    note(repr(locals()))
    w = World(seed, order)
    fusion = OptimizationOptions(
        apply_default_optimizations=optimize, map_and_filter_fusion=optimize
    )
    ds = built(w, w.source(count, quiet), stages)
    if writes := rolls[0] and not branches:
        ds = ds.map(w.as_row)
    ds = ds.with_options(Options(max_unacked=max_unacked, optimization=fusion))

    async def drain(it):
        await anyio.sleep(drain_at)
        it.drain(drain_timeout)

    async def main():
        it = ds.open(ack="manual" if manual else "auto")
        with anyio.fail_after(10**4):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(drain, it)
                with contextlib.suppress(*may_fail):
                    consumer = {"manual": manual, "break_after": break_after}
                    if branches:
                        await consume_in_branches(w, it, branches, rolls, folder, **consumer)
                    elif writes:
                        await write(w, it, folder, rolls[0])
                    else:
                        await consume(w, it, **consumer)
                tasks.cancel_scope.cancel()

    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(DaemonThread, "submit", at_once),
        patch("aiodata.engine.tasks.threads.start_call", at_once),
        patch("os.fsync"),
    ):
        anyio.run(main, backend=backend, backend_options=virtual_options(backend))
    assert w.faults == []
    for acked in w.acked.values():
        assert len(acked) == len(set(acked))
        for key in {ORDERS[order](number) for _, number in acked}:
            own = [number for _, number in acked if ORDERS[order](number) == key]
            assert own == sorted(own)
            assert order != "keys" or own == list(range(key, own[-1] + 1, 3))
    return w


ROLLS = [Roll(rows=1), Roll(rows=4), Roll(rows=1000), Roll(bytes=6), Roll(rows=7, seconds=0.5)]


def pipeline(chance, stages):
    """Drawn evenly: Hypothesis's own lists are so short that few stages would ever meet."""

    def chain(least, most):
        names = chance.choices(list(stages), k=chance.randint(least, most))
        return [(name, chance.randint(1, 5)) for name in names]

    branches = [chain(0, 3) for _ in range(chance.choice([0, 0, 0, 1, 2, 3]))]
    return {
        "backend": chance.choice(["asyncio", "trio"]),
        "stages": chain(0, 2) if branches else chain(1, 5),
        "branches": branches,
        "rolls": [chance.choice(ROLLS) if chance.random() < 0.35 else None for _ in range(3)],
        "order": chance.choice(list(ORDERS)),
        "seed": chance.randrange(2**16),
        "count": chance.choice([0, 3, 12, 12, 25]),
        "max_unacked": chance.choice([1, 2, 5, 1000]),
        "optimize": chance.random() < 0.5,
    }


def all_acknowledged(w):
    return {name: sorted(acked) for name, acked in w.acked.items()} == w.read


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
        may_fail=(ZeroDivisionError, AiodataError),  # the source may wait for a returned branch
    )


@for_random_cases
def test_after_a_drain_all_that_was_read_is_acknowledged(chance):
    w = run(**pipeline(chance, STAGES), **draining(chance))
    assert all_acknowledged(w)


ONE_TO_ONE = ["map", "async map", "parallel", "tuned", "keyed map", "prefetch"]


@for_random_cases
def test_nothing_unfinished_is_acknowledged_where_elements_are_only_counted(chance):
    run(
        **pipeline(chance, [*ONE_TO_ONE, "failure"]),
        **draining(chance),
        drain_timeout=chance.choice([None, 0, 0.2, 3]),
        break_after=chance.choice([None, None, 1, 4]),
        may_fail=(ZeroDivisionError, AiodataError),
    )


@for_random_cases
def test_after_a_drain_all_that_was_counted_is_acknowledged(chance):
    w = run(**pipeline(chance, ONE_TO_ONE), **draining(chance))
    assert all_acknowledged(w)


@for_random_cases
def test_no_pipeline_deadlocks_at_max_unacked(chance):
    case = pipeline(chance, [name for name in STAGES if name != "quiet merge"])
    w = run(**case, quiet=False, manual=False, drain_at=10**5)
    assert all_acknowledged(w)
    assert len(w.read[0]) == case["count"]
