"""Random pipelines, cut at random places, on random numbers of workers that die now and then.

Set AIODATA_EXAMPLES to run that many times as many.
"""

import gzip
import os
import random
import signal
from collections import Counter
from itertools import islice, pairwise

import numpy as np
import pytest

import aiodata
from aiodata import Dataset, Options

CASES = 24 * int(os.environ.get("AIODATA_EXAMPLES", "1"))


def source(rng, folder, first):
    """The numbers from `first`, and how many there are."""
    size, kind = rng.choice([0, 3, 40, 400]), rng.choice(["range", "list", "lines", "gzip"])
    if kind in ("range", "list"):
        numbers = range(first, first + size)
        ds = (
            Dataset.range(first, first + size)
            if kind == "range"
            else Dataset.from_sequence(numbers)
        )
        return ds.global_shuffle(seed=1) if rng.random() < 0.5 else ds, size
    (folder := folder / str(first)).mkdir(exist_ok=True)
    padding = " " * rng.choice([0, 2000])
    cuts = sorted([0, size, *(rng.randint(0, size) for _ in range(rng.randint(0, 5)))])
    for number, (low, high) in enumerate(pairwise(cuts)):
        text = "".join(f"{first + n}{padding}\n" for n in range(low, high)).encode()
        path = folder / f"{number}.txt{'.gz' * (kind == 'gzip')}"
        if not path.exists():
            path.write_bytes(gzip.compress(text) if kind == "gzip" else text)
    ds = aiodata.read_lines(folder)
    return (ds.block_shuffle(seed=2) if rng.random() < 0.3 else ds).map(int), size


def pipeline(seed, folder, visit):
    """A dataset for each number of workers, and how often each number should come."""
    rng = random.Random(seed)
    ds, size = source(rng, folder, 1)
    expected = list(range(1, 1 + size))
    if rng.random() < 0.4:
        other, size = source(rng, folder, 1001)
        expected += range(1001, 1001 + size)
        mixed = Dataset.mix({"a": ds, "b": other}, {"a": 1, "b": 3}, seed=0)
        ds = rng.choice([mixed, ds.concatenate(other)])
    ds = ds.map(visit)
    for step in rng.sample(["filter", "shuffle", "repeat", "threads", "fails", "prefetch"], 3):
        if step == "filter":
            ds, expected = ds.filter(lambda x: x % 5), [x for x in expected if x % 5]
        elif step == "fails":
            ds = ds.map(lambda x: x if x % 11 else 1 // 0).ignore_errors()
            expected = [x for x in expected if x % 11]
        elif step == "repeat":
            ds, expected = ds.repeat(2), expected * 2
        else:
            ds = {"shuffle": ds.shuffle(9, seed=3), "threads": ds.map(abs, 3)}.get(
                step, ds.prefetch(4)
            )
    ending = rng.choice(["rows", "batch", "pack", "batch after"])
    if ending == "pack":
        ds = ds.map(lambda x: [x, 0, 0][: x % 3 + 1]).pack(8).map(lambda row: row["tokens"])
    elif ending == "batch":
        ds = ds.batch(rng.randint(1, 20))
    shards, options = rng.choice([1, 2, 3, 5, None]), Options()
    options.checkpoint = rng.choice([None, None, "positions"])

    def on(workers):
        spread = ds.distribute(workers if shards else aiodata.AUTOTUNE, shards=shards)
        return (spread.batch(6) if ending == "batch after" else spread).with_options(options)

    return on, Counter(expected)


def plain(elements):
    return [np.ravel(element).tolist() for element in elements]


@pytest.mark.parametrize("seed", range(CASES))
def test_one_sequence_and_each_element_once(seed, tmp_path):
    on, expected = pipeline(seed, tmp_path, abs)
    whole = plain(on(1))
    assert Counter(x for element in whole for x in element if x) == expected

    rng = random.Random(seed)
    fatal = set(rng.sample(sorted(expected), min(len(expected), rng.choice([0, 1, 2]))))

    def visit(x):
        if x in fatal and not (mark := tmp_path / f"died on {x}").exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return x

    on, _ = pipeline(seed, tmp_path, visit)
    found, state = [], None
    for cut in [*sorted(rng.randint(0, len(whole)) for _ in range(3)), None]:
        with on(rng.randint(1, 3)).open_sync(resume=state) as it:
            found += plain(islice(it, cut and cut - len(found)))
            state = it.checkpoint(wait=rng.random() < 0.5)
    assert found == whole
