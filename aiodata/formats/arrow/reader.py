"""The Arrow format."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from aiodata.extras import import_extra
from aiodata.formats.base.blocks import Block
from aiodata.formats.base.content import Content
from aiodata.formats.tables.format import Part, TableFormat
from aiodata.formats.tables.source import seeking

if TYPE_CHECKING:
    import pyarrow as pa

    from aiodata.formats.arrow.file import ArrowInput

_FILE_MARK, _STREAM_MARK = b"ARROW1", b"\xff\xff\xff\xff"


@dataclass(frozen=True)
class Arrow(TableFormat):
    """A position is a record batch, a row in it and, in a stream, the batch's offset."""

    name: ClassVar[str] = "arrow"

    def recognizes(self, head: bytes) -> bool:
        return head.startswith((_FILE_MARK, _STREAM_MARK))

    def decode(self, content: Content, start: Any, stop: int | None = None) -> Iterator[Block]:
        with self._opened(content) as file:
            yield from file.blocks(start or [0, 0], stop)

    def parts(self, content: Content) -> list[Part]:
        with self._opened(content) as file:
            return file.parts()

    def template(self, content: Content) -> pa.RecordBatch:
        with self._opened(content) as file:
            return file.template()

    @contextmanager
    def _opened(self, content: Content) -> Iterator[ArrowInput]:
        import_extra("pyarrow", "Arrow")
        from aiodata.formats.arrow.file import ArrowFile, ArrowStream

        head = content.peek(len(_FILE_MARK), (_FILE_MARK,))
        if head.startswith(b"PAR1"):
            raise ValueError(f"{content.path} is a Parquet file; use read_parquet")
        if head.startswith(b"FEA1"):
            raise ValueError(f"{content.path} is Feather version 1; save it again as version 2")
        if head == _FILE_MARK:
            with seeking(content) as source:
                yield ArrowFile(self, content, source)
        else:
            yield ArrowStream(self, content)
