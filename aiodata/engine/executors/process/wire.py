"""The messages between a worker process and its parent, and the memory that they share."""

import contextlib
import os
import pickle
from io import FileIO
from typing import IO, Any

from aiodata.engine.executors.remote.payload import dumps_apart

READY = b"aiodata worker ready\n"

_KEPT_BYTES = 64 << 20  # pages that are used again need not be faulted in again


def send(pipe: IO[bytes], data: bytes) -> None:
    pipe.write(len(data).to_bytes(8))
    pipe.write(data)
    pipe.flush()


def receive(pipe: IO[bytes]) -> bytes:
    header = pipe.read(8)
    if len(header) < 8 or len(data := pipe.read(size := int.from_bytes(header))) < size:
        raise EOFError
    return data


def new_shared_memory() -> FileIO | None:
    """A file without a name, which the system frees however its users end."""
    with contextlib.suppress(OSError):  # the pipe still works
        if hasattr(os, "memfd_create"):
            return FileIO(os.memfd_create("aiodata"), "r+")
        if os.name == "posix":
            import tempfile

            return tempfile.TemporaryFile(buffering=0)
    return None


def pack_reply(reply: Any, shared: int | None) -> bytes:
    """Leaves the large arrays in `shared`. The message ends with their sizes and their count."""
    if shared is not None:
        data, views = dumps_apart(pickle.dumps, reply)
        with contextlib.suppress(OSError):  # it is full
            if views:
                with open(shared, "wb", closefd=False) as file:
                    file.seek(0)
                    file.writelines(views)
            return b"".join([data, *(n.to_bytes(8) for n in (*map(len, views), len(views)))])
    return pickle.dumps(reply, 5) + bytes(8)


def unpack_reply(message: bytes, shared: FileIO | None) -> Any:
    arrays = []
    if count := int.from_bytes(message[-8:]):
        import numpy as np

        assert shared is not None
        sizes = np.frombuffer(message[-8 * (count + 1) : -8], ">u8")
        # Read, not mapped: the worker writes its next reply over this one.
        arrays = [np.empty(size, np.uint8) for size in sizes]
        with open(shared.fileno(), "rb", closefd=False) as file:
            file.seek(0)
            if any(file.readinto(array.data) < len(array) for array in arrays):
                raise EOFError
        if sizes.sum() > _KEPT_BYTES:
            shared.truncate(0)
    return pickle.loads(message, buffers=arrays)
