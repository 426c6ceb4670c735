"""Keeping a checkpoint in a file."""

import contextlib
import os
import re
import time

_ABANDONED_SECONDS = 600


def save_checkpoint(path: str | os.PathLike[str], state: bytes) -> None:
    """Replaces the file atomically: after a crash it holds the old state or the new, whole.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save_checkpoint(f"{folder}/state", b"...")
    ...     load_checkpoint(f"{folder}/state"), load_checkpoint(f"{folder}/none")
    (b'...', None)
    """
    if not isinstance(state, bytes):
        raise TypeError(f"state must be the bytes that checkpoint() gives, got {state!r}")
    folder, name = os.path.split(os.path.abspath(path))
    os.makedirs(folder, exist_ok=True)
    _remove_abandoned(folder, name)
    temporary = os.path.join(folder, f".{name}.{os.urandom(6).hex()}.tmp")
    try:
        with open(temporary, "xb") as file:
            file.write(state)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise
    if os.name == "posix":  # makes the new name itself survive a power cut
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove_abandoned(folder: str, name: str) -> None:
    """A process that is killed while it saves leaves its temporary file behind."""
    pattern = re.compile(rf"\.{re.escape(name)}\.[0-9a-f]{{12}}\.tmp")
    for entry in filter(pattern.fullmatch, os.listdir(folder)):
        with contextlib.suppress(OSError):
            path = os.path.join(folder, entry)
            if time.time() - os.stat(path).st_mtime > _ABANDONED_SECONDS:
                os.unlink(path)


def load_checkpoint(path: str | os.PathLike[str]) -> bytes | None:
    """The saved state, or None if there is no file yet. Either is a valid `resume=`.

    >>> load_checkpoint("no-such-file") is None
    True
    """
    try:
        with open(path, "rb") as file:
            return file.read()
    except FileNotFoundError:
        return None
