"""A source that gives many elements at once, and whose consumer gets each of them in order."""

import anyio
import pytest

from aiodata import Dataset, Options, Source, route
from support.ingestion import rest, virtual_clock  # noqa: F401

pytestmark = pytest.mark.anyio


def numbers(total, acked, order="source"):
    """Reads 50 at a time without waiting, and is quiet after the last."""

    class Numbers(Source):
        ack_order = staticmethod(order)
        given = 0

        async def read(self):
            if self.given == total:
                await anyio.sleep_forever()
            self.given += 50
            return list(range(self.given - 50, self.given))

        async def ack(self, elements):
            acked.extend(elements)

    return Dataset.from_source(Numbers, name="numbers")


@pytest.mark.parametrize("last", [0, 49, 50, 1999, 2000, 2001])
async def test_the_element_in_hand_is_not_acknowledged(last):
    acked = []
    async with numbers(5000, acked).open() as it:
        async for number in it:
            if number == last:
                break
        await anyio.sleep(1)
        assert acked == list(range(last))
    assert acked == list(range(last))


async def test_a_quick_consumer_does_not_pass_max_unacked():
    acked = []
    async with numbers(5000, acked).with_options(Options(max_unacked=70)).open() as it:
        for expected in range(5000):
            assert await anext(it) == expected
            assert expected - len(acked) < 70


async def test_a_manual_ack_covers_what_was_received():
    acked = []
    async with numbers(5000, acked).open(ack="manual") as it:
        for _ in range(3000):
            if await anext(it) == 2024:
                it.ack()
    assert acked == list(range(2025))


async def test_a_cancelled_read_finishes_nothing_twice():
    acked = []
    async with numbers(1000, acked).map(anyio.sleep, 200).open() as it:
        await anext(it)
        for _ in range(3):
            with anyio.move_on_after(0.1):
                await anext(it)
        await anext(it)
        await anyio.sleep(100)
    assert acked == [0]


@pytest.mark.parametrize(
    ("order", "expected"),
    [("source", []), ("any", range(2, 100)), (lambda n: n % 3, range(2, 100, 3))],
)
async def test_a_route_does_not_finish_what_the_consumer_still_holds(order, expected):
    acked = []

    async def branch(ds):
        async with ds.open() as elements:
            async for number in elements:
                if number == 99:
                    it.drain()

    it = numbers(100, acked, order).open(ack="manual")
    assert [await anext(it), await anext(it)] == [0, 1]
    await route(it, {"all": branch})
    assert acked == list(expected)


async def test_each_element_is_counted_once_in_the_statistics():
    class Thousand(Source):
        left = 100

        async def read(self):
            self.left -= 1
            return [0] * 10 if self.left >= 0 else None

    async with Dataset.from_source(Thousand).prefetch(16).open() as it:
        assert len(await rest(it)) == 1000
        assert [stage.elements for stage in it.stats().stages] == [1000, 1000]
