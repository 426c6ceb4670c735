"""Cutting batches of any kind into rows, and joining those again."""

from collections.abc import Callable, Sequence
from typing import Any

from aiodata.elements.columns.arrays import BatchColumns, can_be_columns
from aiodata.elements.columns.block import joined
from aiodata.elements.stacking import stack
from aiodata.elements.structure import is_arrow_batch
from aiodata.elements.unstacking import leading_length, unstack


def rows_of(batch: Any, *, keep_arrow: bool) -> Sequence[Any]:
    """The rows of a batch: dicts, for Arrow, or with `keep_arrow` record batches of one row."""
    if not is_arrow_batch(type(batch)):
        return unstack(batch)
    from aiodata.elements.arrow.columns import ArrowColumns, ArrowSlices, blocks_of_table

    return joined(blocks_of_table(batch, ArrowSlices if keep_arrow else ArrowColumns) or [[]])


def slicer(batch: Any, *, keep_arrow: bool) -> tuple[int, Callable[[int, int], Sequence[Any]]]:
    """How many rows `rows_of` would give, and a function for a slice of them, in columns."""
    if is_arrow_batch(type(batch)) or not can_be_columns(batch):
        rows = rows_of(batch, keep_arrow=keep_arrow)
        return len(rows), lambda start, stop: rows[start:stop]
    return leading_length(batch), lambda start, stop: BatchColumns.copied(batch, range(start, stop))


def restack(rows: list[Any]) -> Any:
    """Like `stack`, for rows that were cut with `keep_arrow`."""
    if not all(map(is_arrow_batch, set(map(type, rows)))):
        return stack(rows)
    from aiodata.elements.arrow.tables import TableBuilder

    (batch,) = TableBuilder().table(rows, None).combine_chunks().to_batches()
    return batch
