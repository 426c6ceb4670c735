"""How much memory an element holds."""

import enum
import sys
from collections import deque
from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np

_SMALL_OBJECT_BYTES = 32
_SAMPLED_ITEMS = 8
_SAMPLED_FIELDS = 64
_VISITS = 512


def nbytes(value: Any, visits: int = _VISITS, ancestors: tuple[int, ...] = ()) -> int:
    """An estimate of the memory that a value holds. It never raises.

    `visits` is shared out among the children, which bounds both breadth and depth.

    >>> 4000 <= nbytes({"image": np.zeros(1000, np.float32)}) < 4500
    True
    """
    cls = type(value)
    if cls is int or cls is float or cls is bool or value is None:
        return _SMALL_OBJECT_BYTES
    if cls is bytes or cls is str or cls is bytearray:
        return sys.getsizeof(value)
    if cls is np.ndarray and not value.dtype.hasobject:
        return int(value.nbytes) + 112
    try:
        if isinstance(value, np.number):
            return value.nbytes + _SMALL_OBJECT_BYTES
        if visits < 1 or id(value) in ancestors:
            return _SMALL_OBJECT_BYTES
        own, count, sample = _contents(value)
        share, ancestors = visits // max(len(sample), 2), (*ancestors, id(value))
        sampled = sum([nbytes(child, share, ancestors) for child in sample])
        return own + sampled * count // max(len(sample), 1)
    except Exception:  # A user's property may raise anything; the other fields still count.
        return _SMALL_OBJECT_BYTES


def _contents(value: Any) -> tuple[int, int, Sequence[Any]]:
    """The bytes of the value itself, how many children it has, and some of them."""
    if isinstance(value, dict):
        return sys.getsizeof(value), len(value), list(islice(value.values(), _SAMPLED_FIELDS))
    if isinstance(value, (list, tuple)):
        limit = _SAMPLED_ITEMS if isinstance(value, list) else _SAMPLED_FIELDS
        return sys.getsizeof(value), len(value), value[:: len(value) // (limit + 1) + 1]
    if isinstance(value, (set, frozenset, deque)):
        return sys.getsizeof(value), len(value), list(islice(value, _SAMPLED_ITEMS))
    if isinstance(value, np.ndarray) and value.dtype == object:
        return value.nbytes + 112, value.size, list(value.flat[:_SAMPLED_ITEMS])
    if isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ())):
        image: Any = value
        depth = 1 if image.mode in ("1", "L", "P") else 4
        return image.width * image.height * depth + 256, 0, ()
    if hasattr(type(value), "nbytes"):
        return int(value.nbytes) + _SMALL_OBJECT_BYTES, 0, ()
    if isinstance(value, (type, type(sys), enum.Enum)):
        return 0, 0, ()
    attributes = list(islice(getattr(value, "__dict__", {}).values(), _SAMPLED_FIELDS))
    for base in type(value).__mro__:
        attributes += [getattr(value, name, None) for name in vars(base).get("__slots__", ())]
    return object.__sizeof__(value) + _SMALL_OBJECT_BYTES, len(attributes), attributes
