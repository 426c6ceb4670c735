"""An ignored failure keeps its place as far as a zip or a shard, or else it is refused."""

import pytest

from aiodata import AiodataError, Dataset, Options, ShardingError

pytestmark = pytest.mark.anyio

POSITIONS = Options(checkpoint="positions")


def failing(calls=None):
    return Dataset.range(10).map(lambda n: n + 0 // (n - 3), calls)


@pytest.mark.parametrize("ahead", [lambda ds: ds.prefetch(2), lambda ds: ds.map(abs, 2)])
async def test_a_failure_keeps_its_place_through_a_stage_that_works_ahead(ahead):
    ds = ahead(failing().ignore_errors()).shard(2, 0).with_options(POSITIONS)
    async with ds.open() as it:
        first = [await anext(it) for _ in range(3)]
        state = await it.checkpoint()
        assert first + [n async for n in it] == [0, 2, 4, 6, 8]
    async with ds.open(resume=state) as it:
        assert [n async for n in it] == [6, 8]


COUNTING = {
    "enumerate": lambda: failing().enumerate(),
    "zip": lambda: Dataset.zip(failing(), Dataset.range(10)),
    "marks": lambda: failing(2).with_options(POSITIONS),
}


@pytest.mark.parametrize("counting", COUNTING.values(), ids=COUNTING)
async def test_a_place_that_is_kept_only_part_of_the_way_is_refused(counting):
    lost = counting().filter(lambda _: True)
    with pytest.raises(ShardingError, match="lose and repeat"):
        await lost.shard(2, 0).ignore_errors().to_list()
    with pytest.raises(AiodataError, match="shift the pairs"):
        await Dataset.zip(lost, Dataset.range(10)).ignore_errors().to_list()
    assert len(await lost.ignore_errors().to_list()) == 9


async def test_a_failure_that_is_ignored_before_a_zip_is_refused_by_a_later_shard():
    pairs = Dataset.zip(failing().ignore_errors(), Dataset.range(10))
    assert (await pairs.to_list())[3] == (4, 3)
    with pytest.raises(ShardingError, match="lose and repeat"):
        await pairs.shard(2, 0).to_list()
