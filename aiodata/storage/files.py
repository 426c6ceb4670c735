"""A file to read and a folder to write in, whether local or remote."""

import os
import stat
from collections.abc import Sequence
from contextlib import closing
from typing import Protocol

from aiodata.formats.base.format import Fetching, Stream, read_at
from aiodata.storage.calls import DaemonThread
from aiodata.storage.local import LocalFolder
from aiodata.urls import StorageOptions, is_url

_WHOLE_FILE_BYTES = 1 << 20
_SAMPLES = 8
_SAMPLE_BYTES = 32 << 10
_READ_AHEAD_BYTES = 32 << 20  # for a file that is read outside a reader's stage


class File(Stream, Protocol):
    def close(self) -> None: ...


def open_stream(path: str, storage_options: StorageOptions = None) -> File:
    """Open a file for a thread to read. One that cannot seek is a pipe or a terminal."""
    if not is_url(path):
        return open(path, "rb", buffering=0)
    from aiodata.storage.remote.access import Remote
    from aiodata.storage.remote.download import Download, Fetcher

    return Download(path, Remote(storage_options), Fetcher(lambda: _READ_AHEAD_BYTES))


def identity(path: str, storage_options: StorageOptions = None) -> str:
    """Return a fingerprint that a file keeps when it is copied and loses when it is replaced.

    It is the size and a hash: of everything up to 1 MiB, of evenly spread samples beyond that.
    """
    import hashlib

    if not is_url(path) and not stat.S_ISREG(os.stat(path).st_mode):
        return "stream"  # Reading a pipe would use it up.
    digest = hashlib.blake2b(digest_size=12)
    with closing(open_stream(path, storage_options)) as stream:
        size = stream.seek(0, os.SEEK_END)
        samples = [(0, size)]
        if size > _WHOLE_FILE_BYTES:
            span = size - _SAMPLE_BYTES
            samples = [(span * i // (_SAMPLES - 1), _SAMPLE_BYTES) for i in range(_SAMPLES)]
        if isinstance(stream, Fetching):
            stream.expect([(offset, offset + length) for offset, length in samples])
        for offset, length in samples:
            digest.update(read_at(stream, offset, length))
    return f"{size}:{digest.hexdigest()}"


class Folder(Protocol):
    """What writing asks of a folder. Every method takes names of files in it, and may be cancelled.

    Await one at a time, on any loop or under `run_blocking`. Call `close` whatever happened.
    """

    async def open(self, lock_name: str) -> None:
        """Make the folder, and keep other writers of the same set out until `close`.

        Raises `FileExistsError` if there is one. On a server, a writer that stalls can lose its
        lock, and its `rename`, `put` and `swap` then raise that error too.
        """

    async def keep_permissions(self, names: Sequence[str]) -> None:
        """Give the files that are made from now on the permissions that these have in common."""

    async def names(self) -> set[str]:
        """With the hidden files that a killed writer left unfinished."""

    async def append(self, name: str, data: bytes, *, first: bool) -> None: ...
    async def store(self, names: Sequence[str]) -> None:
        """Finish the files that were appended to, and make them durable."""

    async def rename(self, old: str, new: str) -> None:
        """Replaces `new`. On object storage it copies, so a kill can leave both names."""

    async def remove(self, name: str) -> None:
        """The file may be unfinished, or missing."""

    async def sync(self) -> None:
        """Make the renames so far durable."""

    async def put(self, name: str, data: bytes) -> None:
        """Replace a file durably, in one step, with its permissions. It needs no `open`."""

    async def swap(self, name: str, old: bytes | None, new: bytes) -> bool:
        """`put` a small file, if it still holds `old`; None means that there is no such file.

        False if it holds something else. On S3, GCS and Azure this is one conditional write.
        Elsewhere it relies on the lock of `open`.
        """

    async def get(self, name: str) -> bytes | None:
        """A whole file, or None if there is none. It needs no `open`."""

    async def close(self) -> None: ...


def folder_of(
    path: str, storage_options: StorageOptions, thread: DaemonThread | None = None
) -> tuple[Folder, str]:
    """Return the folder that `path` is in, and its name there. Nothing is touched yet.

    A local folder makes its calls on `thread`, after any that the caller has given to that.
    """
    path = path.removeprefix("file://")
    if not is_url(path):
        folder, name = os.path.split(os.path.abspath(path))
        return LocalFolder(folder, thread or DaemonThread()), name
    from aiodata.storage.remote.folder import RemoteFolder

    remote = RemoteFolder(path, storage_options)
    return remote, remote.given_name
