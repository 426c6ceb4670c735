"""A file as pyarrow wants it."""

import io
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from aiodata.formats.base.content import Content, Stream


class Source(io.RawIOBase):
    """It remembers its own fault: pyarrow reports damage and a broken connection alike as
    `OSError`."""

    fault: Exception | None = None

    def raise_unless_damage(self, error: Exception, path: str) -> None:
        """Given what pyarrow raised, returns only if the file itself is at fault."""
        if self.fault is not None:
            raise self.fault from None
        if isinstance(error, ImportError | MemoryError):
            raise error
        if isinstance(error, NotImplementedError) or "without encryption" in str(error):
            raise ValueError(
                f"{path} uses what this pyarrow cannot read ({str(error).strip()}); leave those "
                "columns out with columns=, or try a newer pyarrow"
            ) from None

    def readable(self) -> bool:
        return True


class SeekingSource(Source):
    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self._offset = 0
        self.size = stream.seek(0, os.SEEK_END)
        #: Shows where the part that is being read starts.
        self.lowest_read = self.size

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._offset = offset + (0, self._offset, self.size)[whence]
        return self._offset

    def read(self, size: int = -1, /) -> bytes:
        left = self.size - self._offset
        size = left if size < 0 else min(size, left)
        if size <= 0 or self._offset < 0:
            return b""
        self.lowest_read = min(self.lowest_read, self._offset)
        try:
            self.stream.seek(self._offset)
            pieces = []
            while size and (piece := self.stream.read(size)):
                pieces.append(piece)
                size -= len(piece)
                self._offset += len(piece)
        except Exception as error:
            self.fault = error
            raise
        return b"".join(pieces)


class ForwardSource(Source):
    def __init__(self, content: Content) -> None:
        self._content = content

    def read(self, size: int = -1, /) -> bytes:
        try:
            return self._content.take(size)
        except Exception as error:
            self.fault = error
            raise


@contextmanager
def seeking(content: Content) -> Iterator[SeekingSource]:
    """For a file whose index is at its end. One that cannot seek is copied to disk first."""
    if content.stream.seekable():
        yield SeekingSource(content.stream)
        return
    with tempfile.TemporaryFile() as spool:
        spool.writelines(iter(content.read, b""))
        yield SeekingSource(spool)
