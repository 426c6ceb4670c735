"""The rows of a datasets.Dataset, by position."""

import copy
from collections.abc import Sequence
from typing import Any

import datasets

from aiodata.elements.columns.block import as_positions
from aiodata.engine.core.context import Context
from aiodata.engine.core.stage import Chunk, Stage, runs
from aiodata.engine.stages.sources.lookup import GatherStage, Indexed, Items, items, positions
from aiodata.integrations.huggingface.columns import Table, TableColumns, holds_numbers, holds_text
from aiodata.plan.node import Node, Trait

_MOST_ROWS = 128  # to make in one go, on the loop


class _SingleRows(Indexed):
    """Rows that the library decodes or transforms, which may be slow or fail."""

    kind = "from_dataset"


class _OneAtATime:
    """Hides `__getitems__`: a transformed row may depend on the rest of its batch."""

    def __init__(self, ds: datasets.Dataset) -> None:
        self._ds = ds

    def __len__(self) -> int:
        return len(self._ds)

    def __getitem__(self, position: int) -> Any:
        return self._ds[position]


class _PlainRows(Items):
    kind = "from_dataset"
    declares = Items.declares | Trait.MAKES_COLUMNS


@runs(_PlainRows)
class _PlainRowsStage(GatherStage):
    def __init__(self, node: _PlainRows, context: Context) -> None:
        super().__init__(node, context, self._rows_at)
        self._table = Table(node.data)

    def _rows_at(self, wanted: Sequence[int]) -> Sequence[Any]:
        block = TableColumns(self._table, as_positions(wanted))
        return block if self.node.columnar else block.rows()

    async def pull(self, want: int, stage: Stage | None = None) -> Chunk:
        return await super().pull(want if self.node.columnar else min(want, _MOST_ROWS), stage)


def table_rows(ds: datasets.Dataset, name: str | None) -> Node:
    ds = copy.copy(ds)  # set_format changes a dataset in place
    if _has_plain_rows(ds):
        return items(ds, _PlainRows, name)
    return _SingleRows(inputs=positions(len(ds)), data=_OneAtATime(ds), name=name)


def is_plain(feature: Any) -> bool:
    """Whether Arrow's own Python values are the feature's values."""
    if isinstance(feature, dict):
        return all(map(is_plain, feature.values()))
    if isinstance(feature, datasets.Sequence | datasets.LargeList):
        return is_plain(feature.feature)
    return isinstance(feature, datasets.Value | datasets.ClassLabel)


def _has_plain_rows(ds: datasets.Dataset) -> bool:
    style, columns = ds.format["type"], ds.format["columns"]
    if not (len(ds) and columns) or ds.format["format_kwargs"] or ds.format["output_all_columns"]:
        return False
    if not all(is_plain(ds.features[name]) for name in columns):
        return False
    if style not in ("numpy", "torch"):
        return style in (None, "python")
    # In these formats, a row with a null has another dtype than the others.
    chunks = (chunk for name in columns for chunk in ds.data.column(name).chunks)
    return all(holds_numbers(chunk) or holds_text(chunk) for chunk in chunks)
