"""What a consumer tells its templates and worker processes, outside any connection."""

import contextlib
import importlib
import importlib.util
import os
import pickle
import socket
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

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
    shipment: tuple[Any, ...]
    descriptors: Sequence[str] = ()  # what those that come with the job are for
    shared_socket: bytes = b""  # Windows sends no descriptors
