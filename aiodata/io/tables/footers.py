"""What Parquet and Arrow files say of themselves: their parts, and the types of their columns."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from aiodata.engine.opening.opener import Opener
from aiodata.engine.running.iterator import ChunkIterator
from aiodata.engine.stages.sources.file_list import file_list
from aiodata.engine.tasks.threads import in_thread
from aiodata.errors import DataLossError
from aiodata.formats.base.blocks import END, Block
from aiodata.formats.base.content import Content
from aiodata.formats.base.format import Format
from aiodata.formats.tables.format import TableFormat
from aiodata.io.reading.stage import Read
from aiodata.io.tables.files import given_names
from aiodata.operators.unbatch import Unbatch
from aiodata.plan.node import Node, Trait
from aiodata.plan.nodes.batch import Batch, ColumnCollate, Rebatch
from aiodata.plan.sharding.policies import AutoShard
from aiodata.plan.tree import walk
from aiodata.storage.files import identity
from aiodata.urls import is_url

if TYPE_CHECKING:
    import pyarrow as pa

T = TypeVar("T")
Question = Callable[[TableFormat, Content], T]

_AT_ONCE = 16
_MOST_SAMPLED_FILES = 64


@dataclass(frozen=True)
class _Asking(Format):
    """Gives one record for each file: the answer to a question about it."""

    name: ClassVar[str] = "footers"
    random_access: ClassVar[bool] = True
    table: TableFormat
    ask: Question[Any]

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
    """The answer for each of these files of a Parquet or Arrow reader."""
    assert isinstance(read.file_format, TableFormat)
    if not paths:
        return []
    asking = Read(
        inputs=(file_list(tuple(paths), read.storage_options),),
        file_format=_Asking(read.file_format, ask),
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


async def template_of(plan: Node) -> pa.RecordBatch | None:
    """The columns of the plan's rows, if they come unchanged from Parquet or Arrow files.

    It does not depend on which rows are chosen, so every worker and every resume finds the same.
    """
    templates = []
    for read in _sources(plan):
        if not isinstance(read, Read) or not isinstance(read.file_format, TableFormat):
            return None
        paths = _sample(given_names(read.input) or [])
        if not paths or not await in_thread(can_be_read_twice, paths):
            return None
        with suppress(Exception):  # Reading the rows meets the same fault, in its turn.
            templates += await ask_each(read, paths, _template_or_none)
    if not (templates := [template for template in templates if template is not None]):
        return None
    from aiodata.elements.arrow.tables import common_template

    return common_template(templates)


def _template_or_none(table: TableFormat, content: Content) -> pa.RecordBatch | None:
    with suppress(ValueError, DataLossError):
        return table.template(content)
    return None


def _sources(node: Node) -> list[Node]:
    """Where its rows come from. Arrow batches, and what is cut from them, count as their rows."""
    cuts_arrow = isinstance(node, Unbatch | Rebatch) and any(map(_makes_arrow, walk(node)))
    if node.has(Trait.SELECTS) or isinstance(node, AutoShard) or _makes_arrow(node) or cuts_arrow:
        return [source for each in node.inputs for source in _sources(each)]
    return [node]


def _makes_arrow(node: Node) -> bool:
    collate = node.collate if isinstance(node, Batch) else None
    return collate is not None and isinstance(collate.given, ColumnCollate)


def _sample(paths: list[str]) -> list[str]:
    """Evenly spread, with the first and the last: a schema changes over the life of a table."""
    if len(paths) <= _MOST_SAMPLED_FILES:
        return paths
    steps = _MOST_SAMPLED_FILES - 1
    return [paths[step * (len(paths) - 1) // steps] for step in range(steps + 1)]
