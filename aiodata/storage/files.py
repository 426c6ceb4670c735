"""Opens and fingerprints files, local or remote."""

import errno
import os
import re
import stat
from collections.abc import Mapping
from contextlib import closing
from typing import Any, Protocol

from aiodata.formats.base.content import Content, Stream

_URL = re.compile(r"(\w+::)*[A-Za-z][\w+.-]+://")
_WHOLE_FILE_BYTES = 1 << 20
_SAMPLES = 8
_SAMPLE_BYTES = 32 << 10


class File(Stream, Protocol):
    def close(self) -> None: ...


def is_url(path: str) -> bool:
    return "://" in path and _URL.match(path) is not None


def not_found(path: str, problem: str = "No such file") -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, problem, path)


def open_stream(path: str, storage_options: Mapping[str, Any] | None = None) -> File:
    """Open a file for reading. One that cannot seek is a pipe or a terminal."""
    if is_url(path):
        from aiodata.storage.remote import RemoteFile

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
