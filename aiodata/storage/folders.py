"""The few things that writing a set of files asks of a local or a remote folder."""

import errno
import os
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import IO, Any, Protocol

from aiodata.engine.tasks.threads import in_thread
from aiodata.formats.base.blocks import import_extra
from aiodata.storage.calls import on_storage_loop, run_blocking
from aiodata.storage.files import is_url
from aiodata.storage.retrying import Attempts, split_options

_UPLOAD_PIECE_BYTES = 8 << 20


class Folder(Protocol):
    """Every method takes the names of files within the folder."""

    def open(self, lock_name: str) -> None:
        """Make the folder, and keep other writers of the same set out where that can be done."""

    def names(self) -> set[str]: ...
    def append(self, name: str, data: bytes, *, first: bool) -> None: ...
    def store(self, name: str) -> None:
        """Make what was appended to a file durable."""

    def rename(self, old: str, new: str) -> None: ...
    def remove(self, name: str) -> None: ...
    def sync(self) -> None:
        """Make the renames so far durable."""

    def close(self) -> None: ...


def folder_of(path: str, storage_options: Mapping[str, Any] | None) -> tuple[Folder, str]:
    """Return the folder that `path` is in, and its name there. Nothing is touched yet."""
    if not is_url(path):
        folder, name = os.path.split(os.path.abspath(path))
        return LocalFolder(folder), name
    return RemoteFolder(path, storage_options), path.rpartition("/")[2]


class LocalFolder:
    def __init__(self, path: str) -> None:
        self._path = path
        self._lock: tuple[int, str] | None = None

    def open(self, lock_name: str) -> None:
        os.makedirs(self._path, exist_ok=True)
        if sys.platform == "win32":
            return
        import fcntl

        path = self._at(lock_name)
        while self._lock is None:
            with ExitStack() as stack:
                descriptor = os.open(path, os.O_CREAT | os.O_RDWR, 0o666)
                stack.callback(os.close, descriptor)
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    message = "Another writer is writing this set of files"
                    raise FileExistsError(errno.EEXIST, message, path) from None
                except OSError:
                    pass  # Some network file systems have no locks.
                with suppress(FileNotFoundError):  # Its last holder may just have removed it.
                    if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                        self._lock = descriptor, path
                        stack.pop_all()

    def names(self) -> set[str]:
        return set(os.listdir(self._path))

    def append(self, name: str, data: bytes, *, first: bool) -> None:
        # Opened for each piece, since a set may have more shards than a process may open files.
        # Only the first piece creates it: a file that was removed must not start again midway.
        try:
            with open(self._at(name), "xb" if first else "r+b") as file:
                file.seek(0, os.SEEK_END)
                file.write(data)
        except OSError as error:
            error.filename = error.filename or self._at(name)
            raise

    def store(self, name: str) -> None:
        with open(self._at(name), "r+b") as file:
            os.fsync(file.fileno())

    def rename(self, old: str, new: str) -> None:
        os.replace(self._at(old), self._at(new))

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.remove(self._at(name))

    def sync(self) -> None:
        with suppress(OSError):  # Windows and some file systems cannot sync a folder.
            descriptor = os.open(self._path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def close(self) -> None:
        if self._lock is not None:
            (descriptor, path), self._lock = self._lock, None
            with suppress(OSError):
                os.remove(path)
            os.close(descriptor)

    def _at(self, name: str) -> str:
        return os.path.join(self._path, name)


class RemoteFolder:
    """Gathers all files in one nameless local file, and uploads each when it is whole.

    An open upload holds megabytes and cannot be retried; a whole file can, and a kill leaves no
    trace of a nameless one.
    """

    def __init__(self, url: str, storage_options: Mapping[str, Any] | None) -> None:
        if url.lower().startswith(("http://", "https://")):
            raise ValueError(f"cannot write to {url}: HTTP is for reading only")
        self._url = url
        self._options = storage_options
        self._spool: IO[bytes] | None = None
        self._extents: dict[str, list[tuple[int, int]]] = defaultdict(list)

    def open(self, lock_name: str) -> None:
        fsspec = import_extra("fsspec", "a URL")
        self._fs, path = fsspec.core.url_to_fs(self._url, **split_options(self._options)[1])
        self._path = path.rpartition("/")[0]
        if self._path.startswith("/"):  # On object storage this would create a mistyped bucket.
            self._try(lambda: self._fs.makedirs(self._path, exist_ok=True))
        self.store(lock_name)  # No lock, but it shows now, not at the end, that writing works.
        self.remove(lock_name)

    def names(self) -> set[str]:
        self._fs.invalidate_cache()
        try:
            paths = self._try(lambda: self._fs.ls(self._path, detail=False))
        except FileNotFoundError:  # Object stores have no empty folders.
            return set()
        return {path.rstrip("/").rpartition("/")[2] for path in paths}

    def append(self, name: str, data: bytes, *, first: bool) -> None:
        if self._spool is None:
            self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        self._extents[name].append((self._spool.seek(0, os.SEEK_END), len(data)))
        self._spool.write(data)

    def store(self, name: str) -> None:
        def upload() -> None:
            with self._fs.open(self._at(name), "wb") as file:
                for offset, size in self._extents[name]:
                    assert self._spool is not None
                    self._spool.seek(offset)
                    for done in range(0, size, _UPLOAD_PIECE_BYTES):
                        file.write(self._spool.read(min(size - done, _UPLOAD_PIECE_BYTES)))

        self._try(upload)

    def rename(self, old: str, new: str) -> None:
        # Not mv, which reads brackets in a name as a pattern.
        self._try(lambda: self._fs.cp_file(self._at(old), self._at(new)))
        self.remove(old)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._try(lambda: self._fs.rm_file(self._at(name)))

    def sync(self) -> None:
        self._fs.invalidate_cache()

    def close(self) -> None:
        if self._spool is not None:
            with suppress(OSError):  # Closing flushes, which fails again on a full disk.
                self._spool.close()

    def _try(self, action: Callable[[], Any]) -> Any:
        attempts = Attempts(self._url, self._options)
        return run_blocking(on_storage_loop(attempts.run, lambda: in_thread(action)))

    def _at(self, name: str) -> str:
        return f"{self._path}/{name}"
