"""The template: a process with one thread that imports what workers need, and forks them.

Forking the consumer itself would be unsafe once it has threads or has used CUDA, and a new
interpreter for each worker would import torch each time. Linux only.
"""

import contextlib
import ctypes
import fcntl
import gc
import os
import pickle
import select
import signal
import socket
import sys
import warnings
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import NamedTuple, NoReturn

from aiodata.workers import generators, main, memory

_PR_SET_PDEATHSIG = 1
_FORK_SAFE_THREADS = ("jemalloc_bg_thd",)  # Arrow's
_FORK_SAFE_FILES = ("/dev/null", "/dev/random", "/dev/urandom")


class _Request(NamedTuple):
    number: int
    surroundings: main.Surroundings
    control: int  # the worker's end of its socket
    modules: list[str]


@dataclass
class _State:
    """What the template keeps when it starts anew."""

    workers: dict[int, int] = field(default_factory=dict)  # the consumer's number for each pid
    unsafe: set[str] = field(default_factory=set)  # packages that each worker imports itself
    request: _Request | None = None


def _end_with(parent: int) -> None:
    """The kernel does it, so it works also while a call holds the GIL."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:  # it died before the kernel was asked
        os._exit(1)


def enter(handle: int, consumer: int) -> NoReturn:
    _end_with(consumer)
    template = _Template(socket.socket(fileno=handle))
    try:
        template.run()
    except (EOFError, ConnectionError):  # the consumer has gone
        os._exit(0)


class _Template:
    """Tells the consumer (number, pid, None) at a worker's start, and its status at its end."""

    def __init__(self, link: socket.socket) -> None:
        link.set_inheritable(False)
        self._link = link
        self._command = sys.orig_argv[:]
        self._state = _State()
        if saved := os.environ.pop("AIODATA_TEMPLATE_STATE", None):
            with open(int(saved), "rb") as file:
                self._state = pickle.load(file)
        self._signals = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._signals[1], warn_on_full_buffer=False)
        self._tried: set[str] = set()

    def run(self) -> NoReturn:
        events = select.poll()
        events.register(self._link, select.POLLIN)
        events.register(self._signals[0], select.POLLIN)
        while True:
            if self._state.request is not None:
                self._fork(self._state.request)
            self._reap()
            for descriptor, _ in events.poll():
                if descriptor == self._signals[0]:
                    os.read(descriptor, 1024)
                else:
                    (number, surroundings), (control,) = main.receive_order(self._link)
                    modules = list(surroundings.modules)
                    self._state.request = _Request(number, surroundings, control, modules)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if (number := self._state.workers.pop(ended[0], None)) is not None:
                    status = os.waitstatus_to_exitcode(ended[1])
                    main.send_order(self._link, (number, ended[0], status))

    def _fork(self, request: _Request) -> None:
        self._import(request)
        main.flush_output()
        template = os.getpid()
        if not (pid := _fork_quietly()):
            try:
                _end_with(template)
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for descriptor in (self._link.detach(), *self._signals):
                    os.close(descriptor)
                os.set_inheritable(request.control, False)
                main.serve(socket.socket(fileno=request.control))
            finally:
                os._exit(1)
        os.close(request.control)
        self._state.workers[pid], self._state.request = request.number, None
        main.send_order(self._link, (request.number, pid, None))

    def _import(self, request: _Request) -> None:
        surroundings = request.surroundings
        with contextlib.suppress(OSError):  # the worker reports it
            surroundings.adopt()
        if self._tried and not surroundings.match(main.sources):
            self._start_anew(request)
        for name in request.modules:
            is_new = name not in sys.modules and name not in self._tried
            if is_new and _package_of(name) not in self._state.unsafe:
                self._tried.add(name)
                before = _private_files()
                surroundings.load(name)
                if _private_files() - before or _has_threads():
                    # It holds what a fork would share or lose. What it imports may be harmless.
                    self._state.unsafe.add(_package_of(name))
                    if name in surroundings.modules:
                        request.modules.extend(_imported_by(name))
                    self._start_anew(request)
        if generators.find_imported():
            main.own_sources()
            gc.freeze()  # a worker's collections would write to, and so copy, all these pages

    def _start_anew(self, request: _Request) -> NoReturn:
        """Becomes a new interpreter. It stays the same process, so its workers go on."""
        main.flush_output()
        if (saved := memory.new_file()) is None:
            raise OSError("the template has no memory for its state")
        with open(saved, "wb", closefd=False) as file:
            pickle.dump(self._state, file)
            file.seek(0)
        for descriptor in _listed("fd"):
            is_needed = descriptor in (0, 1, 2, saved, request.control, self._link.fileno())
            with contextlib.suppress(OSError):
                os.set_inheritable(descriptor, is_needed)
        environment = {**request.surroundings.environment, "AIODATA_TEMPLATE_STATE": str(saved)}
        os.execve(sys.executable, self._command, environment)


def _fork_quietly() -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about threads, which were checked
        return os.fork()


def _listed(folder: str) -> list[int]:
    with contextlib.suppress(OSError):
        return [*map(int, os.listdir(f"/proc/self/{folder}"))]
    return []


def _private_files() -> set[int]:
    """What workers must not share: a connection, a device, or a file's position. A log is fine."""
    found = set()
    for descriptor in _listed("fd"):
        with contextlib.suppress(OSError):  # the listing's own
            is_read = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY
            if is_read and os.readlink(f"/proc/self/fd/{descriptor}") not in _FORK_SAFE_FILES:
                found.add(descriptor)
    return found


def _has_threads() -> bool:
    """Whether a fork would lack threads that it may wait for, such as OpenMP's."""

    def count() -> int:
        names = []
        for task in _listed("task"):  # any of them may end meanwhile
            with contextlib.suppress(OSError), open(f"/proc/self/task/{task}/comm") as file:
                names.append(file.read().strip())
        return sum(name not in _FORK_SAFE_THREADS for name in names)

    if count() <= 1:
        return False
    if not (pid := _fork_quietly()):  # OpenBLAS ends its threads for a fork
        os._exit(0)
    os.waitpid(pid, 0)
    return count() > 1


def _imported_by(name: str) -> list[str]:
    values = vars(sys.modules[name]).values() if name in sys.modules else ()
    names = [value.__name__ for value in values if type(value) is ModuleType]
    names += [value.__module__ for value in values if type(value) in (type, FunctionType)]
    return [name for name in names if name and name != "__main__"]


def _package_of(module: str) -> str:
    return module.partition(".")[0]
