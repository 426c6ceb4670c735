"""The Parquet and Arrow formats."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import ClassVar

from aiodata.errors import import_extra
from aiodata.formats.base.format import DESCRIPTIONS, Content
from aiodata.formats.tables.format import ForwardSource, TableFile, TableFormat, seeking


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


_FILE_MARK, _STREAM_MARK = b"ARROW1", b"\xff\xff\xff\xff"


@dataclass(frozen=True)
class Arrow(TableFormat):
    """A position is a record batch, a row in it and, in a stream, the batch's offset."""

    name: ClassVar[str] = "arrow"
    # Hugging Face's datasets keeps the results of `map` beside its input.
    others = re.compile(rf"{DESCRIPTIONS.pattern}|cache-[0-9a-f]{{16}}(_\d+_of_\d+)?\.arrow")

    def recognizes(self, head: bytes) -> bool:
        return head.startswith((_FILE_MARK, _STREAM_MARK))

    @contextmanager
    def _opened(self, content: Content) -> Iterator[TableFile]:
        import_extra("pyarrow", "Arrow")
        from aiodata.formats.tables.arrow import ArrowFile, ArrowStream

        head = content.peek(len(_FILE_MARK), (_FILE_MARK,))
        if head.startswith(b"PAR1"):
            raise ValueError(f"{content.path} is a Parquet file; use read_parquet")
        if head.startswith(b"FEA1"):
            raise ValueError(f"{content.path} is Feather version 1; save it again as version 2")
        if head == _FILE_MARK:
            with seeking(content) as source:
                yield ArrowFile(self, content, source)
        else:
            yield ArrowStream(self, content, ForwardSource(content))
