"""Random pipelines give the same elements, error and concurrency limits under any options.

AIODATA_EXAMPLES=20000 makes the search longer.
"""

import asyncio
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from aiodata import AUTOTUNE, Dataset, OptimizationOptions, Options, ShardingError, stateless
from support.optimizing import RULES, only


@dataclass(frozen=True)
class Function:
    style: str
    pure: bool
    fails_on: int | None  # a remainder after division by 11
    slow: bool


def number(element):
    """Any element as an int, so that every stage can follow every other."""
    if isinstance(element, tuple | list | np.ndarray):
        return sum((place + 1) * number(part) for place, part in enumerate(element))
    return int(element)


class Builder:
    """Makes a dataset from a recipe, and notes each function that passes its limit on calls."""

    def __init__(self, pool):
        self.pool = pool
        self.over_limit = set()
        self._running = {}
        self._lock = threading.Lock()

    @contextmanager
    def _counted(self, name, limit):
        with self._lock:
            self._running[name] = self._running.get(name, 0) + 1
            if limit is not None and self._running[name] > limit:
                self.over_limit.add(name)
        try:
            yield
        finally:
            with self._lock:
                self._running[name] -= 1

    def function(self, name, spec, result, calls, copies, on_loop=True):
        tuned = calls == AUTOTUNE or (spec.pure and calls is None)
        limit = None if tuned or copies is None else (calls or 1) * copies

        def outcome(element):
            if (n := number(element)) % 11 == spec.fails_on:
                raise (KeyError if n % 2 else ValueError)(name, n)
            return result(n)

        def plain(element):
            with self._counted(name, limit):
                if spec.slow:
                    time.sleep(0.0003)
                return outcome(element)

        async def waiting(element):
            with self._counted(name, limit):
                for _ in range(number(element) % 3):
                    await asyncio.sleep(0)
                return outcome(element)

        styles = {"plain": plain, "async": waiting, "lambda": lambda element: waiting(element)}  # noqa: PLW0108
        fn = styles[spec.style if on_loop else "plain"]
        return stateless(fn) if spec.pure else fn

    def build(self, recipe, path="s", copies=1, offset=0):
        (source, size), steps = recipe
        numbers = range(offset, offset + size)

        async def stream():
            for each in numbers:
                yield each

        dataset = {
            "range": lambda: Dataset.range(offset, offset + size),
            "list": lambda: Dataset.from_sequence(list(numbers)),
            "stream": lambda: Dataset.from_generator(stream),
        }[source]()
        # A thread's call cannot be cancelled, so it may outlast a pass that was cut short.
        if any(step[0] in ("take", "zip") for step in steps) and any(
            step[0] == "repeat" for step in steps
        ):
            copies = None
        for index, (kind, *arguments) in enumerate(steps):
            dataset = self.step(dataset, f"{path}.{index}", copies, kind, *arguments)
        return dataset

    def step(self, dataset, name, copies, kind, *arguments):
        match kind, *arguments:
            case "map", spec, calls:
                fn = self.function(name, spec, lambda n: (3 * n + 1) % 101, calls, copies)
                return dataset.map(fn, calls, name=name)
            case "pool", spec:
                fn = self.function(name, spec, lambda n: n + 2, 2, copies, on_loop=False)
                return dataset.map(fn, 2, executor=self.pool, name=name)
            case "filter", spec:
                fn = self.function(name, spec, lambda n: n % 4, None, copies)
                return dataset.filter(fn, name=name)
            case "random_map", pure:
                fn = lambda element, rng: number(element) + int(rng.integers(9))
                return dataset.random_map(stateless(fn) if pure else fn, seed=1)
            case ("identity",):
                return dataset.map(lambda x: x)
            case "batch", size, drop:
                return dataset.batch(size, drop, name=name)
            case "shuffle", size, count:
                return dataset.shuffle(size, seed=7).repeat(count)
            case "shard", count, index:
                return dataset.shard(count, index % count)
            case "ignore_errors", types, limit:
                return dataset.ignore_errors(*types, limit=limit)
            case "zip", other:
                return Dataset.zip(dataset, self.build(other, name, copies))
            case "concatenate", other:
                return dataset.concatenate(self.build(other, name, copies)).map(number)
            case "interleave", inner, cycle, calls:
                cut = any(step[0] in ("take", "zip") for step in inner[1])
                at_once = None if cut or copies is None else copies * cycle
                make = lambda element: self.build(inner, name, at_once, number(element) % 7)
                return dataset.take(5).interleave(make, cycle, 2, calls and min(calls, cycle))
        return getattr(dataset, kind)(*arguments)


