"""No two workers, and no two passes, draw the same random numbers."""

import importlib
import random
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest

from aiodata import Dataset

DRAWS = {
    "Generator": lambda: np.random.default_rng(0).random,
    "spawned": lambda: lambda rng=np.random.default_rng(0): rng.spawn(1)[0].random(),  # noqa: B008
    "RandomState": lambda: (state := np.random.RandomState(0), state.normal())[0].normal,
    "Random": lambda: random.Random(0).random,
    "random's own": lambda: random.random,
    "NumPy's own": lambda: np.random.rand,
}


def assert_no_repeats(draw, executor="process"):
    ds = Dataset.range(6).map(lambda _: draw(), 2, executor=executor)
    assert len({*ds, *ds, *ds.repeat(2)}) == 24


@pytest.mark.parametrize("kind", DRAWS)
def test_a_captured_generator_does_not_repeat(kind):
    assert_no_repeats(DRAWS[kind]())


@pytest.mark.heavy
def test_torchs_generators_do_not_repeat():
    import torch

    generator = torch.Generator().manual_seed(0)
    assert_no_repeats(lambda: torch.rand((), dtype=torch.float64, generator=generator).item())
    assert_no_repeats(lambda: torch.rand((), dtype=torch.float64).item())


def test_a_captured_generator_does_not_repeat_in_a_users_pool():
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        assert_no_repeats(np.random.default_rng(0).random, pool)


@pytest.mark.parametrize(
    ("name", "source", "draw"),
    [
        ("inside", "class A: pass\na = A()\na.rng = np.random.default_rng()", "a.rng.random()"),
        ("seeded", "rng = random.Random(0)", "rng.random()"),
        ("seeds_numpy", "np.random.seed(0)", "np.random.rand()"),
        pytest.param(
            "torchs",
            "import torch\nrng = torch.Generator()",
            "torch.rand((), dtype=torch.float64, generator=rng).item()",
            marks=pytest.mark.heavy,
        ),
    ],
)
def test_a_generator_of_a_module_does_not_repeat(name, source, draw, tmp_path, monkeypatch):
    text = f"import random\nimport numpy as np\n{source}\ndef draw(*_): return {draw}"
    (tmp_path / f"generator_{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module(f"generator_{name}")
    # Two stages, so that two workers are sure to draw.
    ds = Dataset.range(3).map(module.draw, executor="process")
    assert len({x for _ in range(2) for pair in Dataset.zip(ds, ds) for x in pair}) == 12


def test_one_worker_is_reproducible_and_the_original_is_left_alone():
    code = """if True:
        import numpy as np, aiodata
        rng = np.random.default_rng(0)
        print(*aiodata.Dataset.range(3).map(lambda _: rng.random(), executor="process"))
        assert rng.random() == np.random.default_rng(0).random()
    """
    first, second = (subprocess.check_output([sys.executable, "-c", code]) for _ in range(2))
    assert first == second
