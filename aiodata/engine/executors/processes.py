"""Worker processes: each is a fresh interpreter that answers one call at a time over its pipes.

A pool library would start helper processes and import itself in every worker, which doubles the
time to the first result; and one death or timeout would break all calls of its pool.
"""

import atexit
import contextlib
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

from aiodata.engine.executors import process_main, remote
from aiodata.engine.executors.payload import Payload, remove_spill
from aiodata.engine.executors.workers import Worker, WorkerSource
from aiodata.engine.tasks.threads import start_thread

_SHARED_MEMORY = "/dev/shm"
_START = f"""\
import signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
sys.path[:] = sys.argv[4:]
from {process_main.__name__} import serve
serve(*sys.argv[1:4])
"""

_alive: set["_Process"] = set()
_idle: list["_Process"] = []
_inherited: list["_Process"] = []  # a parent's, which a forked child must neither use nor end


def _environment() -> dict[str, str]:
    # NumPy's BLAS threads spin for 2**28 cycles after they start and after each call, on cores
    # that the other workers need.
    return {"OPENBLAS_THREAD_TIMEOUT": "20", **os.environ}


class _Process(Worker):
    def __init__(self) -> None:
        if os.access(_SHARED_MEMORY, os.W_OK):
            self.spill_path = f"{_SHARED_MEMORY}/aiodata-{os.getpid()}-{os.urandom(8).hex()}"
        # The worker's standard output carries its replies, so what it prints needs another way.
        prints = [os.dup(1)] if os.name == "posix" and sys.__stdout__ else []
        settings = [os.getpid(), prints[0] if prints else 2, self.spill_path or ""]
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, *map(str, (*settings, *sys.path))],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=prints,
                env=_environment(),
            )
        finally:
            for descriptor in prints:
                os.close(descriptor)
        self._calls: SimpleQueue[tuple[Future[Any], Any] | None] = SimpleQueue()
        self._thread = start_thread("pool worker", self._relay)
        _alive.add(self)

    def submit(self, fn: Callable[..., Any], *args: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self._calls.put((future, (fn, args)))
        return future

    def _relay(self) -> None:
        assert self._process.stdout is not None
        for line in self._process.stdout:  # passes over anything printed during start-up
            if line.endswith(process_main.READY):
                break
        while call := self._calls.get():
            try:
                call[0].set_result(self._exchange(call[1]))
            except Exception as error:
                call[0].set_exception(error)
            del call

    def _exchange(self, request: Any) -> Any:
        process = self._process
        assert process.stdin is not None and process.stdout is not None
        data = pickle.dumps(request, 5)
        try:
            process_main.send(process.stdin, data)
            reply = process_main.receive(process.stdout)
        except (OSError, EOFError, ValueError):
            process.kill()
            raise BrokenExecutor(f"the process ended with status {process.wait()}") from None
        result, failure = pickle.loads(reply)
        if failure is not None:
            raise failure.error
        return result

    def release(self, *, busy: bool) -> None:
        if busy or len(_idle) >= (os.cpu_count() or 1):
            self.end()
        else:
            self.submit(remote.install, Payload(()))  # frees a model that the function holds
            _idle.append(self)

    def end(self) -> None:
        _alive.discard(self)
        self._calls.put(None)
        self._process.kill()
        self._process.wait()
        self._thread.join(1.0)
        for pipe in (self._process.stdin, self._process.stdout):
            if pipe is not None and not self._thread.is_alive():
                with contextlib.suppress(OSError):
                    pipe.close()
        remove_spill(self.spill_path)


@atexit.register
def _end_all() -> None:
    for process in list(_alive):
        process.end()


def _forget_after_fork() -> None:
    _inherited.extend(_alive)
    for process in _alive:
        process._process.returncode = 0
    _alive.clear()
    _idle.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)


@dataclass(frozen=True)
class Processes(WorkerSource):
    def lease(self) -> Worker:
        while True:
            try:
                process = _idle.pop()
            except IndexError:
                return _Process()
            with contextlib.suppress(BrokenExecutor, OSError):
                surroundings = os.getcwd(), sys.path, _environment()
                if process.submit(process_main.adopt_surroundings, *surroundings).result():
                    return process
            process.end()

    def __str__(self) -> str:
        return "process"
