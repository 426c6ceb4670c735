"""A quick checksum of an element, to notice that a resume has made another one."""

import dataclasses
import os
import zlib
from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np

from aiodata.urls import without_signature

_PARTS = 8  # of a container
_LENGTH = 64  # of a text or an array
_DEPTH = 4


def fingerprint(value: Any, checksum: int = 0, depth: int = _DEPTH) -> int:
    """Looks at the start of each part only. Objects of unknown classes all look alike."""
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
