"""What a row is, and how it is timed."""

import gc
import importlib
import inspect
import statistics
import time
from collections import deque
from collections.abc import AsyncIterable, Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from aiodata import Dataset
from benchmarks.features.inputs import Inputs

MANY, FEW = 50_000, 10
_LEAST_SECONDS = 0.02  # a shorter pass is repeated


def as_plain(value):
    """With lists for arrays, tuples and datasets, so that two results can be compared."""
    if isinstance(value, dict):
        return {key: as_plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple | Dataset):
        return [as_plain(each) for each in value]
    return value.tolist() if isinstance(value, np.generic) or hasattr(value, "shape") else value


def anything(elements):
    """For results that are random in their number too."""
    return isinstance(elements, list)


@dataclass(frozen=True)
class Row:
    """`ours` and `plain` take the `Inputs`. Each gives something to iterate or await, or a result.

    `same` reduces a result to what the two must agree on. The title has the public names.
    """

    title: str
    ours: Callable[[Inputs], Any]
    plain: Callable[[Inputs], Any]
    same: Callable[[Any], Any] = as_plain
    size: int = MANY
    waits: bool = False  # or works in other processes, so that CPU time would miss the point
    needs: str | None = None  # a module
    one_loop: bool = False  # its client belongs to the running loop, so there is no `for`


@dataclass(frozen=True)
class Times:
    """Seconds for a pass. There is no `blocking` for what can only be awaited."""

    awaited: float
    blocking: float | None
    plain: float


ROWS: list[Row] = []


def row(*arguments, **settings):
    ROWS.append(Row(*arguments, **settings))


def all_rows() -> list[Row]:
    for module in ("sources", "transforms", "writers", "integrations"):
        importlib.import_module(f"benchmarks.features.{module}")
    return ROWS


async def finish(work, *, keep=False, blocking=False):
    """Runs what a row's function gave to its end."""
    if inspect.isawaitable(work):
        return await work
    if isinstance(work, AsyncIterable) and not blocking:
        if keep:
            return [element async for element in work]
        async for _ in work:
            pass
    elif isinstance(work, Dataset | Iterator):
        return list(work) if keep else deque(work, 0)
    return work


async def check(row: Row, inputs: Inputs) -> bool:
    """Compares the results, which also makes the files. Says whether the row has a `for` form."""
    work = row.ours(inputs)
    ours = row.same(await finish(work, keep=True))
    plain = row.same(await finish(row.plain(inputs), keep=True))
    if ours != plain:
        raise AssertionError(f"the results differ: {str(ours)[:200]} and {str(plain)[:200]}")
    return isinstance(work, Dataset) and not row.one_loop


async def measure(row: Row, inputs: Inputs, rounds: int) -> Times:
    """The three take turns, and each gets its median."""
    clock = time.perf_counter if row.waits else time.process_time

    async def seconds(make, **how):
        passes, started = 0, clock()
        while (spent := clock() - started) < _LEAST_SECONDS:
            await finish(make(inputs), **how)
            passes += 1
        return spent / passes

    has_for = await check(row, inputs)
    gc.collect()
    gc.freeze()  # or each full collection would walk all inputs
    awaited, blocking, plain = [], [], []
    for _ in range(rounds):
        awaited.append(await seconds(row.ours))
        blocking += [await seconds(row.ours, blocking=True)] if has_for else []
        plain.append(await seconds(row.plain))
    gc.unfreeze()
    return Times(
        *(statistics.median(each) if each else None for each in (awaited, blocking, plain))
    )
