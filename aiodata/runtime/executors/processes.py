"""Worker processes. Each is a loky pool of one, so a death or a timeout touches one call."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future
from dataclasses import dataclass
from typing import Any

from aiodata.runtime.budget import usable_cores
from aiodata.runtime.executors import remote
from aiodata.runtime.executors.parcel import Parcel, remove_spill
from aiodata.runtime.executors.workers import Worker, WorkerSource

_SHARED_MEMORY = "/dev/shm"

_idle: list["_Process"] = []
_starting = threading.Lock()  # loky's first start sets up shared helpers


def _forget_after_fork() -> None:
    global _starting
    _idle.clear()
    _starting = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)


class _Process(Worker):
    def __init__(self) -> None:
        if os.access(_SHARED_MEMORY, os.W_OK):
            self.spill_path = f"{_SHARED_MEMORY}/aiodata-{os.getpid()}-{os.urandom(8).hex()}"
        with _starting:
            from loky import ProcessPoolExecutor

            self._pool = ProcessPoolExecutor(
                1,
                initializer=remote.prepare_process,
                initargs=(os.getpid(), self.spill_path),
                env={"LOKY_MAX_MEMORY_LEAK_SIZE": "1e18"},
            )
            self._pid = self._pool.submit(os.getpid)

    def submit(self, fn: Callable[..., Any], *args: Any) -> Future[Any]:
        future: Future[Any] = self._pool.submit(fn, *args)
        return future

    def release(self, *, busy: bool) -> None:
        if not busy and len(_idle) < usable_cores():
            with contextlib.suppress(BrokenExecutor, RuntimeError):
                self.submit(remote.install, Parcel(()))  # frees a model that the function holds
                _idle.append(self)
                return
        # Killed here: loky's own kill_workers needs psutil or pgrep.
        for process in list((self._pool._processes or {}).values()):
            with contextlib.suppress(OSError):
                os.kill(process.pid, getattr(signal, "SIGKILL", signal.SIGTERM))
        self._pool.shutdown(wait=True)
        remove_spill(self.spill_path)


@dataclass(frozen=True)
class Processes(WorkerSource):
    def lease(self) -> Worker:
        while True:
            try:
                process = _idle.pop()
            except IndexError:
                return _Process()
            try:
                surroundings = os.getcwd(), sys.path, dict(os.environ)
                process.submit(remote.adopt_surroundings, *surroundings).result()
            except (BrokenExecutor, OSError):
                process.release(busy=True)
            else:
                return process

    def __str__(self) -> str:
        return "process"
