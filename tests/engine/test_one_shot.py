"""A one-shot stream, which is never read ahead."""

import contextvars

import anyio
import pytest

from aiodata import AiodataError, Dataset
from support.loops import on_every_loop
from support.streams import head, until_error

SIZE = 400
owner = contextvars.ContextVar("owner", default="nobody")


async def numbers(read=None):
    for number in range(SIZE):
        if read is not None:
            read.append(number)
        yield number


async def waits_at_times(x):
    if x % 50 == 49:
        await anyio.sleep(0.001)
    return x


@on_every_loop
@pytest.mark.parametrize("background", [False, True])
async def test_nothing_is_read_ahead_and_every_element_is_counted(background):
    read = []
    ds = Dataset.from_iterable(numbers(read)).map(waits_at_times).filter(lambda x: x % 2).map(str)
    async with ds.open(background=background) as it:
        assert await head(it, 100) == [str(x) for x in range(1, 200, 2)]
        await anyio.sleep(0.01)
        assert len(read) == 200
    assert [stage.elements for stage in it.stats().stages] == [200, 200, 100, 100]


@on_every_loop
async def test_the_generator_the_function_and_the_consumer_keep_their_own_task_and_context():
    tasks = {"source": set(), "map": set(), "consumer": set()}

    def act_as(name):
        assert owner.get() in ("nobody", name)
        owner.set(name)
        tasks[name].add(anyio.get_current_task().id)

    async def source():
        async with anyio.create_task_group():
            async for x in numbers():
                act_as("source")
                yield x

    async def call(x):
        act_as("map")
        with anyio.move_on_after(0 if x % 50 == 49 else 60):
            await anyio.sleep(60) if x % 50 == 49 else None
        return x

    async with Dataset.from_iterable(source()).map(call).open() as it:
        await anext(it)
        async for _ in it:
            act_as("consumer")
    assert [len(each) for each in tasks.values()] == [1, 1, 1]
    assert len(set.union(*tasks.values())) == 3


@on_every_loop
async def test_an_error_comes_in_its_turn_and_names_its_stage():
    ds = Dataset.from_iterable(numbers()).map(waits_at_times)
    found, error = await until_error(ds.map(lambda x: 0 // (x - 120), name="bad"), ArithmeticError)
    assert len(found) == 120 and "stage 'bad'" in error.__notes__[0]


@on_every_loop
async def test_a_function_may_cancel_the_scope_of_the_read_that_waits_for_it():
    found, scope = [], anyio.CancelScope()
    ds = Dataset.from_iterable(numbers()).map(lambda x: scope.cancel() or x if x == 77 else x)
    async with ds.open() as it:
        with scope:
            while len(found) < 78:
                found.append(await anext(it))
        await anyio.sleep(0.001)
        assert found + [x async for x in it] == list(range(SIZE))


@on_every_loop
async def test_other_tasks_get_their_turns_and_a_drain_ends_the_stream():
    async def endless():
        while True:
            yield 1

    async def drain_soon():
        await anyio.sleep(0.02)
        it.drain()

    ds = Dataset.from_iterable(endless()).map(waits_at_times)
    async with ds.open() as it, anyio.create_task_group() as group:
        group.start_soon(drain_soon)
        assert {x async for x in it} <= {1}


@on_every_loop
async def test_a_bare_loop_reads_no_further_than_it_must_and_closes_the_generator():
    read, closed = [], anyio.Event()

    async def source():
        try:
            for number in range(SIZE):
                read.append(number)
                yield number
        finally:
            closed.set()

    ds = Dataset.from_iterable(source()).map(waits_at_times).filter(lambda n: n % 2)
    async for number in ds:
        if number == 99:
            break
    await closed.wait()
    assert read == list(range(100))


@on_every_loop
async def test_a_bare_loop_raises_the_stages_error_and_never_passes_a_cancelled_read_for_the_end():
    with pytest.raises(ZeroDivisionError, match="invert"):
        [x async for x in Dataset.from_iterable(numbers()).map(lambda n: 1 / n, name="invert")]
    it = aiter(Dataset.from_iterable(numbers()).map(lambda _: anyio.sleep_forever()))
    with anyio.move_on_after(0.001):
        await anext(it)
    with pytest.raises(AiodataError, match=r"open\(\)"):
        await anext(it)
    await it.aclose()
