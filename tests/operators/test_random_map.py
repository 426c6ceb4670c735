import pickle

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
