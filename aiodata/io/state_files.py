"""Keeping a checkpoint in a file."""

import os
from collections.abc import Mapping
from typing import Any

from aiodata.storage.calls import run_blocking
from aiodata.storage.files import folder_of


def save_checkpoint(
    path: str | os.PathLike[str], state: bytes, *, storage_options: Mapping[str, Any] | None = None
) -> None:
    """Replaces the file or URL atomically: after a crash it holds the old state or the new, whole.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save_checkpoint(f"{folder}/state", b"...")
    ...     load_checkpoint(f"{folder}/state"), load_checkpoint(f"{folder}/none")
    (b'...', None)
    """
    if not isinstance(state, bytes):
        raise TypeError(f"state must be the bytes that checkpoint() gives, got {state!r}")
    folder, name = folder_of(_located(path), storage_options)
    try:
        run_blocking(folder.put(name, state))
    finally:
        run_blocking(folder.close())


def load_checkpoint(
    path: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None
) -> bytes | None:
    """The saved state, or None if there is no file yet. Either is a valid `resume=`.

    >>> load_checkpoint("no-such-file") is None
    True
    """
    folder, name = folder_of(_located(path), storage_options)
    try:
        return run_blocking(folder.get(name))
    finally:
        run_blocking(folder.close())


def _located(path: str | os.PathLike[str]) -> str:
    """As for the readers, "~" is the home folder, unless a file has that very name."""
    name = os.fsdecode(path)
    return name if os.path.exists(name) else os.path.expanduser(name)
