"""The rows of a datasets.Dataset, by position.

The library slices its table once for each scattered row, which costs more than the values do.
So plain columns are read straight from the memory of their Arrow chunks.
"""

import copy
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from aiodata.engine.core.context import Context
from aiodata.engine.core.stage import Chunk, Stage, runs
from aiodata.engine.stages.sources.lookup import GatherStage, Indexed, Items, items, positions
from aiodata.plan.node import Node

Reader = Callable[[int], Any]  # the value in one row of a chunk
_MOST_ROWS = 128  # in one go: they hold the loop, and are best batched while still in the cache
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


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

    def getter(self) -> Callable[[Sequence[int]], Chunk]:
        return _Table(self.data).rows


@runs(_PlainRows)
class _PlainRowsStage(GatherStage):
    def __init__(self, node: _PlainRows, context: Context) -> None:
        super().__init__(node, context, node.getter())

    async def pull(self, want: int, stage: Stage | None = None) -> Chunk:
        return await super().pull(min(want, _MOST_ROWS), stage)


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
    return all(_holds_numbers(chunk) or _holds_text(chunk) for chunk in chunks)


def _holds_numbers(chunk: Any) -> bool:
    """Whether each row is a number or a list of numbers, and none is null."""
    flat = chunk.values if isinstance(chunk.type, _LISTS) else chunk
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean)
    return not (chunk.null_count or flat.null_count) and any(test(flat.type) for test in tests)


def _holds_text(chunk: Any) -> bool:
    return chunk.type in (pa.string(), pa.large_string()) and not chunk.null_count


class _Table:
    def __init__(self, ds: datasets.Dataset) -> None:
        # The library says which columns a row has, and which types, through its first row.
        sample = ds[0]
        batches = ds.data.table.select(list(sample)).to_batches()
        self._starts = np.cumsum([0, *map(len, batches)])
        # shuffle, select and filter leave the table as it is, and list the rows to read.
        self._order = None if ds._indices is None else ds._indices.column(0).to_numpy()
        self._readers = cache(partial(_readers, batches, sample, ds.format["type"]))

    def rows(self, wanted: Sequence[int]) -> Chunk:
        places = np.fromiter(wanted, np.int64, len(wanted))
        if self._order is not None:
            places = self._order[places].astype(np.int64)
        batches = np.searchsorted(self._starts, places, "right") - 1
        offsets = (places - self._starts[batches]).tolist()
        return [
            {name: read(offset) for name, read in readers}
            for readers, offset in zip(map(self._readers, batches.tolist()), offsets, strict=True)
        ]


def _readers(
    batches: list[Any], sample: dict[str, Any], style: str | None, number: int
) -> list[tuple[str, Reader]]:
    make = {"numpy": _numpy_reader, "torch": _torch_reader}.get(style or "", _python_reader)
    return [(name, make(batches[number].column(name), value)) for name, value in sample.items()]


def _view_reader(chunk: Any) -> Reader:
    """Gives a NumPy number, or a view of the row's list."""
    is_list = isinstance(chunk.type, _LISTS)
    flat: NDArray[Any] = (chunk.flatten() if is_list else chunk).to_numpy(zero_copy_only=False)
    if not is_list:
        return flat.__getitem__
    if isinstance(chunk.type, pa.FixedSizeListType):
        return flat.reshape(len(chunk), chunk.type.list_size).__getitem__
    ends = chunk.offsets.to_numpy().data
    first = ends[0]
    return lambda row: flat[ends[row] - first : ends[row + 1] - first]


def _python_reader(chunk: Any, _sample: Any) -> Reader:
    if not _holds_numbers(chunk):
        return lambda row: chunk[row].as_py()
    if not isinstance(chunk.type, _LISTS):
        number: Reader = chunk.to_numpy(zero_copy_only=False).item
        return number
    view = _view_reader(chunk)
    return lambda row: view(row).tolist()


def _numpy_reader(chunk: Any, sample: Any) -> Reader:
    if _holds_text(chunk):
        return lambda row: type(sample)(chunk[row].as_py())
    view, dtype = _view_reader(chunk), sample.dtype
    if isinstance(sample, np.generic):
        return lambda row: dtype.type(view(row))
    return lambda row: np.array(view(row), dtype)


def _torch_reader(chunk: Any, sample: Any) -> Reader:
    if _holds_text(chunk):
        return _python_reader(chunk, sample)
    view, dtype, from_numpy = (
        _view_reader(chunk),
        sample.numpy().dtype,
        sys.modules["torch"].from_numpy,
    )
    return lambda row: from_numpy(np.array(view(row), dtype))
