"""The main loop of a worker process, and the framing of its messages."""

import importlib
import os
import pickle
import sys
import threading
import time
from types import ModuleType
from typing import IO

from aiodata.engine.executors.payload import remove_spill
from aiodata.engine.executors.remote import RemoteError

_STARTED = time.time()
READY = b"aiodata worker ready\n"


def send(pipe: IO[bytes], data: bytes) -> None:
    pipe.write(len(data).to_bytes(8))
    pipe.write(data)
    pipe.flush()


def receive(pipe: IO[bytes]) -> bytes:
    header = pipe.read(8)
    if len(header) < 8 or len(data := pipe.read(size := int.from_bytes(header))) < size:
        raise EOFError
    return data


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


def _follow_parent(parent: int, spill_path: str | None) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    remove_spill(spill_path)
    os._exit(1)


def serve(parent: str, prints: str, spill_path: str) -> None:
    del sys.argv[1:]
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(int(prints), 1)
    if os.name == "posix":  # a call that never returns must not outlive a killed parent
        arguments = int(parent), spill_path or None
        threading.Thread(target=_follow_parent, args=arguments, daemon=True).start()
    try:
        replies.write(READY)
        replies.flush()
        while True:
            request = receive(requests)
            try:
                fn, args = pickle.loads(request)
                reply = pickle.dumps((fn(*args), None), 5)
            except Exception as error:
                reply = pickle.dumps((None, RemoteError(error)), 5)
            sys.stdout.flush()
            send(replies, reply)
            request = reply = b""
            fn = args = None
    except (EOFError, OSError):  # the parent has gone
        remove_spill(spill_path or None)
        os._exit(0)
