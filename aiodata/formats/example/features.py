"""What to read from an Example, and how a feature's values take the shape that was asked for."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aiodata import arguments

# The kinds of list that a feature holds, numbered as the fields of the Feature message.
NO_KIND, BYTES, FLOAT, INT64 = range(4)
KIND_NAMES = ("nothing", "bytes", "float32", "int64")
MISSING = -1


class Column(NamedTuple):
    """One feature of a batch: all its values, and how many each record has (or MISSING).

    `counts` is one int where every record has the same number.
    """

    values: Any
    counts: NDArray[np.intp] | int


def _checked_dtype(dtype: Any) -> tuple[Any, int]:
    if dtype is bytes or dtype is str:
        return dtype, BYTES
    try:
        if dtype is not None and np.dtype(dtype) in (np.int64, np.float32):
            return np.dtype(dtype).type, INT64 if np.dtype(dtype) == np.int64 else FLOAT
    except TypeError:
        pass
    raise TypeError(
        "dtype must be bytes, str, np.int64 or np.float32, the only types that an Example "
        f"holds, got {dtype!r}"
    )


def _checked_shape(shape: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape if hasattr(shape, "__iter__") else [shape]))
    except TypeError:
        sizes = (-1,)
    if min(sizes, default=0) < 0:
        raise ValueError(
            f"shape must list sizes of 0 or more, got {shape!r}; use VarLenFeature or "
            "FixedLenSequenceFeature where the length varies"
        )
    return sizes


@dataclass(frozen=True)
class FixedLenFeature:
    """A feature with the same number of values in every record.

    `dtype` is `bytes`, `str` (UTF-8), `np.int64` or `np.float32`. A record without the feature
    gets `default_value`, or is an error if there is none. One value fills the whole shape.

    >>> FixedLenFeature([2, 3], np.float32, default_value=0).shape
    (2, 3)
    """

    shape: Sequence[int]
    dtype: Any
    default_value: Any = None
    _kind: int = field(init=False, repr=False, compare=False)
    _default: Any = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        dtype, kind = _checked_dtype(self.dtype)
        object.__setattr__(self, "shape", _checked_shape(self.shape))
        object.__setattr__(self, "dtype", dtype)
        object.__setattr__(self, "_kind", kind)
        object.__setattr__(self, "_default", self._flat_default())

    def _flat_default(self) -> Any:
        if self.default_value is None:
            return None
        size = math.prod(self.shape)
        kind, values = as_feature_values(self.default_value, "default_value")
        if kind == INT64 and self._kind == FLOAT:
            kind, values = FLOAT, values.astype(np.float32)
        single = np.ndim(self.default_value) == 0
        if kind not in (self._kind, NO_KIND) or not (single or len(values) == size):
            raise ValueError(
                f"default_value must be one {self.dtype.__name__} value or {size} of them, got "
                f"{self.default_value!r}"
            )
        if self._kind == BYTES:
            return list(values) * (size if single else 1)
        return np.broadcast_to(np.asarray(values, self.dtype), size)


@dataclass(frozen=True)
class VarLenFeature:
    """A feature with any number of values. A record without it has none.

    >>> VarLenFeature(str).dtype
    <class 'str'>
    """

    dtype: Any
    _kind: int = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        dtype, kind = _checked_dtype(self.dtype)
        object.__setattr__(self, "dtype", dtype)
        object.__setattr__(self, "_kind", kind)


@dataclass(frozen=True)
class FixedLenSequenceFeature:
    """Any number of steps, each of one shape.

    In an Example, the feature's values are cut into steps, and a batch is padded to its longest
    record with `default_value` (0 or empty text if None). In a SequenceExample, they are the steps
    of a feature list. A record without the feature has no steps with `allow_missing`, and is an
    error without.

    >>> import aiodata, asyncio, tempfile
    >>> rows = aiodata.Dataset.from_sequence([{"ids": [1, 2, 3]}, {"ids": [4]}])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     paths = asyncio.run(aiodata.write_tfrecord(rows, f"{folder}/data"))
    ...     records = list(aiodata.read_tfrecord(paths))
    >>> aiodata.parse_example(records, {"ids": FixedLenSequenceFeature([], np.int64)})["ids"]
    array([[1, 2, 3],
           [4, 0, 0]])
    """

    shape: Sequence[int]
    dtype: Any
    allow_missing: bool = False
    default_value: Any = None
    _kind: int = field(init=False, repr=False, compare=False)
    _padding: Any = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        dtype, kind = _checked_dtype(self.dtype)
        arguments.flag("allow_missing", self.allow_missing)
        padding = self.default_value
        if padding is None:
            padding = b"" if kind == BYTES else 0
        object.__setattr__(self, "shape", _checked_shape(self.shape))
        object.__setattr__(self, "dtype", dtype)
        object.__setattr__(self, "_kind", kind)
        object.__setattr__(self, "_padding", FixedLenFeature((), dtype, padding)._default[0])


Feature = FixedLenFeature | VarLenFeature | FixedLenSequenceFeature


def shape_column(name: str, feature: Feature, column: Column, records: int) -> Any:
    """The batch of one feature, with a row for each record."""
    values, counts = column
    if isinstance(feature, FixedLenSequenceFeature):
        return _padded_steps(name, feature, values, np.broadcast_to(counts, records))
    if isinstance(feature, FixedLenFeature):
        size = math.prod(feature.shape)
        if not (counts == size if isinstance(counts, int) else (counts == size).all()):
            values = _with_defaults(name, feature, values, np.broadcast_to(counts, records))
        if feature._kind != BYTES:
            return values.reshape(records, *feature.shape)
        if feature.dtype is str:
            values = _as_text(name, values)
        if not feature.shape:
            return values
        return np.array(values, object).reshape(records, *feature.shape).tolist()
    if feature.dtype is str:
        values = _as_text(name, values)
    bounds = [0, *np.maximum(np.broadcast_to(counts, records), 0).cumsum().tolist()]
    return [values[start:end] for start, end in pairwise(bounds)]


def _padded_steps(name: str, feature: FixedLenSequenceFeature, values: Any, counts: Any) -> Any:
    size = math.prod(feature.shape)
    if not feature.allow_missing and (missing := counts == MISSING).any():
        raise ValueError(
            f"record {missing.argmax()} has no feature {name!r}; give its FixedLenSequenceFeature "
            "allow_missing=True if it is optional"
        )
    counts = np.maximum(counts, 0)
    if (left_over := counts % size if size else counts).any():
        record = int(left_over.nonzero()[0][0])
        raise ValueError(
            f"feature {name!r} of record {record} has {counts[record]} values, which are not whole "
            f"steps of shape {list(feature.shape)}"
        )
    longest = int(counts.max(initial=0))
    padded = np.empty((len(counts), longest), object if feature._kind == BYTES else feature.dtype)
    padded.fill(feature._padding)
    padded[np.arange(longest) < counts[:, None]] = np.asarray(values, padded.dtype)
    if feature.dtype is str:
        padded = np.array(_as_text(name, padded.reshape(-1).tolist()), object)
    padded = padded.reshape(len(counts), longest // max(size, 1), *feature.shape)
    return padded.tolist() if feature._kind == BYTES else padded


def _with_defaults(name: str, feature: FixedLenFeature, values: Any, counts: Any) -> Any:
    size = math.prod(feature.shape)
    missing = counts == MISSING
    wrong = (counts != size) & (~missing | (feature._default is None))
    if wrong.any():
        record = int(wrong.argmax())
        if missing[record]:
            raise ValueError(
                f"record {record} has no feature {name!r}; give its FixedLenFeature a "
                "default_value if it is optional"
            )
        raise ValueError(
            f"feature {name!r} of record {record} has {counts[record]} values, but shape "
            f"{list(feature.shape)} needs {size}; use VarLenFeature if the number varies"
        )
    dtype = object if feature._kind == BYTES else feature.dtype
    filled = np.empty((len(counts), size), dtype)
    filled[missing] = np.asarray(feature._default, dtype)
    filled[~missing] = np.asarray(values, dtype).reshape(len(counts) - int(missing.sum()), size)
    return filled.reshape(-1).tolist() if feature._kind == BYTES else filled


def _as_text(name: str, values: list[bytes]) -> list[str]:
    try:
        return [value.decode() for value in values]
    except UnicodeDecodeError as error:
        raise ValueError(f"feature {name!r} is not UTF-8 ({error}); read it as bytes") from None


def as_feature_values(value: Any, what: str) -> tuple[int, Any]:
    """The kind and the flat values that stand for a Python or NumPy value in an Example."""
    if isinstance(value, (bytes, bytearray, memoryview, str)):
        return BYTES, [_as_bytes(value, what)]
    if isinstance(value, (int, float, list, tuple, range)):
        return _from_objects(_flatten(value, what), what)
    if not hasattr(value, "__array__") or isinstance(value, np.ma.MaskedArray):
        raise _unsupported(what, type(value).__name__)
    flat = np.asarray(value).reshape(-1)
    if flat.dtype.kind in "OSUT":
        return _from_objects(flat.tolist(), what)
    if flat.dtype.kind == "f":
        return FLOAT, _as_float32(flat, what)
    if flat.dtype.kind not in "biu":
        raise _unsupported(what, str(flat.dtype))
    if flat.dtype.kind == "u" and flat.size and int(flat.max()) >= 2**63:
        raise ValueError(f"{what} holds {flat.max()}, which does not fit int64")
    return INT64, flat.astype(np.int64, copy=False)


def _flatten(value: Any, what: str) -> list[Any]:
    items = [value]
    while items and all(
        isinstance(item, (list, tuple, range)) or (type(item) is np.ndarray and item.ndim)
        for item in items
    ):
        if len(set(map(len, items))) > 1:
            raise _unsupported(what, "lists of different lengths")
        items = list(chain.from_iterable(items))
    return items


def _from_objects(items: list[Any], what: str) -> tuple[int, Any]:
    if not items:
        return NO_KIND, []
    types = set(map(type, items))
    if all(issubclass(cls, (bytes, bytearray, memoryview, str)) for cls in types):
        return BYTES, [_as_bytes(item, what) for item in items]
    integers = (int, np.integer, np.bool_)
    if np.timedelta64 in types or not all(
        issubclass(cls, (*integers, float, np.floating)) for cls in types
    ):
        raise _unsupported(what, "a list of " + " and ".join(sorted(c.__name__ for c in types)))
    whole = [int(item) for item in items if isinstance(item, integers)]
    if whole and not -(2**63) <= min(whole) <= max(whole) < 2**63:
        raise ValueError(f"{what} holds an integer that does not fit int64")
    if len(whole) == len(items):
        return INT64, np.array(whole, np.int64)
    for number in whole:
        if float(np.float32(number)) != number:
            raise ValueError(f"{what} mixes floats with {number}, which float32 would change")
    return FLOAT, _as_float32(np.array(items, np.float64), what)


def _as_float32(flat: NDArray[Any], what: str) -> NDArray[Any]:
    try:
        with np.errstate(all="ignore", over="raise"):
            return flat.astype(np.float32, copy=False)
    except FloatingPointError:
        raise ValueError(f"{what} holds a number too large for float32") from None


def is_rounded(value: Any) -> bool:
    """Whether float32 changes a value that `as_feature_values` has taken."""
    if isinstance(value, bytes | str | int):
        return False
    array = np.asarray(value)
    if array.dtype.kind != "f" or array.itemsize <= 4:
        return False
    return not np.array_equal(_as_float32(array, "the value"), array, equal_nan=True)


def _as_bytes(value: Any, what: str) -> bytes:
    try:
        return value.encode() if isinstance(value, str) else bytes(memoryview(value))
    except UnicodeEncodeError as error:
        raise ValueError(f"{what} holds text that has no UTF-8 form: {error}") from None


def _unsupported(what: str, found: str) -> TypeError:
    return TypeError(
        f"{what} must be an integer, a float, text, bytes, or an evenly nested list or array of "
        f"one of those, got {found}"
    )
