"""What retries and timeouts do on each executor."""

import asyncio
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from aiodata import Dataset, Retry
from aiodata.engine.calls import attempts
from support.ingestion import Broker, both_backends, rest  # noqa: F401

pytestmark = pytest.mark.usefixtures("no_leaks")


@pytest.fixture(params=["inline", "parallel", "thread", "process", "own"])
def settings(request):
    if request.param == "own":
        with ThreadPoolExecutor(2) as pool:
            both = threading.Barrier(2)
            list(pool.map(lambda _: both.wait(), range(2)))  # its threads are not the test's
            yield {"num_parallel_calls": 2, "executor": pool}
    elif request.param == "inline":
        yield {}
    else:
        executor = None if request.param == "parallel" else request.param
        yield {"num_parallel_calls": 2, "executor": executor}


async def test_retries_and_dead_letters_on_each_executor(settings, tmp_path):
    def flaky(n):
        with open(tmp_path / str(n), "a") as attempts:
            attempts.write("x")
            if attempts.tell() <= n:
                raise ConnectionError(n)
        return n

    broker, failures = Broker([0, 3, 1, 2]), []
    ds = broker.dataset().map(flaky, retries=Retry(2, backoff=0), **settings)
    assert await rest(ds.ignore_errors(on_error=failures.append)) == [0, 1, 2]
    assert [(tmp_path / str(n)).stat().st_size for n in range(4)] == [1, 2, 3, 3]
    assert [(failure.element, type(failure.error)) for failure in failures] == [
        (3, ConnectionError)
    ]
    assert broker.acked == [0, 3, 1, 2]


async def test_a_timeout_kills_a_process_but_leaves_a_thread_running(settings, tmp_path):
    def hang(n):
        (tmp_path / "pid").write_text(str(os.getpid()))
        while not (tmp_path / "released").exists():
            time.sleep(0.005)
        (tmp_path / "finished").touch()

    in_process = settings.get("executor") == "process"
    with pytest.raises(TimeoutError, match="its timeout of"):
        await rest(Dataset.range(1).map(hang, timeout=0.5, **settings))
    (tmp_path / "released").touch()
    if in_process:
        with pytest.raises(ProcessLookupError):
            os.kill(int((tmp_path / "pid").read_text()), 0)
        assert not (tmp_path / "finished").exists()
    else:
        with anyio.fail_after(30):
            while not (tmp_path / "finished").exists():
                await anyio.sleep(0.005)


async def test_an_attempt_after_a_timeout_does_not_wait_for_the_one_that_hung(settings, tmp_path):
    def hang_once(n):
        if not (tmp_path / "tried").exists():
            (tmp_path / "tried").touch()
            while not (tmp_path / "released").exists():
                time.sleep(0.005)
            return "late"
        return "second"

    ds = Dataset.range(1).map(hang_once, timeout=0.1, retries=Retry(20, backoff=0), **settings)
    try:
        assert await rest(ds) == ["second"]
    finally:
        (tmp_path / "released").touch()


@pytest.mark.anyio
async def test_a_lambda_that_returns_a_coroutine_is_cancelled_by_a_timeout():
    ds = Dataset.range(1).map(lambda _: anyio.sleep(1000), timeout=0.05)
    with pytest.raises(TimeoutError):
        await rest(ds)


async def test_a_coroutine_that_is_made_after_its_timeout_is_closed():
    released, made = threading.Event(), []

    def late(n):
        released.wait()
        made.append(anyio.sleep(n))
        return made[0]

    with pytest.raises(TimeoutError):
        await rest(Dataset.range(1).map(late, timeout=0.01))
    released.set()
    with anyio.fail_after(30):
        while not made or made[0].cr_frame is not None:
            await anyio.sleep(0.001)


async def test_threads_that_outlast_their_timeout_do_not_pile_up(monkeypatch, caplog):
    monkeypatch.setattr(attempts, "_MOST_ABANDONED", 3)
    released, started = threading.Event(), []

    def hang(n):
        started.append(n)
        released.wait()

    reading = asyncio.ensure_future(rest(Dataset.range(6).map(hang, timeout=0.01).ignore_errors()))
    with anyio.fail_after(30):
        while "3 calls still run" not in caplog.text or len(started) < 3:
            await anyio.sleep(0.001)
    assert sorted(started) == [0, 1, 2]
    released.set()
    await reading


async def test_a_plain_function_that_needs_the_loop_gets_a_hint():
    with pytest.raises(RuntimeError) as caught:
        await rest(Dataset.range(1).map(lambda _: asyncio.get_running_loop(), timeout=30))
    assert "async def" in " ".join(caught.value.__notes__)
