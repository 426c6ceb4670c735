"""ack_order, and the source element of a failure."""

import gc
import os
import tracemalloc

import anyio
import pytest

from aiodata import Dataset, Operator, Options, Source
from support.ingestion import Broker, rest, virtual_clock  # noqa: F401

pytestmark = pytest.mark.anyio

KEYS = int(os.environ.get("AIODATA_KEYS", "20000"))


def ordered(broker, order):
    return Dataset.from_generator(broker.generate, ack=broker.ack, ack_order=order)


async def one_is_slow(number):
    await anyio.sleep(5 if number == 1 else 0.01)
    return number


@pytest.mark.parametrize(
    ("order", "early"),
    [
        ("source", [0]),
        ("any", [0, 2, 3, 4, 5, 6, 7]),
        (lambda number: number % 3, [0, 2, 3, 5, 6]),
    ],
    ids=["source", "any", "by key"],
)
async def test_a_slow_element_holds_back_only_what_the_order_demands(order, early):
    broker = Broker(8)
    async with ordered(broker, order).map(one_is_slow, 4, deterministic=False).open() as it:
        with anyio.move_on_after(1):
            await rest(it)
        assert sorted(broker.acked) == early
        await rest(it)
    assert sorted(broker.acked) == list(range(8))
    if callable(order):
        assert [number for number in broker.acked if number % 3 == 1] == [1, 4, 7]


async def test_in_any_order_the_source_passes_a_slow_element_within_max_unacked():
    broker = Broker(100)
    ds = ordered(broker, "any").map(one_is_slow, 4, deterministic=False)
    assert (await rest(ds.with_options(Options(max_unacked=5))))[-1] == 1
    assert broker.most_unacked == 5


async def test_a_key_is_never_acknowledged_past_a_leftover():
    broker = Broker(["a1", "b1", "a2", "b2"])
    ds = ordered(broker, lambda text: text[0]).filter(lambda text: text == "a1").batch(2, True)
    assert await rest(ds) == []
    assert broker.acked == ["b1", "b2"]


async def test_a_source_class_gives_its_order_as_a_method():
    acked = []

    class Partitions(Source):
        left = [(0, 0), (1, 1), (0, 2), (1, 3)]

        async def read(self):
            records, self.left = self.left, None
            return records

        def ack_order(self, record):
            return record[0]

        async def ack(self, records):
            acked.extend(number for _, number in records)

    await rest(Dataset.from_source(Partitions).map(lambda _, n: one_is_slow(n), 4, False))
    assert acked == [0, 2, 1, 3]


async def test_a_source_that_has_ended_is_closed_without_interruption():
    steps = []

    class SlowToClose(Source):
        async def read(self):
            return None if steps else steps.append("read") or [1]

        async def ack(self, elements):
            steps.append("acked")

        async def aclose(self):
            await anyio.sleep(1)
            steps.append("closed")

    async for _ in Dataset.from_source(SlowToClose).concatenate(Dataset.range(2)):
        await anyio.sleep(0.1)
    assert steps == ["read", "acked", "closed"]


@pytest.mark.parametrize("key", [lambda n: 1 / (2 - n), lambda n: [] if n == 2 else n])
async def test_an_error_of_the_key_comes_after_the_earlier_elements(key):
    class Four(Source):
        ack_order = staticmethod(key)

        async def read(self):
            return [0, 1, 2, 3]

        async def ack(self, elements):
            pass

    received = []
    with pytest.raises((ZeroDivisionError, TypeError)) as caught:
        async for number in Dataset.from_source(Four).prefetch(4):
            received.append(number)
    assert received == [0, 1]
    assert "ack_order" in caught.value.__notes__[0]


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"ack": print, "ack_order": "first"}, ValueError, '"source", "any" or a function'),
        ({"ack": print, "ack_order": None}, TypeError, '"source", "any" or a function'),
        ({"ack": print, "ack_order": one_is_slow}, TypeError, "plain function"),
        ({"ack_order": "any"}, ValueError, "ack_order needs ack="),
    ],
)
def test_a_bad_order_is_refused(settings, error, message):
    with pytest.raises(error, match=message):
        Dataset.from_generator(list, **settings)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("order", ["any", str])
async def test_memory_does_not_grow_with_the_number_of_keys(order):
    async def numbers(count):
        for number in range(count):
            yield number

    async def peak(count):
        ds = Dataset.from_generator(numbers, (count,), ack=len, ack_order=order)
        gc.collect()
        tracemalloc.start()
        try:
            async for _ in ds.batch(100).with_options(Options(max_unacked=300)):
                pass
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    few = await peak(1000)
    assert await peak(KEYS) < few + 200_000


def not_twenty(number):
    if number == 20:
        raise KeyError(number)
    return number


async def not_twenty_later(number):
    return not_twenty(number)


class Picky(Operator):
    def process(self, element):
        yield not_twenty(element)


FAILING = {
    "map": lambda ds: ds.map(not_twenty),
    "parallel map": lambda ds: ds.map(not_twenty_later, 3),
    "filter": lambda ds: ds.filter(not_twenty),
    "after flat_map": lambda ds: ds.flat_map(lambda n: [n - 1, n]).map(not_twenty),
    "flat_map": lambda ds: ds.flat_map(lambda n: [not_twenty(n)]),
    "inside flat_map": lambda ds: ds.flat_map(lambda n: Dataset.from_tensors(n).map(not_twenty)),
    "interleave": lambda ds: ds.interleave(lambda n: [not_twenty(n)], 2),
    "operator": lambda ds: ds.through(Picky),
    "key of a batch": lambda ds: ds.batch(2, key=not_twenty),
}


@pytest.mark.parametrize("stage", FAILING)
async def test_a_failure_names_the_source_element_that_it_came_from(stage):
    broker, failures = Broker(["1", "2", "3"]), []
    numbers = broker.dataset().map(lambda text: 10 * int(text))
    await rest(FAILING[stage](numbers).ignore_errors(on_error=failures.append))
    assert [(each.element, each.source, each.sources) for each in failures] == [(20, "2", ("2",))]
    assert broker.acked == ["1", "2", "3"]


@pytest.mark.parametrize(
    "stage",
    [
        lambda ds: ds.batch(3).map(lambda _: 1 / 0),
        lambda ds: ds.batch(3, collate=lambda _: 1 / 0),
        lambda ds: ds.batch(3, cost=bool_cost, collate=lambda _: 1 / 0),
    ],
)
async def test_a_failed_batch_names_each_of_its_source_elements_once(stage):
    failures = []
    ds = Broker("ab").dataset().flat_map(lambda letter: [1, 2] if letter == "a" else [3])
    await rest(stage(ds).ignore_errors(on_error=failures.append))
    assert [(each.source, each.sources) for each in failures] == [(None, ("a", "b"))]


def bool_cost(number):
    return int(bool(number))


async def test_without_acknowledgement_a_failure_has_no_source():
    failures = []
    await Dataset.range(20, 21).map(not_twenty).ignore_errors(on_error=failures.append).to_list()
    assert [(each.source, each.sources) for each in failures] == [(None, ())]
