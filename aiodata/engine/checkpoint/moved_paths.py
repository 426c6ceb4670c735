"""Changes the file names in a checkpoint, such as those of files that have moved."""

import os
from collections.abc import Callable
from operator import is_
from typing import Any

import numpy as np

from aiodata.elements.structure import children_of, kind_of, rebuild

_SCHEME_END = 100  # bytes that name a URL show it by then


def with_names(value: Any, change: Callable[[str], str]) -> Any:
    """File names wait in buffers like any other element, so every text is a candidate.

    Only what holds a changed name is copied.
    """
    cls: Any = type(value)
    if isinstance(value, str | os.PathLike) or (cls is bytes and b"://" in value[:_SCHEME_END]):
        old = os.fsdecode(value)
        if (new := change(old)) == old:
            return value
        return os.fsencode(new) if cls is bytes else cls(new)
    if cls is np.ndarray and value.dtype.kind in "OSTU":
        listed = value.tolist()
        changed = with_names(listed, change)
        return value if changed is listed else np.array(changed, value.dtype.kind)
    kind = kind_of(cls)
    if kind == "leaf" and cls is not list:
        return value
    try:
        before = value if cls is list else list(children_of(value, kind))
    except AttributeError:  # a dataclass with a field that was never set
        return value
    after = [with_names(child, change) for child in before]
    if all(map(is_, before, after)):
        return value
    return after if cls is list else rebuild(value, kind, after)


def with_moved_paths(value: Any, moves: dict[str, str]) -> Any:
    return with_names(value, lambda name: moves.get(name, name))
