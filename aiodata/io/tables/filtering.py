"""filter(expression): chooses rows while they are still in columns."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import pyarrow.compute as pc

from aiodata.contract import Operator
from aiodata.elements.arrow.expressions import Condition
from aiodata.elements.columns import Columns
from aiodata.formats.tables.format import TableFormat
from aiodata.formats.tables.pruning import Pruner
from aiodata.io.reading.stage import Read
from aiodata.io.tables.footers import template_of
from aiodata.plan.node import Node, Pass, walk
from aiodata.plan.nodes.operator import ExpressionFilter
from aiodata.plan.nodes.passing import WithOptions

_MOST_SHOWN = 200


class Where(ExpressionFilter):
    def __post_init__(self) -> None:
        super().__post_init__()
        if "FieldPath(" in str(self.expression):
            raise ValueError(f"filter needs fields by name, not by number, got {self.expression}")

    def tuning(self) -> Mapping[str, Any]:
        return {"where": " ".join(str(self.expression).split())[:_MOST_SHOWN]}

    def operator(self, context: Pass) -> Operator[Any, Any]:
        return _Filtering(self.expression, context.nodes.get(self.key, self).input)

    def pushed_down(self) -> Node | None:
        return _pruned(self, self.expression)


def _pruned(node: Node, expression: pc.Expression) -> Node | None:
    """Any other stage would count or buffer the rows that are left out."""
    if isinstance(node, Read) and isinstance(table := node.file_format, TableFormat):
        pruner = Pruner.of(table, expression, node.pruner)
        return node.changed(pruner=pruner) if pruner else None
    if isinstance(node, Where | WithOptions) and (above := _pruned(node.input, expression)):
        return node.over(above)
    return None


class _Filtering(Operator[Any, Any]):
    def __init__(self, expression: pc.Expression, rows: Node) -> None:
        self.condition = Condition(expression)
        readers = (node for node in walk(rows) if isinstance(node, Read))
        has_types = any(isinstance(each.file_format, TableFormat) for each in readers)
        self.unasked = rows if has_types else None  # for the types that dicts have lost

    def process_many(self, elements: Sequence[Any]) -> Sequence[Any] | None:
        if self.unasked is None or isinstance(elements, Columns):
            with suppress(Exception):  # `process` then finds the row at fault
                return self.condition.kept(elements)
        return None

    def process(self, element: Any) -> Any:
        if self.unasked is not None:
            return self.first(self.unasked, element)
        return self.condition.kept([element])

    async def first(self, rows: Node, element: Any) -> Any:
        self.condition.template, self.unasked = await template_of(rows), None
        return self.condition.kept([element])
