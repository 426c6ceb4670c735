"""The values that an Example holds, and which of them stand for a Python or NumPy value."""

from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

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


def check_whole_units(value: Any, rounded: NDArray[Any], what: str) -> None:
    """Above 2**24, float32 skips whole numbers: a time in seconds would be off by a minute."""
    if not (large := np.abs(rounded) >= 2**24).any():
        return
    exact = np.asarray(value, np.float64).reshape(-1)[large]
    if len(changed := exact[exact != rounded[large]]):
        raise ValueError(
            f"{what} holds {changed[0]}, which would become {float(np.float32(changed[0]))} as "
            "float32, the only float that an Example has. Store it as an integer, such as "
            "milliseconds for a time, or convert it to np.float32 to accept that"
        )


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
