"""Finds, opens and fingerprints files, local or remote."""

import errno
import os
import re
import stat
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any, Protocol

from aiodata.formats.content import Content, Stream

Files = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_URL = re.compile(r"(\w+::)*[A-Za-z][\w+.-]+://")
_PATTERN = re.compile(r"[*?\[{]|@[0-9]")
_WHOLE_FILE_BYTES = 1 << 20
_SAMPLES = 8
_SAMPLE_BYTES = 32 << 10


class File(Stream, Protocol):
    def close(self) -> None: ...


def is_url(path: str) -> bool:
    return "://" in path and _URL.match(path) is not None


def not_found(path: str, problem: str = "No such file") -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, problem, path)


def list_paths(
    files: Files, storage_options: Mapping[str, Any] | None = None, *, sort: bool = False
) -> tuple[str, ...]:
    """Expand a path, URL, glob, `basename@N` or `{000..009}` range, or a list of them.

    The matches of one pattern are sorted; a list keeps its order unless `sort` is set.
    """
    entries = [files] if isinstance(files, str | bytes | os.PathLike) else files
    if not hasattr(entries, "__iter__"):
        raise TypeError(f"files must be a path, a pattern or a list of them, got {files!r}")
    paths: list[str] = []
    for entry in entries:
        if not isinstance(entry, str | bytes | os.PathLike):
            raise TypeError(f"files must hold paths or patterns, got {entry!r}")
        paths += _expand(os.fsdecode(entry), storage_options)
    if not paths:
        raise FileNotFoundError("the list of files is empty")
    return tuple(sorted(paths) if sort else paths)


def _expand(path: str, storage_options: Mapping[str, Any] | None) -> list[str]:
    if not is_url(path):
        if os.path.exists(path) or os.path.exists(path := os.path.expanduser(path)):
            return [path]
        if not _PATTERN.search(path):
            from aiodata.io.patterns import no_such_local_file

            raise no_such_local_file(path)
    elif not _PATTERN.search(path):
        return [path]
    from aiodata.io.patterns import expand_pattern

    return expand_pattern(path, storage_options)


def open_stream(path: str, storage_options: Mapping[str, Any] | None = None) -> File:
    """Open a file for reading. One that cannot seek is a pipe or a terminal."""
    if is_url(path):
        from aiodata.io.remote import RemoteFile

        return RemoteFile(path, storage_options)
    if os.path.isdir(path):
        pattern = os.path.join(path, "*")
        raise IsADirectoryError(f"{path} is a folder; to read the files in it, pass {pattern!r}")
    return open(path, "rb", buffering=0)


def identity(path: str, storage_options: Mapping[str, Any] | None = None) -> str:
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
        for offset, length in samples:
            stream.seek(offset)
            digest.update(Content(stream, path, block_bytes=length).take(length))
    return f"{size}:{digest.hexdigest()}"
