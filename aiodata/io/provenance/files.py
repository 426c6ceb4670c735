"""The files that a result was made from: those that a plan names, and those opened as it runs."""

import functools
import hashlib
import os
import stat
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

from aiodata.engine.checkpoint.file_records import stamp_of
from aiodata.io.provenance.digest import installed_folders
from aiodata.storage.files import identity, open_stream
from aiodata.urls import StorageOptions, for_each_file, is_url, redacted

_SMALL_BYTES = 1 << 20
_HASHED_BYTES = 256 << 20  # for one result; further files count by their size and their time
_HASHED = "hash "
_OWN_SUFFIX = ".aiodata"

# Storage raises the last one, with a URL and its storage options.
_EVENTS = frozenset({"open", "os.listdir", "os.scandir", "aiodata.open_url"})
_READS_CODE = ("importlib", "_frozen_importlib", "linecache", "pkgutil", "tokenize", "zipimport")
_SYSTEM = ("/etc/", "/proc/", "/run/", "/sys/", "/usr/lib/", "/var/run/")


class Mark(NamedTuple):
    """A file as it was."""

    path: str  # without secrets
    stamp: str | None  # shows without reading that a local file is untouched
    content: str

    @property
    def is_exact(self) -> bool:
        """Whether a copy of the file has the same `content`."""
        return self.content.startswith(_HASHED)


def marks_of(files: Mapping[str, StorageOptions], *, small_too: bool = False) -> list[Mark]:
    """Blocks. `small_too`: small files are hashed however many there are."""
    left = _HASHED_BYTES

    def mark(path: str) -> Mark:
        nonlocal left
        stamp, size = stamp_of(path), _size(path)
        if hashes := size <= left or (small_too and size <= _SMALL_BYTES):
            left -= size
        return Mark(redacted(path), stamp, _content(path, files[path], hashes))

    return for_each_file(mark, files, files)


def first_change(marks: Iterable[Mark], urls: Mapping[str, StorageOptions]) -> str | None:
    """Blocks. Says which file differs from its mark. `urls` are those that can be reached."""
    by_name = {mark.path: mark for mark in marks}
    given = {redacted(url): url for url in urls if is_url(url)}

    def change(name: str) -> str | None:
        mark, path = by_name[name], given.get(name, name)
        if mark.stamp is not None and mark.stamp == stamp_of(path):
            return None
        if is_url(name) and name not in given and mark.stamp:
            return f"{name} was opened as it ran, and cannot be checked from here"
        same = _content(path, urls.get(path), mark.is_exact) == mark.content
        return None if same else f"{name} has changed"

    return next(filter(None, for_each_file(change, by_name, by_name)), None)


def _size(path: str) -> int:
    try:
        return os.stat(path).st_size
    except (OSError, ValueError):
        return 0


def _content(path: str, options: StorageOptions, hashes: bool) -> str:
    try:
        if is_url(path):
            return _remote_content(path, options)
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            names = (n for n in os.listdir(path) if n[0] != "." and not n.endswith(_OWN_SUFFIX))
            return f"folder {hashlib.sha256(ascii(sorted(names)).encode()).hexdigest()[:32]}"
        if not stat.S_ISREG(status.st_mode):
            return "stream"  # Reading a pipe would use it up.
        if not hashes:
            return f"{status.st_size} {status.st_mtime_ns}"
        with open(path, "rb") as file:
            return _HASHED + hashlib.file_digest(file, "sha256").hexdigest()[:32]
    except (FileNotFoundError, NotADirectoryError):
        return "missing"
    except PermissionError:
        return "forbidden"


def _remote_content(url: str, options: StorageOptions) -> str:
    from aiodata.storage.remote.download import Download

    sampled = identity(url, options)
    if int(sampled.partition(":")[0]) <= _SMALL_BYTES:
        return _HASHED + sampled  # The samples cover it all.
    with closing(open_stream(url, options)) as stream:
        assert isinstance(stream, Download)
        stream.read(1)
        assert stream.reader is not None
        return f"{sampled} {stream.reader.version}"  # such as its ETag


class Watch:
    """Notes what is opened under `watching`, and in the tasks and threads that start there."""

    def __init__(self, known: Iterable[str]) -> None:
        _add_hook()
        self.urls: dict[str, StorageOptions] = {}
        self._read = {path: _glance(path) for path in known}  # each as it was when first opened
        self._written: set[str] = set()
        self._marks: dict[str, Mark] = {}

    @property
    def count(self) -> int:
        return len(self._read)

    def note(self, path: str, options: StorageOptions = None) -> None:
        if path not in self._read:
            if is_url(path):
                self.urls[path] = options
            self._read[path] = _glance(path)

    def marks(self, without: set[str]) -> list[Mark]:
        """Blocks. What the pipeline wrote itself, or what is gone again, was no input."""
        glances = dict(self._read)
        new = {
            path: self.urls.get(path)
            for path, was in glances.items()
            if path not in self._marks
            and redacted(path) not in without
            and (was is None or _glance(path) is not None)
        }
        for path, mark in zip(new, marks_of(new), strict=True):
            if is_url(path):  # Without its secrets, a later process could not ask for it.
                is_private = bool(new[path]) or mark.path != path
                mark = mark._replace(stamp="private" if is_private else None)
            elif _glance(path) != glances[path]:
                mark = Mark(mark.path, None, "changed as it was read")
            self._marks[path] = mark
        return [mark for path, mark in self._marks.items() if path not in self._written]


_watches: ContextVar[tuple[Watch, ...]] = ContextVar("watches", default=())


@contextmanager
def watching(watch: Watch | None) -> Iterator[None]:
    """Without a watch, what is opened here is hidden from all."""
    token = _watches.set(() if watch is None else (*_watches.get(), watch))
    try:
        yield
    finally:
        _watches.reset(token)


def note_opened(path: str, options: StorageOptions = None) -> None:
    for watch in _watches.get():
        watch.note(path, options)


def _glance(path: str) -> object:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return "folder" if stat.S_ISDIR(status.st_mode) else (status.st_size, status.st_mtime_ns)


@functools.cache
def _add_hook() -> None:
    """Python cannot remove one, so it does next to nothing outside `watching`."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _EVENTS and _watches.get():
            with suppress(Exception):  # It must never fail the call that it observes.
                _on_open(event, arguments, sys._getframe(1).f_globals.get("__name__", ""))

    sys.addaudithook(hook)


def _on_open(event: str, arguments: tuple[Any, ...], caller: str) -> None:
    if event == "aiodata.open_url":
        note_opened(*arguments)
        return
    if isinstance(arguments[0], int) or caller.startswith(_READS_CODE):
        return
    path = os.path.abspath(os.fsdecode(arguments[0] or "."))
    if event == "open" and arguments[2] & (os.O_WRONLY | os.O_CREAT | os.O_TRUNC):
        for watch in _watches.get():
            watch._written.add(path)
    elif _may_be_data(path) and (event != "open" or not os.path.isdir(path)):
        note_opened(path)


def _may_be_data(path: str) -> bool:
    """Not the system's files, installed packages, or the settings and credentials in `~/.*`."""
    home = os.path.join(os.path.expanduser("~"), ".")
    if path.startswith((f"{home}cache", "/dev/shm/")):
        return True
    is_system = path.startswith((*_SYSTEM, "/dev/", home, *installed_folders()))
    return not is_system and f"-packages{os.sep}" not in path
