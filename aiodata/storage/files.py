"""Opens and fingerprints files, local or remote."""

import os
import stat
from contextlib import closing
from typing import Protocol

from aiodata.formats.base.content import Fetching, Stream, read_at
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
    from aiodata.storage.remote.download import Download
    from aiodata.storage.remote.fetcher import Fetcher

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
