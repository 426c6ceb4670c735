"""Where the memory of a new batch comes from."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import NDArray

Allocate = Callable[[int], Any]  # gives a writable buffer of so many bytes, or None

_allocate: ContextVar[Allocate | None] = ContextVar("allocate", default=None)


@contextlib.contextmanager
def allocating_with(allocate: Allocate | None) -> Iterator[None]:
    """Batches are stacked where they are needed next, such as in shared or pinned memory.

    That also holds for the tasks and threads that are started from within.
    """
    before = _allocate.set(allocate)
    try:
        yield
    finally:
        _allocate.reset(before)


def placed_batch(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any] | None:
    """An array to fill, if `allocating_with` has a place for it."""
    if (allocate := _allocate.get()) is None or dtype.kind not in "biufc":
        return None
    buffer = allocate(math.prod(shape) * dtype.itemsize)
    return None if buffer is None else np.ndarray(shape, dtype, buffer)


@functools.cache
def keep_freed_memory(size: int) -> None:
    """glibc hands freed memory back to the system, and the next arrays then take page faults.

    It keeps twice as much as the largest block that was ever freed, so this frees a large one.
    """
    np.empty(size // 2, np.uint8)
