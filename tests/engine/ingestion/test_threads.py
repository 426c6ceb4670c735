"""Acknowledging and draining on the real clock: threads, signals and writers."""

import os
import signal
import subprocess
import sys
import threading

import anyio
import pytest

import aiodata
from aiodata import AUTOTUNE, AiodataError, Dataset
from support.ingestion import Broker, both_backends, rest  # noqa: F401

pytestmark = pytest.mark.usefixtures("no_leaks")


@pytest.mark.anyio
@pytest.mark.parametrize("background", [False, True])
async def test_drain_does_not_wait_for_a_quiet_sync_source(background):
    waiting, released, acked = threading.Event(), threading.Event(), []

    def generate():
        yield from range(7)
        waiting.set()
        released.wait()

    ds = Dataset.from_generator(generate, ack=acked.extend).batch(5, timeout=60, collate=list)
    async with ds.open(background=background) as it:
        threading.Thread(target=lambda: waiting.wait() and it.drain()).start()
        assert await rest(it) == [[0, 1, 2, 3, 4], [5, 6]]
    released.set()
    assert acked == list(range(7))


@pytest.mark.anyio
async def test_an_element_that_a_blocking_iterator_gives_after_a_drain_is_reported():
    waiting, released, closed = threading.Event(), threading.Event(), threading.Event()

    def generate():
        yield 0
        waiting.set()
        released.wait()
        try:
            yield 1
        finally:
            closed.set()

    ds = Dataset.from_iterable(generate()).batch(5, timeout=60, collate=list)
    # On free-threaded Python a thread keeps the warning filters that it was started under.
    with pytest.warns(aiodata.AiodataWarning, match="gave an element after drain"):
        async with ds.open() as it:
            threading.Thread(target=lambda: waiting.wait() and it.drain()).start()
            assert await anext(it) == [0]
            released.set()
            closed.wait()
            assert await rest(it) == []


@pytest.mark.anyio
@pytest.mark.parametrize("background", [False, True])
async def test_a_drain_delivers_all_that_a_busy_sync_source_gave(background):
    read, acked = [], []

    def generate():
        for n in range(10**9):
            read.append(n)
            yield n

    received = []
    ds = Dataset.from_generator(generate, ack=acked.extend).map(abs, 2).prefetch(64)
    async with ds.open(background=background) as it:
        async for n in it:
            received.append(n)
            if n == 200:
                it.drain()
    assert received == acked == read


def test_a_signal_handler_drains_a_sync_iterator():
    broker, received = Broker(10**9), []
    with broker.dataset().flat_map(lambda n: [n] * 3).batch(7).open_sync() as it:
        previous = signal.signal(signal.SIGTERM, lambda *_: it.drain())
        try:
            for batch in it:
                received += batch.tolist()
                if len(received) == 700:
                    signal.raise_signal(signal.SIGTERM)
        finally:
            signal.signal(signal.SIGTERM, previous)
    assert broker.acked == broker.read == received[::3]


def test_a_sync_iterator_acknowledges_by_hand():
    broker = Broker(5)
    with broker.dataset().open_sync(ack="manual") as it:
        assert [next(it), next(it)] == [0, 1]
        it.ack()
        next(it)
    assert broker.acked == [0, 1]


@pytest.mark.anyio
async def test_a_drain_timeout_leaves_a_hung_thread_behind_and_flushes_the_rest():
    hung, released = threading.Event(), threading.Event()

    def call(n):
        if n == 3:
            hung.set()
            released.wait()
        return n

    broker = Broker(4, quiet=True)
    async with broker.dataset().map(call, 1).batch(9, collate=list).open() as it:
        threading.Thread(target=lambda: hung.wait() and it.drain(0)).start()
        assert await rest(it) == [[0, 1, 2]]
    released.set()
    assert broker.acked == [0, 1, 2]


@pytest.mark.anyio
async def test_a_drain_timeout_ends_a_tuned_map_normally():
    async def hang_on_three(n):
        await anyio.sleep(1000 if n == 3 else 0)
        return n

    broker = Broker(4, quiet=True)
    async with broker.dataset().map(hang_on_three).map(abs, AUTOTUNE).open() as it:
        assert [await anext(it) for _ in range(3)] == [0, 1, 2]
        it.drain(0)
        assert await rest(it) == []
    assert broker.acked == [0, 1, 2]


@pytest.mark.anyio
async def test_a_writer_acknowledges_after_it_has_committed(tmp_path):
    calls = []

    def ack(elements):
        calls.append((elements, [path.read_text() for path in tmp_path.glob("out-*")]))

    ds = Dataset.from_generator(Broker("abc").generate, ack=ack)
    await aiodata.write_lines(ds, tmp_path / "out")
    assert calls == [(["a", "b", "c"], ["a\nb\nc\n"])]


@pytest.mark.anyio
async def test_a_writer_that_fails_acknowledges_nothing(tmp_path):
    broker = Broker(5)
    with pytest.raises(ZeroDivisionError):
        await aiodata.write_jsonl(broker.dataset().map(lambda n: 1 / (3 - n)), tmp_path / "out")
    assert broker.acked == []


@pytest.mark.anyio
@pytest.mark.parametrize("build", [lambda ds: ds, lambda ds: ds.batch(50, collate=list)])
async def test_a_writer_fails_at_max_unacked_instead_of_waiting_for_ever(tmp_path, build):
    broker = Broker(100)
    with pytest.raises(AiodataError, match="max_unacked"):
        await aiodata.write_jsonl(build(broker.dataset(max_unacked=10)), tmp_path / "out")
    assert broker.acked == []
    assert list(tmp_path.glob("out-*")) == []


FORKING = """
import os, sys
from aiodata import AiodataError, Dataset

with Dataset.range(100_000).map(abs, 2).open_sync() as it:
    next(it)
    if not os.fork():
        try:
            next(it)
        except AiodataError as error:
            print(error, sum(Dataset.range(4)))
        sys.exit()
    assert os.wait()[1] == 0
    print(next(it))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_an_iterator_that_was_inherited_through_fork_fails_instead_of_hanging():
    command = [sys.executable, "-Wignore::DeprecationWarning", "-c", FORKING]
    child, parent = subprocess.check_output(command, text=True, timeout=60).splitlines()
    assert child.startswith("this iterator was opened before fork()")
    assert (child.split()[-1], parent) == ("6", "1")
