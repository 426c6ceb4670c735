"""Finds the tasks, threads, files and shared memory that some code has left behind."""

import gc
import os
import stat
import threading
import time
from collections.abc import Hashable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Self

import anyio
import anyio.lowlevel

_PATIENCE_SECONDS = 3.0  # a dropped pipeline's user code has 2 s to clean up
_POLL_SECONDS = 0.002
_COLLECT_AFTER_SECONDS = 0.05  # a collection is slow, and most tests do not need one

# The threads of pools that outlive a pipeline: ours, and those of the event loops. A dummy stands
# for a thread that Python did not start, and never goes away.
_POOL_THREADS = (
    "aiodata pool worker",
    "storage loop",
    "fsspecIO",
    "AnyIO worker thread",
    "Trio thread",
    "asyncio_",
    "Dummy-",
)

Resources = dict[Hashable, str]  # what identifies each, and how a report names it


def _tasks() -> Resources:
    return {("task", task.id): f"task {task.name!r}" for task in anyio.get_running_tasks()}


def _threads() -> Resources:
    own = (each for each in threading.enumerate() if not each.name.startswith(_POOL_THREADS))
    return {thread: f"thread {thread.name!r}" for thread in own}


def _files() -> Resources:
    """Regular files only: idle pools and event loops keep pipes and sockets."""
    found: Resources = {}
    for entry in Path("/dev/fd").glob("*"):
        with suppress(OSError):  # closed meanwhile, as the listing's own descriptor is
            status = os.fstat(int(entry.name))
            # An idle worker's shared memory is an empty file without a name.
            is_used = stat.S_ISREG(status.st_mode) and (status.st_nlink or status.st_size)
            if is_used and not _takes_output(status):
                name = entry.readlink() if entry.is_symlink() else entry
                found[entry.name, status.st_dev, status.st_ino] = f"open file {name}"
    return found


def _takes_output(status: os.stat_result) -> bool:
    """pytest captures output in nameless files, which would seem new after the first print."""
    with suppress(OSError):  # a standard stream is closed
        return any(os.path.samestat(status, os.fstat(stream)) for stream in (1, 2))
    return False


class Watch:
    """Remembers what exists now, to report what is added."""

    def __init__(self, *, tasks: bool, others: bool = True) -> None:
        self._kinds = [_tasks] * tasks + [_threads, _files] * others
        self._suspects: Resources | None = None
        self._before = self._look()

    def _look(self) -> Resources:
        return {key: name for kind in self._kinds for key, name in kind().items()}

    def _added(self) -> list[str]:
        now = self._look()
        suspects = now if self._suspects is None else self._suspects
        return sorted(now[key] for key in (now.keys() & suspects.keys()) - self._before.keys())

    def narrowed(self) -> Self:
        """Stops watching for further additions."""
        self._suspects = self._look()
        return self

    def _settling(self) -> Iterator[None]:
        """Yields for as long as something is left and may still go away."""
        started, collected = time.monotonic(), False
        while self._added() and (waited := time.monotonic() - started) < _PATIENCE_SECONDS:
            if waited > _COLLECT_AFTER_SECONDS and not collected:
                gc.collect()  # an iterator in a reference cycle is dropped only now
                collected = True
            time.sleep(_POLL_SECONDS)  # real time, since the loop's clock may be virtual
            yield

    def left(self) -> list[str]:
        """The names of what was added and does not go away."""
        for _ in self._settling():
            pass
        return self._added()

    async def left_after_turns(self) -> list[str]:
        """`left`, while the loop goes on, so that its tasks can end."""
        for _ in self._settling():
            for _turn in range(10):
                await anyio.lowlevel.checkpoint()
        return self._added()
