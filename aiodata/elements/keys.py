"""Telling elements apart: as keys of a set or a dict, and by a quick checksum."""

import dataclasses
import os
import zlib
from collections.abc import Collection, Hashable, Mapping
from itertools import islice
from typing import Any

import numpy as np

from aiodata.urls import without_signature

_PARTS = 8  # of a container
_LENGTH = 64  # of a text or an array
_DEPTH = 4


def as_key(element: Any) -> Hashable:
    """Equal for equal contents, also those of lists, dicts, arrays and tensors."""
    if type(element) in (int, str, bytes):
        return element  # type: ignore[no-any-return]
    if isinstance(element, np.ndarray):
        return ("array", element.shape, as_key(element.ravel().tolist()))
    if isinstance(element, tuple | list):
        return ("list" if isinstance(element, list) else "tuple", *map(as_key, element))
    if isinstance(element, dict):
        return frozenset((key, as_key(value)) for key, value in element.items())
    if type(element).__module__.startswith("torch"):  # tensors hash by address
        return as_key(element.tolist())
    hashable: Hashable = element
    return hashable


def ascending(keys: Collection[Any]) -> list[Any]:
    """In an order that is the same in every process, also if they cannot be compared."""
    try:
        return sorted(keys)
    except TypeError:
        return sorted(keys, key=repr)


def fingerprint(value: Any, checksum: int = 0, depth: int = _DEPTH) -> int:
    """A checksum, to notice that a resume has made another element.

    It looks at the start of each part only. Objects of unknown classes all look alike.
    """
    if isinstance(value, str | bytes):
        if isinstance(value, bytes) and value.startswith(b"http"):
            value = os.fsdecode(value)
        if isinstance(value, str) and "/" in value:  # a path's folder and signature may change
            value = "/" + without_signature(value).rpartition("/")[2]
        return zlib.crc32(ascii((len(value), value[:_LENGTH])).encode(), checksum)
    if isinstance(value, int | float | np.number):
        return zlib.crc32(str(hash(value) if value == value else "nan").encode(), checksum)
    if isinstance(value, np.ndarray):
        start = b"" if value.dtype.kind in "OSTU" else value.flat[:_LENGTH].tobytes()
        return zlib.crc32(start + str(value.shape).encode(), checksum)
    if isinstance(value, Mapping):
        parts = list(islice(value.values(), _PARTS))
    elif isinstance(value, list | tuple):
        parts = [len(value), *value[:_PARTS]]
    elif dataclasses.is_dataclass(value):
        parts = [getattr(value, field.name) for field in dataclasses.fields(value)[:_PARTS]]
    else:
        return checksum
    for part in parts if depth else ():
        checksum = fingerprint(part, checksum, depth - 1)
    return checksum
