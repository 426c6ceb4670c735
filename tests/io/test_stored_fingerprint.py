import os
import sys
import textwrap
from dataclasses import field

import numpy as np
import pytest

from aiodata import Dataset, read_lines
from aiodata.arguments import NO_EFFECT
from aiodata.io.provenance.recipe import Recipe

PRELUDE = """
import asyncio, collections, dataclasses, functools, itertools, re, threading
import numpy as np
import aiodata
from aiodata import Dataset
base = Dataset.range(4)
"""


def fingerprint(ds):
    return Recipe(ds._node).begin()[0]


def built(source, setting):
    namespace = {"__name__": "__main__"}
    exec(PRELUDE + textwrap.dedent(source).replace("$", str(setting)), namespace)
    return namespace["ds"]


@pytest.mark.parametrize(
    "source",
    [
        "ds = Dataset.range($)",
        "ds = base.shuffle($, seed=0)",
        "ds = base.shuffle(2, seed=$)",
        "ds = base.batch($)",
        "ds = base.shard(3, $)",
        "ds = base.padded_batch(2, padding_values=$)",
        "ds = base.bucket_by_sequence_length(len, [$], [1, 1])",
        "ds = base.group_by_window(abs, lambda key, window: window.batch($), 2)",
        "ds = base.random_map(lambda x, rng: x + $, seed=0)",
        "ds = base.scan($, lambda s, x: (s, x))",
        "ds = base.window($)",
        "ds = base.split([0.5, 0.5], seed=$, key=str)[0]",
        "ds = Dataset.zip(base, Dataset.from_tensors($))",
        "ds = Dataset.from_tensor_slices({'x': np.arange(3) * $})",
        "ds = Dataset.from_sequence([{'x': {$, 'a'}}])",
        "ds = Dataset.from_iterable(x * $ for x in range(3))",
        "ds = Dataset.from_iterable(iter([$]))",
        "ds = Dataset.from_iterable(itertools.repeat($, 2))",
        "ds = Dataset.from_generator(range, args=($,))",
        "ds = base.map(lambda x: [y + $ for y in x])",
        "ds = base.map(lambda x, k=$: x * k)",
        "ds = base.map((lambda k: lambda x: x * k)($))",
        "ds = base.map(aiodata.stateless(functools.partial(pow, exp=$)))",
        "ds = base.map({0: $}.get)",
        "ds = base.map(re.compile('$').match)",
        "ds = base.map([np.sin, np.cos, np.tan][$])",
        "ds = base.map([int, float, str][$])",
        "K = $\ndef helper(x): return helper(x - K)\nds = base.map(lambda x: helper(x))",
        "@functools.cache\ndef helper(x): return $\nds = base.map(lambda x: helper(x))",
        "other = Dataset.range($)\nds = base.flat_map(lambda x: other)",
        "rng = np.random.default_rng($)\nds = base.map(lambda x: rng.random())",
        "f = aiodata.FixedLenFeature([$], bytes)\nds = base.map(lambda r: {'x': f})",
        "ds = Dataset.from_iterable({0: $}.values())",
        "ds = Dataset.from_iterable(itertools.chain([0], [$]))",
        """
        @dataclasses.dataclass
        class Scale:
            factor: int
            calls: int = 0
            def __call__(self, x):
                self.calls += 1
                return x * self.factor
        ds = base.map(Scale($))
        """,
        """
        class Base:
            @property
            def factor(self): return $
        class Scale(Base):
            lock = threading.Lock()
            def apply(self, x): return x * self.factor
        ds = base.map(Scale().apply)
        """,
        "log = [0] * $\nds = base.map(lambda x: log.append(x) or x)",
        "log = [0] * $\nds = base.map(log.append)",
        "n = $\ndef f(x):\n    global n\n    n += 1\nds = base.map(f)",
        "n = {'calls': $}\ndef f(x):\n    n['calls'] += 1\nds = base.map(f)",
        """
        class Counting:
            def __init__(self, n): self.calls, self.log = n, [n]
            def __call__(self, x):
                self.calls += 1
                self.log.append(x)
        ds = base.map(Counting($))
        """,
    ],
)
def test_a_setting_that_decides_the_elements_changes_the_fingerprint(source):
    first = fingerprint(built(source, 1))
    assert fingerprint(built(source, 1)) == first
    assert fingerprint(built(source, 2)) != first


@pytest.mark.parametrize(
    "source",
    [
        "ds = base.map(abs, num_parallel_calls=$, name='n$', retries=$).prefetch($)",
        "ds = base.shuffle(3)",
        "def f$(x):  # $\n    return x\nds = base.map(f$)",
        "limit = asyncio.Semaphore($)\nds = base.map(lambda x: limit)",
        "for _ in range($): list(base)\nds = base.flat_map(lambda x: base)",
    ],
)
def test_tuning_names_and_connections_do_not(source):
    assert fingerprint(built(source, 1)) == fingerprint(built(source, 2))


def test_a_new_field_counts_once_it_is_set_unless_it_says_that_it_has_no_effect():
    class Later(type(Dataset.range(4)._node)):
        scale: int = 1
        labels: list = field(default_factory=list)
        threads: int = field(default=1, metadata=NO_EFFECT)

    def later(**fields):
        return fingerprint(Dataset(Later(numbers=range(4), **fields)))

    assert later() == later(threads=4) == fingerprint(Dataset.range(4))
    assert later() != later(scale=2) != later(labels=["a"]) != later()


def test_functions_are_followed_into_the_users_modules(monkeypatch):
    module = type(sys)("my_helpers")
    monkeypatch.setitem(sys.modules, "my_helpers", module)
    ds = Dataset.range(3).map(lambda x: -module.clean(x))
    exec("def clean(x): return x + 1", vars(module))
    first = fingerprint(ds)
    module.unrelated = 1
    assert fingerprint(ds) == first
    exec("def clean(x): return x + 2", vars(module))
    assert fingerprint(ds) != first


def test_an_edit_anywhere_in_a_large_file_counts(tmp_path):
    path = tmp_path / "large"
    path.write_bytes(bytes(3 << 20))
    os.utime(path, (1, 1))
    mapped = np.memmap(path, mode="r")
    datasets = [read_lines(path), Dataset.from_tensor_slices(mapped[:9])]
    before = list(map(fingerprint, datasets))
    assert fingerprint(Dataset.from_tensor_slices(mapped[1:10])) != before[1]
    with path.open("r+b") as file:
        file.seek(100_000)
        file.write(b"x")
    assert all(fingerprint(ds) != old for ds, old in zip(datasets, before, strict=True))
