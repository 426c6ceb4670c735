"""The pytest plugin. pytest loads it on its own, and it does nothing until a test asks for it."""

import functools
import gc
import inspect
import os
import stat
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any

import anyio
import anyio.lowlevel
import pytest

_PATIENCE_SECONDS = 3.0  # a dropped pipeline's user code has 2 s to clean up
_POLL_SECONDS = 0.002
_COLLECT_AFTER_SECONDS = 0.05  # a collection is slow, and most tests do not need one

# The threads of pools that outlive a pipeline: ours, and those of the event loops.
_POOL_THREADS = ("aiodata pool worker", "AnyIO worker thread", "Trio thread", "asyncio_")

Resources = dict[Hashable, str]  # what identifies each, and how a report names it


def _tasks() -> Resources:
    return {("task", task.id): f"task {task.name!r}" for task in anyio.get_running_tasks()}


def _threads() -> Resources:
    return {
        thread: f"thread {thread.name!r}"
        for thread in threading.enumerate()
        # A dummy stands for a thread that Python did not start, and never goes away.
        if not thread.name.startswith(_POOL_THREADS) and type(thread).__name__ != "_DummyThread"
    }


def _files() -> Resources:
    """Regular files only: idle pools and event loops keep pipes and sockets."""
    found: Resources = {}
    for entry in Path("/dev/fd").glob("*"):
        try:
            status = os.fstat(int(entry.name))
            # An idle worker's shared memory is an empty file without a name.
            if stat.S_ISREG(status.st_mode) and (status.st_nlink or status.st_size):
                name = entry.readlink() if entry.is_symlink() else entry
                found[entry.name, status.st_dev, status.st_ino] = f"open file {name}"
        except OSError:  # closed meanwhile, as the listing's own descriptor is
            continue
    return found


class _Watch:
    """Remembers what exists now, to report what is added."""

    def __init__(self, *, tasks: bool) -> None:
        self._kinds = [_tasks] * tasks + [_threads, _files]
        self._before = self._look()

    def _look(self) -> Resources:
        return {key: name for kind in self._kinds for key, name in kind().items()}

    def settling(self) -> Iterator[None]:
        """Yields for as long as the caller should wait. Fails the test if that does not help."""
        started, collected = time.monotonic(), False
        while left := [name for key, name in self._look().items() if key not in self._before]:
            waited = time.monotonic() - started
            if waited > _PATIENCE_SECONDS:
                pytest.fail("\n  ".join(["the test left behind:", *sorted(left)]), pytrace=False)
            if waited > _COLLECT_AFTER_SECONDS and not collected:
                gc.collect()  # an iterator in a reference cycle is dropped only now
                collected = True
            time.sleep(_POLL_SECONDS)  # real time, since the loop's clock may be virtual
            yield

    def check(self) -> None:
        for _ in self.settling():
            pass


def _watched(test: Callable[..., Any], on_start: Callable[[], None]) -> Callable[..., Any]:
    """Checks as the test returns: by teardown its loop has ended, and cancelled every task."""

    @functools.wraps(test)
    async def async_test(*args: Any, **kwargs: Any) -> Any:
        on_start()
        watch = _Watch(tasks=True)
        result = await test(*args, **kwargs)
        for _ in watch.settling():
            for _turn in range(10):
                await anyio.lowlevel.checkpoint()
        return result

    @functools.wraps(test)
    def sync_test(*args: Any, **kwargs: Any) -> Any:
        on_start()
        watch = _Watch(tasks=False)
        result = test(*args, **kwargs)
        watch.check()
        return result

    return async_test if inspect.iscoroutinefunction(test) else sync_test


@pytest.fixture
def no_leaks(request: pytest.FixtureRequest) -> Iterator[None]:
    """Fails a test that leaves a task, a thread, an open file or shared memory behind.

    Whatever the test starts must end within 3 s of its return. Idle pool workers may stay.
    """
    item, started = request.node, threading.Event()
    watch = _Watch(tasks=False)
    if isinstance(item, pytest.Function):
        test = item.obj
        item.obj = _watched(test, started.set)
        yield
        item.obj = test
    else:
        yield
    if not started.is_set():  # a doctest, or a test that asked for the fixture while it ran
        watch.check()
