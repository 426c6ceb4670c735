"""Elements into a batch, and a batch back into elements."""

import functools
import struct
import sys
from array import array as typed_array
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import repeat
from operator import attrgetter, countOf, iadd
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from aiodata.elements.allocator import placed_stack
from aiodata.elements.structure import (
    FieldPath,
    children_of,
    describe_field,
    fields_of,
    is_arrow_batch,
    is_tensor_type,
    kind_of,
    mismatch,
    rebuild,
    transpose_fields,
)

Family = Literal["numeric", "tensor", "text", "list", "object"]

_PYTHON_NUMBERS: dict[type, np.dtype[Any]] = {
    cls: np.dtype(np.int64 if cls is int else cls) for cls in (bool, int, float, complex)
}
_NUMPY_NUMBERS = frozenset(np.dtype(code).type for code in "?bBhHiIlLqQefdgFDG")
_MAX_DIMENSIONS = 32
_KEEPS_THE_GIL_SIZE = 500  # NumPy lets go of it to copy a longer row
_BRIEF_BYTES = 1 << 20  # copying these takes less than waiting for the GIL
_shape, _dtype = attrgetter("shape"), attrgetter("dtype")
_layout = attrgetter("shape", "strides", "dtype")


def stack(elements: list[Any], path: FieldPath = ()) -> Any:
    """One batch: numbers and arrays stacked through the structure, other leaves in lists.

    >>> stack([{"id": 1, "name": "a"}, {"id": 2, "name": "b"}])
    {'id': array([1, 2]), 'name': ['a', 'b']}
    """
    return transpose_fields(elements, stack_leaves, path)


@functools.lru_cache(maxsize=1024)
def family_of(cls: type) -> Family:
    """How leaves of this class are batched."""
    if issubclass(cls, (str, bytes)):
        return "text"
    if issubclass(cls, (int, float, complex, np.ndarray, np.generic)):
        return "numeric"
    if cls is list or cls is tuple:  # A tuple is only met here inside a list.
        return "list"
    return "tensor" if is_tensor_type(cls) else "object"


def stack_leaves(values: list[Any], types: set[type], path: FieldPath) -> Any:
    """The batch of one field, whose values have exactly the classes `types`."""
    if len(types) == 1:
        cls = type(values[0])
        if cls in _PYTHON_NUMBERS:
            return _from_numbers(values, _PYTHON_NUMBERS[cls], path)
        if cls is bytes or cls is str:
            return list(values)
        if cls is np.ndarray:
            return _stack_arrays(values, path)
        if cls in _NUMPY_NUMBERS:
            return np.array(values, cls)
        if cls is np.str_ or cls is np.bytes_:
            return np.array(values)
    families = set(map(family_of, types))
    if families == {"numeric"}:
        return _stack_mixed_numbers(values, types, path)
    if families == {"tensor"}:
        return _stack_tensors(values, path)
    if families == {"list"}:
        return _stack_lists(values, path)
    if families == {"list", "numeric"}:
        arrays = [as_array(value, path) for value in values]
        if all(isinstance(array, np.ndarray) for array in arrays):
            return stack_leaves(arrays, set(map(type, arrays)), path)
    elif "tensor" in families and families <= {"tensor", "numeric", "list"}:
        raise ValueError(f"{describe_field(path)} mixes torch tensors with other numeric values")
    return list(values)


def as_array(value: Any, path: FieldPath) -> Any:
    """A number or a numeric list as an array, by the rules of `stack`; other leaves unchanged."""
    if isinstance(value, np.ndarray):
        return value
    stacked = stack_leaves([value], {type(value)}, path)
    return value if isinstance(stacked, list) else stacked[0, ...]


