"""Batches of elements whose leaves differ in length."""

import operator
import sys
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import Any

import numpy as np

from aiodata.elements.stacking import (
    as_array,
    common_dtype,
    common_tensor_dtype,
    family_of,
    stack_leaves,
)
from aiodata.elements.structure import (
    FieldPath,
    describe_field,
    is_tensor_type,
    items_of,
    kind_with_mappings,
    transpose_fields,
)

Shape = tuple[int, ...]


def pad_and_stack(
    elements: list[Any],
    padded_shapes: Any = None,
    padding_values: Any = None,
    *,
    pad_unknown_to: int | None = None,
) -> Any:
    """One batch, with each dimension of each leaf padded at its end.

    A dimension given as None or -1, or not given, grows to `pad_unknown_to`, or else to the
    batch's longest. Both settings may follow the elements' structure; a dict may leave fields
    out, and a single padding value serves all fields. The default is 0, or empty text.

    >>> pad_and_stack([[1], [2, 3]], padding_values=-1).tolist()
    [[1, -1], [2, 3]]
    """
    shapes = _by_field("padded_shapes", padded_shapes, elements[0], ())
    fills = _by_field("padding_values", padding_values, elements[0], ())

    def pad(values: list[Any], types: set[type], path: FieldPath) -> Any:
        dimensions = _dimensions(shapes[path], path) if path in shapes else None
        return _Field(path, dimensions, fills.get(path), pad_unknown_to).pad(values, types)

    return transpose_fields(elements, pad, kinds=kind_with_mappings)


def _by_field(argument: str, setting: Any, node: Any, path: FieldPath) -> dict[FieldPath, Any]:
    """The part of `setting` that applies to each leaf under `node`."""
    if setting is None:
        return {}
    kind = kind_with_mappings(node.__class__)
    if kind == "leaf":
        return {path: setting}
    children = dict(items_of(node, kind))
    setting_kind = kind_with_mappings(setting.__class__)
    positional = setting_kind == "tuple" or isinstance(setting, list)
    parts: dict[Any, Any] | None = None
    if positional or (setting_kind == "namedtuple" and kind == "tuple"):
        if kind != "dict" and len(setting) == len(children):
            parts = dict(zip(children, setting, strict=True))
    elif setting_kind != "leaf":
        parts = dict(items_of(setting, setting_kind))
    elif argument == "padding_values":
        parts = dict.fromkeys(children, setting)
    if parts is None or not parts.keys() <= children.keys():
        raise ValueError(
            f"{argument} must follow the structure of {describe_field(path)}, a "
            f"{type(node).__name__} with the fields {list(children)}, got {setting!r}"
        )
    found: dict[FieldPath, Any] = {}
    for key, child in children.items():
        found |= _by_field(argument, parts.get(key), child, (*path, key))
    return found


def _dimensions(shape: Any, path: FieldPath) -> Shape:
    with suppress(TypeError):
        sizes = list(shape) if hasattr(shape, "__iter__") else [shape]
        dimensions = tuple(-1 if size is None else operator.index(size) for size in sizes)
        if min(dimensions, default=0) >= -1:
            return dimensions
    raise ValueError(
        f"padded_shapes for {describe_field(path)} must list sizes, with None or -1 for the "
        f"longest, got {shape!r}"
    )


