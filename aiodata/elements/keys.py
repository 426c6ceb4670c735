"""Any element as a key of a set or a dict."""

from collections.abc import Collection, Hashable
from typing import Any

import numpy as np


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