def _from_numbers(values: list[Any], dtype: np.dtype[Any], path: FieldPath) -> NDArray[Any]:
    try:
        if dtype.kind != "i" or len(values) < 128:
            return np.fromiter(values, dtype, len(values))
        packed = np.empty(len(values), dtype)
        struct.pack_into(f"{len(values)}q", packed.data, 0, *values)  # twice as fast as NumPy
        return packed
    except (OverflowError, struct.error):
        bits = max(value.bit_length() for value in values if isinstance(value, int))
        shown = max(values, key=abs) if bits < 200 else f"an integer of {bits} bits"
        raise ValueError(
            f"{describe_field(path)} holds {shown}, which does not fit {dtype}; convert it "
            "first, or use batch(..., collate=list)"
        ) from None


def _stack_mixed_numbers(values: list[Any], types: set[type], path: FieldPath) -> Any:
    if types <= _PYTHON_NUMBERS.keys():
        dtype = np.result_type(*[_PYTHON_NUMBERS[cls] for cls in types])
        stacked = _from_numbers(values, dtype, path)
        for before, after in zip(values, stacked.tolist(), strict=True):
            if before != after and type(before) is int:
                raise _changed_value(path, before, dtype)
        return stacked
    arrays = [
        _from_numbers([value], _PYTHON_NUMBERS[int], path).reshape(())
        if isinstance(value, int) and not isinstance(value, bool)
        else np.asanyarray(value)
        for value in values
    ]
    stacked = _stack_arrays(arrays, path)
    if any(hasattr(cls, "mask") for cls in types):
        return np.ma.MaskedArray(stacked, [np.ma.getmaskarray(array) for array in arrays])
    return stacked


def _stack_arrays(arrays: list[Any], path: FieldPath) -> Any:
    if (placed := placed_stack(arrays)) is not None:
        return placed
    if _join_quickly(arrays):
        return end_to_end(arrays, arrays[0].dtype).reshape(len(arrays), *arrays[0].shape)
    _check_shapes(arrays, path)
    dtype = common_dtype(arrays, path)
    if dtype.hasobject or arrays[0].size == 0:
        stacked: NDArray[Any] = np.empty((len(arrays), *arrays[0].shape), dtype)
        for position, array in enumerate(arrays if stacked.size else ()):
            stacked[position, ...] = array
        return stacked
    return np.array(arrays, dtype)


def _join_quickly(arrays: list[Any]) -> bool:
    """Whether they are long rows of numbers, all laid out alike, and few enough."""
    first = arrays[0]
    return bool(
        first.size > _KEEPS_THE_GIL_SIZE
        and first.nbytes * len(arrays) <= _BRIEF_BYTES
        and first.dtype.kind in "biuf"
        and first.dtype.isnative
        and first.flags.c_contiguous
        and countOf(map(_layout, arrays), _layout(first)) == len(arrays)
    )


