"""Random access to the rows of local Arrow files, which are mapped into memory."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping
from contextlib import aclosing
from dataclasses import field
from itertools import accumulate
from typing import TYPE_CHECKING, Any, cast

from aiodata.arguments import NO_EFFECT
from aiodata.engine.core.context import Context
from aiodata.engine.core.stage import Chunks, runs
from aiodata.engine.stages.lookup import FileList, RowsStage
from aiodata.errors import import_extra
from aiodata.formats.tables.format import TableFormat
from aiodata.io.reading.stage import Read
from aiodata.plan.node import Node, Trait
from aiodata.plan.random_access import LOOKS_UP, positions
from aiodata.urls import StorageOptions, is_url

if TYPE_CHECKING:
    from aiodata.formats.tables.arrow import MappedFile

_MOST_HELD_BYTES = 1 << 30  # of compressed columns
_AT_ONCE = 256
_BYTES_A_READ = 2 << 20


class _Files(dict[str, "MappedFile"]):
    """All passes and copies of a reader in one process share these."""

    def __missing__(self, path: str) -> MappedFile:
        from aiodata.formats.tables.arrow import MappedFile

        room = _MOST_HELD_BYTES - sum(file.held_bytes for file in list(self.values()))
        return self.setdefault(path, MappedFile(path, room))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Files, ()


class MappedRows(Node):
    kind = "read_arrow"
    declares = LOOKS_UP | Trait.SELF_CONTAINED
    paths: tuple[str, ...]
    table: TableFormat
    firsts: list[int]  # the position of each file's first row, then the number of rows
    read: Read = field(metadata=NO_EFFECT)
    mapped: _Files = field(metadata=NO_EFFECT)

    def arguments(self) -> Mapping[str, Any]:
        return self.read.arguments()

    def tuning(self) -> Mapping[str, Any]:
        return {"files": len(self.paths), "length": self.firsts[-1]}

    def files(self) -> tuple[tuple[str, ...], StorageOptions]:
        return self.paths, None


class ReadArrow(Read):
    def indexed(self) -> Node:
        """The headers of the files are read now, so that the length is known."""
        if not isinstance(self.input, FileList) or any(map(is_url, paths := self.input.data)):
            raise ValueError(
                f"{self.place} has random access only to local files that it lists itself. Use "
                "block_shuffle, or copy the files to this machine"
            )
        import_extra("pyarrow", "Arrow")
        files = _Files()
        firsts = [0, *accumulate(files[path].firsts[-1] for path in paths)]
        return MappedRows(
            inputs=positions(firsts[-1], self.origin),
            paths=paths,
            table=cast("TableFormat", self.file_format),
            firsts=firsts,
            read=self,
            mapped=files,
            name=self.name,
            origin=self.origin,
        )


@runs(MappedRows)
class _MappedRowsStage(RowsStage):
    node: MappedRows

    def __init__(self, node: MappedRows, context: Context) -> None:
        super().__init__(node, context, _AT_ONCE)
        self._table = node.table

    async def generate(self) -> Chunks:
        if (survey := self.node.read.survey) is not None:
            self._table = cast("TableFormat", await survey(self.node.read))
        async with aclosing(super().generate()) as chunks:
            async for chunk in chunks:
                yield chunk

    def _place(self, position: int) -> tuple[str, int]:
        number = bisect_right(self.node.firsts, position) - 1
        return self.node.paths[number], position - self.node.firsts[number]

    def row_name(self, position: int) -> str:
        path, row = self._place(position)
        return f"row {row} of {path}"

    def read(self, positions: list[int]) -> list[list[Any]]:
        mapped, places, size = self.node.mapped, [], 0.0
        by_file = defaultdict(list)
        try:
            for path, row in map(self._place, positions):
                places.append(path)
                by_file[path].append(row)
                if (size := size + mapped[path].row_bytes) > _BYTES_A_READ:
                    break
            rows = {
                path: iter(mapped[path].rows(self._table, own)) for path, own in by_file.items()
            }
        except Exception:
            if len(places) < 2:
                raise
            return self.read(positions[: len(places) // 2])
        return [[next(rows[path]) for path in places]]
