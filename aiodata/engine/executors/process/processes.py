"""Worker processes: each is a fresh interpreter that answers one call at a time over its pipes.

A pool library would start helper processes and import itself in every worker, which doubles the
time to the first result; and one death or timeout would break all calls of its pool.
"""

import atexit
import contextlib
import os
import pickle
import socket
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future
from dataclasses import dataclass
from queue import SimpleQueue
from typing import IO, Any, cast

from aiodata.engine.executors.process import main, wire
from aiodata.engine.executors.remote import chunks
from aiodata.engine.executors.remote.payload import Payload
from aiodata.engine.executors.workers import Worker, WorkerSource
from aiodata.engine.tasks.threads import start_thread

# torch, OpenBLAS, MKL and Arrow fall back on the first. The others are for macOS and for Rust.
_THREAD_COUNTS = ("OMP_NUM_THREADS", "VECLIB_MAXIMUM_THREADS", "RAYON_NUM_THREADS")
_START = f"""\
import signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
sys.path[:] = sys.argv[4:]
from {main.__name__} import serve
serve(*sys.argv[1:4])
"""

_alive: set["_Process"] = set()
_idle: list["_Process"] = []
_inherited: list["_Process"] = []  # a parent's, which a forked child must neither use nor end


def _environment(workers: int) -> dict[str, str]:
    """This process's variables, with defaults that share the cores among so many workers."""
    # NumPy's BLAS threads spin for 2**28 cycles after they start and after each call, on cores
    # that the other workers need.
    defaults = {"OPENBLAS_THREAD_TIMEOUT": "20"}
    if workers > 1:
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        defaults |= dict.fromkeys(_THREAD_COUNTS, str(cores // workers or 1))
    return defaults | os.environ


def _thread_counts(environment: dict[str, str]) -> dict[str, str]:
    return {name: count for name, count in environment.items() if name.endswith("_THREADS")}


class _Process(Worker):
    def __init__(self, environment: dict[str, str]) -> None:
        self.thread_counts = _thread_counts(environment)  # libraries read them only once
        self._shared = wire.new_shared_memory()
        # Unlike a pipe, a socket can be shut down while the worker's children still hold it.
        self._socket: socket.socket | None = None
        theirs = None
        if os.name == "posix":
            self._socket, theirs = socket.socketpair()
        started: Future[subprocess.Popen[bytes]] = Future()
        self._watcher = start_thread("pool worker", lambda: self._run(environment, theirs, started))
        try:
            self._process = started.result()
        except Exception:
            self.close_files()
            raise
        pipes = self._process.stdin, self._process.stdout
        if self._socket is not None:
            pipes = self._socket.makefile("wb"), self._socket.makefile("rb")
        self._requests, self._replies = cast("tuple[IO[bytes], IO[bytes]]", pipes)
        self._calls: SimpleQueue[tuple[Future[Any], Any] | None] = SimpleQueue()
        self._thread = start_thread("pool worker", self._relay)
        _alive.add(self)

    def _run(
        self, environment: dict[str, str], theirs: socket.socket | None, started: Future[Any]
    ) -> None:
        """Starts the process and waits for its end: Linux kills it when this thread ends."""
        try:
            with theirs or contextlib.nullcontext():
                process = self._start(environment, theirs.fileno() if theirs else subprocess.PIPE)
        except Exception as error:
            started.set_exception(error)
            return
        started.set_result(process)
        process.wait()
        if self._socket is not None:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def _start(self, environment: dict[str, str], channel: int) -> "subprocess.Popen[bytes]":
        # The worker's standard output carries its replies, so what it prints needs another way.
        prints = [os.dup(1)] if os.name == "posix" and sys.__stdout__ else []
        shared = [self._shared.fileno()] if self._shared else []
        settings = [os.getpid(), prints[0] if prints else 2, shared[0] if shared else ""]
        try:
            return subprocess.Popen(
                [sys.executable, "-c", _START, *map(str, (*settings, *sys.path))],
                stdin=channel,
                stdout=channel,
                pass_fds=prints + shared,
                env=environment,
            )
        finally:
            for descriptor in prints:
                os.close(descriptor)

    def submit(self, fn: Callable[..., Any], *args: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self._calls.put((future, (fn, args)))
        return future

    def _relay(self) -> None:
        with contextlib.suppress(OSError):
            for line in self._replies:  # passes over anything printed during start-up
                if line.endswith(wire.READY):
                    break
        while call := self._calls.get():
            try:
                call[0].set_result(self._exchange(call[1]))
            except Exception as error:
                call[0].set_exception(error)
            del call

    def _exchange(self, request: Any) -> Any:
        data = pickle.dumps(request, 5)
        try:
            wire.send(self._requests, data)
            reply = wire.receive(self._replies)
        except (OSError, EOFError, ValueError):
            self._process.kill()
            raise BrokenExecutor(f"the process ended with status {self._process.wait()}") from None
        result, failure = wire.unpack_reply(reply, self._shared)
        if failure is not None:
            raise failure.error
        return result

    def release(self, *, busy: bool) -> None:
        if busy or len(_idle) >= (os.cpu_count() or 1):
            self.end()
        else:
            self._empty_shared_memory()
            self.submit(chunks.install, Payload(()))  # frees a model that the function holds
            _idle.append(self)

    def _empty_shared_memory(self) -> None:
        if self._shared is not None:
            with contextlib.suppress(ValueError):  # it is closed
                self._shared.truncate(0)

    def end(self) -> None:
        _alive.discard(self)
        self._calls.put(None)
        self._process.kill()
        self._watcher.join()
        self._thread.join(1.0)
        self._empty_shared_memory()
        if not self._thread.is_alive():
            for pipe in (self._requests, self._replies):
                with contextlib.suppress(OSError):
                    pipe.close()
            self.close_files()

    def close_files(self) -> None:
        for file in (self._socket, self._shared):
            if file is not None:
                file.close()


@atexit.register
def _end_all() -> None:
    for process in list(_alive):
        process.end()


def _forget_after_fork() -> None:
    _inherited.extend(_alive)
    for process in _alive:
        process._process.returncode = 0
        process.close_files()
    _alive.clear()
    _idle.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)


@dataclass(frozen=True)
class Processes(WorkerSource):
    def lease(self, workers: int) -> Worker:
        environment = _environment(workers)
        while True:
            try:
                process = _idle.pop()
            except IndexError:
                return _Process(environment)
            if process.thread_counts == _thread_counts(environment):
                with contextlib.suppress(BrokenExecutor, OSError):
                    surroundings = os.getcwd(), sys.path, environment
                    if process.submit(main.adopt_surroundings, *surroundings).result():
                        return process
            process.end()

    def __str__(self) -> str:
        return "process"
