"""batch(collate="arrow"): record batches, with the types that the rows had in their files."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from aiodata.arguments import NO_EFFECT
from aiodata.engine.tasks.threads import in_thread
from aiodata.errors import import_extra
from aiodata.formats.base.encoder import as_table_rows
from aiodata.io.tables.footers import template_of
from aiodata.plan.node import Node
from aiodata.plan.nodes.batch import ColumnCollate

if TYPE_CHECKING:
    from aiodata.elements.arrow.tables import TableBuilder

_CALL = 'batch(collate="arrow")'


@dataclass(eq=False)
class ArrowCollate(ColumnCollate):
    """The first call is awaited, since it reads the footers of the files that `rows` come from."""

    rows: Node = field(metadata=NO_EFFECT)
    _builder: TableBuilder | None = field(default=None, metadata=NO_EFFECT)

    def __call__(self, elements: Sequence[Any]) -> Any:
        if self._builder is None:
            return self._first_call(elements)
        return self._builder.batch(as_table_rows(elements, _CALL))

    async def _first_call(self, elements: Sequence[Any]) -> Any:
        await in_thread(import_extra, "pyarrow.compute", _CALL)
        from aiodata.elements.arrow.tables import TableBuilder

        builder = TableBuilder()
        builder.template = await template_of(self.rows)
        self._builder = builder
        return self(elements)
