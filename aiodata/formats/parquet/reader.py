"""The Parquet format."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from aiodata.extras import import_extra
from aiodata.formats.base.blocks import END, Block
from aiodata.formats.base.content import Content
from aiodata.formats.tables.format import Part, TableFormat
from aiodata.formats.tables.source import seeking

if TYPE_CHECKING:
    import pyarrow as pa

    from aiodata.formats.parquet.file import ParquetFile


@dataclass(frozen=True)
class Parquet(TableFormat):
    """A position is a row group and a row in it."""

    name: ClassVar[str] = "parquet"
    random_access: ClassVar[bool] = True

    def recognizes(self, head: bytes) -> bool:
        return head.startswith(b"PAR1")  # "table.parquet.gzip" names the codec of its pages.

    def decode(self, content: Content, start: Any, stop: int | None = None) -> Iterator[Block]:
        with self._opened(content) as file:
            if file.damage is not None:
                yield Block([], END, file.damage)
                return
            first, skip = start or (0, 0)
            yield from file.read(range(first, file.row_groups if stop is None else stop), skip)

    def parts(self, content: Content) -> list[Part]:
        with self._opened(content) as file:
            if file.damage is not None:
                raise file.damage
            return [Part([group, 0], file.rows(group)) for group in range(file.row_groups)]

    def template(self, content: Content) -> pa.RecordBatch:
        with self._opened(content) as file:
            if file.damage is not None:
                raise file.damage
            return file.template()

    @contextmanager
    def _opened(self, content: Content) -> Iterator[ParquetFile]:
        import_extra("pyarrow.parquet", "Parquet")
        from aiodata.formats.parquet.file import ParquetFile

        with seeking(content) as source, closing(ParquetFile(self, content, source)) as file:
            yield file
