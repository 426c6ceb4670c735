"""The rows of lists, arrays and tensors in a structure, as a block of columns."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from aiodata.elements.columns.block import Columns, Positions, as_array, as_index
from aiodata.elements.sizes import nbytes
from aiodata.elements.stacking import stack_leaves
from aiodata.elements.structure import (
    FieldPath,
    children_of,
    fields_of,
    is_tensor_type,
    keys_of,
    kind_of,
    rebuild,
    transpose,
    transpose_fields,
)
from aiodata.elements.unstacking import gather


def can_be_columns(data: Any, *, with_pandas: bool = False) -> bool:
    """Whether a row can be taken from every leaf at any time, without code of the user's."""
    return all(
        type(leaf) in (list, np.ndarray, np.memmap)
        or _is_dense_tensor(leaf)
        or (with_pandas and type(leaf).__module__.partition(".")[0] == "pandas")
        for _, leaf in fields_of(data)
    )


def _is_dense_tensor(leaf: Any) -> bool:
    if not is_tensor_type(type(leaf)):
        return False
    torch = sys.modules["torch"]
    return type(leaf) is torch.Tensor and leaf.layout == torch.strided and not leaf.is_nested


class ArrayColumns(Columns[Any]):
    """Rows of data that outlives the pipeline, so that only positions are ever moved.

    >>> block = ArrayColumns({"x": np.arange(10) * 2}, np.array([4, 1]))
    >>> block.stacked()
    {'x': array([8, 2])}
    """

    __slots__ = ()

    def rows(self) -> list[Any]:
        return gather(self.source, _listed(self.positions))

    def stacked(self) -> Any:
        return _each_leaf(self._stacked_leaf, self.source, ())

    def _stacked_leaf(self, leaf: Any, path: FieldPath) -> Any:
        if _holds_numbers(leaf) or _is_dense_tensor(leaf):
            return _copied(leaf, self.positions)
        return transpose_fields(gather(leaf, _listed(self.positions)), stack_leaves, path)

    def holds_dicts(self) -> bool:
        return type(self.source) is dict

    def named_columns(self) -> dict[str, Any]:
        return {
            name: _copied(leaf, self.positions)
            if _holds_numbers(leaf) and leaf.size and leaf.dtype.kind in "biuf"
            else gather(leaf, _listed(self.positions))
            for name, leaf in self.source.items()
        }


class BatchColumns(ArrayColumns):
    """Rows copied out of a batch, since its maker may fill the same arrays again."""

    __slots__ = ()

    @classmethod
    def copied(cls, batch: Any, positions: Positions) -> Self:
        copy = _each_leaf(lambda leaf, _: _copied(leaf, positions), batch, ())
        return cls(copy, range(len(positions)))

    def _stacked_leaf(self, leaf: Any, path: FieldPath) -> Any:
        positions = self.positions
        if isinstance(positions, range) and positions == range(len(leaf)) and _holds_numbers(leaf):
            return leaf  # Nothing else has rows of this copy.
        return super()._stacked_leaf(leaf, path)

    def compact(self) -> Self:
        return self.copied(self.source, self.positions)

    def row_bytes(self) -> float:
        return nbytes(self[0])

    @classmethod
    def merge(cls, blocks: Sequence[Self]) -> Self | None:
        try:
            merged = transpose([block.compact().source for block in blocks], _concatenated)
        except ValueError:
            return None
        return cls(merged, range(sum(map(len, blocks))))


def _listed(positions: Positions) -> Sequence[int]:
    return positions if isinstance(positions, range) else positions.tolist()


def _holds_numbers(leaf: Any) -> bool:
    """Whether stacking its rows gives its own dtype."""
    return isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufcmM" and leaf.dtype.isnative


def _each_leaf(make: Callable[[Any, FieldPath], Any], node: Any, path: FieldPath) -> Any:
    if type(node) is np.ndarray:
        return make(node, path)
    if type(node) is dict:
        return {key: _each_leaf(make, child, (*path, key)) for key, child in node.items()}
    if (kind := kind_of(node.__class__)) == "leaf":
        return make(node, path)
    children = zip(keys_of(node, kind), children_of(node, kind), strict=True)
    return rebuild(node, kind, [_each_leaf(make, child, (*path, key)) for key, child in children])


def _copied(leaf: Any, positions: Positions) -> Any:
    if type(leaf) is list:
        return [leaf[position] for position in _listed(positions)]
    if not isinstance(leaf, np.ndarray):
        indices = sys.modules["torch"].from_numpy(as_array(positions).copy())
        return leaf[indices.to(leaf.device)].contiguous()
    leaf = np.asarray(leaf)
    if isinstance(positions, range):
        return leaf[as_index(positions)].copy()
    if leaf.flags.c_contiguous and leaf.flags.aligned:  # or `take` would first copy all of it
        return leaf.take(positions, 0)
    return np.ascontiguousarray(leaf[positions])


def _concatenated(leaves: list[Any]) -> Any:
    if all(type(leaf) is list for leaf in leaves):
        return [item for leaf in leaves for item in leaf]
    if (
        len(set(map(type, leaves))) > 1
        or len({(each.dtype, each.shape[1:]) for each in leaves}) > 1
    ):
        raise ValueError("the leaves differ")
    if isinstance(leaves[0], np.ndarray):
        return np.concatenate(leaves, dtype=leaves[0].dtype)
    if len({leaf.device for leaf in leaves}) > 1:
        raise ValueError("the devices differ")
    return sys.modules["torch"].cat(leaves)
