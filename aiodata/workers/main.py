"""A worker process: the orders that it takes, and the loop that runs one function after another."""

import contextlib
import gc
import importlib
import importlib.util
import inspect
import os
import pickle
import socket
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NoReturn

from aiodata.workers import generators
from aiodata.workers.connection import Connection
from aiodata.workers.errors import CarriedError, ConnectionClosed
from aiodata.workers.shipment import Delivery

Sources = dict[str, tuple[str, int]]  # the file of each module, and when that was last changed

_MOST_DESCRIPTORS = 8
sources: Sources = {}  # of this process


def send_order(link: socket.socket, order: Any, descriptors: Sequence[int] = ()) -> None:
    """Blocks."""
    data = pickle.dumps(order, 5)
    length = len(data).to_bytes(8)
    flags = getattr(socket, "MSG_NOSIGNAL", 0)
    if descriptors:
        socket.send_fds(link, [length], descriptors, flags)
    link.sendall(data if descriptors else length + data, flags)


def receive_order(link: socket.socket) -> tuple[Any, list[int]]:
    """Raises EOFError or OSError if the other end has gone."""
    if os.name == "posix":
        start, descriptors, _, _ = socket.recv_fds(link, 1, _MOST_DESCRIPTORS)
    else:
        start, descriptors = link.recv(1), []
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    length = int.from_bytes(start + _exactly(link, 7))
    return pickle.loads(_exactly(link, length)), descriptors


def _exactly(link: socket.socket, count: int) -> bytearray:
    data = bytearray()
    while len(data) < count:
        if not (part := link.recv(min(count - len(data), 1 << 20))):
            raise EOFError
        data += part
    return data


@dataclass(frozen=True)
class Surroundings:
    """What a new interpreter would see, and the modules that it would import."""

    folder: str
    path: list[str]
    arguments: list[str]
    environment: dict[str, str]
    modules: dict[str, str | None]  # and their files

    @classmethod
    def here(cls, environment: dict[str, str], modules: list[str]) -> "Surroundings":
        files = {name: _file_of(sys.modules.get(name)) for name in modules if name != "__main__"}
        return cls(os.getcwd(), list(sys.path), list(sys.argv), environment, files)

    def adopt(self) -> None:
        os.chdir(self.folder)
        sys.path[:], sys.argv[:] = self.path, self.arguments
        for name in os.environ.keys() - self.environment.keys():
            del os.environ[name]
        os.environ.update(self.environment)
        importlib.invalidate_caches()

    def load(self, name: str) -> None:
        """Whatever fails here fails again when it is needed, and is reported then."""
        with contextlib.suppress(Exception, SystemExit):
            try:
                importlib.import_module(name)
            except ModuleNotFoundError as error:
                # The consumer may have loaded it from a file that is not on the path.
                if f"{name}.".startswith(f"{error.name}.") and (file := self.modules.get(name)):
                    _load_file(name, file)

    def match(self, sources: Sources) -> bool:
        """Whether a process that has imported these has the code that a new one would get."""
        for name, (file, changed) in sources.items():
            if (self.modules.get(name) or file) != file or _last_change(file) != changed:
                return False
        return True


def _load_file(name: str, file: str) -> None:
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise


def _file_of(module: object) -> str | None:
    file = vars(module).get("__file__") if issubclass(type(module), ModuleType) else None
    return file if isinstance(file, str) else None


def _last_change(file: str) -> int:
    try:
        return os.stat(file).st_mtime_ns
    except OSError:
        return 0


def own_sources() -> Sources:
    """Of the imported modules that are not installed, and so may be edited."""
    installed = (sys.prefix + os.sep, sys.base_prefix + os.sep)
    for name, module in sys.modules.copy().items():
        if name not in sources and (file := _file_of(module)) and not file.startswith(installed):
            sources[name] = file, _last_change(file)
    return sources


@dataclass
class Job:
    """One function for a worker process to run."""

    surroundings: Surroundings
    number: int  # for its random generators
    call: bytes  # the function and its further arguments
    shipment: Any  # as `Shipment.share` gives it
    descriptors: Sequence[str] = ()  # what those that come with the job are for
    shared_socket: bytes = b""  # Windows sends no descriptors


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        if stream is not None:
            with contextlib.suppress(OSError, ValueError):
                stream.flush()


def serve(control: socket.socket) -> NoReturn:
    """Tells the consumer of its sources whenever it is idle again."""
    status = 0
    try:
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=control.close)
        if hasattr(sys.stdout, "reconfigure"):  # so that a kill loses no line
            sys.stdout.reconfigure(line_buffering=True)
        while True:
            _run(*receive_order(control))
            flush_output()
            send_order(control, own_sources())
            gc.collect()  # frees a model that the function held
    except (EOFError, OSError):  # the consumer has gone
        pass
    except BaseException as error:
        status = error.code if isinstance(error, SystemExit) and type(error.code) is int else 1
        if not isinstance(error, SystemExit):
            sys.excepthook(type(error), error, error.__traceback__)
    finally:
        flush_output()
        os._exit(status)  # a normal exit would wait for the function's threads and processes


def enter(handle: int, _: int) -> NoReturn:
    """For a worker that is a new interpreter. Its standard input ends with the consumer."""

    def end_with_consumer() -> None:
        os.read(consumer, 1)
        os._exit(1)

    consumer = os.dup(0)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    threading.Thread(target=end_with_consumer, daemon=True).start()
    control = socket.socket(fileno=handle)
    control.set_inheritable(False)
    send_order(control, os.getpid())  # on Windows the consumer may have started only a launcher
    serve(control)


def _run(job: Job, descriptors: list[int]) -> None:
    named = dict(zip(job.descriptors, descriptors, strict=True))
    for stream, name in enumerate(("stdout", "stderr"), 1):
        if name in named:
            os.dup2(named[name], stream)
            os.close(named[name])
    if sys.platform == "win32":
        link = socket.fromshare(job.shared_socket)
    else:
        link = socket.socket(fileno=named["socket"])
    sent = Delivery.mapped(job.shipment, named["shipment"]) if "shipment" in named else job.shipment
    connection = Connection(link, named.get("replies"), named.get("requests"), sent.definitions)
    failure = None
    try:
        _prepare(job)
        fn, arguments = pickle.loads(job.call)
        if inspect.iscoroutinefunction(fn):
            import anyio

            options = {"use_uvloop": os.name == "posix"}
            anyio.run(fn, connection, sent, *arguments, backend_options=options)
        else:
            fn(connection, sent, *arguments)
    except ConnectionClosed:
        pass
    except Exception as error:
        failure = CarriedError(error)
    connection.send_blocking(failure, is_last=True)
    connection.close()
    sys.modules["__main__"] = ModuleType("__main__")


def _prepare(job: Job) -> None:
    sys.modules["__main__"] = main = ModuleType("__main__")
    vars(main)["__worker__"] = True
    job.surroundings.adopt()
    for name in job.surroundings.modules:
        job.surroundings.load(name)
    own_sources()
    generators.reseed_imported(job.number)
