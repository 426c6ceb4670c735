"""Runs functions in worker processes, learns of their end, and keeps idle ones for the next."""

import atexit
import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from typing import Any

import anyio

from aiodata.workers import memory, messages
from aiodata.workers.connection import Connection, Hangup
from aiodata.workers.cores import environment_with, thread_settings
from aiodata.workers.errors import WorkerDied
from aiodata.workers.main import Job, Sources, Surroundings, receive_order, send_order
from aiodata.workers.shipment import Shipment, new_number

USES_TEMPLATE = memory.IS_AVAILABLE

_START = """\
import signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the consumer's to handle
if hasattr(signal, "pthread_sigmask"):
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
sys.path[:] = sys.argv[3:]
from aiodata.workers.{module} import enter
enter(*map(int, sys.argv[1:3]))
"""
_REAPING_SECONDS = 5.0  # a template that is importing reports an end only after that
_DYING_SECONDS = 0.5

_lock = threading.RLock()
_interpreters: set["subprocess.Popen[bytes]"] = set()
_templates: dict[object, "_Template"] = {}  # by their thread settings
_alive: set["_Process"] = set()
_idle: list["_Process"] = []


class Worker:
    """Calls `fn(connection, delivery, *args)` in a process, on uvloop if it is async.

    Call `start`, and then `stop`. `receive` reports how it ends: by returning, by raising, or by
    dying. Its libraries use at most `threads` threads. It sees the environment, folder and
    `sys.path` of the moment that it starts, ignores Ctrl-C, and ends with this process. Random
    generators that its modules hold draw other numbers than in any other worker.
    """

    _connection: Connection  # once it has started

    def __init__(
        self, fn: Callable[..., Any], shipment: Shipment, *args: Any, threads: int | None = None
    ) -> None:
        self._call, self._shipment, self._threads = (fn, args), shipment, threads
        self._process: _Process | None = None
        self._is_stopped = False
        self._lifetime = threading.Lock()

    def start(self) -> None:
        """Does not wait until the function runs: messages can be sent at once. May block."""
        with self._lifetime:
            if self._is_stopped:
                return
            modules = [self._call[0].__module__, *self._shipment.modules]
            surroundings = Surroundings.here(environment_with(self._threads), modules)
            shared, file = self._shipment.share()
            job = Job(surroundings, new_number(), messages.dumps(self._call), shared)
            ours, theirs = _socket_pair()
            requests, replies = memory.new_file(), memory.new_file()
            connection = Connection(ours, requests, replies, self._shipment.definitions)
            with theirs, contextlib.ExitStack() as undoing:
                undoing.callback(connection.close)
                process = _process_for(surroundings)
                undoing.callback(process.end)
                process.on_end = connection.hang_up  # its own children may keep the socket open
                process.give(job, theirs, requests=requests, replies=replies, shipment=file)
                undoing.pop_all()
            self._connection, self._process = connection, process

    def post(self, message: Any) -> None:
        self._connection.send_blocking(message)

    async def send(self, message: Any) -> None:
        await self._connection.send(message)

    async def receive(self) -> Any:
        with contextlib.suppress(Hangup):
            return await self._connection.receive()
        raise await anyio.to_thread.run_sync(self._death)

    def receive_blocking(self, timeout: float | None = None) -> Any:
        with contextlib.suppress(Hangup):
            return self._connection.receive_blocking(timeout)
        raise self._death()

    def _death(self) -> WorkerDied:
        status: object = "unknown"
        if (process := self._process) is not None:
            futures.wait([process.ended], _DYING_SECONDS)  # for its own status
            process.end()
            status = process.ended.result() if process.ended.done() else status
        return WorkerDied(f"the process ended with status {status}")

    def stop(self, patience: float = 2.0) -> None:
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
                self._connection.hang_up()
                process.retire(patience)
            self._connection.close()


class _Process:
    def __init__(self, surroundings: Surroundings) -> None:
        self.pid: int | None = None  # until the template has forked it
        self.ended: Future[int] = Future()  # with its status
        self.on_end: Callable[[], None] | None = None
        self.control, theirs = _socket_pair()
        self.settings = thread_settings(surroundings.environment)
        self.sources: Sources = {}
        self.is_doomed = False
        _alive.add(self)
        try:
            with theirs:
                if USES_TEMPLATE:
                    self._template(surroundings).fork(self, surroundings, theirs)
                    return
                _start_interpreter("main", theirs, surroundings, self.has_ended)
            with contextlib.suppress(EOFError, OSError):  # its end is reported
                self.has_started(receive_order(self.control)[0])
        except BaseException:
            self.end()
            raise

    def _template(self, surroundings: Surroundings) -> "_Template":
        with _lock:
            template = _templates.get(self.settings)
            if template is None or template.is_gone:
                template = _templates[self.settings] = _Template(surroundings)
            return template

    def give(self, job: Job, link: socket.socket, **files: int | None) -> None:
        named = {}
        if sys.platform == "win32":
            job.shared_socket = link.share(self.pid)
        else:
            named = {name: file for name, file in files.items() if file is not None}
            named["socket"] = link.fileno()
            # These may have been redirected since the process was started.
            for name, stream in {"stdout": sys.__stdout__, "stderr": sys.__stderr__}.items():
                with contextlib.suppress(OSError, ValueError):  # it is closed
                    if stream is not None and os.fstat(stream.fileno()):
                        named[name] = stream.fileno()
        job.descriptors = [*named]
        with contextlib.suppress(ConnectionError):  # it has died, which `receive` reports
            send_order(self.control, job, [*named.values()])

    def has_started(self, pid: int) -> None:
        self.pid = pid
        if self.is_doomed:
            self.kill()

    def has_ended(self, status: int) -> None:
        with contextlib.suppress(futures.InvalidStateError):
            self.ended.set_result(status)
        if (on_end := self.on_end) is not None:
            on_end()

    def kill(self) -> None:
        self.is_doomed = True
        if self.pid is not None and not self.ended.done():
            with contextlib.suppress(OSError):
                os.kill(self.pid, getattr(signal, "SIGKILL", signal.SIGTERM))

    def end(self) -> None:
        """Kills it, and waits until it is gone. May block."""
        self.kill()
        self.control.close()
        _alive.discard(self)
        if self.pid is not None:
            futures.wait([self.ended], _REAPING_SECONDS)

    def retire(self, patience: float) -> None:
        """Keeps it for later if its function returns in time, and ends it if not. May block."""
        self.on_end = None
        try:
            self.control.settimeout(patience)
            self.sources, _ = receive_order(self.control)
            self.control.settimeout(None)
        except (EOFError, OSError):
            self.end()
            return
        with _lock:
            _idle.append(self)
            oldest = _idle.pop(0) if len(_idle) > (os.cpu_count() or 1) else None
        if oldest is not None:
            oldest.end()