functions = st.builds(
    Function,
    st.sampled_from(["plain", "plain", "async", "lambda"]),
    st.booleans(),
    st.none() | st.none() | st.integers(0, 10),
    st.booleans(),
)


def step(kind, *arguments):
    choices = [st.sampled_from(each) if isinstance(each, list) else each for each in arguments]
    return st.tuples(st.just(kind), *choices)


calling_steps = (
    step("map", functions, [None])
    | step("map", functions, [1, 2, AUTOTUNE])
    | step("filter", functions)
)
simple_steps = st.one_of(
    step("pool", functions),
    step("random_map", [False, True]),
    step("identity"),
    step("batch", [1, 2, 3], [False, True]),
    step("shuffle", [1, 3, 50], [1, 2]),
    step("shard", [1, 2, 3], [0, 1, 2]),
    step("ignore_errors", [(), (KeyError,)], [None, None, 1, 2]),
    step("take", [-1, 3, 9]),
    step("skip", [0, 2]),
    step("repeat", [1, 2]),
    step("prefetch", [0, 2, AUTOTUNE]),
    step("enumerate"),
)


def recipes(size, *kinds):
    sources = st.tuples(st.sampled_from(["range", "list", "stream"]), st.sampled_from(size))
    return st.tuples(sources, st.lists(st.sampled_from(kinds).flatmap(lambda it: it), max_size=7))


branches = recipes([4, 0, 6], calling_steps, simple_steps)
joining_steps = st.one_of(
    step("zip", branches),
    step("concatenate", branches),
    step("interleave", branches, [1, 2, 3], [None, 2, 3, AUTOTUNE]),
)
pipelines = recipes([12, 0, 1, 25], *[calling_steps, simple_steps] * 3, joining_steps)
switches = st.fixed_dictionaries(dict.fromkeys(RULES, st.sampled_from([True, None, False])))


def all_steps(recipe):
    for each in recipe[1]:
        yield each
        if each[0] in ("zip", "concatenate", "interleave"):
            yield from all_steps(each[1])


def limit_is_a_race(recipe):
    """Two failing stages, one of which the user made run ahead, use up a limit in either order."""
    steps = list(all_steps(recipe))
    failing = [s for s in steps if s[0] in ("map", "pool", "filter") and s[1].fails_on is not None]
    ahead = any(
        s[0] == "pool" or (s[0] in ("map", "prefetch", "interleave") and s[-1]) for s in steps
    )
    return ahead and failing and any(s[0] == "ignore_errors" and s[2] for s in steps)


async def outcome(recipe, options):
    elements, failure = [], None
    with ThreadPoolExecutor(4) as pool:
        builder = Builder(pool)
        async with asyncio.timeout(60), builder.build(recipe).with_options(options).open() as it:
            try:
                async for element in it:
                    elements.append(repr(element))
            except (KeyError, ValueError) as error:
                failure = repr(error), [n for n in error.__notes__ if "raised in" in n]
    assert not builder.over_limit
    return elements, failure


@pytest.mark.filterwarnings("ignore::aiodata.AiodataWarning")  # about take after a reshuffle
@pytest.mark.timeout(0 if "AIODATA_EXAMPLES" in os.environ else 120)
@settings(
    max_examples=int(os.environ.get("AIODATA_EXAMPLES", "150")),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(pipelines.filter(lambda recipe: not limit_is_a_race(recipe)), switches)
def test_options_change_no_element_order_error_or_limit(recipe, chosen):
    try:
        expected = asyncio.run(outcome(recipe, only()))
    except ShardingError:  # an ignored failure would shift the positions of a shard
        with pytest.raises(ShardingError, match="drops on one worker alone"):
            asyncio.run(outcome(recipe, Options(optimization=OptimizationOptions(**chosen))))
        return
    if any(each[0] == "shard" for each in all_steps(recipe)):
        # A worker may be spared the errors of other workers' elements, and then gets further.
        spared = asyncio.run(outcome(recipe, only("shard_pushdown")))
        assert spared == expected or (expected[1] and spared[0][: len(expected[0])] == expected[0])
        expected = expected if chosen["shard_pushdown"] is False else spared
    options = Options(optimization=OptimizationOptions(**chosen))
    assert asyncio.run(outcome(recipe, options)) == expected
