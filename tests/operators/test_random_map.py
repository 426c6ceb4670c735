# ruff: noqa: NPY002  (NumPy's global generator is what is tested)
import os
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from aiodata import Dataset
from aiodata.operators.random_map import generator


@pytest.mark.parametrize("words", [(), (0,), (7, 0, 2**32), (2**64 - 1, 3, 2**40, 8, 0, 1, 2**70)])
@pytest.mark.parametrize("position", [0, 64, 1023, 1024, 2**32 - 1, 2**32])
def test_a_generator_is_numpys_own_for_the_same_words(words, position):
    ours, theirs = generator((position, *words)), np.random.default_rng((position, *words))
    assert ours.bit_generator.state == theirs.bit_generator.state
    for _ in range(2):
        assert ours.spawn(2)[1].random() == theirs.spawn(2)[1].random()
    assert pickle.loads(pickle.dumps(ours)).random() == theirs.random()


async def test_each_element_has_a_generator_of_its_own_to_keep():
    kept = await Dataset.range(200).random_map(lambda _, rng: rng, seed=0).to_list()
    drawn = await Dataset.range(200).random_map(lambda _, rng: rng.random(), seed=0).to_list()
    assert [rng.random() for rng in kept] == drawn and len(set(drawn)) == 200


def draw_globally(x):
    return x, random.random(), np.random.normal()


def test_global_generators_give_the_same_draws_on_any_workers_and_leave_ours_alone():
    def make(*calls, **settings):
        return Dataset.range(12).random_map(draw_globally, 3, *calls, global_rng=True, **settings)

    before = random.getstate(), np.random.get_state()[1].tolist()
    first, second = list(ds := make()), list(ds)
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before
    assert len({number for _, *numbers in first + second for number in numbers}) == 48
    assert list(make(2, executor="process")) == first
    with make().open_sync() as it:
        head, state = [next(it) for _ in range(5)], it.checkpoint()
    assert head + list(make().open_sync(resume=state)) == first


def test_under_distribute_global_generators_need_no_other_process():
    def make(workers):
        ds = Dataset.range(8).random_map(draw_globally, 3, global_rng=True)
        return ds.distribute(workers, shards=2)

    pids = Dataset.range(2).random_map(lambda _: os.getpid(), global_rng=True)
    assert all(pids.map(lambda pid: pid == os.getpid()).distribute(1))
    assert list(make(1)) == (drawn := list(make(2)))
    assert len({number for _, *numbers in drawn for number in numbers}) == 16


def test_global_generators_refuse_calls_that_would_share_them():
    async def later(x):
        return x

    with ThreadPoolExecutor(2) as pool:
        for settings in ({"num_parallel_calls": 2}, {"executor": "thread"}, {"executor": pool}):
            with pytest.raises(ValueError, match="cannot run on threads"):
                Dataset.range(3).random_map(draw_globally, global_rng=True, **settings)
    with pytest.raises(ValueError, match="needs a plain function"):
        Dataset.range(3).random_map(later, global_rng=True)


@pytest.mark.heavy
def test_torch_is_seeded_also_if_the_function_imports_it():
    def draw(_):
        return __import__("torch").rand(()).item()

    runs = [list(Dataset.range(4).random_map(draw, 1, global_rng=True)) for _ in range(2)]
    assert runs[0] == runs[1] and len(set(runs[0])) == 4