def _process_for(surroundings: Surroundings) -> _Process:
    """An idle process that has the code and the threads of a new one, or a new one. May block."""
    settings = thread_settings(surroundings.environment)
    while True:
        with _lock:
            if not (alike := [idle for idle in _idle if idle.settings == settings]):
                break
            _idle.remove(process := alike[-1])
        if not process.ended.done() and surroundings.match(process.sources):
            return process
        process.end()
    return _Process(surroundings)


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()
    for end in pair:
        end.setblocking(True)  # whatever `socket.setdefaulttimeout` says
    return pair


def _start_interpreter(
    module: str,
    link: socket.socket,
    surroundings: Surroundings,
    on_end: Callable[[int], None],
    listen: Callable[[], None] = lambda: None,
) -> None:
    """Starts a new Python that calls a module's `enter`, and a thread that waits for it."""

    def run() -> None:
        try:
            if hasattr(signal, "pthread_sigmask"):  # it inherits this, until it ignores Ctrl-C
                signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
            _interpreters.add(interpreter := subprocess.Popen(command, **settings))
        except Exception as error:
            started.set_exception(error)
            return
        started.set_result(None)
        listen()
        interpreter.wait()
        _forget(interpreter)
        on_end(interpreter.returncode)

    command = [sys.executable, "-c", _START.format(module=module), str(link.fileno())]
    command += [str(os.getpid()), *map(os.path.abspath, surroundings.path)]
    # A worker learns of this process's end from that pipe, and a template from the kernel.
    stdin = subprocess.PIPE if module == "main" else subprocess.DEVNULL
    settings: dict[str, Any] = {"env": surroundings.environment, "stdin": stdin}
    if sys.platform == "win32":
        link.set_inheritable(True)
        handles = {"handle_list": [link.fileno()]}
        settings["startupinfo"] = subprocess.STARTUPINFO(lpAttributeList=handles)
    else:
        settings["pass_fds"] = [link.fileno()]
    started: Future[None] = Future()
    # Linux kills the template when the thread that started it ends, so that one must last.
    threading.Thread(target=run, name=memory.THREAD_NAME, daemon=True).start()
    started.result()


def _forget(interpreter: "subprocess.Popen[bytes]") -> None:
    _interpreters.discard(interpreter)
    if interpreter.stdin is not None:
        interpreter.stdin.close()


class _Template:
    """The consumer's end of a template. Its workers end with it."""

    def __init__(self, surroundings: Surroundings) -> None:
        self.is_gone = False
        self.link, theirs = _socket_pair()
        self._workers: dict[int, _Process] = {}
        self._sending = threading.Lock()
        try:
            with theirs:
                _start_interpreter("template", theirs, surroundings, self._has_ended, self._listen)
        except Exception:
            self.link.close()
            raise

    def fork(self, process: _Process, surroundings: Surroundings, link: socket.socket) -> None:
        """Does not wait for the answer: the worker's job can wait in its socket."""
        with self._sending:
            self._workers[number := new_number()] = process
            try:
                send_order(self.link, (number, surroundings), [link.fileno()])
            except ConnectionError:  # it has just ended, which the worker's end will report
                self.is_gone = True
            except OSError:
                if not self.is_gone:
                    raise
                process.has_ended(-signal.SIGKILL)

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                (number, pid, status), _ = receive_order(self.link)
                if status is None:
                    self._workers[number].has_started(pid)
                else:
                    self._workers.pop(number).has_ended(status)
        self.is_gone = True

    def _has_ended(self, status: int) -> None:
        with self._sending:
            self.link.close()
        for process in self._workers.values():
            process.has_ended(status if process.pid is None else -signal.SIGKILL)


@atexit.register
def _end_all() -> None:
    """Workers go first, so that their template collects them."""
    for process in (alive := list(_alive)):
        process.kill()
        process.control.close()
    futures.wait([process.ended for process in alive if process.pid], _DYING_SECONDS)
    for interpreter in list(_interpreters):
        interpreter.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            interpreter.wait(_DYING_SECONDS)


def _disown_all() -> None:
    """A forked child must neither use nor end its parent's processes."""
    global _lock
    _lock = threading.RLock()
    for process in _alive:
        process.pid = None
        process.control.close()
    for template in _templates.values():
        template.link.close()
    for interpreter in list(_interpreters):
        interpreter.returncode = 0  # else it warns that it still runs
        _forget(interpreter)
    for collection in (_alive, _idle, _templates):
        collection.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
