"""The base of the formats that store typed columns in parts, and their files."""

from __future__ import annotations

import io
import os
import tempfile
from abc import abstractmethod
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

from aiodata.errors import DataLossError
from aiodata.formats.base.format import END, MAX_RECORD_BYTES, Block, Content, Stream, read_at
from aiodata.formats.base.rows import Partitions, RowFormat

if TYPE_CHECKING:
    import pyarrow as pa

_BLOCK_BYTES = 2 << 20
_MOST_BLOCK_ROWS = 16_384
_BLOCK_COLUMNS = 16  # as many as share `_BLOCK_BYTES`
_MOST_WIDENING = 4


class Part(NamedTuple):
    """A row group of Parquet, or a record batch of Arrow."""

    #: Its position for `decode`: its number, how many rows to pass over, and maybe an offset.
    start: list[int]
    rows: int


class TableFile(Protocol):
    """An open file, which answers for its `TableFormat`."""

    def decode(self, start: list[int], stop: int | None) -> Iterator[Block]: ...

    def parts(self) -> list[Part]: ...

    def template(self) -> pa.RecordBatch: ...

    def schema(self) -> pa.Schema:
        """As it is stored."""


@dataclass(frozen=True)
class TableFormat(RowFormat):
    columnar = True
    pruner: ClassVar[Any] = None  # A `Pruner` sets it on a copy: it is no argument of the reader.
    columns: tuple[str, ...] | None = None
    max_record_bytes: int = MAX_RECORD_BYTES
    values: str = "python"
    #: One value, or pairs of a column and its value.
    fill_null: Any = None
    partitions: Partitions = ()

    def __post_init__(self) -> None:
        if self.values not in ("python", "numpy"):
            raise ValueError(f'values must be "python" or "numpy", got {self.values!r}')

    @abstractmethod
    def _opened(self, content: Content) -> AbstractContextManager[TableFile]:
        """Imports pyarrow. Raises `DataLossError` for a damaged index."""

    def has_header(self) -> bool:
        return True

    def header_of(self, content: Content) -> dict[str, pa.DataType]:
        with self._opened(content) as file:
            from aiodata.elements.arrow.types import column_types

            return column_types(file.schema(), self.columns)

    def named_columns(self) -> Collection[str]:
        return self.columns or (dict(self.fill_null) if isinstance(self.fill_null, tuple) else ())

    def common_kind(self, name: str, known: Any, kind: Any, path: str) -> Any:
        from aiodata.elements.arrow.types import column_type

        return column_type(name, known, kind, path)

    def decode(self, content: Content, start: Any, stop: int | None = None) -> Iterator[Block]:
        """Also ends before the part with the number `stop`, so that one part can be read alone."""
        try:
            with self._opened(content) as file:
                yield from file.decode(start or [0, 0], stop)
        except DataLossError as damage:
            yield Block([], END, damage)

    def parts(self, content: Content) -> list[Part]:
        """Where the parts are, found without decoding them. Raises for a damaged index."""
        with self._opened(content) as file:
            return file.parts()

    def template(self, content: Content) -> pa.RecordBatch:
        """No rows, with the schema and the dictionaries that the file's rows will have."""
        with self._opened(content) as file:
            return file.template()


def block_rows(row_bytes: float, columns: int = 1) -> int:
    """How many rows of this size to hand on at once.

    A power of two, as most batch sizes are, so that few batches have to join two blocks.
    Each column of each block costs some calls, so a wide table gets larger blocks.
    """
    block_bytes = _BLOCK_BYTES * min(max(columns / _BLOCK_COLUMNS, 1), _MOST_WIDENING)
    fitting = min(max(int(block_bytes / max(row_bytes, 1)), 1), _MOST_BLOCK_ROWS)
    return 1 << (fitting.bit_length() - 1)


class Source(io.RawIOBase):
    """A file as pyarrow wants it. It remembers its own fault: pyarrow reports damage and a broken
    connection alike as `OSError`."""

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
            data = read_at(self.stream, self._offset, size)
        except Exception as error:
            self.fault = error
            raise
        self._offset += len(data)
        return data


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
