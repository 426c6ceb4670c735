"""Starts worker processes, learns of their end, and keeps idle ones for the next function."""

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

from aiodata.workers import memory, orders
from aiodata.workers.cores import thread_settings
from aiodata.workers.shipment import new_number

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
_EXIT_SECONDS = 0.5

_lock = threading.RLock()
_templates: dict[object, "_Template"] = {}  # by their thread settings
_alive: set["Process"] = set()
_idle: list["Process"] = []


class Process:
    """The consumer's handle on a worker process."""

    def __init__(self, surroundings: orders.Surroundings) -> None:
        self.pid: int | None = None  # until the template has forked it
        self.ended: Future[int] = Future()  # with its status
        self.on_end: Callable[[], None] | None = None
        self.control, theirs = socket_pair()
        self._settings = thread_settings(surroundings.environment)
        self._sources: orders.Sources = {}
        self.is_doomed = False
        self._interpreter: _Interpreter | None = None
        _alive.add(self)
        try:
            with theirs:
                if USES_TEMPLATE:
                    self._template(surroundings).fork(self, surroundings, theirs)
                else:
                    self._interpreter = _Interpreter("main", theirs, surroundings, self.has_ended)
            if not USES_TEMPLATE:
                with contextlib.suppress(EOFError, OSError):  # its end is reported
                    self.has_started(orders.receive_order(self.control)[0])
        except BaseException:
            self.end()
            raise

    def _template(self, surroundings: orders.Surroundings) -> "_Template":
        with _lock:
            template = _templates.get(self._settings)
            if template is None or template.is_gone:
                template = _templates[self._settings] = _Template(surroundings)
            return template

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
            self._sources, _ = orders.receive_order(self.control)
            self.control.settimeout(None)
        except (EOFError, OSError):
            self.end()
            return
        with _lock:
            _idle.append(self)
            oldest = _idle.pop(0) if len(_idle) > (os.cpu_count() or 1) else None
        if oldest is not None:
            oldest.end()


def process_for(surroundings: orders.Surroundings) -> Process:
    """An idle process that has the code and the threads of a new one, or a new one. May block."""
    settings = thread_settings(surroundings.environment)
    while True:
        with _lock:
            process = next((idle for idle in reversed(_idle) if idle._settings == settings), None)
            if process is not None:
                _idle.remove(process)
        if process is None:
            return Process(surroundings)
        if not process.ended.done() and surroundings.match(process._sources):
            return process
        process.end()


def socket_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()
    for end in pair:
        end.setblocking(True)  # whatever `socket.setdefaulttimeout` says
    return pair


class _Interpreter:
    """A new Python that calls a module's `enter`, and a thread that waits for it."""

    def __init__(
        self,
        module: str,
        link: socket.socket,
        surroundings: orders.Surroundings,
        on_end: Callable[[int], None],
        listen: Callable[[], None] | None = None,
    ) -> None:
        def run() -> None:
            try:
                if hasattr(signal, "pthread_sigmask"):  # it inherits this, until it ignores Ctrl-C
                    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
                self.process = subprocess.Popen(command, **settings)
            except Exception as error:
                started.set_exception(error)
                return
            started.set_result(None)
            if listen is not None:
                listen()
            status = self.process.wait()
            self.close_pipe()
            on_end(status)

        command = [sys.executable, "-c", _START.format(module=module), str(link.fileno())]
        command += [str(os.getpid()), *map(os.path.abspath, surroundings.path)]
        # A worker learns of this process's end from that pipe, and a template from the kernel.
        stdin = subprocess.PIPE if listen is None else subprocess.DEVNULL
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

    def close_pipe(self) -> None:
        if self.process.stdin is not None:
            self.process.stdin.close()

    def disown(self) -> None:
        self.process.returncode = 0  # else it warns that it still runs
        self.close_pipe()


class _Template:
    """The consumer's end of a template. Its workers end with it."""

    def __init__(self, surroundings: orders.Surroundings) -> None:
        self.is_gone = False
        self.ended: Future[None] = Future()
        self.link, theirs = socket_pair()
        self._workers: dict[int, Process] = {}
        self._sending = threading.Lock()
        try:
            with theirs:
                self.interpreter = _Interpreter(
                    "template", theirs, surroundings, self._has_ended, self._listen
                )
        except Exception:
            self.link.close()
            raise

    def fork(
        self, process: Process, surroundings: orders.Surroundings, link: socket.socket
    ) -> None:
        """Does not wait for the answer: the worker's job can wait in its socket."""
        with self._sending:
            self._workers[number := new_number()] = process
            try:
                orders.send_order(self.link, (number, surroundings), [link.fileno()])
            except ConnectionError:  # it has just ended, which the worker's end will report
                self.is_gone = True
            except OSError:
                if not self.is_gone:
                    raise
                process.has_ended(-signal.SIGKILL)

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                (number, pid, status), _ = orders.receive_order(self.link)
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
        self.ended.set_result(None)


@atexit.register
def _end_all() -> None:
    """Workers go first, so that their template collects them."""
    for process in (alive := list(_alive)):
        process.kill()
        process.control.close()
    futures.wait([process.ended for process in alive if process.pid], _EXIT_SECONDS)
    for template in _templates.values():
        template.interpreter.process.kill()
    futures.wait([template.ended for template in _templates.values()], _EXIT_SECONDS)


def _disown_all() -> None:
    """A forked child must neither use nor end its parent's processes."""
    global _lock
    _lock = threading.RLock()
    for process in _alive:
        process.pid = None
        process.control.close()
        if process._interpreter is not None:
            process._interpreter.disown()
    for template in _templates.values():
        template.link.close()
        template.interpreter.disown()
    for collection in (_alive, _idle, _templates):
        collection.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
