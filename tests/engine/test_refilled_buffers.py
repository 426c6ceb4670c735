"""A function that refills one buffer gives right results, or a warning."""

from dataclasses import dataclass

import numpy as np
import pytest

from aiodata import AiodataError, Dataset


@dataclass
class Sample:
    pixels: np.ndarray


# By name: (two arrays, a number) -> the output, and the output -> its number.
SHAPES = {
    "view": (lambda arrays, x: arrays[0][:1], lambda out: out[0]),
    "reshaped": (lambda arrays, x: arrays[0].reshape(2, 2), lambda out: out[0, 0]),
    "nested": (lambda arrays, x: {"a": {"b": arrays[0][:1]}}, lambda out: out["a"]["b"][0]),
    "list": (lambda arrays, x: [arrays[0]], lambda out: out[0][0]),
    "dataclass": (lambda arrays, x: Sample(arrays[0]), lambda out: out.pixels[0]),
    "memoryview": (lambda arrays, x: memoryview(arrays[0])[:1], lambda out: out[0]),
    "two in turn": (lambda arrays, x: arrays[x % 2], lambda out: out[0]),
}
PRODUCERS = {
    "map": lambda refill: Dataset.range(60).map(refill),
    "lists": lambda refill: Dataset.range(60).flat_map(lambda x: [refill(x)]),
    "scan": lambda refill: Dataset.range(60).scan(0, lambda state, x: (state, refill(x))),
    "generator": lambda refill: Dataset.from_generator(lambda: map(refill, range(60))),
    "flat_map": lambda refill: Dataset.range(0, 60, 3).flat_map(
        lambda x: (refill(y) for y in range(x, x + 3))
    ),
}


def refilling(shape="view"):
    arrays = [np.zeros(4, int), np.zeros(4, int)]

    def refill(x):
        for array in arrays[x % 2 :] if shape == "two in turn" else arrays:
            array[0] = x
        return SHAPES[shape][0](arrays, x)

    return refill


@pytest.mark.parametrize("producer", PRODUCERS)
@pytest.mark.parametrize("shape", SHAPES)
async def test_the_next_map_reads_each_filling(shape, producer):
    ds = PRODUCERS[producer](refilling(shape)).map(SHAPES[shape][1]).batch(12)
    assert np.concatenate(await ds.to_list()).tolist() == list(range(60))


@pytest.mark.parametrize("producer", PRODUCERS)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    "holder",
    [
        lambda ds: ds,
        lambda ds: ds.take(99).batch(12, collate=list).flat_map(iter),
        lambda ds: ds.shuffle(5),
        lambda ds: ds.prefetch(4),
    ],
)
async def test_a_stage_that_holds_several_fillings_has_each(holder, shape, producer):
    outputs = await holder(PRODUCERS[producer](refilling(shape))).to_list()
    assert sorted(map(SHAPES[shape][1], outputs)) == list(range(60))


async def test_a_buffer_that_begins_to_change_late_is_refused():
    refill = refilling()
    with pytest.raises(AiodataError, match="Give a copy"):
        await Dataset.range(60).map(lambda x: refill(x // 30)).batch(4).to_list()


async def test_shared_values_that_do_not_change_are_no_fault():
    table, settings = np.arange(60), {"size": [1]}
    ds = Dataset.range(50).map(lambda x: (table[x : x + 2], table[:1], settings)).batch(5)
    assert len(await ds.to_list()) == 10