@dataclass
class _Field:
    """How one leaf is padded."""

    path: FieldPath
    dimensions: Shape | None
    fill: Any
    unknown: int | None

    def pad(self, values: list[Any], types: set[type]) -> Any:
        if all(cls is not np.ndarray for cls in types) and not any(map(_shape_of, values)):
            self._target([()])
            return stack_leaves(values, types, self.path)
        if types == {list}:
            items = list(chain.from_iterable(values))
            item_types = set(map(type, items))
            if item_types and item_types <= {int, float, bool}:
                return self._pad_flat(values, stack_leaves(items, item_types, self.path))
        arrays = [as_array(value, self.path) for value in values]
        # An empty list says nothing of what it would have held.
        telling = [a for a, value in zip(arrays, values, strict=True) if _is_telling(value)]
        if not telling and isinstance(self.fill, (str, bytes)):
            return self._pad_lists(values)
        if all(isinstance(array, np.ndarray) for array in telling):
            batch = self._blank_array(arrays, telling)
        elif all(is_tensor_type(type(array)) for array in telling):
            batch = self._blank_tensor(arrays, telling)
        else:
            return self._pad_lists(values)
        for position, row in enumerate(arrays):
            if 0 not in row.shape:
                batch[(position, *map(slice, row.shape), ...)] = row
        return batch

    def _target(self, shapes: list[Shape]) -> Shape:
        """The padded shape. An empty list stands for an empty leaf of any rank."""
        wanted = self.dimensions
        rank = max(map(len, shapes)) if wanted is None else len(wanted)
        for shape in (shapes := list(dict.fromkeys(shapes))):
            if len(shape) != rank and not (0 < len(shape) < rank and shape[-1] == 0):
                source = "others in its batch have" if wanted is None else "padded_shapes has"
                raise self._refusal(f": it has shape {shape}, but {source} {rank} dimensions")
        longest = tuple(map(max, zip_longest([0] * rank, *shapes, fillvalue=0)))
        free = longest if self.unknown is None else (self.unknown,) * rank
        target = tuple(free[axis] if n == -1 else n for axis, n in enumerate(wanted or free))
        if any(map(operator.gt, longest, target)):
            raise self._refusal(f" to shape {target}: the batch needs {longest}")
        return target

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(f"cannot pad {describe_field(self.path)}{reason}")

    def _blank(self, shape: Shape, dtype: np.dtype[Any]) -> Any:
        if self.fill is None:
            return np.zeros(shape, dtype)
        if dtype.kind in "US" and isinstance(self.fill, str if dtype.kind == "U" else bytes):
            return np.full(shape, self.fill, np.result_type(dtype, np.asarray(self.fill)))
        with suppress(ValueError, TypeError, ArithmeticError):
            with np.errstate(all="raise"):
                cast = np.array(self.fill, dtype)
            rounds = dtype.kind in "fc" and family_of(self.fill.__class__) in ("numeric", "tensor")
            if cast.ndim == 0 and (rounds or dtype.kind in "mMO" or cast.item() == self.fill):
                return np.full(shape, cast, dtype)
        raise self._bad_fill(dtype)

    def _bad_fill(self, holds: Any) -> ValueError:
        return ValueError(
            f"padding_values for {describe_field(self.path)} must be one value that fits {holds}, "
            f"got {self.fill!r}"
        )

    def _pad_flat(self, values: list[Any], items: Any) -> Any:
        lengths = np.fromiter(map(len, values), np.intp, len(values))
        target = self._target([(int(lengths.max()),)])
        batch = self._blank((len(values), *target), items.dtype)
        batch[np.arange(target[0]) < lengths[:, None]] = items
        return batch

    def _blank_array(self, arrays: list[Any], telling: list[Any]) -> Any:
        if telling:
            dtype = common_dtype(telling, self.path)
        else:
            dtype = np.dtype(np.int64) if self.fill is None else np.asarray(self.fill).dtype
        batch = self._blank((len(arrays), *self._target([each.shape for each in arrays])), dtype)
        is_masked = any(hasattr(array, "mask") for array in telling)
        return np.ma.MaskedArray(batch, False) if is_masked else batch

    def _blank_tensor(self, tensors: list[Any], telling: list[Any]) -> Any:
        dtype = common_tensor_dtype(telling, self.path)
        shape = (len(tensors), *self._target([tuple(tensor.shape) for tensor in tensors]))
        fill = 0 if self.fill is None else self.fill
        try:
            cast = sys.modules["torch"].full((), fill, dtype=dtype)
        except (RuntimeError, TypeError, OverflowError):
            raise self._bad_fill(dtype) from None
        if not (dtype.is_floating_point or dtype.is_complex) and cast.item() != fill:
            raise self._bad_fill(dtype)
        return telling[0].new_full(shape, cast.item(), dtype=dtype)

    def _pad_lists(self, values: list[Any]) -> list[Any]:
        values = [value.tolist() if isinstance(value, np.ndarray) else value for value in values]
        target = self._target([_shape_of(value) for value in values])
        items = values
        for _ in target:
            if not all(isinstance(item, (list, tuple)) for item in items):
                raise self._refusal(": its lists are nested unevenly")
            items = list(chain.from_iterable(items))
        fill = self.fill
        for text in (str, bytes):
            if items and all(isinstance(item, text) for item in items):
                fill = text() if fill is None else fill
                if not isinstance(fill, text):
                    raise self._bad_fill(text.__name__)
        return [_pad_nested(value, target, fill) for value in values]


def _shape_of(value: Any) -> Shape:
    """The shape of an array, or the longest length at each level of nested lists."""
    if isinstance(value, np.ndarray) or is_tensor_type(type(value)):
        return tuple(value.shape)
    shape: list[int] = []
    level = [value] if isinstance(value, list) else []
    while level and isinstance(level[0], list) and all(isinstance(x, list) for x in level):
        shape.append(max(map(len, level)))
        level = list(chain.from_iterable(level))
    return tuple(shape)


def _is_telling(value: Any) -> bool:
    return not isinstance(value, list) or any(map(_is_telling, value))


def _pad_nested(value: Any, target: Shape, fill: Any) -> Any:
    if not target:
        return value
    missing = target[0] - len(value)
    if len(target) == 1:
        return [*value, *[fill] * missing]
    return [_pad_nested(row, target[1:], fill) for row in [*value, *[()] * missing]]
