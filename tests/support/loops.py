"""Running a test on every event loop, and checking what it leaves behind."""

import threading
import time

import anyio
import pytest

BACKENDS = [
    pytest.param(("asyncio", {"use_uvloop": False}), id="asyncio"),
    pytest.param(("asyncio", {"use_uvloop": True}), id="uvloop"),
    pytest.param(("trio", {}), id="trio"),
]


def on_every_loop(test):
    return pytest.mark.anyio(pytest.mark.parametrize("anyio_backend", BACKENDS)(test))


def on_a_virtual_clock(test):
    from trio.testing import MockClock

    backend = pytest.param(("trio", {"clock": MockClock(autojump_threshold=0)}), id="virtual")
    return pytest.mark.anyio(pytest.mark.parametrize("anyio_backend", [backend])(test))


def running():
    tasks = {(task.id, task.name) for task in anyio.get_running_tasks()}
    threads = [t for t in threading.enumerate() if t.name != "aiodata pool worker"]  # may idle
    return tasks | {(t.ident, t.name) for t in threads if "aiodata" in t.name}


async def assert_nothing_left(before):
    """Threads need a moment to leave the interpreter, and a dropped iterator a few turns."""
    deadline = time.monotonic() + 5
    while running() - before and time.monotonic() < deadline:
        await anyio.sleep(0.001)
    assert running() - before == set()


async def until(condition):
    with anyio.fail_after(20):
        while not condition():
            await anyio.sleep(0.001)
