"""The base of the formats that store typed columns in parts, and their files."""

from __future__ import annotations

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from aiodata.errors import DataLossError
from aiodata.formats.base.format import END, MAX_RECORD_BYTES, Block, Content, Prefix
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


@dataclass(eq=False)
class TableFile(ABC):
    """An open file, which answers for its `TableFormat`."""

    table: TableFormat
    content: Content
    source: Source

    @abstractmethod
    def decode(self, start: list[int], stop: int | None) -> Iterator[Block]: ...

    @abstractmethod
    def parts(self) -> list[Part]: ...

    @abstractmethod
    def template(self) -> pa.RecordBatch: ...

    @abstractmethod
    def schema(self) -> pa.Schema:
        """As it is stored."""

    def raise_unless_damage(self, error: Exception) -> None:
        """Given what pyarrow raised, returns only if the file itself is at fault."""
        if self.source.fault is not None:
            raise self.source.fault from None
        if isinstance(error, ImportError | MemoryError):
            raise error
        if isinstance(error, NotImplementedError) or "without encryption" in str(error):
            raise ValueError(
                f"{self.content.path} uses what this pyarrow cannot read ({str(error).strip()}); "
                "leave those columns out with columns=, or try a newer pyarrow"
            ) from None

    @contextmanager
    def reading(self, problem: str, offset: int) -> Iterator[None]:
        """Raises what pyarrow finds wrong with the content as a `DataLossError`."""
        try:
            yield
        except Exception as error:
            self.raise_unless_damage(error)
            damage = self.content.damage or self.content.error(f"{problem} ({error})", offset)
            raise damage from None


@dataclass(frozen=True)
class TableFormat(RowFormat):
    columnar = True
    pruner: ClassVar[Any] = None  # from filter_pushdown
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


class Source(Prefix):
    """A file as pyarrow wants it. It remembers its own fault: pyarrow reports damage and a broken
    connection alike as `OSError`."""

    fault: Exception | None = None
    #: Shows where the part that is being read starts, if it is first set to `size`.
    lowest_read = 0

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1, /) -> bytes:
        try:
            return self._read(size)
        except Exception as error:
            self.fault = error
            raise

    def _read(self, size: int) -> bytes:
        if size and self.offset >= 0:
            self.lowest_read = min(self.lowest_read, self.offset)
        return super().read(size)


class ForwardSource(Source):
    def __init__(self, content: Content) -> None:
        super().__init__(content.stream, size=0)
        self._content = content

    def seekable(self) -> bool:
        return False

    def _read(self, size: int) -> bytes:
        return self._content.take(size)


@contextmanager
def seeking(content: Content) -> Iterator[Source]:
    """For a file whose index is at its end. One that cannot seek is copied to disk first."""
    if content.stream.seekable():
        yield Source(content.stream)
        return
    with tempfile.TemporaryFile() as spool:
        spool.writelines(iter(content.read, b""))
        yield Source(spool)
