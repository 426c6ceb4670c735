"""Single values that are written as text."""

from typing import Any

import numpy as np

from aiodata.elements.structure import is_tensor_type


def as_scalar(value: Any) -> Any:
    """The value in an array or tensor without axes, whose own `str` would name its type."""
    if is_tensor_type(type(value)):
        return value.item() if value.ndim == 0 else value
    if isinstance(value, np.generic):
        return value
    if hasattr(value, "__array__") and (array := np.asanyarray(value)).ndim == 0:
        return None if np.ma.is_masked(array) else array[()]
    return value
