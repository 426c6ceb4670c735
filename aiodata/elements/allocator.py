"""Where the memory of a new batch comes from."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from operator import attrgetter, countOf
from typing import Any

import numpy as np

Allocate = Callable[[int], Any]  # gives a writable buffer of so many bytes, or None

_form = attrgetter("shape", "dtype")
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


def placed_stack(rows: list[Any]) -> Any | None:
    """Stacks arrays or tensors, if they are alike and `allocating_with` has a place for them."""
    if (allocate := _allocate.get()) is None or not (first := rows[0]).ndim:
        return None
    if not isinstance(first, np.ndarray):
        return _placed_tensors(rows)
    if first.dtype.kind not in "biufc" or (buffer := allocate(first.nbytes * len(rows))) is None:
        return None
    if countOf(map(_form, rows), _form(first)) < len(rows):
        return None
    batch: Any = np.ndarray((len(rows), *first.shape), first.dtype, buffer)
    np.concatenate(rows, out=batch.reshape(-1, *first.shape[1:]))
    return batch


def _placed_tensors(rows: list[Any]) -> Any | None:
    torch = sys.modules["torch"]
    if set(map(type, rows)) != {torch.Tensor}:
        return None
    try:
        arrays = [row.numpy() for row in rows]
    except (RuntimeError, TypeError):  # it needs a gradient, or NumPy has no such device or type
        return None
    return None if (batch := placed_stack(arrays)) is None else torch.from_numpy(batch)


@functools.cache
def keep_freed_memory(size: int) -> None:
    """glibc hands freed memory back to the system, and the next arrays then take page faults.

    It keeps twice as much as the largest block that was ever freed, so this frees a large one.
    """
    np.empty(size // 2, np.uint8)
