import contextvars
import threading

import anyio
import pytest

from aiodata import Dataset, Inbox, InboxClosedError, InboxFullError
from support.ingestion import both_backends, rest  # noqa: F401

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("no_leaks")]


def filled(count, maxsize=None):
    inbox = Inbox(maxsize or count)
    for n in range(count):
        inbox.put_nowait(n)
    return inbox


async def test_a_full_inbox_makes_producers_wait():
    inbox = filled(2)
    with pytest.raises(InboxFullError):
        inbox.put_nowait("refused")
    async with inbox.dataset().open() as it, anyio.create_task_group() as tasks:
        tasks.start_soon(inbox.put, 2)
        await anyio.wait_all_tasks_blocked()
        assert inbox.qsize() == 2
        assert [await anext(it) for _ in range(3)] == [0, 1, 2]


async def test_a_cancelled_put_accepts_nothing():
    inbox = filled(1)
    with anyio.move_on_after(0):
        await inbox.put("cancelled")
    inbox.close()
    assert await inbox.dataset().to_list() == [0]


async def test_closing_refuses_waiting_and_later_producers():
    inbox = filled(1)

    async def refused():
        with pytest.raises(InboxClosedError):
            await inbox.put("waiting")

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(refused)
        await anyio.wait_all_tasks_blocked()
        inbox.close()
    with pytest.raises(InboxClosedError):
        inbox.put_nowait("late")
    assert await inbox.dataset().to_list() == [0]


@pytest.mark.parametrize("background", [False, True])
async def test_drain_delivers_all_that_was_accepted(background):
    inbox = filled(7, 100)
    it = inbox.dataset().batch(5, timeout=60, collate=list).open(background=background)
    it.drain()
    assert await rest(it) == [[0, 1, 2, 3, 4], [5, 6]]
    with pytest.raises(InboxClosedError):
        await inbox.put(7)


async def test_producers_on_other_threads_lose_nothing_across_a_drain():
    inbox, accepted, received = Inbox(4), [], []

    async def produce(name):
        with pytest.raises(InboxClosedError):
            for n in range(10**9):
                await inbox.put((name, n))
                accepted.append((name, n))

    # Without the GIL a thread inherits the context, in which anyio sees a loop that already runs.
    threads = [
        threading.Thread(target=contextvars.Context().run, args=(anyio.run, produce, name))
        for name in "abc"
    ]
    async with inbox.dataset().prefetch(3).open() as it:
        for thread in threads:
            thread.start()
        async for element in it:
            received.append(element)
            if len(received) == 100:
                it.drain()
    for thread in threads:
        thread.join()
    assert sorted(received) == sorted(accepted)


@pytest.mark.parametrize(
    ("build", "reads", "delivered"),
    [
        (lambda ds: ds, 0, 0),
        (lambda ds: ds, 3, 3),
        (lambda ds: ds.prefetch(4), 3, 3),
        (lambda ds: ds.map(abs, 8), 3, 3),
        (lambda ds: ds.batch(4).prefetch(1), 1, 4),
        (lambda ds: ds.window(2).prefetch(2), 1, 2),
        (lambda ds: ds.flat_map(lambda n: [n, n]), 3, 1),
    ],
)
async def test_any_other_exit_gives_back_what_was_not_delivered(build, reads, delivered):
    inbox = filled(10)
    async with build(inbox.dataset()).open() as it:
        for _ in range(reads):
            await anext(it)
        await anyio.sleep(1)
    inbox.close()
    assert await inbox.dataset().to_list() == list(range(delivered, 10))


async def test_an_element_goes_back_as_it_was_put_in():
    inbox = Inbox(2)
    for text in "ab":
        inbox.put_nowait({"text": text})
    inbox.close()
    async with inbox.dataset().map(lambda row: row.pop("text")).prefetch(2).open() as it:
        assert await anext(it) == "a"
        await anyio.sleep(1)
    assert await inbox.dataset().to_list() == [{"text": "b"}]


async def test_a_batch_of_whatever_is_ready_takes_no_more_while_its_reader_is_away():
    inbox, accepted = Inbox(8), 0
    inbox.put_nowait(0)
    async with inbox.dataset().batch(500, timeout=0).open() as it:
        await anext(it)
        with anyio.move_on_after(1):
            while True:
                await inbox.put(0)
                accepted += 1
    assert accepted <= 16


async def test_a_second_pipeline_gets_what_the_first_left():
    inbox = filled(5)
    inbox.close()
    assert await inbox.dataset().take(2).to_list() == [0, 1]
    assert await inbox.dataset().to_list() == [2, 3, 4]


async def test_drain_empties_inboxes_that_were_not_reached_yet():
    it = filled(2).dataset().concatenate(filled(3).dataset()).repeat().open()
    it.drain()
    assert await rest(it) == [0, 1, 0, 1, 2]


async def test_drain_passes_through_stages_that_cannot_be_tracked():
    async def doubled(numbers):
        async for n in numbers:
            yield 2 * n

    it = Dataset.zip(filled(3).dataset().transform(doubled), Dataset.counter()).open()
    it.drain()
    assert await rest(it) == [(0, 0), (2, 1), (4, 2)]


@pytest.mark.parametrize(("maxsize", "error"), [(0, ValueError), (None, TypeError)])
def test_an_inbox_must_be_bounded(maxsize, error):
    with pytest.raises(error, match="maxsize"):
        Inbox(maxsize)


async def test_a_failure_names_the_element_that_was_put():
    inbox, failures = filled(3), []
    inbox.close()
    ds = inbox.dataset().map(lambda n: n - 1).map(lambda n: 1 // n, 2)
    assert await ds.ignore_errors(on_error=failures.append).to_list() == [-1, 1]
    assert [(failure.element, failure.source) for failure in failures] == [(0, 1)]


async def test_a_bare_loop_loses_nothing_to_a_cancelled_read_or_a_break():
    inbox = filled(1, 4)
    it = aiter(inbox.dataset())
    assert await anext(it) == 0
    with anyio.move_on_after(1):
        await anext(it)
    for n in (1, 2, 3):
        inbox.put_nowait(n)
    inbox.close()
    async for n in it:
        assert n == 1
        break
    assert [n async for n in inbox.dataset()] == [2, 3]


async def test_closing_a_bare_loop_ends_its_waiting_read():
    it, found = aiter(Inbox(1).dataset()), []

    async def read():
        found.append(await anext(it, "ended"))

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(read)
        await anyio.wait_all_tasks_blocked()
        await it.aclose()
    assert found == ["ended"]
