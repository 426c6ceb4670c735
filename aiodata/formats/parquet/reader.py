"""The Parquet format."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import ClassVar

from aiodata.errors import import_extra
from aiodata.formats.base.format import Content
from aiodata.formats.tables.format import TableFile, TableFormat, seeking


@dataclass(frozen=True)
class Parquet(TableFormat):
    """A position is a row group and a row in it."""

    name: ClassVar[str] = "parquet"
    random_access: ClassVar[bool] = True

    def recognizes(self, head: bytes) -> bool:
        return head.startswith(b"PAR1")  # "table.parquet.gzip" names the codec of its pages.

    @contextmanager
    def _opened(self, content: Content) -> Iterator[TableFile]:
        import_extra("pyarrow.parquet", "Parquet")
        from aiodata.formats.tables.parquet import ParquetFile

        with seeking(content) as source, closing(ParquetFile(self, content, source)) as file:
            yield file
