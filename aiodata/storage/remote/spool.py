"""Holds the bytes of many files until each has enough for one part of an upload."""

import tempfile
from collections import defaultdict
from contextlib import suppress
from functools import cached_property
from typing import IO

_PAGE_BYTES = 64 << 10
_MEMORY_BYTES = 64 << 20


class Spool:
    """Pages of one nameless file, of which a kill leaves no trace. They are used again and again,
    so it stays in memory unless there are many shards. The methods may block."""

    def __init__(self) -> None:
        self.sizes: dict[str, int] = defaultdict(int)
        self._pages: dict[str, list[int]] = defaultdict(list)
        self._free: list[int] = []
        self._end = 0

    @cached_property
    def _file(self) -> IO[bytes]:
        return tempfile.SpooledTemporaryFile(_MEMORY_BYTES)

    def append(self, name: str, data: memoryview) -> None:
        while data:
            if not (used := self.sizes[name] % _PAGE_BYTES):
                if not self._free:
                    self._free.append(self._end)
                    self._end += _PAGE_BYTES
                self._pages[name].append(self._free.pop())
            self._file.seek(self._pages[name][-1] + used)
            written = self._file.write(data[: _PAGE_BYTES - used])
            self.sizes[name] += written
            data = data[written:]

    def pop(self, name: str) -> bytes:
        pieces, left = [], self.sizes.pop(name, 0)
        for page in self._pages.pop(name, ()):
            self._file.seek(page)
            pieces.append(self._file.read(min(left, _PAGE_BYTES)))
            left -= _PAGE_BYTES
            self._free.append(page)
        return b"".join(pieces)

    def close(self) -> None:
        with suppress(OSError):  # Closing flushes, which fails again on a full disk.
            self._file.close()
