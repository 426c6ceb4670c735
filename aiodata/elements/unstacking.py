"""A batch back into elements."""

from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any

import numpy as np

from aiodata.elements.structure import (
    FieldPath,
    children_of,
    describe_field,
    fields_of,
    is_arrow_batch,
    is_tensor_type,
    kind_of,
    rebuild,
)


def leading_length(tensors: Any) -> int:
    """The length that every leaf has along its first dimension.

    >>> leading_length({"x": np.zeros((3, 2)), "y": ["a", "b", "c"]})
    3
    """
    first: tuple[FieldPath, int] | None = None
    for path, leaf in fields_of(tensors):
        if type(leaf) is not list:
            _check_has_rows(leaf, path)
        first = first or (path, len(leaf))
        if len(leaf) != first[1]:
            raise ValueError(
                f"all fields must have the same length to be sliced, but {describe_field(first[0])}"
                f" has {first[1]} and {describe_field(path)} has {len(leaf)}"
            )
    if first is None:
        raise ValueError(f"cannot slice {tensors!r}: it holds no list or array")
    return first[1]


def _check_has_rows(leaf: Any, path: FieldPath) -> None:
    if is_arrow_batch(type(leaf)):  # Its subscripts are columns.
        raise ValueError(
            f"cannot slice {describe_field(path)}, an Arrow {type(leaf).__name__}; "
            "Dataset.from_tensors(table).unbatch() gives the rows of one"
        )
    if hasattr(leaf, "shape"):
        has_rows = len(leaf.shape) > 0
    else:
        is_single = isinstance(leaf, (str, bytes, bytearray, Mapping))
        has_rows = not is_single and hasattr(leaf, "__len__") and hasattr(leaf, "__getitem__")
    if not has_rows:
        raise ValueError(
            f"cannot slice {describe_field(path)}: a single {type(leaf).__name__} has no first "
            "dimension; give a list or an array"
        )


def unstack(batch: Any) -> list[Any]:
    """The elements of a batch. Array rows are views of it.

    >>> unstack({"id": [1, 2], "name": ["a", "b"]})
    [{'id': 1, 'name': 'a'}, {'id': 2, 'name': 'b'}]
    """
    count = leading_length(batch)

    def rows(leaf: Any) -> list[Any]:
        if isinstance(leaf, (list, np.ndarray)) or is_tensor_type(type(leaf)):
            return list(leaf)
        return _pick(leaf, range(count))

    return _split(batch, rows, count)


def gather(tensors: Any, positions: Sequence[int]) -> list[Any]:
    """The elements at `positions` of what `leading_length` accepted. Array rows are copies.

    >>> gather(([10, 11, 12], ["a", "b", "c"]), [2, 0])
    [(12, 'c'), (10, 'a')]
    """
    return _split(tensors, lambda leaf: _pick(leaf, positions), len(positions))


def _pick(leaf: Any, positions: Sequence[int]) -> list[Any]:
    if type(leaf) is list:
        return [leaf[position] for position in positions]
    if type(leaf) is array and type(positions) is range and positions.step == 1:
        return leaf[positions.start : positions.stop].tolist()
    if hasattr(leaf, "iloc"):  # pandas subscripts by label.
        leaf, positions = leaf.iloc[list(positions)].to_numpy(), range(len(positions))
    if isinstance(leaf, np.ndarray):
        leaf = np.asarray(leaf) if isinstance(leaf, np.memmap) else leaf
        if leaf.ndim == 1 and len(positions) == 1 and leaf.dtype.kind != "V":  # That is a view.
            return [leaf[positions[0]]]
        if leaf.ndim == 1:
            return list(leaf[np.fromiter(positions, np.intp, len(positions))])
        # Row by row, so that one row held in a buffer does not keep its neighbours alive.
        return [leaf[position].copy() for position in positions]
    if is_tensor_type(type(leaf)):
        return [leaf[position].clone() for position in positions]
    return [leaf[position] for position in positions]


def _split(node: Any, rows: Callable[[Any], list[Any]], count: int) -> list[Any]:
    cls = node.__class__
    kind = kind_of(cls)
    if kind == "leaf":
        return rows(node)
    columns = [_split(child, rows, count) for child in children_of(node, kind)]
    records: Iterable[Any] = zip(*columns, strict=True) if columns else repeat((), count)
    if cls is tuple:
        return list(records)
    if cls is dict:
        return list(map(dict, map(zip, repeat(tuple(node)), records)))
    return [rebuild(node, kind, record) for record in records]
