"""The rows of a datasets.Dataset, by position.

Plain columns are read straight from their Arrow chunks. The library slices its table once for each
scattered row, which costs more than the values do.
"""

import copy
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import datasets
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from aiodata.elements.arrow.types import number_dtype
from aiodata.elements.columns.block import Columns, Positions, as_array, as_positions
from aiodata.elements.stacking import stack_leaves
from aiodata.elements.structure import transpose_fields
from aiodata.engine.core.context import Context
from aiodata.engine.core.stage import Chunk, Stage, runs
from aiodata.engine.stages.lookup import GatherStage, Indexed, Items, items
from aiodata.plan.node import Node, Trait

_MOST_ROWS = 128  # to make in one go, on the loop
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)

Reader = Callable[[int], Any]  # the value in one row of a chunk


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
    return items(_OneAtATime(ds), _SingleRows, name)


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


class _Cells(NamedTuple):
    """One column of one record batch."""

    read: Reader
    view: Reader | None  # the stored numbers, if a batch can be cast from them
    batch_dtype: Any


Place = tuple[dict[str, _Cells], int]  # a record batch, and a row of it


class Table:
    def __init__(self, ds: datasets.Dataset) -> None:
        # The library says which columns a row has, and which types, through its first row.
        sample = ds[0]
        batches = ds.data.table.select(list(sample)).to_batches()
        self.names = list(sample)
        self.style: str | None = ds.format["type"]
        self._starts = np.cumsum([0, *map(len, batches)])
        # shuffle, select and filter leave the table as it is, and list the rows to read.
        self._order = None if ds._indices is None else ds._indices.column(0).to_numpy()
        self._cells = cache(partial(_cells_of, batches, sample, self.style))

    def places(self, positions: Positions) -> list[Place]:
        rows = as_array(positions)
        if self._order is not None:
            rows = self._order[rows].astype(np.intp)
        batches = np.searchsorted(self._starts, rows, "right") - 1
        offsets = (rows - self._starts[batches]).tolist()
        return list(zip(map(self._cells, batches.tolist()), offsets, strict=True))


class TableColumns(Columns[Table]):
    __slots__ = ()

    def rows(self) -> list[Any]:
        return [
            {name: cells.read(row) for name, cells in batch.items()}
            for batch, row in self.source.places(self.positions)
        ]

    def stacked(self) -> Any:
        places = self.source.places(self.positions)
        return {name: self._stacked_column(name, places) for name in self.source.names}

    def _stacked_column(self, name: str, places: list[Place]) -> Any:
        views = [view(row) for batch, row in places if (view := batch[name].view) is not None]
        sizes = {view.size for view in views}
        if len(views) < len(places) or len(sizes) != 1 or 0 in sizes:
            return transpose_fields(_values(name, places), stack_leaves, (name,))
        array = np.array(views).astype(places[0][0][name].batch_dtype, copy=False)
        return sys.modules["torch"].from_numpy(array) if self.source.style == "torch" else array

    def named_columns(self) -> dict[str, Any]:
        places = self.source.places(self.positions)
        return {name: _values(name, places) for name in self.source.names}


def _values(name: str, places: list[Place]) -> list[Any]:
    return [batch[name].read(row) for batch, row in places]


def holds_numbers(chunk: Any) -> bool:
    """Whether each row is a number or a list of numbers, and none is null."""
    flat = chunk.values if isinstance(chunk.type, _LISTS) else chunk
    return not (chunk.null_count or flat.null_count) and number_dtype(flat.type) is not None


def holds_text(chunk: Any) -> bool:
    return chunk.type in (pa.string(), pa.large_string()) and not chunk.null_count


def _cells_of(
    batches: list[Any], sample: dict[str, Any], style: str | None, number: int
) -> dict[str, _Cells]:
    make = {"numpy": _numpy_cells, "torch": _torch_cells}.get(style or "", _python_cells)
    return {name: make(batches[number].column(name), value) for name, value in sample.items()}


def _numbers(chunk: Any) -> NDArray[Any]:
    flat = chunk.flatten() if isinstance(chunk.type, _LISTS) else chunk
    numbers: NDArray[Any] = flat.to_numpy(zero_copy_only=False)
    return numbers


def _view_reader(chunk: Any, numbers: NDArray[Any]) -> Reader:
    """Gives a NumPy number, or a view of the row's list."""
    if not isinstance(chunk.type, _LISTS):
        return numbers.__getitem__
    if isinstance(chunk.type, pa.FixedSizeListType):
        return numbers.reshape(len(chunk), chunk.type.list_size).__getitem__
    ends = chunk.offsets.to_numpy().data
    first = ends[0]
    return lambda row: numbers[ends[row] - first : ends[row + 1] - first]


def _python_cells(chunk: Any, _sample: Any) -> _Cells:
    if not holds_numbers(chunk):
        return _Cells(lambda row: chunk[row].as_py(), None, None)
    view = _view_reader(chunk, numbers := _numbers(chunk))
    read = (lambda row: view(row).tolist()) if isinstance(chunk.type, _LISTS) else numbers.item
    # Python's numbers stack to the widest dtype of their kind, which not every uint64 fits.
    dtype = {"b": np.bool_, "f": np.float64}.get(numbers.dtype.kind, np.int64)
    return _Cells(read, None if numbers.dtype == np.uint64 else view, dtype)


def _numpy_cells(chunk: Any, sample: Any) -> _Cells:
    if holds_text(chunk):
        return _Cells(lambda row: type(sample)(chunk[row].as_py()), None, None)
    view, dtype = _view_reader(chunk, _numbers(chunk)), sample.dtype
    if isinstance(sample, np.generic):
        return _Cells(lambda row: view(row).astype(dtype), view, dtype)
    return _Cells(lambda row: np.array(view(row), dtype), view, dtype)


def _torch_cells(chunk: Any, sample: Any) -> _Cells:
    if holds_text(chunk):
        return _python_cells(chunk, sample)
    view, dtype = _view_reader(chunk, _numbers(chunk)), sample.numpy().dtype
    from_numpy = sys.modules["torch"].from_numpy
    return _Cells(lambda row: from_numpy(np.array(view(row), dtype)), view, dtype)
