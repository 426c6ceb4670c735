"""What files of rows say of themselves in their headers and footers: columns, types and counts."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from aiodata.engine.running.iterator import ChunkIterator
from aiodata.engine.running.opener import Opener
from aiodata.engine.stages.lookup import file_list
from aiodata.engine.tasks.threads import in_thread
from aiodata.errors import DataLossError
from aiodata.formats.base.format import END, Block, Content, Format
from aiodata.formats.base.rows import RowFormat
from aiodata.formats.tables.format import TableFormat
from aiodata.io.reading.names import given_names
from aiodata.io.reading.stage import Read
from aiodata.operators.unbatch import Unbatch
from aiodata.plan.node import UNKNOWN, Node, Trait, find, rewrite, walk
from aiodata.plan.nodes.batch import Batch, ColumnCollate, Rebatch
from aiodata.plan.nodes.passing import DeclaredLength
from aiodata.plan.placing import place
from aiodata.plan.sharding import AutoShard
from aiodata.storage.files import identity
from aiodata.urls import is_url

if TYPE_CHECKING:
    import pyarrow as pa

T = TypeVar("T")
Question = Callable[[Any, Content], T]  # of a reader's format, and one of its files

_AT_ONCE = 16
_MOST_SAMPLED_FILES = 64
# So many headers are compared before the first row, and more only if those differ.
_COMPARED_LOCAL, _COMPARED_REMOTE, _COMPARED_DIFFERING = 32, 8, 256


@dataclass(frozen=True)
class _Asking(Format):
    """Gives one record for each file: the answer to a question about it."""

    name: ClassVar[str] = "footers"
    random_access: ClassVar[bool] = True
    table: Format
    ask: Question[Any]

    @property
    def others(self) -> re.Pattern[str] | None:  # type: ignore[override]
        return self.table.others

    def recognizes(self, head: bytes) -> bool:
        return self.table.recognizes(head)

    def decode(self, content: Content, start: Any) -> Iterator[Block]:
        yield Block([self.ask(self.table, content)], END)


async def elements_of(plan: Node) -> list[Any]:
    """Runs a small plan of the library's own."""
    elements: list[Any] = []
    async with ChunkIterator[Any](Opener().open(plan, identity)) as chunks:
        while chunk := await chunks.next_chunk():
            elements += chunk
    return elements


async def ask_each(read: Read, paths: Sequence[str], ask: Question[T]) -> list[T]:
    """The answer for each of these files of a reader."""
    if not paths:
        return []
    asking = Read(
        inputs=(file_list(tuple(paths), read.storage_options),),
        file_format=_Asking(await read.survey(read) if read.survey else read.file_format, ask),
        compression=read.compression,
        reads=_AT_ONCE,
        storage_options=read.storage_options,
        name=read.label,
        origin=read.origin,
    )
    return await elements_of(asking)


def can_be_read_twice(paths: Sequence[str]) -> bool:
    """False if one is a pipe, or is missing. It blocks."""
    return all(is_url(path) or os.path.isfile(path) or os.path.isdir(path) for path in paths)


class Survey:
    """Finds the columns of a reader's files, once. Every worker looks at the same files."""

    def __init__(self, paths: list[str]) -> None:
        self._paths = paths
        self._fitted: Format | None = None

    @classmethod
    def of(cls, names: Node, file_format: Format) -> Survey | None:
        if not isinstance(file_format, RowFormat) or not file_format.has_header():
            return None
        paths = given_names(names, unless=Trait.READS_VALUES) or []
        return cls(paths) if len(paths) > 1 else None

    async def __call__(self, read: Read) -> Format:
        if self._fitted is None:
            self._fitted = await self._fit(read.changed(survey=None))
        return self._fitted or read.file_format

    async def _fit(self, read: Read) -> Format | None:
        table = read.file_format
        assert isinstance(table, RowFormat)
        count = _COMPARED_REMOTE if is_url(self._paths[0]) else _COMPARED_LOCAL
        headers = await self._headers(read, count)
        if headers and count < len(self._paths) and any(h != headers[0][1] for _, h in headers):
            headers = await self._headers(read, count := _COMPARED_DIFFERING)
        if headers and count < len(self._paths):
            known = set(table.partition_columns(headers[0][0])).union(*(h for _, h in headers))
            if not known.issuperset(table.named_columns()):
                headers = await self._headers(read, len(self._paths))
        return await in_thread(table.for_files, headers) if headers else None

    async def _headers(self, read: Read, count: int) -> list[tuple[str, Mapping[str, Any]]]:
        answers = await _sampled(read, self._paths, count, _header)
        return [(path, header) for path, header in answers or () if header]


