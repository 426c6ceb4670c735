"""A function that runs in another process, with a connection to it."""

import contextlib
import os
import socket
import sys
import threading
from collections.abc import Callable
from concurrent import futures
from typing import Any

import anyio

from aiodata.workers import memory, messages
from aiodata.workers.connection import Connection, Hangup
from aiodata.workers.cores import environment_with
from aiodata.workers.errors import WorkerDied
from aiodata.workers.orders import Job, Surroundings, send_order
from aiodata.workers.processes import Process, process_for, socket_pair
from aiodata.workers.shipment import Shipment, new_number

_PATIENCE_SECONDS = 2.0
_DYING_SECONDS = 0.5


class Worker:
    """Calls `fn(connection, shipment, *args)` in a process, on uvloop if it is async.

    Call `start`, and then `stop`. `connection.receive` reports how it ends: by returning, by
    raising, or by dying. Its libraries use at most `threads` threads. It sees the environment,
    folder and `sys.path` of the moment that it starts, ignores Ctrl-C, and ends with this process.
    Random generators that its modules hold draw other numbers than in any other worker.
    """

    connection: Connection  # once it has started

    def __init__(
        self, fn: Callable[..., Any], shipment: Shipment, *args: Any, threads: int | None = None
    ) -> None:
        self._call = fn, args
        self._shipment = shipment
        self._threads = threads
        self._process: Process | None = None
        self._is_stopped = False
        self._lifetime = threading.Lock()

    def start(self) -> None:
        """Does not wait until the function runs: messages can be sent at once. May block."""
        with self._lifetime:
            if self._is_stopped:
                return
            call, shared = messages.dumps(self._call), self._shipment.share()
            modules = [self._call[0].__module__, *self._shipment.modules]
            surroundings = Surroundings.here(environment_with(self._threads), modules)
            job = Job(surroundings, new_number(), call, shared)
            ours, theirs = socket_pair()
            requests, replies = memory.new_file(), memory.new_file()
            connection = _Connection(ours, requests, replies, self._shipment.definitions)
            with theirs, contextlib.ExitStack() as undoing:
                undoing.callback(connection.close)
                connection.process = process = process_for(surroundings)
                undoing.callback(process.end)
                process.on_end = connection.hang_up  # its own children may keep the socket open
                files = {"requests": requests, "replies": replies, "shipment": self._shipment.file}
                with contextlib.suppress(ConnectionError):  # it has died, which `receive` reports
                    _send(job, process, theirs, files)
                undoing.pop_all()
            self.connection, self._process = connection, process

    def stop(self, patience: float = _PATIENCE_SECONDS) -> None:
        """Ends the connection, and frees its memory. No task may be waiting on it. May block.

        The function's next `receive` raises `ConnectionClosed`. If it returns within `patience`
        seconds, its process is kept for another worker. If not, that is killed.
        """
        with self._lifetime:
            process, self._process, self._is_stopped = self._process, None, True
            if process is None:
                return
            if not patience or process.pid is None or process.is_doomed:
                process.end()
            else:
                self.connection.hang_up()
                process.retire(patience)
            self.connection.close()


def _send(job: Job, to: Process, link: socket.socket, files: dict[str, int | None]) -> None:
    named = {}
    if sys.platform == "win32":
        job.shared_socket = link.share(to.pid)
    else:
        named = {name: file for name, file in files.items() if file is not None}
        named["socket"] = link.fileno()
        # These may have been redirected since the process was started.
        for name, stream in {"stdout": sys.__stdout__, "stderr": sys.__stderr__}.items():
            with contextlib.suppress(OSError, ValueError):  # it is closed
                if stream is not None and os.fstat(stream.fileno()):
                    named[name] = stream.fileno()
    job.descriptors = [*named]
    send_order(to.control, job, [*named.values()])


class _Connection(Connection):
    """At this end, a hang-up means that the process is dying."""

    process: Process

    async def _explained(self, ending: Exception) -> Exception:
        if not isinstance(ending, Hangup):
            return ending
        return await anyio.to_thread.run_sync(self._explained_blocking, ending)

    def _explained_blocking(self, ending: Exception) -> Exception:
        if not isinstance(ending, Hangup):
            return ending
        futures.wait([self.process.ended], _DYING_SECONDS)  # for its own status
        self.process.end()
        status = self.process.ended.result() if self.process.ended.done() else "unknown"
        self._ending = WorkerDied(f"the process ended with status {status}")
        return self._ending
