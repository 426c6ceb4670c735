"""The main loop of a worker process."""

import importlib
import os
import pickle
import signal
import sys
import threading
import time
from types import ModuleType

from aiodata.engine.executors.process.wire import READY, pack_reply, receive, send
from aiodata.engine.executors.remote.chunks import RemoteError

_STARTED = time.time()
_PR_SET_PDEATHSIG = 1


def adopt_surroundings(folder: str, path: list[str], environment: dict[str, str]) -> bool:
    """A reused process must see what a new one would. False if it cannot: its code is stale."""
    os.chdir(folder)
    sys.path[:] = path
    os.environ.clear()
    os.environ.update(environment)
    importlib.invalidate_caches()
    sources = (
        vars(module).get("__file__")
        for module in list(sys.modules.values())
        if isinstance(module, ModuleType)
    )
    own = [
        source
        for source in sources
        if source and not source.startswith((sys.prefix, sys.base_prefix))
    ]
    return all(os.stat(source).st_mtime < _STARTED for source in own)


def _end_with(parent: int) -> None:
    """A call that never returns must not outlive a killed parent."""

    def follow() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    # A thread cannot run while a call holds the GIL, so the kernel does it where it can.
    if not _is_killed_with_parent():
        threading.Thread(target=follow, daemon=True).start()
    elif os.getppid() != parent:  # it died before the kernel was asked
        os._exit(1)


def _is_killed_with_parent() -> bool:
    if sys.platform != "linux":
        return False
    try:
        import ctypes
    except ImportError:  # a Python that was built without libffi
        return False
    return not ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def _keep_from_forks(descriptors: list[int]) -> None:
    """A process that the function forks must not answer for the worker, or keep its memory."""

    def blank() -> None:
        nothing = os.open(os.devnull, os.O_RDWR)
        while descriptors:
            os.dup2(nothing, descriptors.pop(), inheritable=False)
        os.close(nothing)

    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    os.register_at_fork(after_in_child=blank)


def serve(parent: str, prints: str, shared_memory: str) -> None:
    del sys.argv[1:]
    shared = int(shared_memory) if shared_memory else None
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(int(prints), 1)
    if os.name == "posix":
        _end_with(int(parent))
        _keep_from_forks([requests.fileno(), replies.fileno(), *([shared] if shared else [])])
    try:
        replies.write(READY)
        replies.flush()
        while True:
            request = receive(requests)
            try:
                fn, args = pickle.loads(request)
                reply = pack_reply((fn(*args), None), shared)
            except Exception as error:
                reply = pack_reply((None, RemoteError(error)), None)
            sys.stdout.flush()
            send(replies, reply)
            request = reply = b""
            fn = args = None
    except (EOFError, OSError):  # the parent has gone
        os._exit(0)
    except BaseException as error:
        # A normal exit would wait for the threads and processes that the function has started.
        if isinstance(error, SystemExit) and isinstance(error.code, int):
            os._exit(error.code)
        sys.excepthook(type(error), error, error.__traceback__)
        os._exit(1)