def _header(table: RowFormat, content: Content) -> tuple[str, Mapping[str, Any]]:
    return content.path, table.header_of(content)


async def _sampled(read: Read, paths: list[str], count: int, ask: Question[T]) -> list[T] | None:
    """The answers of up to `count` files; None if asking would use one up.

    Faults are passed over: reading the rows meets them too, in their turn.
    """

    def unless_faulty(table: Format, content: Content) -> T | None:
        with suppress(ValueError, DataLossError):
            return ask(table, content)
        return None

    if len(paths) > count:  # With the first and the last: a schema changes over a table's life.
        paths = [paths[step * (len(paths) - 1) // (count - 1)] for step in range(count)]
    if not paths or not await in_thread(can_be_read_twice, paths):
        return None
    with suppress(Exception):
        return [each for each in await ask_each(read, paths, unless_faulty) if each is not None]
    return []


async def template_of(plan: Node) -> pa.RecordBatch | None:
    """The columns of the plan's rows, if they come unchanged from Parquet or Arrow files.

    It does not depend on which rows are chosen, so every worker and every resume finds the same.
    """
    templates = []
    for read in _sources(plan):
        if not isinstance(read, Read) or not isinstance(read.file_format, TableFormat):
            return None
        paths = given_names(read.input) or []
        if (own := await _sampled(read, paths, _MOST_SAMPLED_FILES, TableFormat.template)) is None:
            return None
        templates += own
    if not templates:
        return None
    from aiodata.elements.arrow.tables import common_template

    return common_template(templates)


def _sources(node: Node) -> list[Node]:
    """Where its rows come from. Arrow batches, and what is cut from them, count as their rows."""
    cuts_arrow = isinstance(node, Unbatch | Rebatch) and any(map(_makes_arrow, walk(node)))
    selects = node.has(Trait.SELECTS | Trait.PASSES_COLUMNS)
    if selects or isinstance(node, AutoShard) or _makes_arrow(node) or cuts_arrow:
        return [source for each in node.inputs for source in _sources(each)]
    return [node]


def _makes_arrow(node: Node) -> bool:
    collate = node.collate if isinstance(node, Batch) else None
    return collate is not None and isinstance(collate.given, ColumnCollate)


class _Counted(Node):
    """Stands for a node whose length is known."""

    count: int

    def cardinality(self) -> int:
        return self.count


async def known_count(plan: Node) -> int:
    """The length, `INFINITE`, or `UNKNOWN` if only a pass over the elements can tell."""
    plan = place(plan).plan
    reads = [node for node in walk(plan) if isinstance(node, Read) and _has_footers(node)]
    if find(plan, Trait.VIRTUAL_SHARDS):  # the plan has the files of one of them only
        reads = [read for read in reads if not find(read, Trait.WORKER_SHARD)]
    if _count(plan, dict.fromkeys(reads, 1), trusting=True) == UNKNOWN:
        return UNKNOWN
    counts = {}
    for read in reads:
        paths = await elements_of(read.input)
        if not await in_thread(can_be_read_twice, given_names(read.input) or []):
            return UNKNOWN
        files = await ask_each(read, paths, TableFormat.parts)
        counts[read] = sum(part.rows for parts in files for part in parts)
    return _count(plan, counts, trusting=False)


def _has_footers(read: Read) -> bool:
    """Also whether its names are the same in every epoch, and come from none of the user's code."""
    names = read.input
    if not isinstance(read.file_format, TableFormat) or not given_names(names):
        return False
    if find(names, Trait.PER_EPOCH) and find(names, Trait.POSITIONAL):
        return False
    return names.cardinality() >= 0


def _count(plan: Node, counts: dict[Read, int], *, trusting: bool) -> int:
    by_key = {read.key: count for read, count in counts.items()}

    def counted(node: Node) -> Node | None:
        if isinstance(node, Read) and node.key in by_key:
            return _Counted(count=by_key[node.key])
        if isinstance(node, DeclaredLength):
            found = node.input.cardinality()
            return _Counted(count=found if trusting or found == node.count else UNKNOWN)
        return None

    return rewrite(plan, counted).cardinality()