def end_to_end(parts: list[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Joins contiguous buffers. NumPy would give up the GIL for each, and then wait for it."""
    return np.frombuffer(bytearray().join(parts), dtype)


def _check_shapes(arrays: list[Any], path: FieldPath) -> None:
    first = arrays[0].shape
    if countOf(map(_shape, arrays), first) != len(arrays):
        at, other = next((at, each.shape) for at, each in enumerate(arrays) if each.shape != first)
        raise mismatch(path, "shape", tuple(first), tuple(other), at, "pad them with padded_batch")


def common_dtype(arrays: list[Any], path: FieldPath) -> np.dtype[Any]:
    """The dtype that holds every value of the arrays unchanged. Empty arrays have no say."""
    dtype: np.dtype[Any] = arrays[0].dtype
    if countOf(map(_dtype, arrays), dtype) == len(arrays):
        return dtype
    filled = [array for array in arrays if array.size] or arrays[:1]
    dtypes = list(dict.fromkeys(map(_dtype, filled)))
    kinds = {each.kind for each in dtypes}
    if len(dtypes) == 1:
        return dtypes[0]  # type: ignore[no-any-return]
    if not (kinds <= set("biufc") or (len(kinds) == 1 and kinds != {"V"})):
        raise ValueError(f"{describe_field(path)} mixes the dtypes {', '.join(map(str, dtypes))}")
    try:
        dtype = np.result_type(*dtypes)
    except (TypeError, OverflowError) as error:
        raise ValueError(f"{describe_field(path)} mixes dtypes: {error}") from None
    for array in filled:
        if array.dtype != dtype and array.dtype.kind in "iumM":
            _check_cast(array.reshape(-1), dtype, path)
    return dtype


def _check_cast(flat: NDArray[Any], dtype: np.dtype[Any], path: FieldPath) -> None:
    try:
        cast = flat.astype(dtype)
    except OverflowError as error:
        raise ValueError(f"{describe_field(path)} does not fit {dtype}: {error}") from None
    if flat.dtype.kind in "mM":
        changed = (cast.astype(flat.dtype) != flat) & ~np.isnat(flat)
    else:  # Python compares an int with a float exactly; NumPy would round the int first.
        changed = cast.astype(object) != flat.astype(object)
    if changed.any():
        raise _changed_value(path, flat[changed][0], dtype)


def _changed_value(path: FieldPath, value: Any, dtype: Any) -> ValueError:
    return ValueError(
        f"{describe_field(path)} mixes types, and {value} would change as {dtype}; give all "
        "elements one type, or use batch(..., collate=list)"
    )


def _stack_tensors(tensors: list[Any], path: FieldPath) -> Any:
    if (placed := placed_stack(tensors)) is not None:
        return placed
    _check_shapes(tensors, path)
    dtype = common_tensor_dtype(tensors, path)
    return sys.modules["torch"].stack([t if t.dtype is dtype else t.to(dtype) for t in tensors])


def common_tensor_dtype(tensors: list[Any], path: FieldPath) -> Any:
    """`common_dtype` for torch, which would round an int64 to a float16 without a word."""
    filled = [tensor for tensor in tensors if tensor.numel()] or tensors[:1]
    dtype = functools.reduce(sys.modules["torch"].promote_types, set(map(_dtype, filled)))
    for tensor in filled:
        if tensor.dtype is not dtype and not (tensor.is_floating_point() or tensor.is_complex()):
            flat = tensor.reshape(-1)
            for before, after in zip(flat.tolist(), flat.to(dtype).tolist(), strict=True):
                if before != after:
                    raise _changed_value(path, before, dtype)
    return dtype


def _stack_lists(values: list[Any], path: FieldPath) -> Any:
    """Flattens all the lists a level at a time, so that no Python loop runs per number."""
    shape = [len(values)]
    items = values
    types: set[type] = {list}
    uneven: set[int] = set()
    while types and types <= {list, tuple}:
        if len(shape) > _MAX_DIMENSIONS:
            return list(values)
        lengths = set(map(len, items))
        if len(lengths) > 1 and not uneven:
            uneven = lengths
        shape.append(lengths.pop() if len(lengths) == 1 else -1)
        items = functools.reduce(iadd, items, [])
        # Token ids are the common case, and counting is cheaper than hashing.
        all_ints = items and type(items[0]) is int and countOf(map(type, items), int) == len(items)
        types = {int} if all_ints else set(map(type, items))
    families = set(map(family_of, types))
    if "object" in families or ("text" in families and len(families) > 1):
        return list(values)
    if uneven:
        raise ValueError(
            f"{describe_field(path)} differs in shape: it holds lists of length {min(uneven)} "
            f"and {max(uneven)}; pad them with padded_batch, or use batch(..., collate=list)"
        )
    if not items:
        return np.empty(shape, np.int64)
    stacked = items if families == {"text"} else stack_leaves(items, types, path)
    if isinstance(stacked, list):
        return list(values)
    return stacked.reshape((*shape, *stacked.shape[1:]))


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
    if type(leaf) is typed_array and type(positions) is range and positions.step == 1:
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
