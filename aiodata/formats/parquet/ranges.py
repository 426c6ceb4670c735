"""Finds the byte ranges of a remote Parquet file's columns, and has them fetched ahead."""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq

from aiodata.formats.base.format import (
    Fetching,
    Span,
)
from aiodata.formats.tables.format import SeekingSource

_PLANNED_GROUPS = 256
_PLANNED_BYTES = 512 << 20


class _Recorder(SeekingSource):
    """Answers every read with zeros, which take no memory until they are touched."""

    def __init__(self, source: SeekingSource) -> None:
        super().__init__(source.stream)
        self.spans: list[Span] = []

    def read(self, size: int = -1, /) -> bytes:
        start = self.tell()
        size = max(min(size, self.size - start), 0)
        self.spans.append((start, self.seek(start + size)))
        return bytes(size)


class DryRun:
    """Finds the ranges of a row group: pyarrow asks for every column chunk before it decodes one.

    `RowGroupMetaData.column` would give them too, but on a damaged index it aborts the process.
    """

    def __init__(
        self, source: SeekingSource, metadata: pq.FileMetaData, columns: Sequence[str]
    ) -> None:
        self._recorder = _Recorder(source)
        self._file = pq.ParquetFile(self._recorder, metadata=metadata, pre_buffer=False)
        self._columns = list(columns)

    def spans(self, group: int) -> list[Span]:
        self._recorder.spans = []
        with suppress(pa.ArrowException, OSError, MemoryError):  # Zeros are no page.
            next(self._file.iter_batches(1, [group], self._columns, use_threads=False), None)
        return self._recorder.spans


class ColumnRanges:
    """Has the column chunks of a remote file fetched ahead."""

    def __init__(
        self,
        stream: Fetching,
        source: SeekingSource,
        metadata: pq.FileMetaData,
        columns: Sequence[str],
        groups: Sequence[int],
    ) -> None:
        self._stream = stream
        self._dry_run = DryRun(source, metadata, columns)
        self._unplanned = iter(groups)
        self._planned: deque[tuple[int, list[Span]]] = deque()
        self._bytes = 0

    def reach(self, group: int) -> None:
        """Has this row group and the next ones fetched, and the earlier ones freed."""
        planned = self._planned
        while planned and planned[0][0] < group:
            self._bytes -= _total(planned.popleft()[1])
        while len(planned) < _PLANNED_GROUPS and self._bytes < _PLANNED_BYTES:
            if (later := next(self._unplanned, None)) is None:
                break
            planned.append((later, self._dry_run.spans(later)))
            self._bytes += _total(planned[-1][1])
        self._stream.expect([span for _, spans in planned for span in spans])


def _total(spans: list[Span]) -> int:
    return sum(end - start for start, end in spans)
